"""A deployment in its engine's own flags, and the command that starts it."""

import json
import math
import shlex
from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

from roofcal.calibration.model.limits import limits
from roofcal.calibration.model.speculation import draft_steps, draft_tokens
from roofcal.calibration.specs.deployment import Deployment
from roofcal.calibration.specs.dtypes import bytes_per_weight, default_kv_dtype
from roofcal.calibration.specs.engines import engine_of
from roofcal.calibration.specs.engines.engine import release

Role = Literal["prefill", "decode"]
# By flag, its value or None for a switch. A setting of TensorRT-LLM that has no flag goes by `--set PATH`.
Flags = dict[str, str | None]

DRAFT_MODEL, HEAD_NODE = "DRAFT_MODEL", "HEAD_NODE"  # for the user to fill in
_TORCH_DTYPES = {"bf16": "bfloat16", "fp16": "float16", "fp32": "float32"}
_NGRAM_TOKENS = 4


@dataclass(frozen=True)
class Launch:
    """How to start one worker. `context_tokens` is its longest request, prompt and reply."""

    deployment: Deployment
    checkpoint_dtype: str | None = None  # None where the checkpoint is in the deployment's precision
    context_tokens: int | None = None
    role: Role | None = None

    @property
    def nodes(self) -> int:
        return math.ceil(self.deployment.replica_gpus / (4 if self.deployment.gpu.id.startswith("gb") else 8))

    @property
    def converts(self) -> bool:
        """Whether the weights have another precision than the checkpoint's."""
        return self.checkpoint_dtype not in (None, self.deployment.dtype)

    @property
    def needs_checkpoint(self) -> bool:
        """Whether the engine cannot make those weights as it loads. It can cast floats, and round them to fp8."""
        flags, dtype = engine_of(self.deployment.engine).command.flags, self.deployment.dtype
        can = "quantization" in flags and self.checkpoint_dtype in _TORCH_DTYPES and dtype in (*_TORCH_DTYPES, "fp8")
        return self.converts and not can


class _Writer:
    """Collects flags by the names of their settings in the engine's table, and what the engine has no flag for."""

    def __init__(self, launch: Launch) -> None:
        self.launch, self.deployment = launch, launch.deployment
        self._line = engine_of(launch.deployment.engine).command
        self.flags: Flags = {}
        self.missing: list[str] = []

    def value(self, name: str, value: object) -> None:
        """`name` is a setting of the table, or else a flag. None leaves it to the engine."""
        if value is not None:
            flag = name if name.startswith("--") else self._line.flags[name][0]
            self.flags[flag] = json.dumps(value) if isinstance(value, dict | bool) else str(value)

    def switch(self, flag: str, on: object = True) -> None:
        if on:
            self.flags[flag] = None

    def sizes(self, **sizes: int) -> None:
        for name, size in sizes.items():
            self.value(name, size if size > 1 or name == "tp" else None)

    def limits(self, ranks: int) -> None:
        """`ranks` share the deployment's limits, where the engine's flags are those of one attention rank."""
        for name in ("max_batch", "max_step_tokens"):
            if total := getattr(self.deployment, name):
                self.value(name, math.ceil(total / ranks))
        if "gpu_memory_utilization" in self._line.flags:
            self.value("gpu_memory_utilization", self.deployment.gpu_memory_utilization)

    def precisions(self, kv_names: dict[str, str], fp8: str = "fp8") -> None:
        """`kv_names` has the engine's name for each KV precision that it supports."""
        one = self.deployment
        if self.launch.converts and not self.launch.needs_checkpoint:
            self.value(*(("quantization", fp8) if one.dtype == "fp8" else ("dtype", _TORCH_DTYPES[one.dtype])))
        if bytes_per_weight(one.kv_dtype) < 2 or one.kv_dtype != default_kv_dtype(one.dtype, one.engine, one.model):
            self.lacks(one.kv_dtype not in kv_names, f"a KV cache in {one.kv_dtype}")
            self.value("kv_dtype", kv_names.get(one.kv_dtype))

    def lacks(self, condition: object, what: str) -> None:
        self.missing += [what] if condition else []


def _vllm(write: _Writer) -> None:
    """DP attention is data parallelism among ranks that share a mixture's experts, and EP spans all of them."""
    launch, one = write.launch, write.deployment
    write.sizes(tp=one.attention_tp, replicas=one.attention_dp, pp=one.pp)
    write.switch("--enable-expert-parallel", one.ep > 1)
    write.lacks(one.ep not in (1, one.tp), "EP over part of a replica")
    write.lacks(one.attention_dp > 1 and not one.model.experts, "DP attention in a dense model")
    kv_names = {"bf16": "bfloat16", "fp16": "float16", "fp8": "fp8", "nvfp4": "nvfp4"}
    write.precisions(kv_names, "fp8_per_tensor" if (release(one) or ()) >= (0, 35) else "fp8")
    write.value("--max-model-len", launch.context_tokens)
    write.limits(one.attention_dp)
    if one.max_step_tokens and (one.max_batch or 0) > one.max_step_tokens:  # it refuses a batch that no step can hold
        write.value("max_batch", math.ceil(one.max_step_tokens / one.attention_dp))
    if one.chunked_prefill is False and launch.context_tokens:  # it starts only if a whole context fits a step
        write.value(
            "max_step_tokens", max(launch.context_tokens, limits(one).max_step_tokens // one.pp // one.attention_dp)
        )
    for flag, on in (("enable-chunked-prefill", one.chunked_prefill), ("enable-prefix-caching", one.prefix_caching)):
        write.switch(f"--{flag}" if on else f"--no-{flag}", on is not None)
    if method := one.draft_method:
        more = {"mtp": {}, "ngram": {"prompt_lookup_max": _NGRAM_TOKENS}}.get(method, {"model": DRAFT_MODEL})
        write.value("--speculative-config", {"method": method, "num_speculative_tokens": draft_tokens(one)} | more)
        write.lacks(draft_steps(one) < draft_tokens(one), "a draft tree")
    if launch.role:
        role = "kv_producer" if launch.role == "prefill" else "kv_consumer"
        write.value("--kv-transfer-config", {"kv_connector": "NixlConnector", "kv_role": role})
    if launch.nodes > 1:
        write.flags |= {"--nnodes": str(launch.nodes), "--node-rank": "0", "--master-addr": HEAD_NODE}


def _sglang(write: _Writer) -> None:
    """Its limits are those of all attention ranks. Before 1.0, DP attention took two flags."""
    launch, one = write.launch, write.deployment
    old = (release(one) or (1,)) < (1,)
    write.sizes(tp=one.tp, ep=one.ep, pp=one.pp, **{"replicas" if old else "attention_dp": one.attention_dp})
    write.switch("--enable-dp-attention", old and one.attention_dp > 1)
    write.precisions({"bf16": "bf16", "fp8": "fp8_e4m3", "nvfp4": "nvfp4"})
    write.value("--context-length", launch.context_tokens)
    write.limits(1)
    write.value("max_step_tokens", -1 if one.chunked_prefill is False else None)
    write.switch("--disable-radix-cache", one.prefix_caching is False)
    if method := one.draft_method:
        write.value("--speculative-algorithm", "NEXTN" if method == "mtp" else method.upper())
        write.value("--speculative-draft-model-path", DRAFT_MODEL if method.startswith("eagle") else None)
        if method != "ngram":
            write.value("--speculative-num-steps", draft_steps(one))
            write.value("--speculative-eagle-topk", math.ceil(draft_tokens(one) / draft_steps(one)))
        write.value("--speculative-num-draft-tokens", draft_tokens(one) + 1)  # it counts the token that they follow
    write.value("--disaggregation-mode", launch.role)
    if launch.nodes > 1:
        write.flags |= {"--nnodes": str(launch.nodes), "--node-rank": "0", "--dist-init-addr": f"{HEAD_NODE}:20000"}


def _trtllm(write: _Writer) -> None:
    launch, one = write.launch, write.deployment
    write.sizes(tp=one.tp, ep=one.ep, pp=one.pp)
    write.switch("--enable_attention_dp", one.attention_dp > 1)
    write.lacks(one.attention_dp not in (1, one.tp), "DP attention over part of a replica")
    write.precisions({"fp8": "fp8", "nvfp4": "nvfp4"})
    write.value("--max_seq_len", launch.context_tokens)
    write.limits(one.attention_dp)
    write.switch("--enable_chunked_prefill", one.chunked_prefill)
    write.value("--set kv_cache_config.enable_block_reuse", one.prefix_caching)
    if method := one.draft_method:
        kind = {"mtp": "MTP", "ngram": "NGram"}.get(method, "Eagle3")
        more = {"speculative_model": DRAFT_MODEL} if kind == "Eagle3" else {}
        write.value("--set speculative_config", {"decoding_type": kind, "max_draft_len": draft_tokens(one)} | more)
        write.lacks(method == "eagle", "EAGLE before version 3")
        write.lacks(draft_steps(one) < draft_tokens(one), "a draft tree")
    if launch.role:
        write.value("--server_role", "CONTEXT" if launch.role == "prefill" else "GENERATION")
        write.value("--set cache_transceiver_config.backend", "DEFAULT")


def _llamacpp(write: _Writer) -> None:
    """Its slots divide one context between them."""
    one, context = write.deployment, write.launch.context_tokens
    write.limits(1)
    write.value("--ctx-size", context and context * limits(one).max_batch)
    write.lacks(one.replica_gpus > 1, "tensor parallelism as it is modelled")
    write.lacks(one.draft_method, "that speculation")
    write.lacks(bytes_per_weight(one.kv_dtype) < 2, f"a KV cache in {one.kv_dtype}")


_WRITERS: dict[str, Callable[[_Writer], None]] = {
    "vllm": _vllm,
    "sglang": _sglang,
    "trtllm": _trtllm,
    "llamacpp": _llamacpp,
}


def engine_flags(launch: Launch) -> tuple[Flags, list[str]]:
    """The flags for what a deployment states, and the settings that its engine has no flag for.

    Two deployments differ in the flags that would turn one into the other.
    """
    write = _Writer(launch)
    _WRITERS[engine_of(launch.deployment.engine).id](write)
    return write.flags, write.missing


def serve_command(launch: Launch, model: str) -> str:
    """The shell command that starts one worker. `model` is a Hugging Face id or a path."""
    engine = engine_of(launch.deployment.engine)
    words = engine.command.programs[0].split()
    words += [engine.command.flags["model"][0]] if engine.id in ("sglang", "llamacpp") else []
    words.append(f"./{model}" if model.startswith("-") else model)
    for flag, value in engine_flags(launch)[0].items():
        name, _, path = flag.partition(" ")
        words += [name] if value is None else [name, f"{path}={value}" if path else value]
    return shlex.join(words)

"""The flags that several commands share. A flag means the same, and has the same limits, in all of them."""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING, Any

from roofcal.harness.flags import parsers
from roofcal.harness.flags.options import Options, flag, switch
from roofcal.harness.flags.parsers import count, listed, number, or_infinite, path, seconds, share
from roofcal.results.errors import InputError

if TYPE_CHECKING:
    from roofcal.loadgen.workload.lengths import Lengths
    from roofcal.results.metrics.slo import Slo

MOST_TP = 128
MOST_WORKERS = 10_000
MOST_CLIENTS = 10**7
PRICE = number()
_LONGEST_LABEL = 200


class DeploymentFlags(Options):
    """Each is a column of `fit`, and the field of Deployment of the same name, but for a decode worker's sizes."""

    gpu: str | None = flag("ID", "A GPU of `roofcal gpus`, such as h100, or a JSON file of your GPU's data sheet.")
    model: str | None = flag("NAME", "A model of `roofcal models`, a config.json or a Hugging Face id.")
    dtype: str | None = flag("TYPE", "Precision of the weights, such as bf16 or fp8.", parsers.dtype)
    kv_dtype: str | None = flag("TYPE", "Precision of the KV cache.", parsers.kv_dtype)
    tp: int | None = flag("N", "Tensor-parallel size: GPUs in each pipeline stage.", count(MOST_TP), stored_as="value")
    ep: int | None = flag("N", "Expert-parallel size. Each expert is split over TP / EP GPUs.", count(MOST_TP))
    attention_dp: int | None = flag("N", "Data-parallel attention ranks among the TP GPUs.", count(MOST_TP))
    pp: int | None = flag("N", "Pipeline stages.", count(MOST_TP))
    replicas: int | None = flag("N", "Copies of the model behind the endpoint.", count(100_000), stored_as="value")
    prefill_workers: int | None = flag("N", "Workers that only prefill, for separate pools.", count(MOST_WORKERS))
    prefill_tp: int | None = flag("N", "--tp of a prefill worker.", count(MOST_TP))
    prefill_ep: int | None = flag("N", "--ep of a prefill worker.", count(MOST_TP))
    prefill_attention_dp: int | None = flag("N", "--attention-dp of a prefill worker.", count(MOST_TP))
    decode_workers: int | None = flag("N", "Workers that only decode.", count(MOST_WORKERS))
    decode_tp: int | None = flag("N", "--tp of a decode worker.", count(MOST_TP))
    decode_ep: int | None = flag("N", "--ep of a decode worker.", count(MOST_TP))
    decode_attention_dp: int | None = flag("N", "--attention-dp of a decode worker.", count(MOST_TP))
    engine: str | None = flag("NAME", "vllm, trtllm, sglang or llamacpp.", parsers.engine)
    engine_version: str | None = flag("VERSION", "The engine's release, such as 0.35.0.")
    max_batch: int | None = flag(
        "N", "Most requests that a replica runs at once.", count(), spellings=("--max-batch", "--max-num-seqs")
    )
    max_step_tokens: int | None = flag(
        "N", "Most tokens in one engine step.", count(), spellings=("--max-step-tokens", "--max-num-batched-tokens")
    )
    gpu_memory_utilization: float | None = flag(
        "SHARE", "The engine's memory share: vLLM's flag of this name, or its equivalent in another engine.", share()
    )
    kv_tokens: int | None = flag("N", "Tokens that a replica's KV cache holds.", count(10**12))
    chunked_prefill: bool | None = switch("Whether long prompts are split across steps.", None)
    prefix_caching: bool | None = switch("Whether the engine caches prefixes. Default: the engine's, usually on.", None)
    routing: str | None = flag(
        "RULE",
        "How replicas are chosen: round-robin (the default), session (sticky) or prefix (cache-aware).",
        parsers.one_of("round-robin", "session", "prefix"),
    )
    draft_method: str | None = flag(
        "NAME", "Speculative decoding: mtp, eagle, eagle3 or ngram.", parsers.one_of("mtp", "eagle", "eagle3", "ngram")
    )
    draft_tokens: int | None = flag("N", "Drafted tokens verified per sequence and step. Default: 3.", count(256))
    draft_steps: int | None = flag("N", "Draft passes per step, where the draft is a tree.", count(64))
    acceptance_length: float | None = flag(
        "TOKENS", "Mean tokens gained per step, with the bonus token. Default: fitted, or typical.", number(65, least=1)
    )


class PriceFlags(Options):
    price: float | None = flag("USD", "Price of a GPU-hour.", PRICE)


class CostFlags(PriceFlags):
    utilization: float | None = flag("SHARE", "Share of the paid time that the GPUs are busy.", share())

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.utilization and not self.price:
            raise InputError("--utilization changes only the cost. Add --price, in USD per GPU-hour.")


class FactorFlags(Options):
    calibration: str | None = flag(
        "RECORD", "Take the factors and missing flags from this record. latest is the latest with factors."
    )
    series: str | None = flag("NAME", "The series of a fit to use. Default: the closest.")
    bandwidth_efficiency: float | None = flag("SHARE", "Share of peak memory bandwidth, such as 0.7.", share())
    mfu: float | None = flag("SHARE", "Share of peak FLOP/s, such as 0.5.", share())
    first_order: bool = switch("Use the textbook roofline, which can be checked by hand.")


class MeanLengthFlags(Options):
    prompt_tokens: int | None = flag("N", "Mean prompt length, such as 1000 or 8k.", count())
    output_tokens: int | None = flag("N", "Mean output length.", count())


class RateFlags(Options):
    rate: tuple[float, ...] = flag(
        "R,...", "Requests (or sessions) per second, open loop.", listed(or_infinite(number(1e6))), ()
    )
    concurrency: tuple[int, ...] = flag("N,...", "Concurrent clients, closed loop.", listed(count(MOST_CLIENTS)), ())


class SeedFlags(Options):
    seed: int = flag("N", "Fixes arrivals, lengths and random data.", count(2**63 - 1, 0), 0, stored_as="value")


class PrefixFlags(Options):
    prefix_tokens: int = flag("N", "A system prompt of this length, counted in --prompt-tokens.", count(10**7, 0), 0)


class HitRateFlags(Options):
    cached_share: float | str | None = flag(
        "SHARE",
        "Share of prompt tokens that hit the prefix cache, or a record that measured it.",
        parsers.share_or_record,
    )


class WorkloadFlags(PrefixFlags, SeedFlags):
    """What is sent."""

    prompt_tokens: Lengths | None = flag(
        "LENGTHS",
        "Such as 2k, 100..2000, normal:1000,200, lognormal:1000,800, exponential:200 or p50=1k,p99=8k.",
        parsers.lengths,
    )
    output_tokens: Lengths | None = flag("LENGTHS", "As for --prompt-tokens.", parsers.lengths)
    shared_prefix: float = flag("SHARE", "Share of each prompt that is common to all.", share(least=0), 0.0)
    turns: Lengths | None = flag(
        "N", "Turns in a session, such as 5 or 2..10. Each carries the history, replies included.", parsers.lengths
    )
    turn_tokens: Lengths | None = flag("LENGTHS", "What each later turn adds. Default: 100.", parsers.lengths)
    think_time: Lengths | None = flag(
        "TIME", "Wait after a reply, before the next turn: 2s, 1s..5s or exponential:10s. Default: 0.", parsers.times_ms
    )
    ramp: tuple[float, float] | None = flag("FROM..TO", "A rate that changes linearly over the run.", parsers.ramp)
    prompts: Path | None = flag("FILE", "Your own prompts or conversations, such as ShareGPT's.", path)
    trace: Path | None = flag("FILE", "A table of arrival times, with lengths or text, to replay.", path)
    time_scale: float = flag("X", "Speed of the trace: 2 is twice as fast.", number(), 1.0, stored_as="value")
    time_unit: str | None = flag(
        "UNIT", "Of the trace's times: s, ms, us, ns or days.", parsers.one_of("s", "ms", "us", "ns", "days")
    )


class SloFlags(Options):
    slo: Slo = flag("BOUNDS", "Latency objectives, such as ttft.p99=500ms,tpot.p99=30ms.", parsers.slo, ())


class GateFlags(Options):
    gate: dict[str, float] | None = flag(
        "LIMITS", "Exit with 3 if a figure is worse by more, beyond noise: ttft.p99=10%,tpot.mean=5%.", parsers.gate
    )


class CredentialFlags(Options):
    api_key_env: str = flag("NAME", "Environment variable that holds the API key.", default="ROOFCAL_API_KEY")
    headers: tuple[str, ...] = flag(
        "'NAME: VALUE'", "An extra header. Repeatable.", default=(), spellings=("--header",), repeats=True
    )


class EndpointFlags(CredentialFlags):
    url: str | None = flag("URL", "The endpoint, with or without /v1.")
    served_model: str | None = flag("NAME", "The model name to request. Default: the one that the server lists.")
    api: str | None = flag("API", "completions or chat. Default: completions, where it is served.")
    ca_file: Path | None = flag("FILE", "Certificate of a private CA.", path)
    extra_body: dict[str, Any] | None = flag("JSON", "More fields for each request.", parsers.json_object)
    timeout: float = flag("TIME", "A request that takes longer has failed.", seconds(), 600.0)


class ArchiveFlags(Options):
    archive: Path = flag("DIR", "Folder of records.", path, Path("records"), stored_as=None)


def _label(text: str, name: str) -> str:
    if not (0 < len(label := text.strip()) <= _LONGEST_LABEL and label.isprintable()):
        raise InputError(f"{name} needs 1 to {_LONGEST_LABEL} characters on one line, such as vllm-0.35.")
    return label


class LabelFlags(Options):
    label: str | None = flag("TEXT", "A name for this run, such as a version or a commit.", _label, stored_as="value")

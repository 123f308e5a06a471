"""What sets one engine's HTTP server apart from the rest: its pages of settings, and what it refuses.

The names of its load gauges come from the table of engines. An engine with no entry here has those and nothing more.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from roofcal.calibration.model.limits import Limits
from roofcal.calibration.specs.deployment import Deployment


class Served(NamedTuple):
    deployment: Deployment
    limits: Limits
    context_tokens: int
    version: str


@dataclass(frozen=True, kw_only=True)
class EngineApi:
    pages: Mapping[str, Callable[[Served], dict[str, Any]]] = field(default_factory=dict)  # by route
    setting_gauges: Callable[[Served], dict[str, float]] = lambda served: {}  # by name and labels
    prompt_refusal: Callable[[Served, int], str | None] = lambda served, tokens: None
    flat_errors: bool = False  # not nested under `error`
    checks_model: bool = False
    known_fields: frozenset[str] | None = None  # where it refuses any other
    usage_by_default: bool = False  # once `stream_options` is sent


def _info(name: str, **labels: object) -> str:
    return name + "{" + ",".join(f'{label}="{value}"' for label, value in labels.items()) + "}"


def _vllm_gauges(served: Served) -> dict[str, float]:
    cache = {"cache_dtype": served.deployment.kv_dtype, "kv_cache_size_tokens": served.limits.kv_tokens}
    return {_info("vllm:cache_config_info", **cache, enable_prefix_caching=served.limits.prefix_caching): 1}


_SGLANG_ALGORITHMS: dict[str | None, str] = {"mtp": "EAGLE", "eagle": "EAGLE", "eagle3": "EAGLE3", "ngram": "NGRAM"}


def _sglang_longest_prompt(served: Served) -> int:
    return served.context_tokens - 6


def _sglang_info(served: Served) -> dict[str, Any]:
    deployment, limits = served.deployment, served.limits
    return {
        "version": served.version,
        "model_path": deployment.model.name,
        "dtype": deployment.dtype,
        "kv_cache_dtype": deployment.kv_dtype,
        "tp_size": deployment.tp,
        "dp_size": 1,
        "ep_size": deployment.ep,
        "attn_dp_size": deployment.attention_dp,
        "pp_size": deployment.pp,
        "max_total_num_tokens": limits.kv_tokens // deployment.attention_dp,
        "max_req_input_len": _sglang_longest_prompt(served),
        "max_running_requests": limits.max_batch,
        "chunked_prefill_size": limits.max_step_tokens // deployment.pp if limits.chunked_prefill else -1,
        "enable_mixed_chunk": limits.mixed_steps,
        "disable_radix_cache": not limits.prefix_caching,
        "speculative_algorithm": _SGLANG_ALGORITHMS.get(deployment.draft_method),
        "internal_states": [{"effective_max_running_requests_per_dp": limits.max_batch // deployment.attention_dp}],
    }


def _sglang_refusal(served: Served, tokens: int) -> str | None:
    longest = _sglang_longest_prompt(served)
    too_long = f"Input length ({tokens} tokens) exceeds the maximum allowed length ({longest} tokens)."
    return too_long if tokens > longest else None


def _trtllm_gauges(served: Served) -> dict[str, float]:
    deployment = served.deployment
    return {
        _info("trtllm_model_config_info", dtype=deployment.dtype, max_model_len=served.context_tokens): 1,
        _info(
            "trtllm_parallel_config_info",
            tensor_parallel_size=deployment.tp,
            pipeline_parallel_size=deployment.pp,
            expert_parallel_size=deployment.ep,
        ): 1,
        _info(
            "trtllm_kv_cache_config_info",
            cache_dtype=deployment.kv_dtype,
            enable_block_reuse=served.limits.prefix_caching,
        ): 1,
        "trtllm_max_num_active_requests": served.limits.max_batch,
        "trtllm_kv_cache_max_blocks": served.limits.kv_tokens,
        "trtllm_kv_cache_tokens_per_block": 1,
    }


def _trtllm_refusal(served: Served, tokens: int) -> str | None:
    limits = served.limits
    too_long = f"The prompt length ({tokens}) should not exceed max_num_tokens ({limits.max_step_tokens})."
    return too_long if tokens > limits.max_step_tokens and not limits.chunked_prefill else None


def _llamacpp_props(served: Served) -> dict[str, Any]:
    return {
        "build_info": served.version,
        "model_path": served.deployment.model.name,
        "total_slots": served.limits.max_batch,
        "default_generation_settings": {"n_ctx": served.context_tokens},
    }


_TRTLLM_FIELDS = frozenset(
    """model prompt messages max_tokens max_completion_tokens stream stream_options n best_of echo user seed stop suffix
    temperature top_p top_k min_p frequency_penalty presence_penalty repetition_penalty length_penalty logit_bias
    logprobs top_logprobs response_format tools tool_choice reasoning_effort chat_template chat_template_kwargs
    add_generation_prompt add_special_tokens skip_special_tokens stop_token_ids include_stop_str_in_output
    truncate_prompt_tokens ignore_eos min_tokens cache_salt prompt_token_ids""".split()  # noqa: SIM905
)

DIALECTS = {
    "vllm": EngineApi(setting_gauges=_vllm_gauges, checks_model=True),
    "sglang": EngineApi(
        pages={
            "/server_info": _sglang_info,
            "/get_server_info": _sglang_info,
            "/model_info": lambda served: {"model_path": served.deployment.model.name, "is_generation": True},
        },
        setting_gauges=lambda served: {"sglang:max_total_num_tokens": served.limits.kv_tokens},
        prompt_refusal=_sglang_refusal,
        flat_errors=True,
    ),
    "trtllm": EngineApi(
        setting_gauges=_trtllm_gauges,
        prompt_refusal=_trtllm_refusal,
        flat_errors=True,
        known_fields=_TRTLLM_FIELDS,
        usage_by_default=True,
    ),
    "llamacpp": EngineApi(pages={"/props": _llamacpp_props}),
}

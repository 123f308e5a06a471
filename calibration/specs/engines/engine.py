"""What an engine declares. Each module beside this one fills it in for one engine."""

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, Literal, Protocol

from roofcal.calibration.specs.deployment import Deployment, Gpu

GIB = 2**30
ITLS_UP_TO = "itls_up_to_"  # a reading of `Metrics.counters["itls"]` has a key for each bucket: this, and its bound

# What the KV cache must have room for before a request is admitted:
#   prompt  its prompt. When the cache runs out, the newest request is preempted.
#   peak    the most that the batch will ever hold, counting what each request frees as it ends.
#   whole   its prompt and its whole reply, which are set aside at once.
Admission = Literal["prompt", "peak", "whole"]


@dataclass(frozen=True, kw_only=True)
class Scheduling:
    """How the engine batches requests on one kind of GPU by default."""

    max_batch: int
    max_step_tokens: int
    chunked_prefill: bool = True
    mixed_steps: bool = True  # a step that prefills also decodes
    admission: Admission = "whole"


@dataclass(frozen=True, kw_only=True)
class MemoryRule:
    """How the engine sizes its KV cache. `--gpu-memory-utilization` replaces `share`, which is a share `of`:

    total   the GPU's memory, for everything that the engine allocates
    static  what is free before the model loads, for the weights and the cache
    free    what is free once the model has run its largest step, for the cache
    """

    share: float
    of: Literal["total", "static", "free"]
    sampler_bytes: int = 4  # what sampling adds to each logit of the largest batch
    counts_graphs: bool = False  # CUDA graphs count against a share of the total
    keeps_margin: bool = False  # it measures what is really free, and leaves a margin of that
    # Where the cache is split into fixed pools, their sizes against that of the full-attention layers:
    window_pool: float = 0.0  # of sliding-window layers, in tokens
    state_pool: float = 0.0  # of recurrent states, in bytes
    grouped_blocks: bool = False  # a block holds its tokens for only one group of like layers
    expert_block: int = 0  # it can refine the scales of block-fp8 experts to blocks this narrow


@dataclass(frozen=True, kw_only=True)
class CommandLine:
    """How the server is started. In a flag, `_` and `-` are read alike."""

    programs: tuple[str, ...] = ()  # executables and modules, with any subcommand, that mark the command as this one
    images: tuple[str, ...] = ()  # parts of the names of container images that start it
    port: int
    flags: Mapping[str, tuple[str, ...]] = field(default_factory=dict)  # by setting; the first is the one to show
    abbreviations: bool = False  # a flag may be cut short, as argparse allows
    flags_win: bool = True  # over a YAML file of settings. If not, a setting on which the two differ is unknown.
    switches: Mapping[str, Mapping[str, str]] = field(default_factory=dict)  # flags with no value, and what they set


@dataclass(frozen=True, kw_only=True)
class Metrics:
    """The server's Prometheus metrics, by the field of `ServerSample` that each fills. The first name found is used."""

    route: str = "/metrics"
    prefix: str
    values: Mapping[str, tuple[str, ...]]
    histograms: Mapping[str, str] = field(default_factory=dict)  # `ttft` fills `ttft_sum_s` and `ttft_count`
    absent_at_zero: tuple[str, ...] = ()  # counters that the page lacks until they first go up
    # What `watch` reads, by the field of `MetricsWindow` that each fills or helps to derive. `name{label=start}` picks
    # the series whose label starts so. An engine with no `steps` is taken to count a request only when it ends.
    counters: Mapping[str, tuple[str, ...]] = field(default_factory=dict)
    running_includes_waiting: bool = False
    after_first_request: bool = False  # the gauges of its settings are missing until then
    needs: str = ""  # what turns the metrics on


class Pages(Protocol):
    """What a running server publishes. Whatever it lacks reads as empty."""

    @property
    def metrics(self) -> str: ...

    @property
    def metrics_route(self) -> str: ...

    @property
    def model(self) -> str: ...

    def document(self, route: str) -> Mapping[str, Any]: ...

    def labels(self, metric: str) -> Mapping[str, str]: ...

    def values(self, metric: str) -> list[float]: ...


@dataclass(frozen=True, kw_only=True)
class Engine:
    id: str
    title: str
    aliases: tuple[str, ...] = ()  # in lower case, letters and digits only
    owned_by: str  # as its /v1/models says
    scheduling: Callable[[Gpu], Scheduling]
    graphed_tokens: Callable[[Deployment], int] = lambda _: 0  # the largest step that prefills within a CUDA graph
    caches_prefixes: Callable[[Deployment], bool] = lambda _: True  # by default
    memory: Callable[[Deployment], MemoryRule]
    command: CommandLine
    metrics: Metrics
    read_settings: Callable[[Pages], dict[str, Any]]  # by field of `ServerInfo`; the caller checks each value's type
    modelopt_checkpoints: bool = False  # an fp8 or nvfp4 model is taken for NVIDIA's, which has an fp8 KV cache
    # Restates its settings of parallelism in our terms: `replicas` run on their own, each on `tp` GPUs a pipeline
    # stage (`pp`), which `ep` and `attention_dp` split further.
    layout: Callable[[dict[str, Any]], dict[str, Any]] = dict
    dp_shares_experts: bool = False  # its data-parallel ranks of a mixture of experts step together, as one replica
    tells_prompt_limit: bool = True  # it accepts any prompt that fits the context length that it tells
    cache_salt: bool = False  # it keeps prefix caches apart by this request field


def release(deployment: Deployment) -> tuple[int, ...] | None:
    """The numbers of the engine's version, or None. A build from source, such as 0.1.dev, tells none."""
    stated = re.match(r"v?(?!0\.1\.dev|0\.0\.0)(\d{1,4})\.(\d{1,4})(?:\.(\d{1,4}))?", deployment.engine_version or "")
    return tuple(int(number or 0) for number in stated.groups()) if stated else None


def at(document: Any, *path: str) -> Any:
    """The value at a path of keys in a JSON document, or None."""
    for key in path:
        document = document.get(key) if isinstance(document, Mapping) else None
    return document


def gauge(pages: Pages, metric: str) -> float | None:
    return next(iter(pages.values(metric)), None)


def count(value: Any) -> int | None:
    """A positive whole number, however the server wrote it, or None."""
    whole = str(value).removesuffix(".0")
    return int(whole) or None if whole.isdecimal() and len(whole) < 16 else None


def cache_tokens(blocks: Any, block_tokens: Any) -> int | None:
    return (count(blocks) or 0) * (count(block_tokens) or 0) or None

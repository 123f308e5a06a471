"""The table of the serving model's factors, and fitted factors as a record stores them.

To add a factor, give `Factors` a field and use it in the step. Records, fits, the terminal and the report follow.
"""

import math
from collections.abc import Collection
from dataclasses import KW_ONLY, dataclass
from typing import TYPE_CHECKING, Annotated, Literal, get_type_hints

from msgspec import Struct, defstruct, field, structs

from roofcal.results.schema.findings import Estimate, exact

Prior = tuple[float, float]  # a value, and the standard deviation of its coordinate
Feature = Literal["tp", "experts", "draft", "attention_dp"]

USUAL_ACCEPTANCE_RATE = 0.7


@dataclass(frozen=True)
class Factor:
    """How a factor is shown and fitted. One without priors is not fitted to tables, and keeps its default."""

    label: str
    unit: Literal["", "ms", "µs"] = ""  # as shown; times are stored in seconds
    _: KW_ONLY
    usual: Prior | None = None  # for a typical engine. The built-in factors are fitted from it, or else are it.
    wide: Prior | None = None  # for any roofline at all: an overhead may be from nothing to 100 times the usual
    kind: Literal["positive", "efficiency", "fraction"] = "positive"  # only a wrong input takes an efficiency above 1
    needs: Feature | None = None  # without which the factor has no effect

    def applies(self, features: Collection[str]) -> bool:
        return self.needs is None or self.needs in features

    def coordinate(self, value: float) -> float:
        """Map a value to the scale that fits work in: its log, or a fraction's log-odds. Every point is then valid."""
        return math.log(value / (1 - value) if self.kind == "fraction" else value)

    def value(self, coordinate: float) -> float:
        value = math.exp(max(-60.0, min(coordinate, 60.0)))
        return value / (1 + value) if self.kind == "fraction" else value


class Factors(Struct, frozen=True, kw_only=True):
    """One value for each factor of the serving model. docs/model.md says what each one means.

    A default must switch its factor off: the defaults give the bare roofline, and fill in for older records.
    """

    # The usual efficiencies and all-reduce latency are those of NVIDIA's kernel timings (aiconfigurator-core 0.12.0).
    # The other priors are round guesses.
    bandwidth_efficiency: Annotated[
        float, Factor("bandwidth efficiency", usual=(0.87, 0.05), wide=(0.6, 1.5), kind="efficiency")
    ]
    kv_efficiency: Annotated[
        float, Factor("KV bandwidth efficiency", usual=(0.85, 0.2), wide=(0.6, 1.5), kind="efficiency")
    ]
    mfu: Annotated[float, Factor("MFU", usual=(0.6, 0.2), wide=(0.5, 1.5), kind="efficiency")]
    overlap: Annotated[float, Factor("memory/compute overlap", usual=(0.75, 1), wide=(0.95, 3), kind="fraction")] = 1.0
    layer_overhead_s: Annotated[float, Factor("per-layer overhead", "µs", usual=(40e-6, 0.5), wide=(3e-6, 2.5))] = 0.0
    sequence_overhead_s: Annotated[
        float, Factor("per-sequence overhead", "µs", usual=(10e-6, 0.8), wide=(3e-6, 2.5))
    ] = 0.0
    request_overhead_s: Annotated[float, Factor("per-request overhead", "ms", usual=(15e-3, 0.7), wide=(3e-3, 2.5))] = (
        0.0
    )
    prompt_token_overhead_s: Annotated[
        float, Factor("per-prompt-token overhead", "µs", usual=(2e-6, 0.8), wide=(3e-7, 2.5))
    ] = 0.0
    allreduce_latency_s: Annotated[
        float, Factor("all-reduce latency", "µs", usual=(6e-6, 0.5), wide=(2e-6, 1.5), needs="tp")
    ] = 0.0
    # One series cannot tell small kernels from MFU, so the wide prior leaves them to it.
    activation_traffic: Annotated[float, Factor("activation traffic", usual=(0.5, 0.5), wide=(0.01, 0.5))] = 0.0
    routing_skew: Annotated[float, Factor("expert routing skew", usual=(1, 1), wide=(0.1, 2), needs="experts")] = 0.0
    # An expert's matrices are small and its tokens few, so grouped GEMMs reach only a share of what dense ones do.
    expert_efficiency: Annotated[
        float, Factor("experts' relative bandwidth", usual=(0.8, 0.25), wide=(0.99, 0.01), needs="experts")
    ] = 1.0
    expert_mfu: Annotated[
        float, Factor("experts' relative MFU", usual=(0.7, 0.3), wide=(0.99, 0.01), needs="experts")
    ] = 1.0
    prefill_balance: Annotated[
        float, Factor("prefill balance across ranks", usual=(0.5, 1.5), kind="fraction", needs="attention_dp")
    ] = 0.0
    layer_launch_s: Annotated[
        float, Factor("per-layer launch time (eager prefill)", "µs", usual=(400e-6, 0.6), wide=(5e-5, 2))
    ] = 0.0
    # Only a live server shows it apart from the per-request overhead, and only where prefill has steps of its own.
    prefill_step_overhead_s: Annotated[float, Factor("per-prefill-step overhead", "ms")] = 0.0
    wait_steps: Annotated[float, Factor("scheduling delay in steps", usual=(0.5, 0.6), wide=(0.2, 1.5))] = 0.0
    draft_overhead_s: Annotated[
        float, Factor("per-draft-pass overhead", "µs", usual=(300e-6, 0.8), wide=(1e-4, 2), needs="draft")
    ] = 0.0
    # 0 where it was not fitted, which stands for the usual rate.
    acceptance_rate: Annotated[
        float, Factor("draft acceptance rate", usual=(USUAL_ACCEPTANCE_RATE, 0.6), kind="fraction", needs="draft")
    ] = 0.0
    attention_mfu: float = 0.0  # of prefill attention, where kernels were timed. 0: the same as `mfu`.


# A field with no `Factor` is an input of a prediction only: it is neither fitted nor stored.
_HINTS = get_type_hints(Factors, include_extras=True)
FACTORS: dict[str, Factor] = {name: it.__metadata__[0] for name, it in _HINTS.items() if hasattr(it, "__metadata__")}
EFFICIENCIES = tuple(name for name, factor in FACTORS.items() if factor.kind == "efficiency")
ROOFLINE = Factors(bandwidth_efficiency=1, kv_efficiency=1, mfu=1)
DEFAULTS: dict[str, float] = {name: getattr(ROOFLINE, name) for name in FACTORS}


def features(*, tp: int, experts: object, draft: object = None, attention_dp: object = 1) -> set[Feature]:
    """List what a deployment has that some factors need."""
    has: dict[Feature, object] = {"tp": tp > 1, "experts": experts, "draft": draft, "attention_dp": attention_dp != 1}
    return {feature for feature, present in has.items() if present}


if TYPE_CHECKING:

    class _Estimates(Struct, frozen=True, kw_only=True):
        def __getattr__(self, name: str) -> Estimate: ...

else:
    _REQUIRED = [one.name for one in structs.fields(Factors) if one.required]
    _Estimates = defstruct(
        "_Estimates",
        [(name, Estimate) if name in _REQUIRED else (name, Estimate, exact(DEFAULTS[name])) for name in FACTORS],
        frozen=True,
        kw_only=True,
    )


class EngineFactors(_Estimates, frozen=True, kw_only=True):
    """An estimate of each factor. Efficiencies are slopes: fractions of peak once the overheads are split out."""

    # The simple ratios, work / time / peak, that people quote.
    plain_mbu: float | None = None
    plain_mfu: float | None = None
    # Parameter sets drawn from the fit, by name. They carry its correlations into a prediction's interval.
    draws: dict[str, list[float]] = field(default_factory=dict)


class FittedValue(Struct, frozen=True, kw_only=True):
    """One metric of one row of a fitted table: `ttft_ms`, `tpot_ms` or `output_tok_s`."""

    line: int
    case: str
    metric: str
    predicted: Estimate  # the interval is for a new measurement, so it includes the scatter about the model
    measured: float | None = None
    fitted: bool = False  # whether the fit saw the measurement


class SeriesFit(Struct, frozen=True, kw_only=True):
    """The factors of one series of a fitted table."""

    series: str
    gpu: str
    model: str
    dtype: str
    kv_dtype: str
    tp: int
    engine: str | None
    measured_rows: int
    factors: EngineFactors
    undetermined: list[str] = []  # the factors that the rows left at about their prior. Older records list none.
    replicas: int = 1
    shape: dict[str, str | int | bool] = {}  # the model's, so that the record stands without its config.json
    # Engine limits that the table gave. `kv_tokens` is fitted where rows ran into it.
    max_batch: int | None = None
    kv_tokens: int | None = None
    chunked_prefill: bool | None = None
    cached_share: float | None = None  # the mean of its measured rows, where they had prefix-cache hits
    settings: dict[str, str | int | float | bool] = {}  # the other fields of its deployment
    values: list[FittedValue] = []

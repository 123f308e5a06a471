"""What `predict`, `plan` and `check` share: reading the question, and naming the deployment in the answer."""

from collections.abc import Iterable

from msgspec import convert

from roofcal.calibration.decide.layouts import LayoutSizes
from roofcal.calibration.factors.choice import FactorSource
from roofcal.calibration.factors.recorded import calibrations, recorded_gpu
from roofcal.calibration.model.speculation import DRAFT_FIELDS
from roofcal.calibration.specs.deployment import Deployment
from roofcal.calibration.specs.facts import Facts
from roofcal.harness.flags.answer import Question
from roofcal.harness.resolve import declared_facts
from roofcal.results.errors import InputError
from roofcal.results.labels import hardware_label
from roofcal.results.schema.findings import Notice
from roofcal.results.store.archive import open_record

DEFAULT_PROMPT_TOKENS = 1000
DEFAULT_OUTPUT_TOKENS = 250
_NOT_IN_FIRST_ORDER: tuple[str, ...] = (
    *("ep", "attention_dp", "gpu_memory_utilization"),
    *("routing", "prefix_caching", "chunked_prefill", "max_step_tokens"),
)


class Setup(LayoutSizes, frozen=True):
    """A deployment by name, as the JSON shows it."""

    gpu: str
    model: str
    dtype: str
    kv_dtype: str
    tp: int
    replicas: int
    engine: str | None

    @property
    def hardware(self) -> str:
        return hardware_label(self.gpu, self.sizes)


def setup_of(deployment: Deployment) -> Setup:
    facts = Facts.of(deployment)
    return convert({name: facts.shown(name) for name in Setup.__struct_fields__}, Setup)


def ignored(question: Question, cause: str, names: Iterable[str]) -> list[Notice]:
    """Warn of those among these flags that were given. `cause` is the start of the sentence that lists them."""
    given = [flag for name in names if (flag := question.first_given([name]))]
    return [Notice("flag_ignored", f"{cause} {', '.join(given)}.")] if given else []


def unused_flags(question: Question) -> list[Notice]:
    """Name the flags that were given and cannot change a prediction."""
    if question.first_order:
        return ignored(question, "The first-order model ignores", _NOT_IN_FIRST_ORDER)
    return ignored(question, "--kv-tokens overrides", ["gpu_memory_utilization"]) if question.kv_tokens else []


def read_question(question: Question) -> tuple[Facts, FactorSource]:
    """Read what the flags say of the deployment, and where its factors come from."""
    if question.first_order and (flag := question.first_given(["cached_share", "prefix_tokens", *DRAFT_FIELDS])):
        raise InputError(f"the first-order model has no cache hits or speculation. Leave out --first-order or {flag}.")
    if question.first_order and question.prefill_workers:
        raise InputError("the first-order model has no separate pools. Leave out --first-order or --prefill-workers.")
    shares = {"bandwidth_efficiency": question.bandwidth_efficiency, "mfu": question.mfu}
    overrides = {name: share for name, share in shares.items() if share is not None}
    if question.calibration is None:
        if question.series is not None:
            raise InputError("--series picks one series of a fit. Name the fit's record with --calibration.")
        return declared_facts(question), FactorSource(overrides, question.first_order)
    record = open_record(question.calibration, question.archive, factors=("engine", "kernel")).record
    calibrated = calibrations(record, question.series)
    # The record's own GPU may be in no table.
    names = {str(entry.on["gpu"]).lower(): entry.on["gpu"] for entry in calibrated}
    own = names.get(question.gpu.lower()) if question.gpu else None
    asked = declared_facts(question, Facts.declared(gpu=own and recorded_gpu(record, own)))
    return asked, FactorSource(overrides, question.first_order, record, tuple(calibrated))

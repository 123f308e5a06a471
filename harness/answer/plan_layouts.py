"""From the flags of `roofcal plan` to the layouts that it searches, and a list of what it leaves out."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import product

from msgspec import structs

from roofcal.calibration.decide.fleet import Layout
from roofcal.calibration.decide.layouts import worker_sizes
from roofcal.calibration.decide.traffic import Traffic
from roofcal.calibration.factors.choice import FactorSource
from roofcal.calibration.factors.recorded import from_record, with_settings
from roofcal.calibration.model.limits import fits_a_step
from roofcal.calibration.model.memory import check_layout, splits
from roofcal.calibration.model.scenario import Scenario
from roofcal.calibration.specs.deployment import Deployment
from roofcal.calibration.specs.dtypes import bytes_per_weight, supports
from roofcal.calibration.specs.engines import engine_of
from roofcal.calibration.specs.facts import CHECKPOINT, UNKNOWN, Facts, flag_of
from roofcal.calibration.specs.pools import DECODE_SIZES, PREFILL_SIZES, SIZES, WORKERS
from roofcal.harness.answer.prices import Offer
from roofcal.harness.answer.question import read_question
from roofcal.harness.flags.answer import PlanOptions
from roofcal.results.errors import InputError

_POOL_FLAGS = (*WORKERS, *PREFILL_SIZES, *DECODE_SIZES)


@dataclass(frozen=True)
class SearchSpace:
    """What a plan may choose among. `asked` holds what all its layouts have in common."""

    options: PlanOptions
    asked: Facts
    source: FactorSource
    offered: list[Offer]

    @classmethod
    def read(cls, options: PlanOptions, offered: list[Offer]) -> "SearchSpace":
        if options.pools is False and (flag := options.first_given(_POOL_FLAGS)):
            raise InputError(f"{flag} describes separate pools, which --no-pools rules out. Leave one out.")
        if bool(options.prefill_workers) != bool(options.decode_workers):
            raise InputError(
                "--prefill-workers and --decode-workers fix the pools' ratio together. Give both, or neither."
            )
        asked, source = read_question(options.changed(**dict.fromkeys((*_POOL_FLAGS, "ep", "attention_dp", "pp"))))
        if source.record:
            asked = from_record(asked, source.record, source.calibrated, ["model"])
        space = cls(options, asked, source, offered)
        if space.pools_only and not space.allows_pools:
            raise InputError(f"{engine_of(asked['engine']).title} has no separate pools. Choose another --engine.")
        return space

    @property
    def pools_only(self) -> bool:
        return bool(self.options.pools or self.options.first_given(_POOL_FLAGS))

    @property
    def allows_pools(self) -> bool:
        return self.options.pools is not False and self.asked["engine"] != "llamacpp"

    @property
    def workers(self) -> tuple[int, int] | None:
        prefill, decode = self.options.prefill_workers, self.options.decode_workers
        return (prefill, decode) if prefill and decode else None

    def checkpoint(self, deployment: Deployment) -> Deployment:
        """The deployment in the precisions that the checkpoint gives it. One that is not known is taken as given."""
        facts = self.asked.without("kv_dtype") | Facts.declared(gpu=deployment.gpu)
        return facts.deployment(dtype=deployment.dtype if facts[CHECKPOINT] == UNKNOWN else None)

    def layouts(self, traffic: Traffic, pool: str = "") -> list[Layout]:
        """Every layout of one worker, by GPU and precisions. `pool` is the prefix of a pool's own flags."""
        found, lengths = [], (traffic.mean_prompt, traffic.mean_output)
        hits = traffic.best_cached_share, traffic.common_tokens
        for offer in self.offered:
            for deployment in self._deployments(self.asked | Facts.declared(gpu=offer.gpu), pool):
                deployment = _with_room_for(deployment, int(traffic.prompt_tokens.max()))
                scenario = Scenario(deployment, self.source.choose(deployment).factors, *lengths, False, *hits)
                found.append(Layout(scenario, offer.price))
        return found

    def _deployments(self, on_gpu: Facts, pool: str) -> Iterator[Deployment]:
        fixed = self._fixed(pool)

        def name(field: str) -> str:
            return flag_of(pool + field if field in SIZES and getattr(self.options, pool + field) else field)

        for dtype in self._dtypes(on_gpu):
            base = on_gpu.deployment(dtype=dtype)
            for kv_dtype, sizes in product(self._kv_dtypes(base), worker_sizes(base, fixed)):
                facts = on_gpu | Facts.declared(dtype=dtype, kv_dtype=kv_dtype, **sizes)
                deployment = with_settings(facts, self.source.calibrated).deployment()
                # The user's own size is refused, where one of ours is ruled out.
                if "tp" in fixed or splits(deployment.model, deployment.attention_tp):
                    check_layout(deployment, name)
                yield deployment

    def _fixed(self, pool: str) -> dict[str, Sequence[int]]:
        options, fixed = self.options, dict[str, Sequence[int]]()
        if options.tp_sizes:
            fixed["tp"] = list(dict.fromkeys(options.tp_sizes))
        for prefix in ("", pool):
            fixed |= {size: [value] for size in SIZES if (value := getattr(options, prefix + size))}
        return fixed | ({"pp": [options.pp]} if options.pp else {})

    def _dtypes(self, facts: Facts) -> list[str]:
        """By default the checkpoint's own precision, and fp8. Four bits cost accuracy, so they are the user's call."""
        if self.options.dtypes:
            return list(dict.fromkeys(self.options.dtypes))
        own = (facts.without(CHECKPOINT) if facts[CHECKPOINT] == "fp32" else facts).deployment().dtype
        return [own, "fp8"] if bytes_per_weight(own) > 1 else [own]

    def _kv_dtypes(self, base: Deployment) -> list[str]:
        can_narrow = supports(base.gpu, "fp8") and "kv_dtype" in engine_of(base.engine).command.flags
        searched = "kv_dtype" not in self.options.typed and can_narrow and bytes_per_weight(base.kv_dtype) > 1
        return [base.kv_dtype, "fp8"] if searched else [base.kv_dtype]

    def left_out(self, layouts: Sequence[Layout]) -> Iterator[str]:
        """Name what might be cheaper still, and the flag that tries it."""
        options, tried = self.options, [layout.deployment for layout in layouts]
        if not options.dtypes and min(bytes_per_weight(one.dtype) for one in tried) >= 1:
            yield "4-bit weights (--dtype)"
        if not options.tp_sizes:
            yield f"TP above {max(one.tp for one in tried)} (--tp)"
        if not options.pp:
            most = max(one.pp for one in tried)
            yield "pipeline stages (--pp)" if most == 1 else f"over {most} pipeline stages (--pp)"
        if tried[0].model.experts and not (options.ep and options.attention_dp):
            yield "EP or DP attention over part of a replica (--ep, --attention-dp)"
        if not options.draft_method:
            yield "speculative decoding (--draft-method)"
        if options.pools is False:
            yield "separate pools (--pools)"
        if not (options.max_batch and options.max_step_tokens):
            yield "other batch limits (--max-batch, --max-step-tokens)"
        if not options.engine:
            yield "other engines (--engine)"


def _with_room_for(deployment: Deployment, longest_prompt: int) -> Deployment:
    """Without chunked prefill, an engine refuses a prompt that outgrows a step. Turn that on, or widen the step."""
    if fits_a_step(deployment, longest_prompt):
        return deployment
    if deployment.chunked_prefill is None:
        return structs.replace(deployment, chunked_prefill=True)
    step_tokens = deployment.max_step_tokens or longest_prompt * deployment.attention_dp
    return structs.replace(deployment, max_step_tokens=step_tokens)

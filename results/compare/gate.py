"""Judge the figures that `--gate` names, each against its own limit."""

import math
from collections.abc import Sequence

from roofcal.results.compare.names import Limits
from roofcal.results.compare.ratios import Compared
from roofcal.results.labels import check_text, metric_label
from roofcal.results.metrics.slo import samples_needed
from roofcal.results.schema.comparison import Check, Gate, GateStatus

# Shared among the named figures. It is two-sided, and only a change for the worse fails, by either of two tests.
GATE_MISS = 0.05

_Z = 1.96 + 0.84  # to be significant at 95% in four runs out of five
_LEAST_DISTANCE = 0.02


def checks(figures: Sequence[Compared], limits: Limits) -> list[Check]:
    named = [one for one in figures if one.old.metric in limits and one.old.valid and one.new.valid]
    return [_check(one, limits[one.old.metric], GATE_MISS / len(named)) for one in named]


def _check(figure: Compared, limit: float, miss: float) -> Check:
    """A figure fails if it is over its limit and the change is significant. To pass, twice the limit is ruled out."""
    old, ratio = figure.old, figure.ratio
    sign = -1 if old.higher_is_better else 1

    def worse_log(share: float) -> float:
        return sign * math.log(max(1 + sign * share, 1e-9))

    worse, interval = sign * math.log(ratio.value), ratio.interval(0.05)
    requests = min(old.requests, figure.new.requests) * figure.repeats
    # Below this count, the run may well have met no request from beyond the percentile.
    fewest = samples_needed(old.percentile) if old.percentile and not old.metric.startswith("itl") and requests else 0
    status: GateStatus = "inconclusive"
    if worse > worse_log(limit):
        distance = worse
        status = "failed" if figure.is_significant(miss, math.exp(worse_log(limit))) else status
    else:
        distance = worse_log(2 * limit) - worse
        if interval and max(sign * math.log(end) for end in interval) <= worse_log(2 * limit) and requests >= fewest:
            status = "passed"
    times = None
    if status == "inconclusive" and ratio.error is not None:
        times = max((_Z * ratio.error / max(distance, _LEAST_DISTANCE)) ** 2, fewest / (requests or 1), 1.5)
    elif status == "inconclusive" and requests < fewest:
        times = fewest / requests
    return Check(
        case=old.case,
        metric=old.metric,
        limit=limit,
        worse_by=sign * (ratio.value - 1),
        status=status,
        requests=requests or None,
        needed_requests=_round_up(times * requests) if times and requests else None,
        needed_runs=math.ceil(times * figure.repeats) if times else None,
    )


def _round_up(count: float) -> int:
    """Round up to two significant digits."""
    unit = 10 ** max(math.floor(math.log10(count)) - 1, 0)
    return int(math.ceil(count / unit) * unit)


def judge(found: list[Check], figures: Sequence[Compared], limits: Limits, valid: bool, obstacle: str | None) -> Gate:
    """Give the gate's result. A figure that could not be compared never passes."""
    if failed := [check for check in found if check.status == "failed"]:
        return Gate("failed", " ".join(map(check_text, failed[:3])), found)
    if not valid:
        return Gate(
            "failed", "A record is invalid or interrupted. Fix what its warnings name, and run it again.", found
        )
    if obstacle:
        return Gate("not comparable", obstacle, found)
    cases = {one.old.case for one in figures if one.old.run}
    for metric in limits:
        checked = [check for check in found if check.metric == metric]
        has_runs = any(one.old.run for one in figures if one.old.metric == metric)
        lacking = sorted(cases - {check.case for check in checked}) if has_runs else []
        if lacking or not checked:
            where = f" at {lacking[0]}" if lacking else ""
            reason = f"{metric_label(metric)} is missing or invalid on one side{where}. See the records' warnings."
            return Gate("not comparable", reason, found)
    if unsure := sum(check.status == "inconclusive" for check in found):
        reason = f"No regression is significant, but there are too few samples to judge {unsure} of {len(found)}."
        return Gate("inconclusive", reason, found)
    return Gate("passed", "Every named figure is within its limit.", found)

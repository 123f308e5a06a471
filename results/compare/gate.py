"""Judge the figures that `--gate` names, each against its own limit."""

import math
from collections.abc import Sequence

from roofcal.results.compare.names import Limits
from roofcal.results.compare.ratios import Ratio
from roofcal.results.labels import check_text, metric_label
from roofcal.results.metrics.slo import samples_needed
from roofcal.results.schema.comparison import Check, Gate, GateStatus

# Shared among the named figures. It is two-sided, and only a change for the worse fails, by either of two tests.
GATE_MISS = 0.05

_Z = 1.96 + 0.84  # to be significant at 95% in four runs out of five
_LEAST_DISTANCE = 0.02


def checks(figures: Sequence[Ratio], limits: Limits) -> list[Check]:
    named = [one for one in figures if one.old.metric in limits and one.old.valid and one.new.valid]
    return [_check(one, limits[one.old.metric], GATE_MISS / len(named)) for one in named]


def _check(ratio: Ratio, limit: float, miss: float) -> Check:
    """Fail a figure whose change is over its limit and significant. Pass one for which twice the limit is ruled out."""
    old, repeats = ratio.old, min(ratio.repeats)
    sign = -1 if old.higher_is_better else 1

    def worse_log(share: float) -> float:
        return sign * math.log(max(1 + sign * share, 1e-9))

    worse, interval = sign * math.log(ratio.value), ratio.interval(0.05)
    requests = min(old.requests, ratio.new.requests) * repeats
    # Below this count, the run may well have met no request from beyond the percentile.
    fewest = samples_needed(old.percentile) if old.percentile and not old.metric.startswith("itl") and requests else 0
    status: GateStatus = "inconclusive"
    if worse > worse_log(limit):
        distance = worse
        status = "failed" if ratio.is_significant(miss, math.exp(worse_log(limit))) else status
    else:
        distance = worse_log(2 * limit) - worse
        if interval and max(sign * math.log(end) for end in interval) <= worse_log(2 * limit) and requests >= fewest:
            status = "passed"
    growth = None  # of the sample, for the check to be conclusive
    if status == "inconclusive" and ratio.error is not None:
        growth = max((_Z * ratio.error / max(distance, _LEAST_DISTANCE)) ** 2, fewest / (requests or 1), 1.5)
    elif status == "inconclusive" and requests < fewest:
        growth = fewest / requests
    return Check(
        case=old.case,
        metric=old.metric,
        limit=limit,
        worse_by=sign * (ratio.value - 1),
        status=status,
        requests=requests or None,
        needed_requests=_round_up(growth * requests) if growth and requests else None,
        needed_runs=math.ceil(growth * repeats) if growth else None,
    )


def _round_up(count: float) -> int:
    """Round up to two significant digits."""
    unit = 10 ** max(math.floor(math.log10(count)) - 1, 0)
    return int(math.ceil(count / unit) * unit)


def judge(found: list[Check], figures: Sequence[Ratio], limits: Limits, valid: bool, obstacle: str | None) -> Gate:
    """Give the gate's result. A figure that could not be compared never passes."""
    if failed := [check for check in found if check.status == "failed"]:
        return Gate("failed", " ".join(map(check_text, failed[:3])), found)
    if not valid:
        reason = "A record is invalid or interrupted. Fix what its warnings name, and run it again."
        return Gate("failed", reason, found)
    if obstacle:
        return Gate("not comparable", obstacle, found)
    cases = {one.old.case for one in figures if one.old.run}
    for metric in limits:
        checked = [check for check in found if check.metric == metric]
        has_runs = any(one.old.run for one in figures if one.old.metric == metric)
        lacking = sorted(cases - {check.case for check in checked}) if has_runs else []
        if lacking or not checked:
            where = f" at {lacking[0]}" if lacking else ""
            reason = f"{metric_label(metric)} is missing or invalid in a record{where}. See the records' warnings."
            return Gate("not comparable", reason, found)
    if unsure := sum(check.status == "inconclusive" for check in found):
        reason = f"No regression is significant, but there are too few samples to judge {unsure} of {len(found)}."
        return Gate("inconclusive", reason, found)
    return Gate("passed", "Every named figure is within its limit.", found)

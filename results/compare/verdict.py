"""Compare a candidate with a baseline, each one record or several repeats, and give one verdict."""

import math
from collections import Counter
from collections.abc import Collection, Iterator, Sequence

from msgspec.structs import replace

from roofcal.results.compare.differences import differing, unlike_repeats
from roofcal.results.compare.gate import checks, judge
from roofcal.results.compare.measures import Key, Measure, had_busy_host, is_backlogged, is_sound, measures
from roofcal.results.compare.names import RUN_FIGURES, Limits
from roofcal.results.compare.ratios import Ratio, ratio
from roofcal.results.labels import condition_value, metric_label
from roofcal.results.schema.comparison import Change, Comparison, Difference, Figure, Verdict
from roofcal.results.schema.conditions import Scalar
from roofcal.results.schema.findings import Notice
from roofcal.results.schema.record import Record
from roofcal.results.store.archive import Stored

DEFAULT_TOLERANCE = 0.05
FALSE_ALARMS = 0.02  # shared among the means that decide
PERCENTILE_FALSE_ALARMS = 0.005  # likewise; lower, since their noise has heavier tails than its estimate assumes
_PERCENTILE_SLACK = 4  # times the tolerance: how far noise may move a percentile under a verdict of `same`


def compare(
    baseline: Sequence[Stored],
    candidate: Sequence[Stored],
    *,
    tolerance: float = DEFAULT_TOLERANCE,
    ignore: Collection[str] = (),
    gate: Limits | None = None,
) -> Comparison:
    """Judge the candidate. Changes under `tolerance` do not count; conditions in `ignore` do not block a verdict."""
    old, new = ([measures(stored, gate or ()) for stored in side] for side in (baseline, candidate))
    keys = [key for key in old[0] if all(key in found for found in (*old, *new))]
    pairs = [[_valid_repeats([found[key] for found in side]) for side in (old, new)] for key in keys]
    records = [stored.record for stored in (*baseline, *candidate)]
    same_tool = len({_tool(record) for record in records}) == 1
    ratios = [one for pair in pairs if (one := ratio(*pair))]
    figures = list(_figures(ratios, tolerance, same_tool))
    runs = [(a[-1].run, b[-1].run) for a, b in pairs if a[-1].run and b[-1].run]
    differences = differing(records[0], records[-1], runs, ignore)
    warnings = [*_record_warnings(records), *_unmatched(old[0], new[0], keys)]
    if not same_tool:
        message = "The tools measure throughput over different windows, so the verdict uses only latencies."
        warnings.append(Notice("other_tool", message))
    obstacle = _obstacle(differences, figures, records)
    for name, repeats in (("baseline", records[: len(baseline)]), ("candidate", records[len(baseline) :])):
        if not obstacle and (key := unlike_repeats(repeats, ignore)):
            obstacle = f"The {name}'s repeats differ in {key}. Compare them one by one, or add --ignore {key}."
    valid = all(record.status == "complete" and is_sound(record) for record in records)
    checked = checks(ratios, gate) if gate and not obstacle else []
    failed = {(check.case, check.metric) for check in checked if check.status == "failed"}
    figures = [replace(row, change="slower") if (row.case, row.metric) in failed else row for row in figures]
    percentiles = {one.old.metric for one in ratios if one.old.percentile}
    verdict, reason = _verdict(figures, percentiles, tolerance, valid, obstacle)
    return Comparison(
        baseline=[stored.record.id for stored in baseline],
        candidate=[stored.record.id for stored in candidate],
        differences=differences,
        figures=[replace(figure, change=None) for figure in figures] if obstacle else figures,
        verdict=verdict,
        reason=reason,
        tolerance=tolerance,
        valid=valid,
        simulated=any(record.simulated for record in records),
        warnings=warnings,
        gate=judge(checked, ratios, gate, valid, obstacle) if gate else None,
    )


def _valid_repeats(repeats: list[Measure]) -> list[Measure]:
    """Drop the invalid repeats, unless there are no others."""
    return [measure for measure in repeats if measure.valid] or repeats


def _tool(record: Record) -> Scalar | None:
    return condition_value(record, "source.tool") or "roofcal"


def _decides(old: Measure, new: Measure, same_tool: bool) -> bool:
    """Say whether a figure counts towards the verdict."""
    if not (old.decides and new.decides and old.valid and new.valid):
        return False
    if old.run is None or new.run is None:
        return True
    backlogged = is_backlogged(old.run) or is_backlogged(new.run)
    if old.metric in RUN_FIGURES and old.metric != "goodput_req_s":
        # The throughput of a server that keeps up is only the offered rate.
        return same_tool and (backlogged or old.run.concurrency is not None)
    if is_backlogged(old.run) and is_backlogged(new.run) and old.metric.startswith(("ttft", "e2e")):
        return math.isclose(old.run.requests.ok, new.run.requests.ok, rel_tol=0.02)
    return True


def _figures(ratios: list[Ratio], tolerance: float, same_tool: bool) -> Iterator[Figure]:
    deciding = Counter(one.old.percentile is None for one in ratios if _decides(one.old, one.new, same_tool))
    for one in ratios:
        is_mean = one.old.percentile is None
        miss = (FALSE_ALARMS if is_mean else PERCENTILE_FALSE_ALARMS) / (deciding[is_mean] or 1)
        low, high = one.interval(0.05) or (None, None)
        yield Figure(
            case=one.old.case,
            metric=one.old.metric,
            baseline=one.baseline,
            candidate=one.candidate,
            ratio=one.value,
            low=low,
            high=high,
            higher_is_better=one.old.higher_is_better,
            change=_change(one, tolerance, miss) if _decides(one.old, one.new, same_tool) else None,
        )


def _change(figure: Ratio, tolerance: float, miss: float) -> Change:
    """Classify a change. It must be large and significant; `same` needs twice the tolerance ruled out."""
    if _is_small(figure.value, tolerance):
        ends = figure.interval(0.05)
        return "same" if ends and max(ends[1], 1 / ends[0]) <= 1 + 2 * tolerance else "inconclusive"
    if not figure.is_significant(miss, 1 + tolerance):
        return "inconclusive"
    return "faster" if (figure.value > 1) == figure.old.higher_is_better else "slower"


def _moved(figure: Figure) -> str:
    size = f"{abs(figure.ratio - 1):.1%} {'higher' if figure.ratio > 1 else 'lower'}"
    size = f"{figure.ratio:.1f} times as high" if figure.ratio >= 2 else size
    return f"{metric_label(figure.metric)} is {size} ({figure.case})"


def _verdict(
    figures: list[Figure], percentiles: Collection[str], tolerance: float, valid: bool, obstacle: str | None
) -> tuple[Verdict, str]:
    """Sum up the figures. No verdict is `same` or `faster` while one of them may be much worse."""
    if obstacle:
        return "not comparable", obstacle

    def having(change: Change) -> list[Figure]:
        return sorted((f for f in figures if f.change == change), key=lambda f: -abs(math.log(f.ratio)))

    deciding = sum(figure.change is not None for figure in figures)
    noisy = [f for f in having("inconclusive") if not _is_small(f.ratio, tolerance)]
    large = [f for f in noisy if f.metric not in percentiles or not _is_small(f.ratio, _PERCENTILE_SLACK * tolerance)]
    worse = [f for f in large if (f.ratio < 1) == f.higher_is_better]
    orders: tuple[tuple[Change, Change], ...] = (("slower", "faster"), ("faster", "slower"))
    for verdict, opposite in orders:
        if (changed := having(verdict)) and (verdict == "slower" or not worse):
            others = f", and {len(having(opposite))} {opposite}" if having(opposite) else ""
            count = f"{len(changed)} {'is' if len(changed) == 1 else 'are'}"
            return verdict, f"{_moved(changed[0])}. Of {deciding} figures, {count} {verdict}{others}."
    if not deciding or not valid:
        cause = "No figure can be judged" if valid else "A record is invalid or interrupted"
        return "inconclusive", f"{cause}. Fix what the warnings name, and run it again."
    remedy = "Give repeats as A,B,C, or run a load for longer and with one --seed."
    if large:
        gain = f"{_moved(having('faster')[0])}, but " if having("faster") else ""
        loss = f"{_moved((worse or large)[0])}, and there are too few samples to tell that from noise"
        return "inconclusive", f"{gain}{loss}. {remedy}"
    # TTFT alone is often too noisy to rule anything out. It passes if it barely moved, and its case has a `same`.
    settled = {figure.case for figure in having("same")}
    if unsure := sum(figure.case not in settled for figure in having("inconclusive")):
        noise = f"{unsure} of {deciding} figures are too noisy to rule one out"
        return "inconclusive", f"No change is significant, but {noise}. {remedy}"
    sure = len(having("same"))
    ruled_out = f"a change of {2 * tolerance:.0%} is ruled out" + f" in {sure} of {deciding}" * (sure < deciding)
    aside = f" {_moved(noisy[0])}, which is within its noise." if noisy else ""
    steady = f"No {'mean' if noisy else 'judged figure'} moved by over {tolerance * 100:g}%"
    return "same", f"{steady}, and {ruled_out}.{aside}"


def _is_small(factor: float, tolerance: float) -> bool:
    return max(factor, 1 / factor) <= 1 + tolerance


def _obstacle(differences: list[Difference], figures: list[Figure], records: list[Record]) -> str | None:
    """Say why the records are not comparable, or return None."""
    if blocking := [difference.key for difference in differences if difference.blocks]:
        return f"The runs differ in {', '.join(blocking)}. To compare them anyway, add --ignore {','.join(blocking)}."
    if not figures:
        kinds = " and ".join(dict.fromkeys(record.kind for record in records))
        return f"The {kinds} records share no load, case or series. Repeat one of them with `roofcal rerun`."
    return None


def _record_warnings(records: list[Record]) -> Iterator[Notice]:
    for record in {record.id: record for record in records}.values():
        notices = [*record.warnings, *(notice for run in record.runs for notice in run.warnings)]
        if record.status != "complete":
            yield Notice("interrupted", f"{record.id} was interrupted, and may lack cases.", True)
        if had_busy_host(record) and len(records) < 4:
            yield Notice("noisy_host", f"{record.id} shared its CPU with other work. Run it again, or give repeats.")
        if not record.valid:
            cause = next((notice.message for notice in notices if notice.invalidates), "")
            yield Notice("invalid_record", f"Invalid figures of {record.id} are ignored. {cause}".strip(), True)
    wanted = ("model", "load", "prompt_tokens") if all(record.kind == "import" for record in records) else ("model",)
    stating = [record for record in records if not record.fits]  # a table's rows each have their own
    if unknown := [key for key in wanted if any(condition_value(record, key) is None for record in stating)]:
        yield Notice("unknown_conditions", f"A record lacks its {', '.join(unknown)}, so the workloads may differ.")
    if len({record.id for record in records}) < len(records):
        yield Notice("same_record", "One record is both baseline and candidate, so it is compared with itself.")


def _unmatched(old: Collection[Key], new: Collection[Key], shared: Collection[Key]) -> Iterator[Notice]:
    matched = {case for case, _ in shared}
    for name, found in (("baseline", old), ("candidate", new)):
        if cases := [case for case in dict.fromkeys(case for case, _ in found) if case not in matched]:
            more = f" and {len(cases) - 5} more" if len(cases) > 5 else ""
            yield Notice("unmatched", f"Only the {name} has: {'; '.join(cases[:5])}{more}.")

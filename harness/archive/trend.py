"""`roofcal results trend`: from names and filters to a history of figures."""

from collections.abc import Callable

from roofcal.harness.archive.select import read_selected, save
from roofcal.harness.flags.archive import TrendOptions
from roofcal.results.compare.trend import trend
from roofcal.results.errors import InputError
from roofcal.results.labels import metric_label
from roofcal.results.schema.trend import Trend


def run_trend(options: TrendOptions, warn: Callable[[str], None]) -> Trend:
    """Follow the figures, and write their page if one was asked for. `warn` gets a line for each record left out."""
    records, problems = read_selected(options, options.records)
    for problem in problems:
        warn(f"left out: {problem}")
    if not records:
        raise InputError(f"no records to chart in {options.archive}. See `roofcal results list`.")
    found = trend(records, options.metric, options.tolerance)
    charted = {metric for point in found.points for metric in point.values}
    if missing := [metric_label(metric) for metric in options.metric if metric not in charted]:
        raise InputError(f"none of the {len(records)} records has {missing[0]}. Check --metric and the filters.")
    if without := len(records) - len({point.record for point in found.points}):
        warn(f"{without} of {len(records)} records have none of these figures.")
    if options.out:
        from roofcal.results.report.trend_page import trend_report

        save(options.out, trend_report(found).encode(errors="replace"))
    return found

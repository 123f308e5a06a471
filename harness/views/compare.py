"""A comparison in the terminal."""

from collections.abc import Sequence

from roofcal.harness.terminal import heading, say, show_warnings, table
from roofcal.results.labels import check_text, condition_text, metric_title
from roofcal.results.schema.comparison import Comparison, Difference
from roofcal.results.text import figure

_COLOURS = dict.fromkeys(("faster", "same", "passed"), "bold green") | dict.fromkeys(("slower", "failed"), "bold red")
_LONGEST_VALUE = 200


def _show_differences(differences: Sequence[Difference]) -> None:
    rows = [
        (d.key, *(condition_text(v)[:_LONGEST_VALUE] for v in (d.baseline, d.candidate)), "not comparable" * d.blocks)
        for d in differences
    ]
    if rows:
        table(["", "baseline", "candidate", ""], rows, "llll")
    else:
        say("none")


def show_comparison(comparison: Comparison) -> None:
    say(f"baseline:  {', '.join(comparison.baseline)}")
    say(f"candidate: {', '.join(comparison.candidate)}")
    heading("Conditions that differ")
    _show_differences(comparison.differences)
    if comparison.figures:
        heading("Candidate vs baseline" + " (simulated)" * comparison.simulated)
        rows, last = [], None
        for row in comparison.figures:
            rows.append(
                [
                    row.case * (row.case != last),
                    metric_title(row.metric),
                    figure(row.baseline),
                    figure(row.candidate),
                    f"{row.ratio:.3f}",
                    "" if row.low is None else f"{figure(row.low)} to {figure(row.high)}",
                    comparison.result_text(row),
                ]
            )
            last = row.case
        table(["", "", "baseline", "candidate", "ratio", "95% interval", ""], rows, "llrrrrl")
    say()
    show_warnings(comparison.warnings)
    say(f"verdict: {comparison.verdict}. {comparison.reason}", _COLOURS.get(comparison.verdict, "bold yellow"))
    if gate := comparison.gate:
        say(f"gate: {gate.status}. {gate.reason}", _COLOURS.get(gate.status, "bold yellow"))
        for check in gate.inconclusive:
            say(f"  {check_text(check)}")

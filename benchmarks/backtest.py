"""Score `roofcal fit` on published measurements that it is not shown.

usage: python -m benchmarks.backtest [--quick] [--studies] [--misses] [TABLE.csv]

First the reference scorer runs the real command, with four rows a series and with none. The built-in factors have
seen this data, so they are then fitted again without each model family, and without each source, in turn.
Cells are the median error and the share of rows within 20%.
"""

import argparse
import json
import os
import re
import subprocess
import sys
import time
from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np
from msgspec.structs import replace

from benchmarks.builtin_factors import PUBLISHED, Series, fit_builtins, read_series
from roofcal.calibration.factors.builtin import Builtins, builtins
from roofcal.calibration.table import fit as fitting
from roofcal.calibration.table.observations import METRICS, Floats
from roofcal.harness import terminal

TITLES = ("TTFT", "TPOT", "throughput")
# The most median error and the least share within 20%, in percent.
TARGETS = {
    "": {"ttft_ms": (11.5, 68), "tpot_ms": (3.5, 95), "output_tok_s": (3.5, 95)},
    "--unfitted": {"ttft_ms": (35, 0), "tpot_ms": (9, 0)},
}
MOST_SECONDS = 60


def run_scorer(table: Path) -> bool:
    """True if every target is met."""
    env = os.environ | {"ROOFCAL": str(Path(sys.executable).with_name("roofcal"))}
    rows, met = [], True
    for flag, targets in TARGETS.items():
        start = time.monotonic()
        command = [sys.executable, str(PUBLISHED.parent.parent / "backtest"), *flag.split(), str(table)]
        done = subprocess.run(command, env=env, capture_output=True, text=True)
        if done.returncode:
            sys.exit(done.stderr)
        seconds, scores = time.monotonic() - start, json.loads(done.stdout.splitlines()[-1])
        reached = {name: (score["median_pct"], score["within_20_pct"]) for name, score in scores.items()}
        misses = [
            name for name, (most, least) in targets.items() if reached[name][0] > most or reached[name][1] < least
        ]
        misses += ["time"] * (seconds > MOST_SECONDS)
        met &= not misses
        cells = ["{}% / {}%".format(*reached[name]) for name in TARGETS[""]]
        rows.append(("none" if flag else "four", *cells, f"{seconds:.0f}", ", ".join(misses) or "none"))
    terminal.heading("The reference scorer, with the built-in factors as shipped")
    terminal.table(("rows fitted", *TITLES, "seconds", "targets missed"), rows)
    return met


def family(series: Series) -> str:
    name = re.split(r"[-\d]", series.rows[0].deployment.model.name)[0]
    return "mistral" if name == "mixtral" else name


def outcome(series: Series, table: Builtins, shown: int) -> Floats:
    """Test rows by METRICS by (error, inside its interval), after a fit to the first `shown` rows of role "fit"."""
    measured = [row for row, test in zip(series.rows, series.is_test, strict=True) if not test][:shown]
    tests = [row for row, test in zip(series.rows, series.is_test, strict=True) if test]
    blanks = [replace(row, **dict.fromkeys(METRICS)) for row in tests]
    belief = fitting.builtin_belief(measured or blanks, table)
    if measured:
        belief = fitting.fit_series(measured, belief)
    found = np.full((len(tests), len(METRICS), 2), np.nan)
    for row, estimates, cells in zip(tests, fitting.predict_rows(blanks, belief), found, strict=True):
        for metric, estimate, cell in zip(METRICS, estimates, cells, strict=True):
            value = getattr(row, metric)
            if value and not (metric == "output_tok_s" and row.workload.load == "open"):
                cell[:] = abs(estimate.value / value - 1), estimate.low <= value <= estimate.high
    return found


def _by_metric(outcomes: Sequence[Floats], column: int) -> list[Floats]:
    return [values[~np.isnan(values)] for values in np.concatenate(outcomes)[..., column].T]


def scores(outcomes: Sequence[Floats]) -> list[str]:
    return [f"{np.median(e):.1%} / {np.mean(e <= 0.2):.1%}" if len(e) else "-" for e in _by_metric(outcomes, 0)]


def coverage(outcomes: Sequence[Floats]) -> list[str]:
    return [f"{np.mean(inside):.1%}" if len(inside) else "-" for inside in _by_metric(outcomes, 1)]


def left_out(data: Sequence[Series], group: Callable[[Series], str]) -> list[Builtins]:
    """For each series, built-in factors that have seen nothing of its group."""
    groups = sorted(set(map(group, data)))
    tables = {name: fit_builtins([series for series in data if group(series) != name]) for name in groups}
    return [tables[group(series)] for series in data]


def show(title: str, data: Sequence[Series], tables: Sequence[Builtins], group: Callable[[Series], str] | None) -> None:
    fitted, unfitted = ([outcome(*pair, shown) for pair in zip(data, tables, strict=True)] for shown in (4, 0))
    parts = {"all": range(len(data))}
    for name in sorted(set(map(group, data))) if group else ():
        parts[name] = [place for place, series in enumerate(data) if group(series) == name]
    rows = [
        (name, *scores([fitted[place] for place in places]), *scores([unfitted[place] for place in places]))
        for name, places in parts.items()
    ]
    rows.append(("inside the 95% interval", *coverage(fitted), *coverage(unfitted)))
    terminal.heading(title)
    terminal.table(("", *(f"fitted {title}" for title in TITLES), *(f"unfitted {title}" for title in TITLES)), rows)


def show_few_rows(data: Sequence[Series], tables: Sequence[Builtins]) -> None:
    rows = []
    for shown in (1, 2):
        outcomes = [outcome(*pair, shown) for pair in zip(data, tables, strict=True)]
        rows.append((str(shown), *scores(outcomes), *coverage(outcomes)))
    terminal.heading("Fewer rows, with each family left out")
    terminal.table(("rows fitted", *TITLES, *(f"{title} inside" for title in TITLES)), rows)


def show_misses(data: Sequence[Series]) -> None:
    rows = []
    for series in data:
        errors = _by_metric([outcome(series, builtins(), 4)], 0)
        if any((values > 0.2).any() for values in errors):
            rows.append((series.name, *(f"{(values > 0.2).sum()} of {len(values)}" for values in errors)))
    terminal.heading("Rows that the fit misses by over 20%")
    terminal.table(("series", *TITLES), rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("table", nargs="?", type=Path, default=PUBLISHED)
    parser.add_argument("--quick", action="store_true", help="run the reference scorer only")
    parser.add_argument("--studies", action="store_true", help="also leave out each source's model and engine")
    parser.add_argument("--misses", action="store_true", help="count each series' rows that miss by over 20%%")
    arguments = parser.parse_args()
    met = run_scorer(arguments.table)
    data = read_series(arguments.table)
    if not arguments.quick:
        show("As shipped, by source", data, [builtins()] * len(data), lambda series: series.source)
        without_family = left_out(data, family)
        show("Each model family left out of the built-in factors", data, without_family, family)
        show_few_rows(data, without_family)
        without_source = left_out(data, lambda series: series.source)
        show("Each source left out of the built-in factors", data, without_source, lambda series: series.source)
    if arguments.studies:
        show("Each study left out of the built-in factors", data, left_out(data, lambda series: series.study), None)
    if arguments.misses:
        show_misses(data)
    sys.exit(0 if met else 1)


if __name__ == "__main__":
    main()

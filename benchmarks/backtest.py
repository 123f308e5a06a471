"""Score `roofcal fit` on published measurements that it is not shown.

usage: python -m benchmarks.backtest [scorers] [families] [sources] [few-rows] [misses]

The reference scorers run the real command, with four rows a series and with none. The built-in factors have seen this
data, so they are also fitted again without each model family, and without each source, in turn. Those three parts are
the default. The others fit on one and two rows, and count each series' misses.
Cells are the median error and the share of rows within 20%.
"""

import argparse
import json
import os
import subprocess
import sys
import time
from collections.abc import Callable, Iterable, Sequence
from operator import attrgetter
from pathlib import Path

import numpy as np
from msgspec.structs import replace

from benchmarks.builtin_factors import SHARED, Pool, Series, read_series
from roofcal.calibration.factors.builtin import Builtins, builtins
from roofcal.calibration.table import fit as fitting
from roofcal.calibration.table.observations import METRICS, Floats
from roofcal.harness import terminal

PARTS = ("scorers", "families", "sources", "few-rows", "misses")
TITLES = ("TTFT", "TPOT", "throughput")
COLUMNS = ("ttft_ms", "tpot_ms", "output_tok_s")
# By scorer, the most median error and the least share within 20%, in percent.
TARGETS = {
    "backtest": {"ttft_ms": (11.5, 68), "tpot_ms": (3.5, 95), "output_tok_s": (3.5, 95)},
    "backtest --unfitted": {"ttft_ms": (35, 0), "tpot_ms": (9, 0)},
    "score-today": {"ttft_ms": (12, 68), "tpot_ms": (3, 93)},
    "score-today --unfitted": {"tpot_ms": (14, 65)},
}
MOST_GROUP_TPOT_PCT = 8  # after a fit, in any of score-today's groups


def run_scorers(scorers: Iterable[str]) -> bool:
    """Run reference scorers on the real command. True if every target is met."""
    env = os.environ | {"ROOFCAL": str(Path(sys.executable).with_name("roofcal"))}
    rows, met = [], True
    for scorer in scorers:
        start, (script, *flags) = time.monotonic(), scorer.split()
        done = subprocess.run([sys.executable, SHARED / script, *flags], env=env, capture_output=True, text=True)
        if done.returncode:
            sys.exit(done.stderr)
        seconds, found = f"{time.monotonic() - start:.0f}", json.loads(done.stdout.splitlines()[-1])
        for group, scored in (found if "all" in found else {"all": found}).items():
            targets = TARGETS[scorer] if group == "all" else {} if flags else {"tpot_ms": (MOST_GROUP_TPOT_PCT, 0)}
            reached = {name: (score["median_pct"], score["within_20_pct"]) for name, score in scored.items()}
            misses = [
                name for name, (most, least) in targets.items() if reached[name][0] > most or reached[name][1] < least
            ]
            met &= not misses
            cells = ["{}% / {}%".format(*reached[name]) if name in reached else "-" for name in COLUMNS]
            rows.append((scorer, group, *cells, seconds if group == "all" else "", ", ".join(misses) or "none"))
    terminal.heading("The reference scorers, with the built-in factors as shipped")
    terminal.table(("scorer", "group", *TITLES, "seconds", "targets missed"), rows, "ll")
    return met


def outcome(series: Series, table: Builtins, shown: int) -> Floats:
    """Test rows by METRICS by (error, inside its interval), after a fit to the first `shown` rows of role "fit"."""
    measured = [row for row, test in zip(series.rows, series.is_test, strict=True) if not test][:shown]
    tests = [row for row, test in zip(series.rows, series.is_test, strict=True) if test]
    blanks = [replace(row, **dict.fromkeys(METRICS)) for row in tests]
    found = np.full((len(tests), len(METRICS), 2), np.nan)
    if not tests or (shown and not measured):
        return found
    if measured:
        predicted = fitting.predict_rows(blanks, fitting.fit_series(measured, fitting.builtin_belief(measured, table)))
    else:
        predicted = fitting.predict_unfitted(blanks, table)
    for row, estimates, cells in zip(tests, predicted, found, strict=True):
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


def left_out(data: Sequence[Series], pool: Pool, group: Callable[[Series], str]) -> list[Builtins]:
    """For each series, built-in factors that were fitted to nothing of its group."""
    tables = {
        name: pool.builtins(effects, [series for series in pool.data if group(series) != name])
        for name, effects in pool.without(group).items()
    }
    return [tables[group(series)] for series in data]


def show(title: str, data: Sequence[Series], tables: Sequence[Builtins], group: Callable[[Series], str]) -> None:
    fitted, unfitted = ([outcome(*pair, shown) for pair in zip(data, tables, strict=True)] for shown in (4, 0))
    parts: dict[str, list[int]] = {}
    for name_of in (lambda series: str(series.table.relative_to(series.table.parents[1])), group):
        for place, series in sorted(enumerate(data), key=lambda pair: name_of(pair[1])):
            parts.setdefault(name_of(series), []).append(place)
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
    parser.add_argument("parts", nargs="*", metavar="PART", default=PARTS[:3], help=f"any of {', '.join(PARTS)}")
    parts = parser.parse_args().parts
    if unknown := set(parts) - set(PARTS):
        parser.error(f"no part is named {', '.join(unknown)}")
    met = "scorers" not in parts or run_scorers(TARGETS)
    data = read_series()
    if {"families", "sources", "few-rows"} & set(parts):
        pool = Pool(data)
        without_family = left_out(data, pool, attrgetter("family"))
        if "families" in parts:
            show("Each model family left out of the built-in factors", data, without_family, attrgetter("family"))
        if "sources" in parts:
            without_source = left_out(data, pool, attrgetter("source"))
            show("Each source left out of the built-in factors", data, without_source, attrgetter("source"))
        if "few-rows" in parts:
            show_few_rows(data, without_family)
    if "misses" in parts:
        show_misses(data)
    sys.exit(0 if met else 1)


if __name__ == "__main__":
    main()

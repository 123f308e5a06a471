"""The HTML reports: one file with no script and nothing to fetch, drawn only from what the records hold."""

import base64
import math
import re
import shlex
from collections.abc import Iterable
from dataclasses import replace
from functools import cache
from importlib.resources import files
from itertools import count
from typing import Any

from jinja2 import Environment, FunctionLoader, StrictUndefined
from markupsafe import Markup

from roofcal.results import figures, labels
from roofcal.results.health import Headline, Tone, model_fit
from roofcal.results.report import charts, headline, plot
from roofcal.results.run_tables import run_tables
from roofcal.results.schema.comparison import Comparison
from roofcal.results.schema.conditions import Condition
from roofcal.results.schema.record import Record
from roofcal.results.text import figure, percent, spelled_out
from roofcal.results.watch_figures import watch_factors

# These keep a report under 2 MB, whatever the record holds.
MOST_ROWS = 150
MOST_CHARS = 600


def record_report(record: Record) -> str:
    runs = list(zip(labels.run_labels(record), record.runs, strict=True))
    about = ", ".join(filter(None, (labels.title(record), labels.lengths_label(record))))
    return render(
        "report_record.j2",
        record=record,
        subject=labels.subject(record),
        headline=headline.headline(record),
        fit=model_fit(record),
        tiles=headline.tiles(record),
        notices=headline.notices(record),
        rooflines=drawn(charts.rooflines(record), about),
        agreements=drawn(charts.agreements(record), about),
        load_curves=drawn(charts.load_curves(record), about),
        timelines=drawn(charts.timelines(record), about),
        runs=runs,
        breakdowns=[(title, label, columns) for label, run in runs for title, columns in run_tables(run)],
        factors=_factor_tables(record),
        groups=_condition_groups(record),
        command=shlex.join(record.command),
    )


def comparison_report(comparison: Comparison, baseline: Record, candidate: Record) -> str:
    """Render a comparison. `baseline` and `candidate` each stand for their repeats, if there are any."""
    tones: dict[str, Tone] = {"faster": "good", "same": "good", "passed": "good", "slower": "bad", "failed": "bad"}
    gate = comparison.gate
    status, reason = (gate.status, gate.reason) if gate else (comparison.verdict, comparison.reason)
    reach = max((abs(math.log(row.ratio)) for row in comparison.figures), default=0)
    return render(
        "report_comparison.j2",
        comparison=comparison,
        sides=[
            ("Baseline", comparison.baseline, baseline, _condition_groups(baseline)),
            ("Candidate", comparison.candidate, candidate, _condition_groups(candidate)),
        ],
        headline=Headline(tones.get(status, "warn"), f"Gate {status}" if gate else status.capitalize(), reason),
        reach=max(1.25 * reach, 4 * math.log1p(comparison.tolerance)),
        curves=drawn(charts.overlays(baseline, candidate), f"{labels.title(candidate)}, against {baseline.id}"),
    )


def render(template: str, **values: Any) -> str:
    return _environment().get_template(template).render(chart_ids=count(), **values)


@cache
def _environment() -> Environment:
    folder = files("roofcal.results.report")
    environment = Environment(
        loader=FunctionLoader(lambda name: folder.joinpath(name).read_text(encoding="utf-8")),
        autoescape=True,
        finalize=_bounded,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters |= {
        "figure": figure,
        "percent": percent,
        "log": math.log,
        "svg_url": _svg_url,
        "file_stem": lambda title: "-".join(re.findall(r"[a-z0-9]+", title.lower()))[:60] or "chart",
        "metric": labels.metric_label,
        "unit": labels.metric_unit,
        "condition": labels.condition_text,
    }
    environment.globals |= {"plot": plot, "labels": labels, "figures": figures, "MOST_ROWS": MOST_ROWS}
    return environment


def _bounded(value: object) -> object:
    """Cut a record's text to length, and spell out characters that would hide or reorder it."""
    if not isinstance(value, str) or isinstance(value, Markup):
        return value
    text = spelled_out(value, keep="\t\n")
    return text if len(text) <= MOST_CHARS else text[:MOST_CHARS] + "…"


def _svg_url(svg: str) -> Markup:
    return Markup("data:image/svg+xml;base64," + base64.b64encode(svg.strip().encode(errors="replace")).decode())


def drawn(found: Iterable[plot.Chart], caption: str) -> list[plot.Drawing]:
    """Lay out the charts that have something to show."""
    return [drawing for chart in found if (drawing := plot.draw(replace(chart, caption=caption)))]


def _factor_tables(record: Record) -> dict[str, dict[str, figures.Shown]]:
    engine = figures.series_factors(record.fits[0]) if len(record.fits) == 1 else figures.server_factors(record)
    engine = watch_factors(record.watch) if record.watch else engine
    tables = {"Kernels": figures.kernel_factors(record), "Engine": engine}
    return {stage: rows for stage, rows in tables.items() if rows}


def _condition_groups(record: Record) -> dict[str, list[tuple[str, Condition]]]:
    """Group the conditions by the part of their key before the dot."""
    groups: dict[str, list[tuple[str, Condition]]] = {}
    for key, condition in list(record.conditions.items())[: 2 * MOST_ROWS]:
        group, _, name = key.partition(".") if "." in key else ("What was measured", "", key)
        groups.setdefault(group.capitalize(), []).append((name, condition))
    return groups

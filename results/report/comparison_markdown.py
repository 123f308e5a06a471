"""A comparison as Markdown, for a pull request. Text from a record goes in code spans, where nothing is a link."""

import re
from collections.abc import Iterable, Sequence

from roofcal.results.labels import check_text, condition_text, metric_title, subject
from roofcal.results.schema.comparison import Comparison, Figure
from roofcal.results.schema.record import Record
from roofcal.results.text import figure, percent

# These keep a comment under GitHub's limit of 65,536 characters.
_MOST_ROWS = 60
_MOST_CHARS = 160
_MOST_NOTES = 10


def comparison_markdown(comparison: Comparison, baseline: Record, candidate: Record) -> str:
    gate = comparison.gate
    title = f"gate {gate.status}" if gate else comparison.verdict
    blocks = [f"### roofcal: {title}" + " (simulated)" * comparison.simulated]
    if gate:
        notes = (f"- {_prose(check_text(check))}" for check in gate.inconclusive[:_MOST_NOTES])
        blocks += [_prose(gate.reason), "\n".join(notes)]
    blocks.append(f"Over all figures: **{comparison.verdict}**. " * bool(gate) + _prose(comparison.reason))
    sides = (("Baseline", comparison.baseline, baseline), ("Candidate", comparison.candidate, candidate))
    blocks.append("\n".join(f"- {name}: {_records(ids, record)}" for name, ids, record in sides))
    titles = ["Case", "Figure", "Baseline", "Candidate", "Change", "95% interval", "Result"]
    blocks.append(_table(titles, [_figure_row(row, comparison) for row in comparison.figures]))
    differences = [
        [_code(d.key) + " (not comparable)" * d.blocks, *(_code(condition_text(v)) for v in (d.baseline, d.candidate))]
        for d in comparison.differences
    ]
    blocks.append(_table(["Condition that differs", "Baseline", "Candidate"], differences))
    blocks.append("\n".join(f"- Warning: {_prose(warning.message)}" for warning in comparison.warnings[:_MOST_NOTES]))
    return "\n\n".join(filter(None, blocks)) + "\n"


def _records(ids: list[str], record: Record) -> str:
    names = ", ".join(_code(name) for name in (record.label, subject(record), record.id) if name)
    return names + f" and {len(ids) - 1} more" * (len(ids) > 1)


def _figure_row(row: Figure, comparison: Comparison) -> list[str]:
    ends = [percent(end - 1, signed=True) for end in (row.low, row.high) if end is not None]
    result = comparison.result_text(row)
    values = [figure(row.baseline), figure(row.candidate), percent(row.ratio - 1, signed=True), " to ".join(ends)]
    return [_code(row.case), metric_title(row.metric), *values, f"**{result}**" if row.change == "slower" else result]


def _table(titles: Sequence[str], rows: Sequence[Iterable[str]]) -> str:
    if not rows:
        return ""
    lines = [titles, ["---"] * len(titles), *rows[:_MOST_ROWS]]
    text = "\n".join("| " + " | ".join(cell.replace("|", r"\|") for cell in line) + " |" for line in lines)
    return text + f"\n\n{len(rows) - _MOST_ROWS} more rows are in the JSON." * (len(rows) > _MOST_ROWS)


def _printable(text: str, most: int) -> str:
    return "".join(char if char.isprintable() else " " for char in text[:most]) + "…" * (len(text) > most)


def _code(text: str) -> str:
    # A backtick would end the span, and a backslash before a bar would undo its escape in a table.
    safe = re.sub(r"\\(?=\|)", r"\\ ", _printable(text, _MOST_CHARS).replace("`", "'"))
    return f"`{safe or ' '}`"


def _prose(text: str) -> str:
    """Quote each word of a message that Markdown could take for markup, a link or a mention."""
    words = _printable(text.replace("`", ""), 4 * _MOST_CHARS).split()
    return " ".join(_code(word) if re.search(r"[\\*_\[\]<>&|~$@#]|://|www\.|:\w+:", word) else word for word in words)

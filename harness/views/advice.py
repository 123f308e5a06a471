"""Advice on a server's settings in the terminal."""

from roofcal.harness.terminal import heading, say, table
from roofcal.results.schema.findings import SettingAdvice
from roofcal.results.schema.record import Record

_WIDEST_VALUE = 20
_METRICS = {"capacity_req_s": "capacity", "slo_req_s": "rate within the SLO"}
_CAVEATS = {"accuracy": "affects accuracy", "assumption": "rests on an assumption", None: ""}


def show_advice(record: Record) -> None:
    if not (record.advice or record.advice_notes):
        return
    heading("What to change (predicted, each change alone):" if record.advice else "What to change:")
    if record.advice:
        header = ["setting", "now", "proposed", "gain", "95% interval", "in", ""]
        table(header, map(_row, record.advice), "lrrrlll")
    for advice in record.advice:
        say(f"  {advice.flags}: {advice.note}")
    for note in record.advice_notes:
        say(note)


def _row(advice: SettingAdvice) -> list[str]:
    gain = advice.gain
    return [
        advice.setting,
        _value(advice.current),
        _value(advice.proposed),
        f"{gain.value:+,.0%}",
        f"{gain.low:+,.0%} to {gain.high:+,.0%}",
        _METRICS.get(advice.metric, advice.metric),
        _CAVEATS[advice.caveat],
    ]


def _value(value: str | float | None) -> str:
    if isinstance(value, bool):
        return "on" if value else "off"
    return "unknown" if value is None else "see below" if len(str(value)) > _WIDEST_VALUE else str(value)

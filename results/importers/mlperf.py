"""Read LoadGen's `mlperf_log_summary.txt`: lines of `name : value`."""

from pathlib import Path
from typing import Literal

from msgspec import Struct

from roofcal.results.errors import InputError
from roofcal.results.readers.documents import read_text
from roofcal.results.readers.quantities import parse_number

_MAX_BYTES = 2**20
_SCENARIOS: dict[str, Literal["server", "offline"]] = {"server": "server", "offline": "offline"}


class Summary(Struct, frozen=True, kw_only=True):
    """One result of a language model. The file names neither the hardware, nor the precision, nor the prompt length."""

    sut: str
    scenario: Literal["server", "offline"]
    valid: bool
    req_s: float
    output_tok_s: float
    # Bounds on the 99th percentile. An Offline summary lists them too, but is not held to them.
    ttft_bound_s: float | None
    tpot_bound_s: float | None
    fields: dict[str, str]  # every line, by its name in lower case with single spaces


def read_summary(path: Path) -> Summary:
    return parse_summary(read_text(path, _MAX_BYTES), path)


def parse_summary(text: str, source: object) -> Summary:
    """Parse the text of a summary. `source` names the file in messages."""
    fields = _fields(text, source)
    scenario = _SCENARIOS.get(fields["scenario"].lower())
    if scenario is None:
        raise InputError(f"{source} is a {fields['scenario'][:40]!r} result. Give a Server or an Offline one.")

    def number(*names: str, allow_zero: bool = False) -> float | None:
        name = next((name for name in names if name in fields), None)
        return None if name is None else parse_number(fields[name], f"{source}: {name!r}", allow_zero=allow_zero)

    def bound_s(name: str) -> float | None:
        nanoseconds = number(name, allow_zero=True) if scenario == "server" else None
        return nanoseconds / 1e9 if nanoseconds else None

    tok_s = number("completed tokens per second", "tokens per second")
    req_s = number("completed samples per second", "samples per second")
    if tok_s is None or req_s is None:
        raise InputError(f"{source} counts no tokens or no samples per second. Give the summary of a language model.")
    if tok_s < req_s:
        raise InputError(f"{source} has fewer tokens than samples per second. Check those two lines.")
    return Summary(
        sut=fields.get("sut name", ""),
        scenario=scenario,
        valid=fields["result is"].upper() == "VALID",
        req_s=req_s,
        output_tok_s=tok_s,
        ttft_bound_s=bound_s("ttft_latency (ns)"),
        tpot_bound_s=bound_s("tpot_latency (ns)"),
        fields=fields,
    )


def _fields(text: str, source: object) -> dict[str, str]:
    fields: dict[str, str] = {}
    for line in text.splitlines():
        title, colon, value = line.partition(":")
        name = " ".join(title.lower().split())
        if name == "scenario" and name in fields:
            raise InputError(f"{source} holds more than one result. Give one mlperf_log_summary.txt.")
        if colon:
            fields.setdefault(name, value.strip())
    if "scenario" not in fields or "result is" not in fields:
        raise InputError(
            f"{source} has no 'Scenario' or no 'Result is' line. Give the mlperf_log_summary.txt of a performance run."
        )
    return fields

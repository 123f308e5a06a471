"""Records as tidy tables: one observation per row, with the record's conditions on every row."""

import csv
import io
import math
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from itertools import islice
from typing import TYPE_CHECKING, Any

from msgspec.structs import asdict

from roofcal.results.errors import InputError, did_you_mean
from roofcal.results.labels import condition_value, latency_metric
from roofcal.results.metrics.latencies import request_latencies_s
from roofcal.results.schema.findings import Estimate
from roofcal.results.schema.record import Record
from roofcal.results.schema.requests import error_kind
from roofcal.results.schema.runs import Latency, RequestGroup, Run
from roofcal.results.store.archive import Stored
from roofcal.results.store.samples import read_samples, require_intact
from roofcal.results.text import figure, spelled_out

if TYPE_CHECKING:
    import pandas as pd

Cells = dict[str, Any]

MAX_ROWS = 2_000_000

# `roofcal fit` reads these names, and takes the lengths to be the measured means.
_RENAMED = {"dtype": "weight_dtype", "prompt_tokens": "asked_prompt_tokens", "output_tokens": "asked_output_tokens"}
_SERIES = ("gpu", "model", "engine", "engine_version", "dtype", "kv_dtype")


def rows(records: Iterable[Stored], table: str) -> Iterator[Cells]:
    """Yield the rows of one of TABLES. A row's own value, such as a fitted series' GPU, overrides the record's."""
    if table not in TABLES:
        raise InputError(f"there is no table {table[:40]!r}. {did_you_mean(table, TABLES)}")
    for stored in records:
        record = stored.record
        head: Cells = {"record": record.id, "kind": record.kind, "created": record.created, "status": record.status}
        head |= {"valid": record.valid, "simulated": record.simulated}
        facts = {_RENAMED.get(key, key): condition.value for key, condition in record.conditions.items()}
        circumstances = {key: value for key, value in facts.items() if "." in key}
        circumstances |= {f"method.{name}": version for name, version in record.methods.items()}
        identity = head | {key: value for key, value in facts.items() if "." not in key}
        for own in TABLES[table](stored):
            yield identity | own | circumstances


def default_table(records: Sequence[Stored]) -> str:
    return "runs" if not records or any(stored.record.runs for stored in records) else "factors"


def to_frame(records: Iterable[Stored], table: str = "runs") -> "pd.DataFrame":
    """One of TABLES as a DataFrame. What is unknown is missing."""
    return _frame(list(rows(records, table)))


def encode(records: Iterable[Stored], table: str, form: str) -> tuple[bytes, list[str]]:
    """Encode a table as csv, parquet or markdown. Also returns the record id of each row."""
    found = list(islice(rows(records, table), MAX_ROWS + 1))
    if len(found) > MAX_ROWS:
        raise InputError(f"the table has over {MAX_ROWS:,} rows, which is the limit. Export fewer records at a time.")
    if form == "parquet":
        data = _frame(found).to_parquet(index=False)
    else:
        data = (_csv(found) if form == "csv" else _markdown(found)).encode()
    return data, [row["record"] for row in found]


def _frame(found: Sequence[Cells]) -> "pd.DataFrame":
    """Build a DataFrame. A column that mixes numbers and text becomes text, so that Parquet can hold it."""
    import pandas as pd

    columns = {name: [row.get(name) for row in found] for name in _columns(found)}
    for name, values in columns.items():
        kinds = {float if type(value) is int and abs(value) < 2**63 else type(value) for value in values}
        if len(kinds - {type(None)}) > 1 or int in kinds:
            columns[name] = [None if value is None else str(value) for value in values]
    frame = pd.DataFrame(columns)
    frame["created"] = pd.to_datetime(frame["created"], utc=True, format="ISO8601", errors="coerce")
    return frame


def _csv(found: Sequence[Cells]) -> str:
    columns, text = _columns(found), io.StringIO()
    writer = csv.writer(text, lineterminator="\n")
    writer.writerow(map(_csv_cell, columns))
    writer.writerows([_csv_cell(row.get(name)) for name in columns] for row in found)
    return text.getvalue()


def _markdown(found: Sequence[Cells]) -> str:
    """Write a table for people to read: rounded, without the dotted conditions and the empty columns."""
    columns = [name for name in _columns(found) if "." not in name and any(row.get(name) is not None for row in found)]
    lines = [map(_markdown_cell, columns), ["---"] * len(columns)]
    lines += [[_markdown_cell(row.get(name)) for name in columns] for row in found]
    return "".join(f"| {' | '.join(line)} |\n" for line in lines)


def _columns(found: Sequence[Cells]) -> list[str]:
    names = dict.fromkeys(name for row in found for name in row) or dict.fromkeys(("record", "kind", "created"))
    return sorted(names, key=lambda name: "." in name)


def _text(value: object) -> str:
    if value is None or (isinstance(value, float) and not math.isfinite(value)):
        return ""
    if isinstance(value, str):
        return spelled_out(value)
    return str(value).lower() if isinstance(value, bool) else str(value)


def as_text(cell: str) -> str:
    """Keep a spreadsheet from running a cell: an apostrophe leads any formula, also after a ; where it may split."""
    return re.sub(r"""(^|;)(?=[\s"]*[=+@-])""", r"\1'", cell)


def _csv_cell(value: object) -> str:
    return as_text(_text(value)) if isinstance(value, str) else _text(value)


def _markdown_cell(value: object) -> str:
    if isinstance(value, float):
        return f"{value:,.0f}" if value.is_integer() else figure(value, 4)
    text = re.sub(r"[\\`*\[\]|~$!]|(?<![^\W_])_|_(?![^\W_])", r"\\\g<0>", _text(value))
    return text.replace("&", "&amp;").replace("<", "&lt;").replace(">", "&gt;")


def _run_cells(record: Record, number: int, run: Run) -> Cells:
    """The columns that say which run a row belongs to, and at what load."""
    stated = condition_value(record, "load")
    load: str | None
    if run.concurrency is not None:
        load = "static" if run.setup and run.setup.lockstep else "closed"
    elif run.setup and run.setup.ramp:
        load = "ramp"
    else:
        load = "open" if run.rate else "offline" if run.setup or "offline" in str(stated) else None
    arrivals = run.setup.arrivals if run.setup else condition_value(record, "workload.arrivals")
    cells = {
        "run": number,
        "valid": run.valid,
        "load": load,
        "concurrency": run.concurrency,
        "request_rate": run.offered_req_s,
        "arrivals": run.rate and arrivals,
    }
    return cells | ({"session_rate": run.rate} if run.sessions else {})


def _runs(stored: Stored) -> Iterator[Cells]:
    record = stored.record
    words = [condition_value(record, key) for key in _SERIES] + [f"tp{condition_value(record, 'tp') or 1}"]
    if (replicas := condition_value(record, "replicas")) not in (None, 1):
        words.append(f"x{replicas}")
    series = "_".join(str(word) for word in (*words, record.simulated and "simulated") if word)
    for number, run in enumerate(record.runs, 1):
        count = run.measured_requests or run.requests.ok or 1
        row = {"series": series, **_run_cells(record, number, run)}
        row |= {"requests_scheduled": run.requests.scheduled, "requests_ok": run.requests.ok}
        row["requests_failed"] = run.requests.failed if run.requests.failures_known else None
        row |= {name: getattr(run, name) / count or None for name in ("prompt_tokens", "output_tokens")}
        row |= {name: getattr(run, name) for name in ("req_s", "goodput_req_s", "output_tok_s", "usd_per_mtok")}
        row |= {name: getattr(run, name) for name in ("input_tok_s", "cached_share", "usd_per_request")}
        row |= _reuse_and_draft(record, run, row["prompt_tokens"])
        row |= _latencies(run, ("ttft", "tpot", "itl", "e2e", "send_lag"))
        yield row | {"slo_met": run.slo and run.slo.met, "warnings": " ".join(w.code for w in run.warnings) or None}


def _reuse_and_draft(record: Record, run: Run, prompt_tokens: float | None) -> Cells:
    """The columns of `roofcal fit` for a fixed prefix and for speculation, where the run had them."""
    prefix = condition_value(record, "workload.prefix_tokens")
    cells: Cells = {}
    if run.cached_share and isinstance(prefix, int) and 0 < prefix < (prompt_tokens or 0):
        cells["prefix_tokens"] = min(prefix, round(run.cached_share * (prompt_tokens or 0)))
    if condition_value(record, "server.draft_method"):
        names = ("draft_method", "draft_tokens", "draft_steps", "acceptance_length")
        cells |= {name: condition_value(record, f"server.{name}") for name in names}
        cells["acceptance_length"] = (run.server and run.server.acceptance_length) or cells["acceptance_length"]
    return cells


def _latencies(owner: Run | RequestGroup, names: Iterable[str]) -> Cells:
    return {
        latency_metric(name, statistic): getattr(getattr(owner, f"{name}_ms"), statistic, None)
        for name in names
        for statistic in Latency.__struct_fields__
    }


def _groups(field: str, stored: Stored) -> Iterator[Cells]:
    """Yield a row for each of the runs' `turns` or `stages`."""
    for number, run in enumerate(stored.record.runs, 1):
        for group in getattr(run, field):
            yield _run_cells(stored.record, number, run) | asdict(group) | _latencies(group, ("ttft", "tpot", "e2e"))


def _requests(stored: Stored) -> Iterator[Cells]:
    for number, run in enumerate(stored.record.runs, 1):
        if run.setup is None:
            continue
        require_intact(stored, run)
        requests = read_samples(stored.folder, run.setup.name).requests
        head = _run_cells(stored.record, number, run)
        columns = {"request": requests["index"], "warmup": requests["scheduled_s"] < run.setup.warmup_s}
        columns |= {name: requests[name] for name in ("scheduled_s", "prompt_tokens", "output_tokens")}
        if run.sessions:
            columns |= {"session": requests["index"] - requests["turn"], "turn": requests["turn"].astype(int) + 1}
        if run.cached_tokens is not None:
            columns["cached_tokens"] = requests["cached_tokens"].clip(0)
        for name, seconds in request_latencies_s(requests).items():
            columns[f"{name}_ms"] = seconds * (float("nan") if name in run.withheld else 1e3)
        outcomes = [error_kind(*pair) for pair in requests[["error", "status"]].tolist()]
        for outcome, *values in zip(outcomes, *(column.tolist() for column in columns.values()), strict=True):
            yield head | dict(zip(columns, values, strict=True)) | {"outcome": outcome}


def _factors(stored: Stored) -> Iterator[Cells]:
    record = stored.record
    sets: list[tuple[Cells, Any]] = [({"stage": "kernel"}, record.factors.kernel)]
    sets += [({"stage": "engine"}, None if record.fits or record.watch else record.factors.engine)]
    for fit in record.fits:
        names = ("gpu", "model", "dtype", "kv_dtype", "tp", "engine")
        own = {_RENAMED.get(name, name): getattr(fit, name) for name in names}
        sets.append(({"series": fit.series, "stage": "engine", **own}, fit.factors))
    for name, estimate in record.watch.measured.items() if record.watch else ():
        yield {"stage": "engine", "factor": name, **asdict(estimate)}
    for head, factors in sets:
        for name, value in asdict(factors).items() if factors else ():
            if isinstance(value, Estimate):
                yield head | {"factor": name, **asdict(value)}
            elif isinstance(value, float):
                yield head | {"factor": name, "value": value, "low": None, "high": None}


def _gaps(stored: Stored) -> Iterator[Cells]:
    for gap in stored.record.gaps:
        yield asdict(gap) | {"causes": " ".join(cause.code for cause in gap.causes) or None}


def _kernels(stored: Stored) -> Iterator[Cells]:
    for timed in stored.record.device.cases if stored.record.device else ():
        case = {f"case_{key}" if key in ("name", "dtype") else key: value for key, value in asdict(timed.case).items()}
        yield case | {
            "time_s": timed.time_s.value,
            "time_low_s": timed.time_s.low,
            "time_high_s": timed.time_s.high,
            **{name: getattr(timed, name) for name in ("fitted_s", "spread", "samples", "bytes_per_s", "flops_per_s")},
        }


TABLES: dict[str, Callable[[Stored], Iterator[Cells]]] = {
    "runs": _runs,
    "requests": _requests,
    "turns": partial(_groups, "turns"),
    "stages": partial(_groups, "stages"),
    "factors": _factors,
    "gaps": _gaps,
    "kernels": _kernels,
}

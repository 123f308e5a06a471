"""The table that `roofcal fit` reads, and the one that it writes."""

import csv
import io
import json
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, TypeVar

from roofcal.calibration.model.memory import check_layout
from roofcal.calibration.specs.deployment import Deployment, Gpu, ModelShape, Workload
from roofcal.calibration.specs.engines import parse_engine
from roofcal.calibration.specs.facts import CHECKPOINT, UNKNOWN, Facts
from roofcal.calibration.specs.pools import merge_sizes
from roofcal.calibration.table.observations import METRICS, Observation
from roofcal.calibration.table.series import MEASURED, TableRow
from roofcal.harness.flags.groups import DeploymentFlags
from roofcal.harness.flags.options import Parser, truth
from roofcal.harness.flags.parsers import Numeric, share
from roofcal.harness.resolve import resolve_gpu, resolve_model
from roofcal.results.errors import InputError, did_you_mean
from roofcal.results.readers.quantities import parse_count
from roofcal.results.readers.tables import Row, Table, fold, listed
from roofcal.results.schema.findings import Notice
from roofcal.results.store.export import as_text

Value = TypeVar("Value")

MOST_ROWS = 20_000
PREDICTED = [f"predicted_{name}" for name in MEASURED]

_REQUIRED = ("gpu", "model", "prompt_tokens", "output_tokens")
_NUMERIC = [name for name, flag in DeploymentFlags.flags.items() if isinstance(flag.parse, Numeric)]
_NUMERIC += ["concurrency", "request_rate", "requests", "gpus", "cached_share", "prefix_tokens"]
_NUMERIC += ["prompt_tokens", "output_tokens", *MEASURED]
# Each column, with the other names that it may have.
_COLUMNS: dict[str, list[str]] = {
    **{name: [] for name in (*DeploymentFlags.flags, *_NUMERIC, "series", "load", "arrivals", "valid", "simulated")},
    **{f"{name}_ms": [f"mean_{name}_ms", f"{name}_mean_ms", f"avg_{name}_ms"] for name in ("ttft", "tpot")},
    "output_tok_s": ["output_throughput"],
    "dtype": ["weight_dtype", "precision", "quantization"],
    "kv_dtype": ["kv_cache_dtype"],
    "tp": ["tensor_parallel_size", "tp_size"],
    "ep": ["expert_parallel_size", "ep_size"],
    "pp": ["pipeline_parallel_size", "pp_size"],
    "max_batch": ["max_num_seqs"],
    "max_step_tokens": ["max_num_batched_tokens"],
    "prefix_caching": ["prefix_cache", "enable_prefix_caching"],
    "request_rate": ["rate"],
    "requests": ["num_prompts"],
    "gpus": ["num_gpus"],
    "prompt_tokens": ["input_tokens", "isl", "input_len"],
    "output_tokens": ["osl", "output_len"],
}
_LOADS: dict[str, Any] = {name: name for name in ("open", "closed", "static", "offline")}
_LOADS |= {"openloop": "open", "closedloop": "closed", "trace": "open"}
_PLAIN_NUMBER = re.compile(r"[0-9]+(\.[0-9]*)?([eE][+-]?[0-9]+)?")
_EXPORTED = re.compile(r"\w+\.[\w.]+|\w+_(p\d\d|max)_ms")  # an export's conditions and percentiles
_LEAST = 1e-6


@dataclass
class Subjects:
    """The GPUs and models that a table names, each looked up once. A record keeps them, to stand without files."""

    gpus: dict[str, Gpu] = field(default_factory=dict)
    models: dict[str, tuple[ModelShape, str | None]] = field(default_factory=dict)
    closed: bool = False  # a record may be anyone's, so its table never leads to a file or a download

    def _allow(self, text: str) -> None:
        if self.closed:
            raise InputError(f"{text[:80]!r} is not among the record's GPUs and models. Run `roofcal fit` again.")

    def gpu(self, text: str) -> Gpu:
        if text not in self.gpus:
            self._allow(text)
            self.gpus[text] = resolve_gpu(text)
        return self.gpus[text]

    def model(self, text: str) -> tuple[ModelShape, str | None]:
        if text not in self.models:
            self._allow(text)
            self.models[text] = resolve_model(text)
        return self.models[text]


@dataclass(frozen=True)
class Measurements:
    header: list[str]
    places: dict[str, int]  # of the columns that were understood
    entries: list[TableRow]
    subjects: Subjects
    notices: list[Notice]

    def by_series(self) -> dict[str, list[TableRow]]:
        groups: dict[str, list[TableRow]] = {}
        for entry in self.entries:
            groups.setdefault(entry.series, []).append(entry)
        return groups


@contextmanager
def _at(row: Row) -> Iterator[None]:
    """Add the file and the line to an InputError."""
    try:
        yield
    except InputError as error:
        raise row.error(str(error)) from None


def _needed(row: Row, name: str, value: Value | None) -> Value:
    if value is None:
        raise row.error(f"{row.table.title(name)} is empty. Fill it in.")
    return value


def _number(row: Row, name: str, least: float = _LEAST, most: float = 1e9) -> float | None:
    value = row.number(name)
    if value is not None and not least <= value <= most:
        raise row.error(
            f"{row.table.title(name)} cannot be {value:g}. Give {least:g} to {most:,.0f}, or leave it empty."
        )
    return value


def _cell(row: Row, name: str, parse: Parser) -> Any:
    """Read a cell as the flag of the same name would be, once the table has settled its decimal mark."""
    if (text := row.text(name)) is None:
        return None
    if isinstance(parse, Numeric) and not text.endswith("%"):
        text = f"{row.number(name, parse.read is parse_count):.15g}"
    with _at(row):
        return parse(text, row.table.title(name))


def _known_engine(text: str, name: str) -> str | None:
    try:
        return parse_engine(text)
    except InputError:
        return None


def _deployment(row: Row, subjects: Subjects) -> Deployment:
    parsers = {name: flag.parse for name, flag in DeploymentFlags.flags.items()} | {"engine": _known_engine}
    values = {name: _cell(row, name, parse) for name, parse in parsers.items()}
    gpu_text, model_text = (_needed(row, name, values[name]) for name in ("gpu", "model"))
    with _at(row):
        facts, gpu = Facts.declared(**merge_sizes(values, str)), subjects.gpu(gpu_text)
        shape, stored = subjects.model(model_text)
        deployment = facts.deployment(gpu=gpu, model=shape, **{CHECKPOINT: stored or UNKNOWN})
        check_layout(deployment, str)
    return deployment


def _workload(row: Row) -> Workload:
    prompt, output = (_needed(row, name, _number(row, name, 1, 1e8)) for name in ("prompt_tokens", "output_tokens"))
    named = row.text("load")
    if named and fold(named) not in _LOADS:
        raise row.error(f"load cannot be {named[:40]!r}. {did_you_mean(named, set(_LOADS.values()))}")
    has_rate, has_clients = (row.text(name) is not None for name in ("request_rate", "concurrency"))
    if not named and has_rate == has_clients:
        raise row.error("the load is unclear. Give one of concurrency and request_rate, or name it in a load column.")
    load = _LOADS[fold(named or ("open" if has_rate else "closed"))]
    clients = _needed(row, "concurrency", _number(row, "concurrency", 1, 1e7)) if load in ("closed", "static") else None
    requests = _number(row, "requests", 1)
    prefix = _number(row, "prefix_tokens", 0, 1e8) or 0.0
    if prefix >= prompt:
        raise row.error(f"prefix_tokens {prefix:g} is not below prompt_tokens {prompt:g}, which includes it.")
    return Workload(
        prompt_tokens=prompt,
        output_tokens=output,
        load=load,
        concurrency=clients,
        rate=_needed(row, "request_rate", _number(row, "request_rate")) if load == "open" else None,
        arrivals="constant" if fold(row.text("arrivals") or "") in ("constant", "uniform", "even") else "poisson",
        equal_lengths=prompt.is_integer() and output.is_integer(),  # a mean with a fraction shows that lengths varied
        requests_per_client=requests / clients if requests and clients and load == "closed" else None,
        cached_share=_cell(row, "cached_share", share(least=0)) or 0.0,
        prefix_tokens=prefix,
    )


def _cells(row: Row) -> list[str]:
    """Copy a row's cells as text. Numbers such as `1.234,5` are rewritten to match the predictions beside them."""
    cells = [
        "" if cell is None else cell if isinstance(cell, str) else json.dumps(cell, default=str) for cell in row.cells
    ]
    for name in _NUMERIC:
        if "%" not in (row.text(name) or "") and (value := row.number(name)) is not None:
            place = row.table.places[name]
            if not _PLAIN_NUMBER.fullmatch(cells[place]) or float(cells[place]) != value:
                cells[place] = f"{value:.15g}"
    return cells


def _entry(row: Row, subjects: Subjects) -> TableRow:
    deployment, workload = _deployment(row, subjects), _workload(row)
    measured = {
        metric: value * MEASURED[name]
        for metric, name in zip(METRICS, MEASURED, strict=True)
        # Tools print a TPOT of 0 for replies of one token.
        if (name != "tpot_ms" or workload.output_tokens >= 2) and (value := _number(row, name, most=1e12))
    }
    version, engine = deployment.engine_version, deployment.engine or row.text("engine")
    parts = (deployment.gpu.id, deployment.model.name, engine, version, deployment.dtype, f"kv-{deployment.kv_dtype}")
    layout = [f"{name}{size}" for name in ("ep", "attention_dp", "pp") if (size := getattr(deployment, name)) > 1]
    return TableRow(
        line=row.line,
        cells=_cells(row),
        series=row.text("series") or "_".join(filter(None, (*parts, f"tp{deployment.tp}", *layout))),
        observation=Observation(deployment=deployment, workload=workload, **measured),
        valid=_cell(row, "valid", truth) is not False,
        simulated=_cell(row, "simulated", truth) is True,
        other_engine=None if deployment.engine else engine,
    )


def read_measurements(path: Path, subjects: Subjects | None = None) -> Measurements:
    table = Table(path, _COLUMNS, required=_REQUIRED, max_rows=MOST_ROWS)
    if not any(name in table for name in ("load", "concurrency", "request_rate")):
        raise InputError(f"{path} has no column named load, concurrency or request_rate. Add one.")
    subjects = subjects or Subjects()
    rows = list(table)
    entries = [_entry(row, subjects) for row in rows]
    if not entries:
        raise InputError(f"{path} has a header and no rows. Add a row, with no # before it, for each measurement.")
    notices = [*_unused(table), *table.commented_rows(), *_cell_notices(rows, entries)]
    return Measurements(list(table.header), dict(table.places), entries, subjects, notices)


def _cell_notices(rows: Sequence[Row], entries: Sequence[TableRow]) -> Iterator[Notice]:
    """Warn of cells that were read and have no effect."""
    pairs = [(row, entry.observation) for row, entry in zip(rows, entries, strict=True)]
    if lines := [str(row.line) for row, one in pairs if _number(row, "gpus", 1) not in (None, one.deployment.gpus)]:
        message = f"The gpus column is not the count that the layout gives (lines {listed(lines)})."
        yield Notice("declared_differs", f"{message} The layout is used: check tp, pp and replicas.")
    if lines := [str(row.line) for row, one in pairs if row.text("requests") and one.workload.load != "closed"]:
        message = f"The requests column is used only for closed loops (lines {listed(lines)})."
        yield Notice(
            "unused_columns", f"{message} Other runs are taken for a steady state, which a short one is below."
        )


def _unused(table: Table) -> list[Notice]:
    names = [name for name in table.unused() if fold(name) not in map(fold, PREDICTED)]
    if names[:2] == ["record", "kind"]:
        names = [name for name in names if not _EXPORTED.fullmatch(name)] + ["the percentiles", "the dotted conditions"]
    message = f"These columns of {table.path.name} are not used: {listed(names)}."
    if not any(name in table for name in MEASURED):
        message += f" Nothing is fitted, since no column is named {', '.join(MEASURED)}."
    return [Notice("unused_columns", message)] if names else []


def _out_cell(cell: str) -> str:
    return cell if _PLAIN_NUMBER.fullmatch(cell.removeprefix("-")) else as_text(cell)


def with_predictions(table: Measurements, predictions: Sequence[Sequence[float]], *, other_columns: bool) -> bytes:
    """The same rows as CSV, with the three predictions last. Those of an earlier fit are replaced."""
    earlier = set(map(fold, PREDICTED))
    kept = [
        place
        for place, title in enumerate(table.header)
        if place in table.places.values() or (other_columns and fold(title) not in earlier)
    ]
    text = io.StringIO()
    writer = csv.writer(text, lineterminator="\n")
    writer.writerow([_out_cell(table.header[place]) for place in kept] + PREDICTED)
    for entry, values in zip(table.entries, predictions, strict=True):
        writer.writerow([_out_cell(entry.cells[place]) for place in kept] + [f"{value:.6g}" for value in values])
    return text.getvalue().encode(errors="replace")

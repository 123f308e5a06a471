"""The table that `roofcal fit` reads, and the one that it writes."""

import csv
import io
import json
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, TypeVar

from roofcal.calibration.model.memory import check_split
from roofcal.calibration.specs.deployment import Deployment, Gpu, ModelShape, Workload
from roofcal.calibration.specs.dtypes import default_kv_dtype, parse_dtype, parse_kv_dtype
from roofcal.calibration.specs.engines import parse_engine
from roofcal.calibration.table.observations import Observation
from roofcal.harness.resolve import MOST_REPLICAS, MOST_TP, checkpoint_dtype, resolve_gpu, resolve_model
from roofcal.results.errors import InputError, did_you_mean
from roofcal.results.readers.tables import Row, Table, fold

Value = TypeVar("Value")

MOST_ROWS = 20_000
# Each measured column, with its value in SI units. The order is that of `observations.METRICS`.
MEASURED = {"ttft_ms": 1e-3, "tpot_ms": 1e-3, "output_tok_s": 1.0}
PREDICTED = [f"predicted_{name}" for name in MEASURED]

_REQUIRED = ("gpu", "model", "prompt_tokens", "output_tokens")
_COLUMNS: dict[str, list[str]] = {
    "weight_dtype": ["dtype", "precision"],
    "request_rate": ["rate"],
    "prompt_tokens": ["input_tokens", "isl"],
    "output_tokens": ["osl"],
    **{name: [] for name in ("series", "gpu", "tp", "replicas", "model", "kv_dtype", "engine", "engine_version")},
    **{name: [] for name in ("max_batch", "kv_tokens", "chunked_prefill", "load", "concurrency", "arrivals")},
    **{name: [] for name in ("valid", "simulated", *MEASURED)},
}
_LOADS: dict[str, Any] = {name: name for name in ("open", "closed", "static", "offline")}
_LOADS |= {"openloop": "open", "closedloop": "closed", "trace": "open"}
_TRUTHS = dict.fromkeys(("true", "yes", "y", "1"), True) | dict.fromkeys(("false", "no", "n", "0"), False)
_NUMERIC = ("tp", "replicas", "max_batch", "kv_tokens", "concurrency", "request_rate", *_REQUIRED[2:], *MEASURED)
_PLAIN_NUMBER = re.compile(r"[0-9]+(\.[0-9]*)?([eE][+-]?[0-9]+)?")
_LEAST = 1e-6


@dataclass(frozen=True)
class TableRow:
    """One row. One that its table marks as not `valid` is predicted and not fitted."""

    line: int
    cells: list[str]
    series: str
    observation: Observation
    valid: bool
    simulated: bool
    engine_version: str | None
    other_engine: str | None  # the name in the table, where it is not a known one


@dataclass
class Subjects:
    """The cards and models that a table names, each looked up once. A record keeps them, to stand without files."""

    gpus: dict[str, Gpu] = field(default_factory=dict)
    models: dict[str, tuple[ModelShape, str | None]] = field(default_factory=dict)
    closed: bool = False  # a record may be anyone's, so its table never leads to a file or a download

    def _allow(self, text: str) -> None:
        if self.closed:
            raise InputError(f"{text[:80]!r} is not among the record's cards and models. Run `roofcal fit` again.")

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

    def by_series(self) -> dict[str, list[TableRow]]:
        groups: dict[str, list[TableRow]] = {}
        for entry in self.entries:
            groups.setdefault(entry.series, []).append(entry)
        return groups


def _at(row: Row, work: Callable[[], Value]) -> Value:
    """Adds the file and the line to a refusal."""
    try:
        return work()
    except InputError as error:
        raise row.error(str(error)) from None


def _needed(row: Row, name: str, value: Value | None) -> Value:
    if value is None:
        raise row.error(f"{row.table.title(name)} is empty. Fill it in.")
    return value


def _number(row: Row, name: str, least: float = _LEAST, most: float = 1e9, whole: bool = False) -> float | None:
    value = row.number(name, whole)
    if value is not None and not least <= value <= most:
        raise row.error(
            f"{row.table.title(name)} cannot be {value:g}. Give {least:g} to {most:,.0f}, or leave it empty."
        )
    return value


def _count(row: Row, name: str, most: float = 1e9) -> int | None:
    value = _number(row, name, 1, most, whole=True)
    return None if value is None else int(value)


def _truth(row: Row, name: str) -> bool | None:
    text = row.text(name)
    if text is not None and text.lower() not in _TRUTHS:
        raise row.error(f"{row.table.title(name)} cannot be {text[:40]!r}. Give true or false.")
    return None if text is None else _TRUTHS[text.lower()]


def _engine(row: Row) -> str | None:
    try:
        return parse_engine(row.text("engine") or "")
    except InputError:
        return None


def _deployment(row: Row, subjects: Subjects) -> Deployment:
    gpu_text, model_text = (_needed(row, name, row.text(name)) for name in ("gpu", "model"))
    gpu = _at(row, lambda: subjects.gpu(gpu_text))
    shape, hint = _at(row, lambda: subjects.model(model_text))
    weights, cache, engine = row.text("weight_dtype"), row.text("kv_dtype"), _engine(row)
    dtype = _at(row, lambda: parse_dtype(weights, "weight_dtype") if weights else checkpoint_dtype(shape, hint, gpu))
    kv_dtype = default_kv_dtype(dtype, engine)
    if cache and cache.lower() != "auto":
        kv_dtype = _at(row, lambda: parse_kv_dtype(cache, "kv_dtype"))
    tp = _count(row, "tp", MOST_TP) or 1
    _at(row, lambda: check_split(shape, tp, "tp"))
    return Deployment(
        model=shape,
        gpu=gpu,
        dtype=dtype,
        kv_dtype=kv_dtype,
        tp=tp,
        replicas=_count(row, "replicas", MOST_REPLICAS) or 1,
        engine=engine,
        max_batch=_count(row, "max_batch"),
        kv_tokens=_count(row, "kv_tokens"),
        chunked_prefill=_truth(row, "chunked_prefill"),
    )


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
    return Workload(
        prompt_tokens=prompt,
        output_tokens=output,
        load=load,
        concurrency=clients,
        rate=_needed(row, "request_rate", _number(row, "request_rate")) if load == "open" else None,
        arrivals="constant" if fold(row.text("arrivals") or "") in ("constant", "uniform", "even") else "poisson",
        equal_lengths=prompt.is_integer() and output.is_integer(),  # a mean with a fraction shows that lengths varied
    )


def _cells(row: Row) -> list[str]:
    """As the file had them, but for numbers such as `1.234,5`, which would not match the predictions beside them."""
    cells = ["" if cell is None else cell if isinstance(cell, str) else json.dumps(cell) for cell in row.cells]
    for name in _NUMERIC:
        if (value := row.number(name)) is not None:
            place = row.table.places[name]
            if not _PLAIN_NUMBER.fullmatch(cells[place]) or float(cells[place]) != value:
                cells[place] = f"{value:.15g}"
    return cells


def _entry(row: Row, subjects: Subjects) -> TableRow:
    deployment, workload = _deployment(row, subjects), _workload(row)
    # Tools print a TPOT of 0 for replies of one token.
    names = [name for name in MEASURED if name != "tpot_ms" or workload.output_tokens >= 2]
    values = {name: value * MEASURED[name] for name in names if (value := _number(row, name, most=1e12))}
    version, engine = row.text("engine_version"), deployment.engine or row.text("engine")
    parts = (deployment.gpu.id, deployment.model.name, engine, version, deployment.dtype, f"kv-{deployment.kv_dtype}")
    return TableRow(
        line=row.line,
        cells=_cells(row),
        series=row.text("series") or "_".join(filter(None, (*parts, f"tp{deployment.tp}"))),
        observation=Observation(
            deployment=deployment,
            workload=workload,
            ttft_s=values.get("ttft_ms"),
            tpot_s=values.get("tpot_ms"),
            output_tok_s=values.get("output_tok_s"),
        ),
        valid=_truth(row, "valid") is not False,
        simulated=_truth(row, "simulated") is True,
        engine_version=version,
        other_engine=None if deployment.engine else engine,
    )


def read_measurements(path: Path, subjects: Subjects | None = None) -> Measurements:
    table = Table(path, _COLUMNS, required=_REQUIRED, max_rows=MOST_ROWS)
    if not any(name in table for name in ("load", "concurrency", "request_rate")):
        raise InputError(f"{path} has no column named load, concurrency or request_rate. Add one.")
    subjects = subjects or Subjects()
    entries = [_entry(row, subjects) for row in table]
    if not entries:
        raise InputError(f"{path} has a header and no rows. Add a row for each measurement or question.")
    return Measurements(list(table.header), dict(table.places), entries, subjects)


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
    writer.writerow([table.header[place] for place in kept] + PREDICTED)
    for entry, values in zip(table.entries, predictions, strict=True):
        writer.writerow([entry.cells[place] for place in kept] + [f"{value:.6g}" for value in values])
    return text.getvalue().encode(errors="replace")

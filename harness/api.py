"""roofcal's Python API. What this module exports stays stable; every other module is internal.

Keyword arguments are the flags of the command of the same name, with underscores. A number may be given as it is,
or as text such as "8k". Nothing here prints. Bad input raises InputError, and a run that fails raises RoofcalError.
"""

import os
import warnings
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar, get_args

import msgspec

from roofcal.harness.answer.predict_output import PredictOutput
from roofcal.harness.terminal import silent
from roofcal.results.errors import InputError, RoofcalError, did_you_mean
from roofcal.results.schema.record import Record
from roofcal.results.store.archive import Stored

if TYPE_CHECKING:
    import pandas as pd

__all__ = [
    "InputError",
    "PredictOutput",
    "Record",
    "RoofcalError",
    "dataframe",
    "fit",
    "load",
    "predict",
    "read_record",
    "read_records",
]

_Path = str | os.PathLike[str]
_Options = TypeVar("_Options", bound=msgspec.Struct)
_ARCHIVE = "records"


def predict(**flags: Any) -> PredictOutput:
    """What `roofcal predict --json` prints, as attributes."""
    from roofcal.harness.answer.predict import PredictOptions, run_predict

    return run_predict(_options(PredictOptions, flags))


def fit(table: _Path, *, out: _Path | None = None, seed: int = 0, archive: _Path = _ARCHIVE) -> Record:
    """Fit each series of a table of measurements. The factors are in the record's `fits`, and predictions in `out`."""
    from roofcal.harness.answer.fit import FitOptions, run_fit

    return run_fit(_options(FitOptions, {"table": table, "out": out, "seed": seed}), Path(archive))


def load(url: str, *, archive: _Path = _ARCHIVE, progress: Callable[[str], None] | None = None, **flags: Any) -> Record:
    """Load-test an endpoint. The summaries are in the record's `runs`. `progress` is given a line now and then."""
    from roofcal.harness.measure.load import run_load
    from roofcal.harness.measure.load_plan import LoadOptions

    return run_load(_options(LoadOptions, {"url": url, **flags}), Path(archive), progress or silent)


def read_record(name: _Path = "latest", *, archive: _Path = _ARCHIVE) -> Record:
    """The record that an id, a unique prefix, a path or `latest` names."""
    from roofcal.harness.archive.verify import read_stored

    return read_stored(os.fspath(name), Path(archive)).record


def read_records(*, archive: _Path = _ARCHIVE, **filters: Any) -> list[Record]:
    """The records that pass the filters of `roofcal results list`. A damaged one is left out, with a warning."""
    return [stored.record for stored in _selected(archive, filters)]


def dataframe(table: str = "runs", *, archive: _Path = _ARCHIVE, **filters: Any) -> "pd.DataFrame":
    """A table of `roofcal results export`, with the conditions on every row."""
    from roofcal.results.store.export import to_frame

    return to_frame(_selected(archive, filters), table)


def _selected(archive: _Path, filters: dict[str, Any]) -> list[Stored]:
    from roofcal.harness.archive.select import Filters, read_selected

    records, problems = read_selected(Path(archive), _options(Filters, filters))
    for problem in problems:
        warnings.warn(problem, stacklevel=3)
    return records


def _options(kind: type[_Options], flags: dict[str, Any]) -> _Options:
    """Values take the form in which the command line gives them, so that both are checked by the same code."""
    types = {field.name: field.type for field in msgspec.structs.fields(kind)}
    values = {}
    for name, value in flags.items():
        if name not in types:
            raise InputError(f"there is no option {name!r}. {did_you_mean(name, types)}")
        if value is not None:
            values[name] = _value(name, value, types[name])
    return kind(**values)


def _value(name: str, value: Any, wanted: Any) -> Any:
    allowed = get_args(wanted) or (wanted,)
    if wanted is Path or (Path in allowed and str not in allowed):
        return Path(value)
    if wanted in (list[str], bool) or bool in allowed or str not in allowed:
        try:
            return msgspec.convert(value.item() if hasattr(value, "item") else value, wanted, strict=False)
        except msgspec.ValidationError as error:
            raise InputError(f"{name} cannot be {value!r:.40}: {str(error).lower()}.") from None
    if isinstance(value, dict):
        return msgspec.json.encode(value).decode()
    several = isinstance(value, Iterable) and not isinstance(value, str)
    return ", ".join(map(str, value)) if several else str(value)

"""Summaries derived again from a record's samples: to check them, and to read a run that was killed."""

import math
from collections.abc import Callable, Iterator
from itertools import islice
from pathlib import Path
from typing import TYPE_CHECKING, Any

import msgspec
from msgspec import Struct

from roofcal.results.errors import InputError
from roofcal.results.schema.device import DEVICE_METHODS, SAMPLES_FILE, SETUP_FILE
from roofcal.results.schema.findings import Notice
from roofcal.results.schema.record import Record
from roofcal.results.schema.server import SERVER_METHOD, SERVER_METHOD_OF
from roofcal.results.schema.watch import WATCH_METHOD, WINDOWS_FILE
from roofcal.results.store.archive import Stored, open_record, sample_files
from roofcal.results.store.manifest import (
    MANIFEST,
    file_checksum,
    manifest_checksum,
    read_manifest,
    read_record,
    to_plain,
)

if TYPE_CHECKING:
    from roofcal.calibration.device.summary import DeviceFindings

_TOLERANCE = 1e-6
_FIT_TOLERANCE = 1e-3  # a least-squares fit ends a little differently from one BLAS to the next
_MOST_PROBLEMS = 10
# Wording is free to improve, and judging a run is not part of measuring it.
_NOT_DERIVED = frozenset({"warnings", "valid", "causes", "message", "detail", "reason"})
# Figures that the first release did not store.
_ADDED_LATER = frozenset({"cached_share", "input_tok_s", "usd_per_request"})


# Its name, the stored and the derived value, and how far apart they may be.
Summary = tuple[str, object, object, float]


class Verification(Struct, kw_only=True):
    """`files` were held against their checksums, and `summaries` against the samples."""

    id: str
    ok: bool
    files: int = 0
    summaries: int = 0
    problems: list[str] = []
    notes: list[str] = []


def read_stored(name: str | Path, archive: Path) -> Stored:
    return recovered(open_record(name, archive))


def recovered(stored: Stored) -> Stored:
    """Add to an unfinished record what its samples hold beyond its last checkpoint. The files stay as they are."""
    record, folder = stored.record, stored.folder
    if record.status == "complete":
        return stored
    from roofcal.results.store.samples import derive_run, run_names

    summarised = {run.setup.name for run in record.runs if run.setup}
    try:
        for name in run_names(folder):
            if name not in summarised:
                record.runs.append(derive_run(folder, name))
        if record.device is None and (found := _device_findings(stored)):
            found.add_to(record)
    except InputError as error:
        record.warnings.append(Notice("damaged_samples", str(error), invalidates=True))
    record.valid &= all(run.valid for run in record.runs) and not any(w.invalidates for w in record.warnings)
    return stored


def _device_findings(stored: Stored) -> "DeviceFindings | None":
    setup, samples = stored.folder / SETUP_FILE, stored.folder / SAMPLES_FILE
    if not (setup.is_file() and samples.is_file()):
        return None
    from roofcal.calibration.device.summary import rederive

    return rederive(setup.read_bytes(), samples.read_bytes(), stored.record.threshold)


def verify(folder: Path) -> Verification:
    result = Verification(id=folder.name, ok=False)
    try:
        record = read_record(folder)
        result.id, result.files = record.id, len(record.checksums)
        result.problems += _checksums(record, folder)
        result.notes += _notes(record, folder)
        for derive in _sections(record, result.notes):
            for name, kept, derived, tolerance in derive(Stored(record, folder)):
                result.summaries += 1
                result.problems += _mismatches(name, _plain(kept), _plain(derived), tolerance)
        if record.fits:
            from roofcal.harness.answer.fit import METHOD, recheck_fit

            if record.methods.get("fit") != METHOD:
                result.notes.append("it used another version of the model, so its predictions were not derived again")
            result.summaries += len(record.fits)
            result.problems += recheck_fit(Stored(record, folder))
    except (InputError, OSError) as error:
        result.problems.append(str(error))
    if (more := len(result.problems) - _MOST_PROBLEMS) > 1:
        result.problems[_MOST_PROBLEMS:] = [f"and {more:,} more"]
    result.ok = not result.problems
    return result


def _checksums(record: Record, folder: Path) -> Iterator[str]:
    if record.checksums.get(MANIFEST) != manifest_checksum(read_manifest(folder)):
        yield f"{MANIFEST} does not match its checksum: it was changed after the run"
    present = {path.relative_to(folder).as_posix(): path for path in sample_files(folder)}
    for name, checksum in record.checksums.items():
        if name != MANIFEST and name not in present:
            yield f"{name} is missing"
        elif name != MANIFEST and file_checksum(present[name]) != checksum:
            yield f"{name} does not match its checksum"


def _notes(record: Record, folder: Path) -> Iterator[str]:
    names = (path.relative_to(folder).as_posix() for path in sample_files(folder))
    if record.status == "interrupted" and record.checksums.keys() <= {MANIFEST}:
        yield "it was killed or is still running, so its samples have no checksums"
    elif added := [name for name in names if name not in record.checksums]:
        yield f"added after the run, and not checked: {', '.join(added[:5])}"
    if record.kind == "import":
        yield "an import holds another tool's summaries, and no samples to derive them from"


def _sections(record: Record, notes: list[str]) -> Iterator[Callable[[Stored], Iterator[Summary]]]:
    """Yield a checker for each section of the record. One made by another version of its method gets a note."""
    from roofcal.results.metrics.summary import LOAD_METHOD

    # How samples were timed decides what they can be compared with, not what is derived from them. But a GPU's
    # health checks and factors changed along with its timing.
    on_gpu = record.device is not None and record.device.kind == "cuda"
    device_methods = {name: version for name, version in DEVICE_METHODS.items() if on_gpu or name != "kernel_timing"}
    server_method = record.methods.get("server")
    sections = (
        (record.runs, {"load": LOAD_METHOD}, _runs),
        (record.device, device_methods, _device),
        (record.server, {} if server_method in SERVER_METHOD_OF.values() else {"server": SERVER_METHOD}, _server),
        (record.watch, {"watch": WATCH_METHOD}, _watch),
    )
    for held, methods, derive in sections:
        other = [name for name, version in methods.items() if record.methods.get(name, version) != version]
        if held and other:
            notes.append(f"it used another version of the method for {', '.join(other)}, so that was not derived again")
        elif held:
            yield derive


def _runs(stored: Stored) -> Iterator[Summary]:
    from roofcal.results.store.samples import derive_run

    for number, run in enumerate(stored.record.runs):
        if run.setup is not None:
            yield f"runs[{number}]", run, derive_run(stored.folder, run.setup.name), _TOLERANCE


def _device(stored: Stored) -> Iterator[Summary]:
    record, found = stored.record, _device_findings(stored)
    if found is None:
        raise InputError(f"{SETUP_FILE} or {SAMPLES_FILE} is missing, so the device cannot be derived again")
    yield "device", record.device, found.report, _FIT_TOLERANCE
    yield "factors.kernel", record.factors.kernel, found.factors, _FIT_TOLERANCE
    yield "gaps", [gap for gap in record.gaps if gap.stage == "kernel"], found.gaps, _FIT_TOLERANCE


def _server(stored: Stored) -> Iterator[Summary]:
    """Derive the probes and the measured side of the gaps. Predictions came before the runs, and are not checked."""
    from roofcal.calibration.server.forecast import metrics_of
    from roofcal.calibration.server.probe_times import read_probe
    from roofcal.results.store.samples import read_samples

    record, folder = stored.record, stored.folder
    for number, probe in enumerate(record.server.probes if record.server else ()):
        kept = {name: getattr(probe, name) for name in ("batch", "context", "prompt_tokens", "time_s", "samples")}
        derived = read_probe(probe.kind, probe.name, read_samples(folder, probe.name), probe.asked_batch)
        if derived and (derived.replicas_seen or 1) > 1 and probe.replicas_seen is None:
            continue  # it was read before replicas were counted, from streams that the prompts never met
        yield f"server.probes[{number}]", kept, derived, _TOLERANCE
    for case, run in zip(record.server.cases if record.server else (), record.runs, strict=False):
        kept = {gap.metric: gap.measured for gap in record.gaps if (gap.stage, gap.case) == ("engine", case)}
        if kept and run.setup:
            measured = metrics_of(read_samples(folder, run.setup.name), run.setup.warmup_s)
            yield f"gaps[{case}]", kept, measured, _TOLERANCE


def _watch(stored: Stored) -> Iterator[Summary]:
    """Derive the observed traffic. The fit is not checked: it rests on built-in factors, which change."""
    from roofcal.calibration.watch import observed
    from roofcal.calibration.watch.windows import read_windows

    if (report := stored.record.watch) is None:
        return
    try:
        with (stored.folder / WINDOWS_FILE).open(encoding="utf-8") as lines:  # a killed watch has more than it reports
            windows = list(read_windows(islice(lines, report.windows + 1)))
        traffic = observed.observed_traffic(windows, report.replicas_per_source)
    except (ValueError, TypeError, ZeroDivisionError):
        raise InputError(f"{WINDOWS_FILE} is damaged, so the traffic cannot be derived again") from None
    yield "watch.traffic", report.traffic, traffic, _TOLERANCE
    timeline = [observed.point(stretch, report.replicas_per_source) for stretch in observed.stretches(windows)]
    kept = [msgspec.structs.replace(point, step_ms=None, predicted_step_ms=None) for point in report.timeline]
    yield "watch.timeline", kept, timeline, _TOLERANCE


def _plain(value: object) -> Any:
    return msgspec.json.decode(msgspec.json.encode(value, enc_hook=to_plain))


def _mismatches(path: str, kept: Any, derived: Any, tolerance: float) -> Iterator[str]:
    if isinstance(kept, dict) and isinstance(derived, dict):
        for key in kept:
            if key not in _NOT_DERIVED and not (key in _ADDED_LATER and kept[key] is None):
                yield from _mismatches(f"{path}.{key}", kept[key], derived.get(key), tolerance)
    elif isinstance(kept, list) and isinstance(derived, list):
        if len(kept) != len(derived):
            yield f"{path} has {len(kept)} entries, but the samples give {len(derived)}"
            return
        for index, pair in enumerate(zip(kept, derived, strict=True)):
            yield from _mismatches(f"{path}[{index}]", pair[0], pair[1], tolerance)
    elif isinstance(kept, int | float) and isinstance(derived, int | float):
        if not math.isclose(kept, derived, rel_tol=tolerance, abs_tol=tolerance * 1e-4):
            yield f"{path} is {kept:.7g}, but the samples give {derived:.7g}"
    elif kept != derived:
        yield f"{path} is {str(kept)[:60]}, but the samples give {str(derived)[:60]}"

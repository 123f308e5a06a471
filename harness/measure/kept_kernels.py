"""`--kernels RECORD`: take an earlier measurement of the device into a new record, with its samples."""

from pathlib import Path

from roofcal.calibration.device.summary import rederive
from roofcal.calibration.specs.facts import Facts
from roofcal.results.errors import InputError
from roofcal.results.schema.conditions import declared
from roofcal.results.schema.device import DEVICE_METHODS, SAMPLES_FILE, SETUP_FILE
from roofcal.results.schema.findings import Notice
from roofcal.results.schema.record import Record
from roofcal.results.store.archive import Stored, Writer, open_record
from roofcal.results.store.manifest import file_checksum

_FILES = (SETUP_FILE, SAMPLES_FILE)


def open_kernels(name: str, archive: Path, earlier: Stored | None) -> Stored:
    """Open the record that --kernels names. A rerun uses `earlier`, which holds its own copy of the samples."""
    stored = earlier or open_record(name, archive, factors=("kernel",))
    record = stored.record
    if record.factors.kernel is None:
        raise InputError(f"{record.id} holds no kernel factors. Give --kernels a calibration made without --url.")
    for file in _FILES:
        if not (stored.folder / file).is_file() or file_checksum(stored.folder / file) != record.checksums.get(file):
            raise InputError(f"{file} of {record.id} is missing or damaged. Restore it, or measure again.")
    return stored


def check_kernels(record: Record, served: Facts) -> None:
    if (measured := record.conditions["gpu"].value) != (gpu := served.shown("gpu")):
        raise InputError(f"{record.id} measured a {measured}, but the server runs on a {gpu}. Check --kernels.")


def copy_kernels(stored: Stored, served: Facts, writer: Writer) -> None:
    record, old = writer.record, stored.record
    setup, samples = contents = [(stored.folder / file).read_bytes() for file in _FILES]
    for file, data in zip(_FILES, contents, strict=True):
        writer.append(file, data)
    findings = rederive(setup, samples, record.threshold)
    findings.add_to(record)
    record.simulated |= any(warning.code == "simulated_device" for warning in findings.warnings)
    record.methods |= {name: version for name, version in old.methods.items() if name in DEVICE_METHODS}
    record.conditions |= {key: fact for key, fact in old.conditions.items() if key.startswith("device.")}
    record.conditions.setdefault("device.measured_in", declared(old.id))
    report = findings.report
    if served.unlike(Facts.declared(model=report.model, tp=report.tp, dtype=report.dtype if served.gpu else None)):
        message = (
            f"The kernels were measured for {report.model} in {report.dtype} at TP {report.tp}, not for this server."
        )
        record.warnings.append(Notice("kernels_differ", f"{message} Their step of the breakdown is an extrapolation."))

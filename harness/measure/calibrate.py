"""The calibration: check the input, measure the device, calibrate the server, and keep it all in one record."""

from collections.abc import Sequence
from functools import partial
from pathlib import Path

import msgspec
from msgspec.structs import replace

from roofcal.harness.host import host_conditions
from roofcal.harness.measure.calibrate_options import CalibrateOptions
from roofcal.harness.measure.device import DeviceOptions, measure_device, plan_device
from roofcal.harness.measure.load import require_secrets
from roofcal.harness.measure.server_job import ServerJob
from roofcal.harness.measure.server_subject import CARD, CPU, Declared, read_declared
from roofcal.harness.terminal import Progress, silent
from roofcal.results.errors import InputError, RoofcalError
from roofcal.results.readers.quantities import parse_count, parse_number, parse_share
from roofcal.results.schema.conditions import declared
from roofcal.results.schema.findings import DEFAULT_THRESHOLD
from roofcal.results.schema.record import Record
from roofcal.results.store.archive import Stored, new_record


class CalibrationInterrupted(KeyboardInterrupt):
    """Ctrl-C, with the record of what was measured before it."""

    def __init__(self, record: Record) -> None:
        super().__init__()
        self.record = record


def run_calibration(
    options: CalibrateOptions,
    archive: Path,
    progress: Progress = silent,
    command: Sequence[str] = (),
    earlier: Stored | None = None,
) -> Record:
    """The `earlier` record stands in for the files that the options name."""
    options.refuse_unused()
    threshold = DEFAULT_THRESHOLD if options.threshold is None else parse_share(options.threshold, "--threshold")
    conditions = host_conditions() | {
        "seed": declared(parse_count(options.seed, "--seed", allow_zero=True, most=2**63))
    }
    if options.price is not None:
        conditions["cost.usd_per_gpu_hour"] = declared(parse_number(options.price, "--price", most=1e6))
    given = read_declared(options, earlier.record if earlier else None)
    if options.has_server:
        job = ServerJob(options, given, threshold, archive, earlier)
        run, options = job.run, job.stored_options()
    else:
        run = partial(measure_device, plan_device(_device_options(options, given, threshold)))
    # A card of the user's own is kept whole, as its file may be gone by the time of a rerun.
    stored = msgspec.to_builtins(options) | ({CARD: msgspec.to_builtins(given.gpu)} if given.own_card else {})
    writer = None
    try:
        with new_record(archive, "calibrate", command=command, options=stored, conditions=conditions) as writer:
            writer.record.threshold = threshold
            run(writer, progress)
            progress("writing the record")
    except KeyboardInterrupt:
        if writer is None:
            raise
        raise CalibrationInterrupted(writer.record) from None
    except RoofcalError as error:
        if writer is None or not writer.folder.exists():
            raise
        raise type(error)(f"{error} What was measured is kept: roofcal results show {writer.folder}") from None
    return writer.record


def _device_options(options: CalibrateOptions, given: Declared, threshold: float) -> DeviceOptions:
    # A checkpoint's own precision is the default, so a name is passed on where it still resolves.
    return DeviceOptions(
        device=options.device or (CPU if given.facts.get("gpu") == CPU else None),
        gpu=given.gpu,
        model=given.shape if given.from_record else options.model,
        dtype=options.dtype,
        kv_dtype=options.kv_dtype,
        tp=1 if options.tp is None else options.tp,
        cards=options.cards,
        quick=options.quick,
        seed=options.seed,
        threshold=threshold,
        allow_busy=options.allow_busy,
    )


def rerun_calibrate(
    stored: Stored,
    archive: Path,
    progress: Progress = silent,
    *,
    url: str | None = None,
    launch: bool = False,
    headers: Sequence[str] = (),
    api_key_env: str = "ROOFCAL_API_KEY",
    command: Sequence[str] = (),
) -> Record:
    """The same calibration from its record. A record may be anyone's, so it never overrides a guard or picks a key."""
    record = stored.record
    try:
        options = msgspec.convert(record.options, CalibrateOptions)
    except msgspec.ValidationError as error:
        raise InputError(f"{record.id} does not say how it was run: {error}. Run roofcal calibrate anew.") from None
    require_secrets(record.id, options.for_load(""), headers)
    # What the first run chose for itself is now asked for, so that both do the same work.
    open_ = ("dtype",) if not options.has_server else () if options.trace else ("prompt_tokens", "output_tokens")
    chosen = {name: record.conditions[name].value for name in open_ if name in record.conditions}
    kept = {name: str(value) for name, value in chosen.items() if value and (options.model or options.has_server)}
    options = replace(
        options,
        url=url or options.url,
        launch=options.launch if launch else None,
        headers=list(headers),
        api_key_env=api_key_env,
        allow_busy=False,
        **kept,
    )
    return run_calibration(options, archive, progress, command, stored)

"""The calibration: check the input, measure the device, calibrate the server, and keep it all in one record."""

from collections.abc import Sequence
from functools import partial

import msgspec

from roofcal.calibration.factors.recorded import CARD
from roofcal.calibration.specs.facts import SETTINGS
from roofcal.calibration.specs.gpus import GPUS
from roofcal.harness.flags.groups import EndpointFlags, RateFlags, WorkloadFlags
from roofcal.harness.flags.measure import CalibrateOptions, RerunOptions, RunFlags
from roofcal.harness.host import host_conditions
from roofcal.harness.measure.device import measure_device, plan_device
from roofcal.harness.measure.load import Interrupted, repeated_options
from roofcal.harness.measure.load_subject import PRICE
from roofcal.harness.measure.server_job import ServerJob
from roofcal.harness.measure.server_subject import CPU, read_declared
from roofcal.harness.terminal import Progress, silent
from roofcal.results.errors import InputError, RoofcalError
from roofcal.results.schema.conditions import declared
from roofcal.results.schema.record import Record
from roofcal.results.store.archive import Stored, new_record

# These describe a server or its load, and would be ignored without one.
_SERVER_ONLY = (
    *(name for name in EndpointFlags.flags if name != "api_key_env"),
    *("replicas", "engine", "engine_version", *SETTINGS, "kernels", "launch_timeout", "slo", "cached_share"),
    *(name for name in WorkloadFlags.flags if name != "seed"),
    *(*RateFlags.flags, *RunFlags.flags, "prompt_tokens", "output_tokens", "trace", "time_scale", "time_unit"),
)


def run_calibration(
    options: CalibrateOptions, progress: Progress = silent, command: Sequence[str] = (), earlier: Stored | None = None
) -> Record:
    """Run a calibration into a new record. In a rerun, `earlier` stands in for the files that the options name."""
    if not options.has_server and (flag := options.first_given(_SERVER_ONLY)):
        raise InputError(f"{flag} is for calibrating a server. Add --url or --launch, or leave it out.")
    if options.kernels and options.device:
        raise InputError("--kernels reuses a measurement, and --device asks for a new one. Leave one of them out.")
    conditions = host_conditions() | {"seed": declared(options.seed)}
    if options.price is not None:
        conditions[PRICE] = declared(options.price)
    given = read_declared(options, earlier.record if earlier else None)
    if options.has_server:
        job = ServerJob(options, given, earlier)
        run, stored = job.run, job.stored_options()
    else:
        plan = plan_device(options, given, CPU if given["gpu"] == CPU else "auto")
        run, stored = partial(measure_device, plan), options.stored()
    # The user's own data sheet is kept whole, as its file may be gone by the time of a rerun.
    if given.gpu and GPUS.get(given.gpu.id) != given.gpu:
        stored[CARD] = msgspec.to_builtins(given.gpu)
    writer = None
    try:
        with new_record(options.archive, "calibrate", command=command, options=stored, conditions=conditions) as writer:
            writer.record.threshold = options.threshold
            run(writer, progress)
            progress("writing the record")
    except KeyboardInterrupt:
        if writer is None:
            raise
        raise Interrupted(writer.record) from None
    except RoofcalError as error:
        if writer is None or not writer.folder.exists():
            raise
        raise type(error)(f"{error} What was measured is kept: roofcal results show {writer.folder}") from None
    return writer.record


def rerun_calibrate(
    stored: Stored, given: RerunOptions, progress: Progress = silent, command: Sequence[str] = ()
) -> Record:
    """Repeat a calibration from its record. That may be anyone's, so its --launch and --allow-busy do not apply."""
    record = stored.record
    launch = record.options.get("launch") if given.launch else None
    options = repeated_options(CalibrateOptions, record, given, launch=launch, allow_busy=None)
    # What the first run chose for itself is now asked for, so that both do the same work.
    defaulted = ("dtype",) if not options.has_server else () if options.trace else ("prompt_tokens", "output_tokens")
    chosen = {name: record.conditions[name].value for name in defaulted if name in record.conditions}
    kept = {name: str(value) for name, value in chosen.items() if value and (options.model or options.has_server)}
    return run_calibration(options.changed(**kept), progress, command, stored)

"""`roofcal calibrate`."""

from pathlib import Path
from typing import Annotated, Any

from typer import Exit, Option

from roofcal.harness import options as flags
from roofcal.harness.commands.load import ExtraBody, FitContext, SharedPrefix

Device = Annotated[str | None, Option(metavar="NAME", help="cpu, cuda or cuda:N. Default: a GPU if there is one.")]
Cards = Annotated[int | None, Option(metavar="N", help="GPUs to load at once. Default: every idle one.")]
AllowBusy = Annotated[bool, Option("--allow-busy", help="Measure a card that another process is using.")]
Kernels = Annotated[str | None, Option(metavar="RECORD", help="Reuse an earlier measurement of the server's device.")]
Launch = Annotated[
    str | None, Option(metavar="COMMAND", help="Measure the device, then start this server, calibrate and stop it.")
]
LaunchTimeout = Annotated[str | None, Option(metavar="TIME", help="How long to wait for it. Default: 30m.")]
Workers = Annotated[int | None, Option(metavar="N", help="Client processes that share a validation run.")]


def calibrate(
    gpu: flags.Gpu = None,
    model: flags.Model = None,
    dtype: flags.Dtype = None,
    kv_dtype: flags.KvDtype = None,
    tp: flags.Tp = None,
    replicas: flags.Replicas = None,
    price: flags.Price = None,
    device: Device = None,
    cards: Cards = None,
    allow_busy: AllowBusy = False,
    url: flags.Url = None,
    launch: Launch = None,
    launch_timeout: LaunchTimeout = None,
    kernels: Kernels = None,
    served_model: flags.ServedModel = None,
    api: flags.Api = None,
    api_key_env: flags.ApiKeyEnv = flags.DEFAULT_API_KEY_ENV,
    headers: flags.Header = None,
    ca_file: flags.CaFile = None,
    extra_body: ExtraBody = None,
    engine: flags.Engine = None,
    max_batch: flags.MaxBatch = None,
    kv_tokens: flags.KvTokens = None,
    chunked_prefill: flags.ChunkedPrefill = None,
    rate: flags.Rate = None,
    concurrency: flags.Concurrency = None,
    requests: flags.Requests = None,
    duration: flags.Duration = None,
    warmup: flags.Warmup = None,
    prompt_tokens: flags.PromptTokens = None,
    output_tokens: flags.OutputTokens = None,
    shared_prefix: SharedPrefix = None,
    trace: flags.Trace = None,
    time_scale: flags.TimeScale = 1.0,
    fit_context: FitContext = False,
    workers: Workers = None,
    seed: flags.Seed = 0,
    quick: flags.Quick = False,
    threshold: flags.Threshold = None,
    strict: flags.Strict = False,
    archive: flags.Archive = flags.DEFAULT_ARCHIVE,
    json: flags.Json = False,
) -> None:
    """Measure a device or a server; fit, predict, flag gaps."""
    given: dict[str, Any] = {name: str(value) if isinstance(value, Path) else value for name, value in locals().items()}
    import sys

    from roofcal.harness import terminal
    from roofcal.harness.measure.calibrate import CalibrationInterrupted, run_calibration
    from roofcal.harness.measure.calibrate_options import CalibrateOptions
    from roofcal.harness.views.calibrate import calibrate_output, show_calibration

    options = CalibrateOptions(
        **{name: given[name] for name in CalibrateOptions.__struct_fields__ if given[name] is not None}
    )
    try:
        with terminal.progress() as progress:
            record = run_calibration(options, archive, progress, ["roofcal", *sys.argv[1:]])
    except CalibrationInterrupted as interruption:
        record = interruption.record
    if json:
        terminal.show_json(calibrate_output(record, archive / record.id))
    else:
        show_calibration(record)
        terminal.show_warnings(record.warnings)
        state = (
            "Interrupted; kept" if record.status == "interrupted" else "Record" if record.valid else "Invalid record"
        )
        terminal.say(f"{state}: {archive / record.id}")
    if record.status == "interrupted":
        raise Exit(130)
    if strict and (not record.valid or any(gap.conclusive for gap in record.gaps)):
        raise Exit(3)

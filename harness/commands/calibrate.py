"""`roofcal calibrate`."""

from typer import Exit

from roofcal.harness.commands.binding import Json, Strict, command_line, finish, measure
from roofcal.harness.flags.measure import CalibrateOptions


def calibrate(options: CalibrateOptions, strict: Strict = False, json: Json = False) -> None:
    """Measure a GPU or a server, fit the roofline, and flag where it misses.

    With no --url or --launch it measures this machine's GPU or, where there is none, its CPU. With one, it probes the
    server, predicts mixed load (by default 1,000 tokens in and 250 out), runs that load and explains the gaps.

    Example: roofcal calibrate --url localhost:8000 --gpu h100 --model llama-3.1-8b --dtype bf16
    """
    from roofcal.harness.measure.calibrate import run_calibration
    from roofcal.harness.measure.outputs import calibrate_output
    from roofcal.harness.views.calibrate import show_calibration

    record = measure(lambda progress: run_calibration(options, progress, command_line()))
    caption = "Interrupted; kept" if record.status == "interrupted" else "Record" if record.valid else "Invalid record"
    finish(record, options.archive, json, calibrate_output, show_calibration, caption)
    if strict and (not record.valid or any(gap.conclusive for gap in record.gaps)):
        raise Exit(3)

"""`roofcal check`."""

from roofcal.harness.commands.binding import Json
from roofcal.harness.flags.answer import CheckOptions
from roofcal.harness.terminal import show_json


def check(options: CheckOptions, json: Json = False) -> None:
    """Check a quoted tok/s figure against the hardware's limits.

    Give only the conditions that came with the figure. With --mlperf, --gpu and --tp x --replicas are the system that
    ran, and the lengths, --dtype and --slo are yours. For a leaderboard figure with no log, give --tok-s,
    --mlperf-benchmark and --mlperf-scenario.

    Example: roofcal check --tok-s 125 --gpu h100 --model llama-3.1-70b --dtype fp8 --concurrency 1
    """
    from roofcal.harness.answer.check import run_check
    from roofcal.harness.views.check import show_check

    (show_json if json else show_check)(run_check(options))

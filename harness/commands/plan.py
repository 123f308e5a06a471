"""`roofcal plan`."""

from roofcal.harness import terminal
from roofcal.harness.commands.binding import Json
from roofcal.harness.flags.answer import PlanOptions


def plan(options: PlanOptions, json: Json = False) -> None:
    """Find the cheapest deployment that meets a target.

    Lengths default to 1,000 tokens in and 250 out.

    Example: roofcal plan --model llama-3.1-70b --rate 20 --prompt-tokens 2k --slo ttft.p99=1s --user-tok-s 30
    """
    from roofcal.harness.answer.plan import run_plan
    from roofcal.harness.views.plan import show_plan

    with terminal.progress() as progress:
        answer = run_plan(options, progress)
    (terminal.show_json if json else show_plan)(answer)
    if options.report:
        terminal.tell(f"Report: {options.report}")

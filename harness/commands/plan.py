"""`roofcal plan`."""

from typing import Annotated

from typer import Option

from roofcal.harness import options as flags
from roofcal.harness.commands.predict import Series

_Rate = Annotated[str | None, Option(metavar="R", help="Requests a second at the peak, arriving at random.")]
_Prompt = Annotated[
    str | None, Option(metavar="LENGTHS", help="Default 1000. As in `load`: 2k, 100..2000 or p50=1k,p99=8k.")
]
_Output = Annotated[str | None, Option(metavar="LENGTHS", help="Default 250. As for --prompt-tokens.")]
_UserTokS = Annotated[str | None, Option(metavar="N", help="Tokens a second that 99% of users must get.")]
_Gpus = Annotated[str | None, Option(metavar="ID,...", help="Cards to search. Default: h100, h200 and b200.")]
_Dtypes = Annotated[str | None, Option(metavar="TYPE,...", help="Precisions. Default: the checkpoint's own, and fp8.")]
_Tps = Annotated[str | None, Option(metavar="N,...", help="Tensor-parallel sizes. Default: 1, 2, 4 and 8.")]
_Prices = Annotated[
    str | None, Option(metavar="ID=USD,...", help="Prices of a GPU-hour, such as h100=2.50. Default: dated samples.")
]
_NodeGpus = Annotated[str | None, Option(metavar="N", help="Rent only whole nodes of this many GPUs.")]
_MaxLoad = Annotated[str | None, Option(metavar="SHARE", help="Most of its capacity that a fleet uses. Default: 90%.")]
_Utilization = Annotated[str | None, Option(metavar="SHARE", help="Mean traffic as a share of the planned rate.")]
_ApiPrice = Annotated[str | None, Option(metavar="USD", help="An API's price for a million output tokens.")]
_ApiPromptPrice = Annotated[str | None, Option(metavar="USD", help="And for a million prompt tokens. Default: 0.")]


def plan(
    model: flags.Model = None,
    rate: _Rate = None,
    prompt_tokens: _Prompt = None,
    output_tokens: _Output = None,
    trace: flags.Trace = None,
    time_scale: flags.TimeScale = 1.0,
    slo: flags.Slo = None,
    user_tok_s: _UserTokS = None,
    gpu: _Gpus = None,
    dtype: _Dtypes = None,
    kv_dtype: flags.KvDtype = None,
    tp: _Tps = None,
    engine: flags.Engine = None,
    max_batch: flags.MaxBatch = None,
    chunked_prefill: flags.ChunkedPrefill = None,
    price: _Prices = None,
    node_gpus: _NodeGpus = None,
    max_load: _MaxLoad = None,
    utilization: _Utilization = None,
    api_price: _ApiPrice = None,
    api_prompt_price: _ApiPromptPrice = None,
    calibration: flags.Calibration = None,
    series: Series = None,
    bandwidth_efficiency: flags.BandwidthEfficiency = None,
    mfu: flags.Mfu = None,
    seed: flags.Seed = 0,
    archive: flags.Archive = flags.DEFAULT_ARCHIVE,
    json: flags.Json = False,
) -> None:
    """Find the cheapest deployment that meets a target.

    Example: roofcal plan --model llama-3.1-70b --rate 20 --prompt-tokens 2k --slo ttft.p99=1s --user-tok-s 30
    """
    given = {name: value for name, value in locals().items() if name != "json"}

    from roofcal.harness import terminal
    from roofcal.harness.answer.plan import run_plan
    from roofcal.harness.answer.plan_output import PlanOptions
    from roofcal.harness.views.plan import show_plan

    with terminal.progress() as progress:
        answer = run_plan(PlanOptions(**given), progress)
    (terminal.show_json if json else show_plan)(answer)

"""`roofcal check`."""

from pathlib import Path
from typing import Annotated

from typer import Option

from roofcal.harness import options as flags
from roofcal.harness.commands.predict import Series, Utilization

_TokS = Annotated[
    str | None, Option("--tok-s", metavar="N", help="The claim: output tokens a second, summed over streams and GPUs.")
]
_Streams = Annotated[str | None, Option("--concurrency", metavar="N", help="Streams that shared the figure.")]
_Speculative = Annotated[
    str | None, Option("--speculative", metavar="TOKENS", help="Tokens that a step yields with speculative decoding.")
]
_Mlperf = Annotated[Path | None, Option("--mlperf", metavar="FILE", help="An mlperf_log_summary.txt to translate.")]
_MlperfDtype = Annotated[
    str | None, Option("--mlperf-dtype", metavar="TYPE", help="The result's precision. Default: the card's lowest.")
]
_MlperfPrompt = Annotated[
    str | None, Option("--mlperf-prompt-tokens", metavar="N", help="The result's mean prompt. Default: an estimate.")
]


def check(
    tok_s: _TokS = None,
    gpu: flags.Gpu = None,
    model: flags.Model = None,
    dtype: flags.Dtype = None,
    kv_dtype: flags.KvDtype = None,
    tp: flags.Tp = None,
    replicas: flags.Replicas = None,
    concurrency: _Streams = None,
    prompt_tokens: flags.PromptTokens = None,
    output_tokens: flags.OutputTokens = None,
    speculative: _Speculative = None,
    mlperf: _Mlperf = None,
    mlperf_dtype: _MlperfDtype = None,
    mlperf_prompt_tokens: _MlperfPrompt = None,
    slo: flags.Slo = None,
    price: flags.Price = None,
    utilization: Utilization = None,
    engine: flags.Engine = None,
    calibration: flags.Calibration = None,
    series: Series = None,
    bandwidth_efficiency: flags.BandwidthEfficiency = None,
    mfu: flags.Mfu = None,
    first_order: flags.FirstOrder = False,
    archive: flags.Archive = flags.DEFAULT_ARCHIVE,
    json: flags.Json = False,
) -> None:
    """Hold a quoted tokens-a-second figure against physics.

    Give only the conditions that came with the figure. With --mlperf, --gpu and --tp x --replicas are the system that
    ran, and the lengths, --dtype and --slo are yours.

    Example: roofcal check --tok-s 125 --gpu h100 --model llama-3.1-70b --dtype fp8 --concurrency 1
    """
    given = {name: value for name, value in locals().items() if name != "json"}

    from roofcal.harness.answer.check import run_check
    from roofcal.harness.answer.check_output import CheckOptions
    from roofcal.harness.terminal import show_json
    from roofcal.harness.views.check import show_check

    answer = run_check(CheckOptions(**given))
    (show_json if json else show_check)(answer)

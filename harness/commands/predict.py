"""`roofcal predict`."""

from typing import Annotated

from typer import Option

from roofcal.harness import options as flags

Series = Annotated[str | None, Option("--series", metavar="NAME", help="A series of a fit. Default: the closest.")]
Utilization = Annotated[
    str | None, Option("--utilization", metavar="SHARE", help="Share of the paid time that the GPUs are busy.")
]
_Training = Annotated[bool, Option("--training", help="Predict training. --prompt-tokens is the sequence length.")]
_TrainTokens = Annotated[str | None, Option("--train-tokens", metavar="N", help="Tokens to train on, such as 15T.")]
_Goodput = Annotated[str | None, Option("--goodput", metavar="SHARE", help="Share of training time that is kept.")]
_Gpus = Annotated[str | None, Option("--gpus", metavar="N", help="GPUs that train. Default: TP x replicas.")]


def predict(
    gpu: flags.Gpu = None,
    model: flags.Model = None,
    dtype: flags.Dtype = None,
    kv_dtype: flags.KvDtype = None,
    tp: flags.Tp = None,
    replicas: flags.Replicas = None,
    prompt_tokens: flags.PromptTokens = None,
    output_tokens: flags.OutputTokens = None,
    concurrency: flags.Concurrency = None,
    rate: flags.Rate = None,
    price: flags.Price = None,
    utilization: Utilization = None,
    engine: flags.Engine = None,
    max_batch: flags.MaxBatch = None,
    kv_tokens: flags.KvTokens = None,
    chunked_prefill: flags.ChunkedPrefill = None,
    calibration: flags.Calibration = None,
    series: Series = None,
    bandwidth_efficiency: flags.BandwidthEfficiency = None,
    mfu: flags.Mfu = None,
    first_order: flags.FirstOrder = False,
    training: _Training = False,
    train_tokens: _TrainTokens = None,
    goodput: _Goodput = None,
    gpus: _Gpus = None,
    archive: flags.Archive = flags.DEFAULT_ARCHIVE,
    json: flags.Json = False,
) -> None:
    """Predict what fits, how fast it runs and what it costs.

    Lengths default to 1,000 tokens in and 250 out. With --calibration, the card and the model default to the record's.

    Example: roofcal predict --gpu h100 --model llama-3.1-8b --prompt-tokens 2k --rate 5,10 --price 2.50
    """
    given = {name: value for name, value in locals().items() if name != "json"}

    from roofcal.harness.answer.predict import PredictOptions, run_predict
    from roofcal.harness.terminal import show_json
    from roofcal.harness.views.predict import show_prediction

    answer = run_predict(PredictOptions(**given))
    (show_json if json else show_prediction)(answer)

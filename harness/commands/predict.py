"""`roofcal predict`."""

from roofcal.harness.commands.binding import Json
from roofcal.harness.flags.answer import PredictOptions
from roofcal.harness.terminal import show_json, tell


def predict(options: PredictOptions, json: Json = False) -> None:
    """Predict what fits, how fast it runs and what it costs.

    Lengths default to 1,000 tokens in and 250 out. With --calibration, the GPU and the model default to the record's.

    Example: roofcal predict --gpu h100 --model llama-3.1-8b --prompt-tokens 2k --rate 5,10 --price 2.50
    """
    from roofcal.harness.answer.predict import run_predict
    from roofcal.harness.views.predict import show_prediction

    answer = run_predict(options)
    if options.report:
        from roofcal.harness.answer.pages import write_prediction

        write_prediction(options.report, options, answer)
    (show_json if json else show_prediction)(answer)
    if options.report:
        tell(f"Report: {options.report}")

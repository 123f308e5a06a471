"""`roofcal gpus` and `roofcal models`."""

from roofcal.harness.commands.binding import Json
from roofcal.harness.terminal import show_json


def gpus(json: Json = False) -> None:
    """List the GPUs that --gpu knows, with their data-sheet peaks."""
    from roofcal.harness.answer.specs import known_gpus
    from roofcal.harness.views.specs import show_gpus

    (show_json if json else show_gpus)(known_gpus())


def models(json: Json = False) -> None:
    """List the models that --model knows by name, with their sizes."""
    from roofcal.harness.answer.specs import known_models
    from roofcal.harness.views.specs import show_models

    (show_json if json else show_models)(known_models())

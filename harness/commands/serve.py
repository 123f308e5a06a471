"""`roofcal serve`."""

from roofcal.harness.flags.measure import ServeOptions
from roofcal.harness.terminal import say


def serve(options: ServeOptions) -> None:
    """Run a simulated OpenAI-compatible server with known factors.

    By default it acts as vLLM with llama-3.1-8b on an H100, running at most 256 requests at once.
    """
    from roofcal.harness.simserver.serve import run_server

    run_server(options, say)

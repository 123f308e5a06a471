"""Start the simulated server from the flags of `roofcal serve`."""

import os
import re
import subprocess
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from tempfile import TemporaryFile

import uvloop

from roofcal.calibration.factors.builtin import builtin_estimates
from roofcal.calibration.model.memory import require_fit
from roofcal.calibration.model.step import Factors, central
from roofcal.calibration.specs.deployment import Deployment
from roofcal.harness.flags.groups import DeploymentFlags
from roofcal.harness.flags.measure import ServeOptions
from roofcal.harness.resolve import resolve_deployment
from roofcal.harness.simserver.server import SimulatedServer, serve_until_stopped
from roofcal.results.errors import InputError, RoofcalError

_DEFAULTS = {"gpu": "h100", "model": "llama-3.1-8b", "engine": "vllm", "max_batch": 256}


def _simulated(options: ServeOptions) -> tuple[Deployment, Factors]:
    given = {key: text for key, text in options.typed.items() if key in DeploymentFlags.flags}
    deployment = resolve_deployment(**_DEFAULTS | given)
    require_fit(deployment)
    published = central(builtin_estimates(deployment))
    return deployment, Factors(
        # Factors that have no flag, and that a calibration cannot fit, keep their built-in values.
        allreduce_latency_s=published.allreduce_latency_s,
        routing_skew=published.routing_skew,
        prefill_balance=published.prefill_balance,
        draft_overhead_s=published.draft_overhead_s,
        acceptance_rate=published.acceptance_rate,
        bandwidth_efficiency=options.bandwidth_efficiency,
        kv_efficiency=options.bandwidth_efficiency,
        mfu=options.mfu,
        layer_overhead_s=options.step_overhead / deployment.model.layers,
        request_overhead_s=options.request_overhead,
    )


def run_server(options: ServeOptions, say: Callable[[str], None]) -> None:
    """Serve until a signal comes. `say` gets one line that ends in the URL."""
    deployment, factors = _simulated(options)
    api_key = os.environ.get(options.api_key_env) if options.api_key_env else None
    if options.api_key_env and not api_key:
        raise InputError("the variable that --api-key-env names is not set. Export the key in it, or drop the flag.")

    def announce(url: str) -> None:
        gpus = f"{deployment.gpus} x {deployment.gpu.id}"
        stated = f"bandwidth efficiency {factors.bandwidth_efficiency:g}, MFU {factors.mfu:g}"
        say(f"Simulating {deployment.model.name} in {deployment.dtype} on {gpus} ({stated}) at {url}")

    uvloop.run(serve_until_stopped(SimulatedServer(deployment, factors, api_key=api_key), options.port, announce))


@contextmanager
def serving(options: ServeOptions) -> Iterator[str]:
    """Yield the URL of a server in a process of its own, so that it cannot delay a client in this one."""
    command = [sys.executable, "-P", "-m", "roofcal.harness", "serve", *options.arguments()]
    with TemporaryFile() as log, subprocess.Popen(command, stdout=subprocess.PIPE, stderr=log, text=True) as server:
        try:
            line = server.stdout.readline() if server.stdout else ""
            if not (found := re.search(r" at (http://\S+)$", line)):
                kind = InputError if server.wait() == InputError.exit_status else RoofcalError
                log.seek(0)
                raise kind(log.read().decode().strip().removeprefix("error: "))
            yield found[1]
        finally:
            server.terminate()

"""`roofcal serve`."""

from typing import Annotated

from typer import Option

from roofcal.harness import options as flag


def serve(
    port: Annotated[int, Option(metavar="PORT", min=0, max=65535, help="On 127.0.0.1. 0 takes a free one.")] = 8000,
    gpu: flag.Gpu = "h100",
    model: flag.Model = "llama-3.1-8b",
    dtype: flag.Dtype = None,
    kv_dtype: flag.KvDtype = None,
    tp: flag.Tp = None,
    engine: flag.Engine = "vllm",
    max_batch: flag.MaxBatch = "256",
    kv_tokens: flag.KvTokens = None,
    chunked_prefill: flag.ChunkedPrefill = None,
    bandwidth_efficiency: flag.BandwidthEfficiency = "0.7",
    mfu: flag.Mfu = "0.5",
    step_overhead: Annotated[str, Option(metavar="TIME", help="Fixed cost of a step, such as 2ms.")] = "0",
    request_overhead: Annotated[str, Option(metavar="TIME", help="Delay of a request before the engine.")] = "0",
    api_key_env: Annotated[
        str | None, Option(metavar="NAME", help="Require the key that this environment variable holds.")
    ] = None,
) -> None:
    """Run a simulated OpenAI server with stated factors."""
    import os

    import uvloop

    from roofcal.calibration.factors.builtin import builtin_factors
    from roofcal.calibration.model.memory import require_fit
    from roofcal.calibration.model.step import Factors, central
    from roofcal.harness.resolve import resolve_deployment
    from roofcal.harness.simserver.server import SimulatedServer, serve_until_stopped
    from roofcal.harness.terminal import say
    from roofcal.results.errors import InputError
    from roofcal.results.readers.quantities import parse_seconds, parse_share

    deployment = resolve_deployment(
        gpu=gpu,
        model=model,
        dtype=dtype,
        kv_dtype=kv_dtype,
        tp=tp,
        engine=engine,
        max_batch=max_batch,
        kv_tokens=kv_tokens,
        chunked_prefill=chunked_prefill,
    )
    require_fit(deployment)
    efficiency = parse_share(str(bandwidth_efficiency), "--bandwidth-efficiency")
    step_s = parse_seconds(step_overhead, "--step-overhead", allow_zero=True, most=10)
    published = central(builtin_factors(deployment.gpu, deployment.engine, deployment.dtype, deployment.model)[0])
    factors = Factors(
        # What no flag states, and a calibration cannot see, is as published.
        allreduce_latency_s=published.allreduce_latency_s,
        routing_skew=published.routing_skew,
        bandwidth_efficiency=efficiency,
        kv_efficiency=efficiency,
        mfu=parse_share(str(mfu), "--mfu"),
        layer_overhead_s=step_s / deployment.model.layers,
        request_overhead_s=parse_seconds(request_overhead, "--request-overhead", allow_zero=True, most=60),
    )
    api_key = os.environ.get(api_key_env) if api_key_env else None
    if api_key_env and not api_key:
        raise InputError("the variable that --api-key-env names is not set. Export the key in it, or drop the flag.")

    def announce(url: str) -> None:
        cards = f"{deployment.tp} x {deployment.gpu.id}"
        stated = f"bandwidth efficiency {efficiency:g}, MFU {factors.mfu:g}"
        say(f"Simulating {deployment.model.name} in {deployment.dtype} on {cards} ({stated}) at {url}")

    uvloop.run(serve_until_stopped(SimulatedServer(deployment, factors, api_key=api_key), port, announce))

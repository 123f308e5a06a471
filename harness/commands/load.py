"""`roofcal load`."""

import os
import sys
from pathlib import Path
from typing import Annotated, Any

from typer import Exit, Option

from roofcal.harness import options as flags
from roofcal.results.errors import InputError, RoofcalError

_LENGTHS = "1000, 100..2000, normal:1000,200, lognormal:1000,800, exponential:200, or p50=1k,p99=8k."

Scenario = Annotated[str | None, Option(metavar="NAME", help="server (default), offline, single-stream, multi-stream.")]
Arrivals = Annotated[str | None, Option(metavar="KIND", help="poisson (default) or constant.")]
Burstiness = Annotated[str | None, Option(metavar="SHAPE", help="Gamma arrivals: 1 is Poisson, less is burstier.")]
PromptTokens = Annotated[str | None, Option(metavar="LENGTHS", help=f"Default 512. Such as {_LENGTHS}")]
OutputTokens = Annotated[str | None, Option(metavar="LENGTHS", help="Default 128. As for --prompt-tokens.")]
SharedPrefix = Annotated[str | None, Option(metavar="SHARE", help="Share of each prompt that is common to all.")]
Prompts = Annotated[Path | None, Option(metavar="FILE", help="Your own prompts, as JSONL.")]
FitContext = Annotated[bool, Option("--fit-context", help="Shorten requests that the server's context cannot hold.")]
AllowEos = Annotated[bool, Option("--allow-eos", help="Let replies end early, where the model would.")]
FindMaxRate = Annotated[bool, Option("--find-max-rate", help="Search for the highest rate that meets --slo.")]
StopEarly = Annotated[bool, Option(help="Stop a run whose queue grows without end, or whose requests all fail.")]
Workers = Annotated[int | None, Option(metavar="N", help="Client processes. Default: 1, or with --ray one a node.")]
Ray = Annotated[str | None, Option(metavar="ADDRESS", help="Run the workers on this Ray cluster.")]
ExtraBody = Annotated[str | None, Option(metavar="JSON", help="More fields for each request.")]
Timeout = Annotated[str | None, Option(metavar="SECONDS", help="Time after which a request has failed. Default: 600.")]


def load(
    url: flags.Url = None,
    rate: flags.Rate = None,
    concurrency: flags.Concurrency = None,
    scenario: Scenario = None,
    arrivals: Arrivals = None,
    burstiness: Burstiness = None,
    requests: flags.Requests = None,
    duration: flags.Duration = None,
    warmup: flags.Warmup = None,
    prompt_tokens: PromptTokens = None,
    output_tokens: OutputTokens = None,
    shared_prefix: SharedPrefix = None,
    trace: flags.Trace = None,
    time_scale: flags.TimeScale = 1.0,
    prompts: Prompts = None,
    fit_context: FitContext = False,
    allow_eos: AllowEos = False,
    seed: flags.Seed = 0,
    slo: flags.Slo = None,
    find_max_rate: FindMaxRate = False,
    stop_early: StopEarly = True,
    workers: Workers = None,
    ray: Ray = None,
    served_model: flags.ServedModel = None,
    api: flags.Api = None,
    api_key_env: flags.ApiKeyEnv = flags.DEFAULT_API_KEY_ENV,
    headers: flags.Header = None,
    ca_file: flags.CaFile = None,
    extra_body: ExtraBody = None,
    timeout: Timeout = None,
    gpu: flags.Gpu = None,
    model: flags.Model = None,
    dtype: flags.Dtype = None,
    kv_dtype: flags.KvDtype = None,
    tp: flags.Tp = None,
    replicas: flags.Replicas = None,
    price: flags.Price = None,
    engine: flags.Engine = None,
    max_batch: flags.MaxBatch = None,
    kv_tokens: flags.KvTokens = None,
    chunked_prefill: flags.ChunkedPrefill = None,
    strict: flags.Strict = False,
    archive: flags.Archive = flags.DEFAULT_ARCHIVE,
    json: flags.Json = False,
) -> None:
    """Load-test an endpoint. By default: Poisson arrivals, one a second, for 30 s."""
    given: dict[str, Any] = {name: str(value) if isinstance(value, Path) else value for name, value in locals().items()}
    if url is None:
        raise InputError("no endpoint was named. Add --url, such as --url http://localhost:8000.")
    # OpenBLAS starts a thread for each core, and they spin beside the first requests.
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    from roofcal.harness import terminal
    from roofcal.harness.measure.load import LoadInterrupted, run_load
    from roofcal.harness.measure.load_plan import LoadOptions
    from roofcal.harness.views.load import load_output, show_runs

    options = LoadOptions(**{name: given[name] for name in LoadOptions.__struct_fields__ if given[name] is not None})
    try:
        with terminal.progress() as progress:
            record = run_load(options, archive, progress, ["roofcal", *sys.argv[1:]])
    except LoadInterrupted as interruption:
        record = interruption.record
    if json:
        terminal.show_json(load_output(record, archive / record.id))
    else:
        show_runs(record)
        terminal.show_warnings(record.warnings)
        terminal.say(f"\nRecord: {archive / record.id}")
    if record.status == "interrupted":
        raise Exit(130)
    if not any(run.requests.ok for run in record.runs):
        errors = [f"{error.kind}: {error.message.rstrip('.')}" for run in record.runs for error in run.errors]
        raise RoofcalError(f"no request succeeded ({', '.join(errors[:1])}). See the server's log.")
    # A search is meant to overload the server, so only its result is judged.
    sound = (
        record.max_rate.rate is not None and record.max_rate.limited_by != "client" if record.max_rate else record.valid
    )
    if strict and not sound:
        raise Exit(3)

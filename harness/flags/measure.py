"""The flags of `load`, `calibrate`, `rerun` and `serve`."""

from typing import Any

from roofcal.harness.flags import parsers
from roofcal.harness.flags.groups import (
    ArchiveFlags,
    CredentialFlags,
    DeploymentFlags,
    EndpointFlags,
    GateFlags,
    HitRateFlags,
    LabelFlags,
    PriceFlags,
    RateFlags,
    SloFlags,
    WorkloadFlags,
)
from roofcal.harness.flags.options import Options, argument, flag, switch
from roofcal.harness.flags.parsers import count, json_object, number, one_of, or_infinite, seconds, share


class RunFlags(Options):
    """How a load is run."""

    requests: int | None = flag("N", "Requests per run, or sessions if there are turns.", count(10**8))
    duration: float | None = flag("TIME", "Length of a run.", seconds())
    warmup: float = flag("TIME", "Time at the start that is not counted.", seconds(least=0), 0.0)
    fit_context: bool = switch("Shorten requests that exceed the server's context length.")
    workers: int | None = flag(
        "N", "Client processes. Default: 1, or one per node with --ray.", count(1024), stored_as="value"
    )


class LoadTestFlags(SloFlags):
    """What `load` takes and `calibrate` does not, but for the SLO."""

    scenario: str | None = flag(
        "NAME",
        "server (the default), offline, single-stream or multi-stream, as in MLPerf.",
        one_of("server", "offline", "single-stream", "multi-stream"),
    )
    arrivals: str | None = flag("KIND", "poisson (the default) or constant.", one_of("poisson", "constant"))
    burstiness: float | None = flag(
        "SHAPE", "Gamma arrivals: 1 is Poisson, and less is burstier.", or_infinite(number(least=0.001))
    )
    allow_eos: bool = switch("Let replies end at EOS, before their requested length.")
    find_max_rate: bool = switch("Search for the highest rate that meets --slo.")
    gate: bool = switch("Exit with 3 if a run misses --slo or is invalid.")
    stop_early: bool = switch("Stop a run whose queue grows without bound, or whose requests all fail.", True)
    ray: str | None = flag("ADDRESS", "Run the workers on this Ray cluster.")


class LoadOptions(
    EndpointFlags,
    RateFlags,
    WorkloadFlags,
    RunFlags,
    LoadTestFlags,
    DeploymentFlags,
    PriceFlags,
    LabelFlags,
    ArchiveFlags,
):
    pass


class CalibrateOptions(LoadOptions, HitRateFlags, without=LoadTestFlags.flags.keys() - SloFlags.flags):
    """Its validation runs are load tests."""

    quick: bool = switch("Take fewer and shorter measurements.")
    threshold: float = flag("SHARE", "Flag gaps above this.", share(), 0.2)
    device: str | None = flag("NAME", "cpu, cuda or cuda:N. Default: a GPU if there is one.", parsers.device)
    cards: int | None = flag("N", "GPUs to load at once. Default: every idle one.", count(64), stored_as="value")
    allow_busy: bool = switch("Measure a GPU that another process is using.")
    kernels: str | None = flag("RECORD", "Reuse an earlier measurement of the server's GPU.")
    launch: str | None = flag("COMMAND", "Measure the GPU, then start this server, calibrate it and stop it.")
    # A large model may have to be downloaded and compiled.
    launch_timeout: float = flag("TIME", "How long to wait for that server.", seconds(), 1800.0)

    @property
    def has_server(self) -> bool:
        return self.url is not None or self.launch is not None


class RerunOptions(CredentialFlags, GateFlags, LabelFlags, ArchiveFlags):
    """What a record does not hold, or may not decide: secrets, and what to start or connect to."""

    record: str = argument("RECORD", "An id, a unique start or end of one, a path or latest.", required=True)
    url: str | None = flag("URL", "The endpoint. Default: the record's.")
    launch: bool = switch("Run the launch command that the record holds.")
    extra_body: dict[str, Any] | None = flag("JSON", "Values for the fields that the record withheld.", json_object)
    ray: str | None = flag("ADDRESS", "Send the load from this Ray cluster.")


class ServeOptions(DeploymentFlags, without=["replicas", "routing"]):
    port: int = flag("PORT", "On 127.0.0.1. 0 takes a free one.", count(65535, least=0), 8000)
    bandwidth_efficiency: float = flag("SHARE", "The true share of peak memory bandwidth.", share(), 0.7)
    mfu: float = flag("SHARE", "The true share of peak FLOP/s.", share(), 0.5)
    step_overhead: float = flag("TIME", "Per-step overhead, such as 2ms.", seconds(10, least=0), 0.0)
    request_overhead: float = flag("TIME", "Per-request delay before the engine.", seconds(60, least=0), 0.0)
    api_key_env: str | None = flag("NAME", "Require the key that this environment variable holds.")

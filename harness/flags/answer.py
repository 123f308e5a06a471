"""The flags of `predict`, `plan`, `check` and `fit`."""

from pathlib import Path

from roofcal.harness.flags import parsers
from roofcal.harness.flags.groups import (
    MOST_CLIENTS,
    MOST_TP,
    PRICE,
    ArchiveFlags,
    CostFlags,
    DeploymentFlags,
    FactorFlags,
    HitRateFlags,
    LabelFlags,
    MeanLengthFlags,
    PrefixFlags,
    RateFlags,
    SeedFlags,
    SloFlags,
    WorkloadFlags,
)
from roofcal.harness.flags.options import Options, argument, flag, switch
from roofcal.harness.flags.parsers import count, listed, number, path, share
from roofcal.results.errors import InputError


class Question(DeploymentFlags, HitRateFlags, FactorFlags, ArchiveFlags):
    """What `predict`, `plan` and `check` are all asked with."""


class TrainingFlags(Options):
    training: bool = switch("Predict training. --prompt-tokens is then the sequence length.")
    train_tokens: int | None = flag("N", "Tokens to train on, such as 15T.", count(1e17))
    goodput: float | None = flag("SHARE", "Share of the training time that is kept.", share())
    gpus: int | None = flag("N", "GPUs that train. Default: TP x replicas.", count(10**7))


class PageFlags(Options):
    report: Path | None = flag("FILE", "Also write the answer with its charts, as one offline HTML page.", path)

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.report and self.report.suffix.lower() not in (".html", ".htm"):  # a slip must overwrite no record
            raise InputError(f"--report writes HTML, and {self.report} does not end in .html. Give another name.")


class PredictOptions(Question, PageFlags, MeanLengthFlags, PrefixFlags, RateFlags, CostFlags, TrainingFlags):
    pass


def _priced(text: str, name: str) -> tuple[str, float]:
    """`h100=2.50`, or a price with no GPU."""
    gpu, _, price = text.rpartition("=")
    return gpu.strip(), PRICE(price, name)


class PlanOptions(
    WorkloadFlags, SloFlags, Question, PageFlags, without=["gpu", "dtype", "tp", "replicas", "kv_tokens", "first_order"]
):
    rate: tuple[float, ...] = flag("R", "Peak requests per second, with Poisson arrivals.", listed(number(1e6)), ())
    user_tok_s: float | None = flag("N", "Tok/s/user that 99% of requests must get.", number(1e5, least=0.01))
    gpus: tuple[str, ...] = flag("ID,...", "GPUs to search. Default: h100, h200 and b200.", listed(), (), key="gpu")
    dtypes: tuple[str, ...] = flag(
        "TYPE,...", "Precisions to search. Default: the checkpoint's, and fp8.", listed(parsers.dtype), (), key="dtype"
    )
    tp_sizes: tuple[int, ...] = flag(
        "N,...",
        "Tensor-parallel sizes to search. Default: 1 to 8, or more if need be.",
        listed(count(MOST_TP)),
        (),
        key="tp",
    )
    price: tuple[tuple[str, float], ...] = flag(
        "ID=USD,...", "Prices of a GPU-hour, such as h100=2.50. Default: dated samples.", listed(_priced), ()
    )
    pools: bool | None = switch("Plan separate prefill and decode pools. Default: only say whether they pay.", None)
    daily_profile: str | None = flag(
        "LIST|FILE",
        "A day's traffic to price: rates or percentages, such as 20%,100%,60%, or a table of hour and rate.",
    )
    node_gpus: int = flag("N", "Rent only whole nodes of this many GPUs.", count(1024), 1)
    max_load: float = flag("SHARE", "The most of its capacity that a fleet may use.", share(), 0.9)
    utilization: float = flag("SHARE", "Mean traffic as a share of the planned rate.", share(), 1.0)
    api_price: float | None = flag("USD", "A hosted API's price in $/M output tokens, to compare with.", number(1e4))
    api_prompt_price: float | None = flag("USD", "Its price in $/M prompt tokens.", number(1e4, least=0))

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.api_prompt_price is not None and self.api_price is None:
            raise InputError("--api-prompt-price needs the price of output tokens too. Add --api-price.")


def _span(text: str, name: str) -> tuple[float, ...]:
    """`125`, or the two ends of `100..150`."""
    ends = tuple(number()(end.strip(), name) for end in text.split("..", 1))
    if ends[0] > ends[-1] or "..." in text:
        raise InputError(f"{name} cannot be {text[:40]!r}. Write a range from low to high, such as 100..150.")
    return ends


class CheckOptions(Question, MeanLengthFlags, PrefixFlags, SloFlags, CostFlags):
    tok_s: tuple[float, ...] = flag(
        "N|FROM..TO", "The claim, or its range: output tok/s, summed over all requests and GPUs.", _span, ()
    )
    concurrency: tuple[int, ...] = flag("N", "Concurrent requests behind the figure.", listed(count(MOST_CLIENTS)), ())
    speculative: float | None = flag("TOKENS", "Tokens per step with speculative decoding.", number(64, least=1))
    mlperf: Path | None = flag("FILE", "An mlperf_log_summary.txt to translate.", path)
    mlperf_benchmark: str | None = flag("NAME", "Take --tok-s as a leaderboard figure, such as of llama2-70b-99.")
    mlperf_scenario: str | None = flag(
        "NAME", "That figure's scenario: server or offline.", parsers.one_of("server", "offline")
    )
    mlperf_slo: str | None = flag("BOUNDS", "That figure's latency bounds. Default: the benchmark's, for server.")
    mlperf_output_tokens: int | None = flag("N", "That figure's mean output length. Default: an estimate.", count())
    mlperf_dtype: str | None = flag("TYPE", "That result's precision. Default: the GPU's lowest.", parsers.dtype)
    mlperf_prompt_tokens: int | None = flag("N", "Its mean prompt length. Default: an estimate.", count())


class FitOptions(SeedFlags, LabelFlags, ArchiveFlags):
    table: Path = argument("TABLE", "A table of loads and their measurements.", path, required=True)
    out: Path | None = flag("FILE", "Write the rows as CSV, with predictions added.", path, stored_as=None)

"""The names by which users ask for a figure, as in `--gate ttft.p99=10%` and `--metric output_tok_s`."""

import re

from roofcal.results.errors import InputError, did_you_mean
from roofcal.results.labels import latency_metric
from roofcal.results.metrics.slo import METRICS
from roofcal.results.readers.quantities import parse_share
from roofcal.results.schema.factors import FACTORS

Limits = dict[str, float]  # by metric, the share by which it may get worse

RUN_FIGURES = ("output_tok_s", "req_s", "goodput_req_s", "usd_per_mtok")
_OTHER_FIGURES = ("max_rate", "tok_s", "time_ms", *FACTORS)
_ALIASES = {"throughput": "output_tok_s", "goodput": "goodput_req_s", "cost": "usd_per_mtok"}
_LATENCY = re.compile(rf"({'|'.join(METRICS)})(?:[._](mean|median|max|p[0-9]{{1,2}}(?:\.[0-9]{{1,3}})?))?(_ms)?")
_MOST_LIMIT = 100.0


def latency_parts(metric: str) -> tuple[str, str] | None:
    """Split a metric such as `ttft_p99_ms` into its latency and its statistic. None if it is not a latency."""
    match = _LATENCY.fullmatch(metric)
    return (match[1], match[2] or "mean") if match else None


def parse_metric(text: str, flag: str) -> str:
    """Turn a figure's name into its metric: `ttft.p99` into `ttft_p99_ms`. As in an SLO, a bare `ttft` is its p99."""
    name = text.strip().lower().replace("-", "_")
    if match := _LATENCY.fullmatch(name):
        statistic = (match[2] or ("mean" if match[3] else "p99")).replace("median", "p50")
        if statistic == "max" or (statistic != "mean" and float(statistic[1:]) == 0):
            raise InputError(f"{flag} cannot judge {name}, which is one request. Use a percentile, such as p99.9.")
        return latency_metric(match[1], statistic if statistic == "mean" else f"p{float(statistic[1:]):g}")
    if (name := _ALIASES.get(name, name)) in (*RUN_FIGURES, *_OTHER_FIGURES):
        return name
    latencies = [f"{latency}.{statistic}" for latency in METRICS for statistic in ("mean", "p50", "p99")]
    hint = did_you_mean(name[:40], [*latencies, *RUN_FIGURES, *_OTHER_FIGURES])
    raise InputError(f"{flag} knows no figure {text.strip()[:40]!r}. {hint}")


def parse_gate(text: str, flag: str) -> Limits:
    """Parse `ttft.p99=10%,tpot.mean=5%`."""
    limits: Limits = {}
    for part in filter(str.strip, text.split(",")) if text.strip(", ") else [text]:
        name, *limit = re.split(r"<=|[=<:]", part, maxsplit=1)
        if not limit or not re.fullmatch(r".*%|0?\.[0-9]+|0", limit[0].strip()):
            raise InputError(
                f"{flag} cannot use {part.strip()[:40]!r}. Give each figure and how much worse it may get, "
                "such as ttft.p99=10%,tpot.mean=5%."
            )
        if (metric := parse_metric(name, flag)) in limits:
            raise InputError(f"{flag} names {name.strip()} twice. Keep one.")
        limits[metric] = parse_share(limit[0].strip(), flag, allow_zero=True, most=_MOST_LIMIT)
    return limits

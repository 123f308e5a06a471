"""Check an imported run against itself. Another tool's file has summaries only, so the margins are wide."""

import math
from collections.abc import Iterator

from roofcal.results.metrics.streaming import BURST_S
from roofcal.results.schema.findings import Notice
from roofcal.results.schema.runs import Latency, Run
from roofcal.results.text import figure

_TPOT_TOLERANCE = 0.2  # beyond the spread between requests
_RATE_RATIO = 1.5  # the tools take their rates over different windows
_LEAST_LAG_MS = 50
_LAG_SHARE = 0.1  # of the mean TTFT
_OVERLOAD_SHARE = 0.1
_DRAIN_REPLIES = 4  # the last reply of a run may be this many times the mean


def contradiction(what: str) -> Notice:
    return Notice("contradicts_itself", f"The file contradicts itself: {what}. Run the benchmark again.", True)


def check_import(run: Run) -> None:
    """Add warnings about what the run's own figures show, and withhold a TPOT that its latencies rule out."""
    if notice := _wrong_tpot(run) or _buffered(run):
        run.warnings.append(notice)
        run.tpot_ms = run.itl_ms = None
    run.warnings += _wrong_percentiles(run)
    # Failures, or a throughput past the GPUs' limit, already explain why the rates would not add up.
    if not any(warning.invalidates for warning in run.warnings):
        run.warnings += _wrong_rates(run)
    run.warnings += _client_lag(run)
    if not run.requests.failures_known:
        message = (
            "The file does not count failed requests, so its figures may cover only a few of those sent. "
            "Check the tool's log. SGLang's benchmark lists failures with --output-details."
        )
        run.warnings.append(Notice("failures_unknown", message))
    if notice := _overloaded(run):
        run.warnings.append(notice)
        run.saturated = True


def _mean(latency: Latency | None) -> float:
    return (latency and latency.mean) or 0.0


def _reply_tokens(run: Run) -> float:
    return run.output_tokens / max(run.requests.ok, 1)


def _wrong_tpot(run: Run) -> Notice | None:
    """Check that E2E latency = TTFT + TPOT x (tokens - 1), allowing for the spread of TPOT between requests."""
    tpot, decode_ms = run.tpot_ms, _mean(run.e2e_ms) - _mean(run.ttft_ms)
    if not (tpot and tpot.mean and _mean(run.ttft_ms) and decode_ms > 0 and _reply_tokens(run) >= 2):
        return None
    implied_ms = decode_ms / (_reply_tokens(run) - 1)
    spread_ms = abs(tpot.p99 - tpot.p50) if tpot.p99 and tpot.p50 else tpot.mean / 2
    # A few very short replies can raise the mean TPOT without limit, but not the median.
    typical_ms = min(tpot.mean, tpot.p50 or tpot.mean)
    if (1 - _TPOT_TOLERANCE) * typical_ms - spread_ms <= implied_ms <= (1 + _TPOT_TOLERANCE) * tpot.mean + spread_ms:
        return None
    return contradiction(
        f"it reports a TPOT of {figure(tpot.mean)} ms, but its latencies and lengths give {figure(implied_ms)} ms. "
        "The tool may have counted chunks as tokens, so TPOT and ITL are withheld"
    )


def _buffered(run: Run) -> Notice | None:
    if not 0 < _mean(run.tpot_ms) < 1e3 * BURST_S:
        return None
    message = f"A TPOT of {figure(_mean(run.tpot_ms))} ms means that the stream was buffered. TPOT and ITL are withheld"
    return Notice("buffered_stream", f"{message}, and TTFT includes the time in the buffer.")


def _e2e_s(run: Run) -> float:
    """The mean end-to-end latency, which vLLM's file has only on request."""
    tpot_ms = min(_mean(run.tpot_ms), (run.tpot_ms and run.tpot_ms.p50) or math.inf)
    return (_mean(run.e2e_ms) or _mean(run.ttft_ms) + tpot_ms * max(0.0, _reply_tokens(run) - 1)) / 1e3


def _wrong_percentiles(run: Run) -> Iterator[Notice]:
    latencies = {"TTFT": run.ttft_ms, "TPOT": run.tpot_ms, "ITL": run.itl_ms, "end-to-end latency": run.e2e_ms}
    for name, latency in latencies.items():
        if latency:
            ranks = [value for value in (latency.p50, latency.p90, latency.p99, latency.max) if value]
            if ranks != sorted(ranks) or _mean(latency) > 1.001 * (latency.max or math.inf):
                yield contradiction(f"the statistics of its {name} are out of order")
            elif latency.mean and latency.mean < (latency.p50 or 0) / 2:
                yield contradiction(f"its mean {name} is under half of the median")
    if _mean(run.ttft_ms) > 1.01 * (_mean(run.e2e_ms) or math.inf):
        yield contradiction("its mean TTFT is longer than its mean end-to-end latency")


def _wrong_rates(run: Run) -> Iterator[Notice]:
    if not run.req_s:
        return
    implied_tok_s = run.req_s * _reply_tokens(run)
    if implied_tok_s and run.output_tok_s and not 1 / _RATE_RATIO <= run.output_tok_s / implied_tok_s <= _RATE_RATIO:
        yield contradiction(
            f"it reports {figure(run.output_tok_s)} tok/s, but its req/s and lengths give {figure(implied_tok_s)}"
        )
    count, in_flight = run.requests.ok, run.req_s * _e2e_s(run)  # Little's law
    if run.concurrency and in_flight > _RATE_RATIO * run.concurrency:
        yield contradiction(
            f"its req/s and latency need {figure(in_flight)} requests in flight, at concurrency {run.concurrency:,}"
        )
    elif count and in_flight > _RATE_RATIO * count:
        yield contradiction(f"its mean request took {figure(_e2e_s(run))} s, in a run of {figure(count / run.req_s)} s")
    if run.rate and count and run.req_s > run.rate * (_RATE_RATIO + 10 / math.sqrt(count)):
        yield contradiction(f"it served {figure(run.req_s)} req/s of the {run.rate:g} offered")


def _client_lag(run: Run) -> Iterator[Notice]:
    lag_ms = _mean(run.send_lag_ms)
    is_paced = run.rate or any(warning.code == "several_stages" for warning in run.warnings)
    if is_paced and lag_ms > max(_LEAST_LAG_MS, _LAG_SHARE * _mean(run.ttft_ms)):
        yield Notice(
            "client_lag",
            f"The tool sent requests {figure(lag_ms)} ms late on average, and its latencies leave that wait out. "
            "The client or the server was overloaded. Lower the rate, or give the client more workers.",
            True,
        )


def _overloaded(run: Run) -> Notice | None:
    """Warn if the run took longer than Poisson arrivals and its last reply could explain."""
    count = run.requests.ok
    if not (run.rate and run.req_s and count) or any(warning.code == "client_cap" for warning in run.warnings):
        return None
    arrivals_s = max(run.requests.scheduled, count) / run.rate * (1 + _OVERLOAD_SHARE + 3 / math.sqrt(count))
    reply_s = (_mean(run.tpot_ms) * _reply_tokens(run) or _mean(run.e2e_ms) - _mean(run.ttft_ms)) / 1e3
    if count / run.req_s <= arrivals_s + _DRAIN_REPLIES * reply_s:
        return None
    return Notice(
        "saturated",
        f"The run was overloaded: it served {figure(run.req_s)} req/s of the {run.rate:g} offered. "
        "Its latencies depend on how long it lasted. Lower the rate.",
    )

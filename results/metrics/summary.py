"""From samples to a summary. Measured and simulated runs go through the same function.

Samples are read in pieces, several times over, so memory does not grow with the run.
"""

import math
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence

import numpy as np
from msgspec.structs import replace

from roofcal.results.metrics.breakdown import Breakdown, SessionAges
from roofcal.results.metrics.cost import usd_per_mtok
from roofcal.results.metrics.latencies import Mask, ended_s, failed, measured, request_latencies_s, token_gaps_s
from roofcal.results.metrics.quantiles import USUAL_PERCENTILES, Distribution, Values, latency_of
from roofcal.results.metrics.slo import Bound, Slo, allowed_misses, parse_slo, samples_needed, slo_text
from roofcal.results.metrics.streaming import Streaming
from roofcal.results.metrics.timeline import Flow, choose_window, server_load
from roofcal.results.metrics.unanswered import Waits, least_latencies_s, unanswered
from roofcal.results.metrics.validity import Evidence, judge
from roofcal.results.schema.findings import is_valid
from roofcal.results.schema.requests import Outcome, Samples, error_kind
from roofcal.results.schema.runs import (
    BoundResult,
    ErrorCount,
    Latency,
    RequestCounts,
    Run,
    RunSetup,
    ServerSample,
    SloResult,
    Window,
)

# Goes up when a change would give other figures for the same server.
LOAD_METHOD = 1

_SERIES = ("ttft", "tpot", "e2e", "send_lag", "itl", "chunk_gap", "decode")


def summarize(
    samples: Samples,
    *,
    rate: float | None,
    concurrency: int | None,
    warmup_s: float = 0.0,
    slo: Slo | None = None,
    usd_per_hour: float | None = None,
) -> Run:
    """Summarise a run's samples. `usd_per_hour` is the price of all the GPUs behind the endpoint."""
    text = slo_text(slo) if slo else None
    setup = RunSetup(rate=rate, concurrency=concurrency, warmup_s=warmup_s, slo=text, usd_per_hour=usd_per_hour)
    return summarize_pieces(lambda: [samples], setup)


def summarize_pieces(
    pieces: Callable[[], Iterable[Samples]], setup: RunSetup, readings: Sequence[ServerSample] = ()
) -> Run:
    slo = parse_slo(setup.slo) if setup.slo else ()
    tally = _Tally(setup.warmup_s, slo)
    for piece in pieces():
        tally.add(piece)
    answered_s = {name: series.mean for name, series in tally.series.items() if series.count}
    for piece in pieces() if tally.unanswered else ():
        tally.add_unanswered(piece, answered_s)
    for piece in pieces():
        for name, values, weights in _series(piece, setup.warmup_s):
            tally.series[name].refine(values, weights)
        for name, values, _ in _overdue(piece, setup.warmup_s, answered_s) if tally.unanswered else ():
            tally.series[name].refine(values)
    flow = Flow(tally.window(), tally.end_s, slo)
    evidence = Evidence(setup, tally.series["ttft"].latency(), tally.last_due_s, tally.end_s)
    streaming, waits = Streaming(setup.warmup_s), Waits(setup, tally.end_s)
    breakdown = Breakdown(setup.warmup_s, slo, setup.ramp, by_turn=tally.ages.has_later_turns)
    for piece in pieces():
        for reader in (flow, evidence, breakdown, streaming, waits):
            reader.add(piece)
    if flow.window.steady and not flow.tokens:  # it fell between two sparse requests
        flow = Flow(Window(setup.warmup_s, tally.end_s, False), tally.end_s, slo)
        for piece in pieces():
            flow.add(piece)
    run = _run(setup, tally, flow, readings)
    run.query_ms = _query_latency(pieces, setup.warmup_s) if setup.lockstep else None
    run.client = evidence.client()
    stall = waits.stall(answered_s.get("ttft", 0), answered_s.get("chunk_gap", 0), evidence.longest_pause_s)
    evidence.stalled = bool(stall and stall.invalidates)
    _withhold(run, streaming.withheld(), evidence.stalled)
    breakdown.add_latencies(pieces)
    run.turns = breakdown.turns(run.withheld)
    run.stages = list(breakdown.stages(run.withheld, tally.end_s if setup.stopped else math.inf))
    in_slo = any(bound.metric in run.withheld for bound in slo)
    buffering = streaming.notices(in_slo, evidence.share_of_run(evidence.paused_s + evidence.busy_s))
    run.warnings = [*filter(None, [stall]), *waits.notices(), *buffering, *judge(run, evidence)]
    run.valid = is_valid(run.warnings)
    run.saturated = any(warning.code == "saturated" for warning in run.warnings)
    return run


def _withhold(run: Run, latencies: list[str], stalled: bool) -> None:
    """Remove these latencies, and every claim that rests on them. After a stall, no bound counts as met."""
    run.withheld = latencies
    for name in latencies:
        setattr(run, f"{name}_ms", None)
    if run.slo is None:
        return
    bounds = [
        replace(bound, value_ms=None, met=False, needed=None)
        if bound.metric in latencies or (stalled and bound.met)
        else bound
        for bound in run.slo.bounds
    ]
    if bounds != run.slo.bounds:
        run.slo = SloResult(False, False, bounds)
    if any(bound.metric in latencies for bound in bounds):
        run.goodput_req_s = None


def _overdue(samples: Samples, warmup_s: float, answered_s: dict[str, float]) -> Iterator[tuple[str, Values, Mask]]:
    """Yield the unanswered requests' waits that already exceed the answered mean, and which of them were cut short.

    A shorter wait says nothing, and would only pull the figures down.
    """
    rows = unanswered(samples, warmup_s)
    for name, values in least_latencies_s(rows).items():
        slow = values > answered_s.get(name, math.inf)
        yield name, values[slow], rows["error"][slow] == Outcome.CUT_SHORT


def _series(samples: Samples, warmup_s: float) -> Iterator[tuple[str, Values, Values | None]]:
    """Yield each latency's values in one piece of the samples, with their weights."""
    kept = measured(samples.requests, warmup_s)
    rows = samples.requests[kept]
    for name, values in request_latencies_s(rows).items():
        yield name, values[~np.isnan(values)], None
    yield "decode", np.nan_to_num(rows["last_s"] - rows["first_s"]), None
    gaps = slice(None) if kept.all() else np.repeat(kept, samples.requests["gaps"])
    yield "itl", token_gaps_s(samples)[gaps], samples.gap_tokens[gaps]
    yield "chunk_gap", samples.gap_s[gaps], None


class _Tally:
    """The counts and extremes of the first pass."""

    def __init__(self, warmup_s: float, slo: Slo) -> None:
        self.warmup_s = warmup_s
        self.series = {
            name: Distribution([*USUAL_PERCENTILES, *(b.percentile for b in slo if b.metric == name and b.percentile)])
            for name in _SERIES
        }
        self.misses = dict.fromkeys(slo, 0)
        self.timed_out: Counter[str] = Counter()  # values in each series from requests that also count as failed
        self.errors: Counter[str] = Counter()
        self.messages: dict[str, str] = {}
        self.rows = self.ok = self.served = self.unserved = self.unanswered = 0
        self.prompt_tokens = self.output_tokens = 0
        self.cached_tokens: int | None = None
        self.ages = SessionAges()
        self.last_due_s = 0.0  # of a first turn, as the load falls once the last session has begun
        self.end_s = 0.0
        self.first_token_s = self.first_end_s = math.inf

    def add(self, samples: Samples) -> None:
        rows = samples.requests
        self.messages = samples.messages | self.messages
        ok, kept = rows[rows["error"] == Outcome.OK], rows[measured(rows, self.warmup_s)]
        self.rows += len(rows)
        self.ok += len(ok)
        self.served += len(kept)
        self.unanswered += len(unanswered(samples, self.warmup_s))
        self.unserved += int((failed(rows) & (rows["scheduled_s"] >= self.warmup_s)).sum())
        self.errors.update(error_kind(*pair) for pair in rows[failed(rows)][["error", "status"]].tolist())
        self.prompt_tokens += int(kept["prompt_tokens"].sum(dtype=np.int64))
        self.output_tokens += int(kept["output_tokens"].sum(dtype=np.int64))
        if (kept["cached_tokens"] >= 0).any():
            self.cached_tokens = (self.cached_tokens or 0) + int(kept["cached_tokens"].clip(0).sum(dtype=np.int64))
        self.ages.add(rows)
        self.last_due_s = float(rows["scheduled_s"][rows["turn"] == 0].max(initial=self.last_due_s))
        self.end_s = float(ended_s(rows).max(initial=self.end_s))
        self.first_token_s = float(ok["first_s"].min(initial=self.first_token_s))
        self.first_end_s = float(ok["last_s"].min(initial=self.first_end_s))
        for name, values, weights in _series(samples, self.warmup_s):
            self.series[name].add(values, weights)
            self._count_misses(name, values, weights)

    def add_unanswered(self, samples: Samples, answered_s: dict[str, float]) -> None:
        for name, values, cut_short in _overdue(samples, self.warmup_s, answered_s):
            self.series[name].add(values)
            self._count_misses(name, values[cut_short], None)
            self.timed_out[name] += int((~cut_short).sum())

    def _count_misses(self, name: str, values: Values, weights: Values | None) -> None:
        for bound in self.misses:
            if bound.metric == name:
                over = values > bound.limit_s
                self.misses[bound] += int(over.sum() if weights is None else weights[over].sum(dtype=np.int64))

    def window(self) -> Window:
        """Choose the steady window. It opens once a long request or session begun at the start would have finished."""
        decode = self.series["decode"]
        filled_s = max(self.first_end_s, self.first_token_s + decode.percentile(90)) if decode.count else math.inf
        filled_s += self.ages.filled_s()
        return choose_window(warmup_s=self.warmup_s, filled_s=filled_s, last_due_s=self.last_due_s, end_s=self.end_s)


def _run(setup: RunSetup, tally: _Tally, flow: Flow, readings: Sequence[ServerSample]) -> Run:
    output_tok_s = flow.per_second(flow.tokens) if flow.tokens else None
    req_s = flow.per_second(flow.requests) if flow.tokens else None
    price, server = setup.usd_per_hour, server_load(readings, flow.window)
    cached_share = server.cache_hit_share if server else None
    if tally.cached_tokens is not None and tally.prompt_tokens:
        cached_share = tally.cached_tokens / tally.prompt_tokens
    return Run(
        rate=setup.rate,
        concurrency=setup.concurrency,
        valid=True,
        warnings=[],
        requests=RequestCounts(max(setup.scheduled or 0, tally.rows), tally.ok, tally.errors.total()),
        prompt_tokens=tally.prompt_tokens,
        output_tokens=tally.output_tokens,
        req_s=req_s,
        goodput_req_s=flow.per_second(flow.good) if setup.slo else None,
        output_tok_s=output_tok_s,
        usd_per_mtok=usd_per_mtok(price, output_tok_s) if price is not None and output_tok_s else None,
        ttft_ms=tally.series["ttft"].latency(),
        tpot_ms=tally.series["tpot"].latency(),
        itl_ms=tally.series["itl"].latency(),
        e2e_ms=tally.series["e2e"].latency(),
        send_lag_ms=tally.series["send_lag"].latency(),
        chunk_gap_ms=tally.series["chunk_gap"].latency(),
        measured_requests=tally.served,
        cached_tokens=tally.cached_tokens,
        cached_share=cached_share,
        input_tok_s=flow.per_second(flow.prompt_tokens) if flow.prompt_tokens else None,
        usd_per_request=price / 3600 / req_s if price is not None and req_s else None,
        sessions=tally.ages.sessions if setup.mean_turns else None,
        errors=[ErrorCount(kind, count, tally.messages.get(kind, "")) for kind, count in tally.errors.most_common()],
        window=flow.window,
        in_flight=flow.in_flight(closed=setup.concurrency is not None),
        slo=_slo_result(tally, setup) if setup.slo else None,
        server=server,
        timeline=flow.moments(readings) if tally.rows else [],
        setup=setup,
    )


def _query_latency(pieces: Callable[[], Iterable[Samples]], warmup_s: float) -> Latency | None:
    """Compute multi-stream query latency. The requests of one query share their scheduled time."""
    queries: dict[float, float] = {}
    for piece in pieces():
        rows = piece.requests[measured(piece.requests, warmup_s)]
        for due_s, last_s in rows[["scheduled_s", "last_s"]].tolist():
            queries[due_s] = max(queries.get(due_s, 0.0), last_s - due_s)
    return latency_of(np.array(list(queries.values())))


def _slo_result(tally: _Tally, setup: RunSetup) -> SloResult:
    bounds = [_bound_result(bound, tally) for bound in tally.misses]
    met = all(bound.met for bound in bounds) and setup.stopped not in ("overload", "failures", "objective", "silence")
    return SloResult(met, met and all(bound.samples >= (bound.needed or 0) for bound in bounds), bounds)


def _bound_result(bound: Bound, tally: _Tally) -> BoundResult:
    """Judge one SLO bound. A failed request misses every bound; a one-token reply cannot miss TPOT."""
    series, percentile, served = tally.series[bound.metric], bound.percentile, tally.served
    lost = tally.unserved * (math.ceil(series.count / served) if bound.metric == "itl" and series.count else 1)
    samples, misses = series.count - tally.timed_out[bound.metric] + lost, tally.misses[bound] + lost
    value_s = None
    if series.count:
        value_s = series.percentile(percentile) if percentile else getattr(series, bound.statistic)
    within_limit = not lost and (value_s or 0) <= bound.limit_s
    met = misses <= allowed_misses(samples, percentile) if percentile else within_limit
    return BoundResult(
        metric=bound.metric,
        statistic=bound.statistic,
        limit_ms=round(bound.limit_s * 1e3, 6),
        value_ms=None if value_s is None else round(value_s * 1e3, 6),
        met=met and served > 0,
        samples=samples,
        misses=misses,
        needed=samples_needed(percentile, misses) if percentile and met and samples else None,
    )

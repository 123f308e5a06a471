"""The warnings of a load run, and which of them make it invalid."""

from collections.abc import Iterator

import numpy as np

from roofcal.results.metrics.latencies import measured
from roofcal.results.schema.findings import Notice
from roofcal.results.schema.requests import Samples, StreamCounts
from roofcal.results.schema.runs import ClientLoad, Latency, Run, RunSetup
from roofcal.results.text import figure

# A p99 moves once a hundredth of the requests are touched.
TAIL_SHARE = 0.01
LATE_S = 0.010
STALL_S = 0.020
STALLED_SHARE = 0.005
JITTER_SHARE = 0.1
SHARED_SHARE = 0.001  # of chunks that may share a read, while reading late is taken to have cost nothing
TTFT_SHARE = 0.1  # a delay below this share of the median TTFT is tolerated, however long
PROMPT_TOLERANCE = 0.1
CACHE_SHARE = 0.05
TEMPLATE_TOKENS = 64  # of a chat template, which every prompt shares and none can be shorter than
QUEUE_GROWTH = 0.05  # seconds of TTFT gained per second: arrivals outrun the server by this share
LITTLE_TOLERANCE = 0.25


class Evidence:
    """What the checks need beyond the summary, accumulated over the pieces of the samples."""

    def __init__(self, setup: RunSetup, ttft: Latency | None, last_due_s: float, end_s: float) -> None:
        self.setup, self.last_due_s, self.end_s = setup, last_due_s, end_s
        # Requests that are all due at once cannot all leave at once, and there it is throughput that counts.
        scale_s = end_s if last_due_s == 0 else (ttft.p50 or 0) / 1e3 if ttft else 0.0
        self.late_s, self.stall_s = max(LATE_S, TTFT_SHARE * scale_s), max(STALL_S, TTFT_SHARE * scale_s)
        self.late = self.late_connecting = self.wrong_outputs = self.wrong_prompts = self.counted = self.too_few = 0
        self.asked_output_tokens = self.asked_prompt_tokens = self.cached_beyond_template = self.pauses = 0
        self.history_tokens = self.asked_history_tokens = 0
        self.cpu_s = self.paused_s = self.longest_pause_s = self.busy_s = self.long_paused_s = self.long_busy_s = 0.0
        self.counts, self.gaps, self.shared_chunks = StreamCounts(), 0, 0
        self.stalled = False  # the server stopped answering, which is not saturation
        self.thirds_ttft_s, self.thirds = np.zeros((2, 3))

    def add(self, samples: Samples) -> None:
        rows = samples.requests[measured(samples.requests, self.setup.warmup_s)]
        late = rows["sent_s"] - rows["scheduled_s"] > self.late_s
        self.late += int(late.sum())
        self.late_connecting += int((late & rows["waited"]).sum())
        self.counted += int(rows["counted"].sum())
        self.too_few += int((rows["counted"] & (rows["output_tokens"] < 0.8 * rows["asked_output_tokens"])).sum())
        self.wrong_outputs += int(((rows["output_tokens"] != rows["asked_output_tokens"]) & ~rows["counted"]).sum())
        later = rows["turn"] > 0  # their length depends on the server's replies, and is judged apart
        self.history_tokens += int(rows["prompt_tokens"][later].sum(dtype=np.int64))
        self.asked_history_tokens += int(rows["asked_prompt_tokens"][later].sum(dtype=np.int64))
        asked = np.where(later, rows["prompt_tokens"], rows["asked_prompt_tokens"])
        self.wrong_prompts += int((abs(rows["prompt_tokens"] - asked) > np.maximum(PROMPT_TOLERANCE * asked, 2)).sum())
        self.asked_prompt_tokens += int(asked.sum(dtype=np.int64))
        self.asked_output_tokens += int(rows["asked_output_tokens"].sum(dtype=np.int64))
        beyond = rows["cached_tokens"] > np.minimum(TEMPLATE_TOKENS, rows["prompt_tokens"] * 0.75)
        self.cached_beyond_template += int(rows["cached_tokens"][beyond].sum(dtype=np.int64))
        if samples.counts:
            self.counts += samples.counts
            self.gaps += len(samples.gap_s)
            self.shared_chunks += int(np.count_nonzero(samples.gap_s == 0))
        self._add_stalls(samples)
        self._add_trend(samples)

    def _add_stalls(self, samples: Samples) -> None:
        stalls = samples.stalls[samples.stalls["at_s"] >= self.setup.warmup_s]
        late_s = stalls["late_s"].astype(np.float64)
        paused = stalls["cpu_s"] < late_s / 2
        self.cpu_s += samples.cpu_s
        self.pauses += int(paused.sum())
        self.paused_s += float(late_s[paused].sum())
        self.busy_s += float(late_s[~paused].sum())
        self.longest_pause_s = float(late_s[paused].max(initial=self.longest_pause_s))
        self.long_paused_s += float(late_s[paused & (late_s > self.stall_s)].sum())
        self.long_busy_s += float(late_s[~paused & (late_s > self.stall_s)].sum())

    def _add_trend(self, samples: Samples) -> None:
        rows = samples.requests[~np.isnan(samples.requests["first_s"])]
        third = (3 * rows["scheduled_s"] / (self.last_due_s or 1)).astype(np.int64).clip(0, 2)
        self.thirds_ttft_s += np.bincount(third, rows["first_s"] - rows["sent_s"], 3)
        self.thirds += np.bincount(third, minlength=3)

    def client(self) -> ClientLoad | None:
        """Summarise the client's CPU use and stalls. A simulation has no client, and gives None."""
        if not self.cpu_s:
            return None
        return ClientLoad(
            cpu_s=self.cpu_s,
            pauses=self.pauses,
            paused_s=self.paused_s,
            longest_pause_ms=self.longest_pause_s * 1e3,
            busy_s=self.busy_s,
            clock=self.counts.clock,
            clock_steps=self.counts.clock_steps,
            shared_chunks=self.shared_chunks if self.counts.reads else None,
        )

    @property
    def late_reads_matter(self) -> bool:
        """False if every chunk has the kernel's own timestamp, and no request waited for a reply to be read."""
        exact = self.counts.clock == "kernel" and self.shared_chunks <= SHARED_SHARE * self.gaps
        return not exact or self.setup.concurrency is not None

    def share_of_run(self, seconds: float) -> float:
        return seconds / self.setup.workers / max(self.end_s - self.setup.warmup_s, 1e-9)


def judge(run: Run, evidence: Evidence) -> list[Notice]:
    checks = (_failures, _stop, _pauses, _lag, _jitter, _lengths, _sessions, _saturation, _cache, _server, _method)
    return [notice for check in checks for notice in check(run, evidence)]


def _failures(run: Run, evidence: Evidence) -> Iterator[Notice]:
    counts = run.requests
    if counts.failed:
        kinds = ", ".join(f"{error.count:,} {error.kind}" for error in run.errors)
        first = run.errors[0]
        quoted = f" The first {first.kind}: {first.message.rstrip('.')}." if first.message else ""
        remedy = "Raise --timeout or lower the load." if first.kind == "timeout" else "See the server's log."
        yield Notice(
            "failed_requests",
            f"{counts.failed:,} of {counts.scheduled:,} requests failed ({kinds}).{quoted} {remedy}",
            counts.failed > TAIL_SHARE * (counts.ok + counts.failed),
        )
    if not run.measured_requests and (counts.ok or not counts.failed):
        remedy = "Run for longer, or shorten --warmup." if evidence.setup.warmup_s else "Run for longer."
        yield Notice("no_samples", f"No request was measured to its end. {remedy}", True)


def _stop(run: Run, evidence: Evidence) -> Iterator[Notice]:
    stopped, counts = evidence.setup.stopped, run.requests
    if stopped is None:
        return
    ended = counts.ok + counts.failed
    reason = {
        "interrupted": "it was interrupted",
        "overload": "the queue kept growing (--no-stop-early would continue)",
        "failures": "every request was failing (--no-stop-early would continue)",
        "objective": "the SLO could no longer be met",
        "deadline": "its time was up",
        "silence": "the server had stopped answering (--no-stop-early would wait for --timeout)",
    }[stopped]
    yield Notice(
        "stopped_early",
        f"The run stopped after {ended:,} of {counts.scheduled:,} requests, as {reason}. "
        "Requests still open would have taken longer, so the latencies read low.",
        stopped in ("interrupted", "failures", "silence"),
    )


def _pauses(run: Run, evidence: Evidence) -> Iterator[Notice]:
    if evidence.long_paused_s:
        yield Notice(
            "host_pause",
            f"The client got no CPU for {figure(evidence.long_paused_s * 1e3)} ms in all (longest pause: "
            f"{figure(evidence.longest_pause_s * 1e3)} ms), and that lag is in the latencies. "
            "Give it an idle core or a quieter host.",
            evidence.share_of_run(evidence.long_paused_s) > STALLED_SHARE,
        )


def _lag(run: Run, evidence: Evidence) -> Iterator[Notice]:
    more = f"Try --workers {2 * evidence.setup.workers}, on idle cores."
    served = run.measured_requests or 0
    if run.send_lag_ms and evidence.late > max(TAIL_SHARE * served, 2):
        cause = f"The client is probably short of CPU, so these latencies overstate the server's. {more}"
        if evidence.late_connecting > evidence.late / 2 and not evidence.long_busy_s + evidence.long_paused_s:
            cause = "Most waited for a connection. Check the network, and the server's limit on connections."
        yield Notice(
            "client_lag",
            f"{evidence.late:,} of {served:,} requests were sent over {evidence.late_s * 1e3:.0f} ms late "
            f"(worst: {figure(run.send_lag_ms.max)} ms). {cause}",
            True,
        )
    elif (share := evidence.share_of_run(evidence.long_busy_s)) > STALLED_SHARE and evidence.late_reads_matter:
        yield Notice(
            "client_lag",
            f"The client was over {evidence.stall_s * 1e3:.0f} ms late reading replies for {share:.1%} of the run, "
            f"so tokens were timed late. {more}",
            True,
        )


def _jitter(run: Run, evidence: Evidence) -> Iterator[Notice]:
    """Warn of client delays that are small beside TTFT but large beside ITL."""
    if evidence.long_paused_s or evidence.long_busy_s or not run.chunk_gap_ms or not evidence.late_reads_matter:
        return
    gap_s, share = (run.chunk_gap_ms.p50 or 0) / 1e3, evidence.share_of_run(evidence.paused_s + evidence.busy_s)
    merged = share > TAIL_SHARE and evidence.shared_chunks > TAIL_SHARE * evidence.gaps
    if merged or (share > JITTER_SHARE and gap_s < 5 * STALL_S) or evidence.longest_pause_s > max(5 * STALL_S, gap_s):
        yield Notice(
            "client_jitter",
            f"The client ran late for {share:.1%} of the run, which inflates tail ITL. "
            "Give it an idle core, or more --workers.",
        )


def _lengths(run: Run, evidence: Evidence) -> Iterator[Notice]:
    setup, served = evidence.setup, run.measured_requests or 0
    if setup.fixed_outputs and evidence.wrong_outputs:
        yield Notice(
            "output_length",
            f"{evidence.wrong_outputs:,} of {served:,} replies had the wrong length ({run.output_tokens:,} "
            f"tokens in all, not {evidence.asked_output_tokens:,}). The server may not honour ignore_eos, or its "
            "context is full. Ask for less, or accept its lengths with --allow-eos.",
            evidence.wrong_outputs > TAIL_SHARE * served,
        )
    if setup.fixed_prompts and evidence.wrong_prompts > TAIL_SHARE * served:
        excess = run.prompt_tokens - evidence.asked_prompt_tokens
        allowed = PROMPT_TOLERANCE * evidence.asked_prompt_tokens
        yield Notice(
            "prompt_length",
            f"The server counted {run.prompt_tokens:,} prompt tokens; {evidence.asked_prompt_tokens:,} were sent. "
            "It may cut prompts or add a template. Use --api completions, or prompts that suit its context.",
            not -allowed <= excess <= allowed + TEMPLATE_TOKENS * served,
        )
    if setup.fixed_outputs and evidence.too_few > TAIL_SHARE * served:
        yield Notice(
            "no_usage",
            f"{evidence.too_few:,} replies came without usage, in far fewer chunks than tokens asked for. They were "
            "cut off or their tokens were merged, and either way tok/s is wrong. Turn on the server's usage reports.",
            True,
        )
    elif evidence.counted:
        yield Notice(
            "no_usage",
            f"{evidence.counted:,} replies came without usage, so their lengths are unchecked and each chunk counts as "
            "one token. If the server merges tokens, TPOT reads high. Turn on its usage reports.",
        )


def _sessions(run: Run, evidence: Evidence) -> Iterator[Notice]:
    setup, counts = evidence.setup, run.requests
    unsent = counts.scheduled - counts.ok - counts.failed
    if setup.mean_turns and unsent and not setup.stopped:
        message = f"{unsent:,} later turns were not sent, as a turn before them failed. That lowered the load."
        yield Notice("turns_not_sent", message, unsent > TAIL_SHARE * counts.scheduled)
    counted, asked = evidence.history_tokens, evidence.asked_history_tokens
    if setup.fixed_prompts and setup.fixed_outputs and abs(counted - asked) > PROMPT_TOLERANCE * asked:
        yield Notice(
            "history_length",
            f"The prompts of later turns came to {counted:,} tokens, where their lengths add up to {asked:,}. "
            "The history holds only the text of replies, without reasoning or special tokens, and is tokenised anew.",
        )


def _saturation(run: Run, evidence: Evidence) -> Iterator[Notice]:
    if run.concurrency is not None or not evidence.last_due_s or evidence.stalled:
        return
    first, middle, last = evidence.thirds_ttft_s / np.maximum(evidence.thirds, 1)
    growing = (
        evidence.thirds.min() >= 3
        and last > 1.5 * first
        and last - first > QUEUE_GROWTH * evidence.last_due_s * 2 / 3
        and 0.2 < (middle - first) / (last - first) < 0.8
    )
    flight = run.in_flight
    if growing or evidence.setup.stopped == "overload":
        trend = f": TTFT grew from {figure(first * 1e3)} to {figure(max(middle, last) * 1e3)} ms" if growing else ""
        yield Notice(
            "saturated",
            f"The server is saturated{trend}, and it served {figure(run.req_s)} req/s. "
            "Latencies depend on how long the run lasts. Lower the rate to measure them.",
        )
    elif (
        flight
        and not evidence.setup.ramp
        and flight.littles_law
        and (run.measured_requests or 0) >= 100
        and abs(flight.mean / flight.littles_law - 1) > LITTLE_TOLERANCE
    ):
        yield Notice(
            "unsteady",
            f"{figure(flight.mean)} requests were in flight, where Little's law gives {figure(flight.littles_law)}: "
            "the run had not reached a steady state. Run for longer, with --warmup.",
        )


def _cache(run: Run, evidence: Evidence) -> Iterator[Notice]:
    if not run.prompt_tokens:
        return
    share = run.cached_share or 0.0
    beyond_template = share if run.cached_tokens is None else evidence.cached_beyond_template / run.prompt_tokens
    if beyond_template > CACHE_SHARE:
        why = (
            "The workload shares prefixes, so compare it only with runs that do too."
            if evidence.setup.cache_intended
            else "The workload did not ask for that. Turn off the server's prefix cache to time prefill."
        )
        yield Notice("cache_hits", f"{share:.0%} of prompt tokens came from the prefix cache, which cuts TTFT. {why}")


def _server(run: Run, evidence: Evidence) -> Iterator[Notice]:
    if run.server and run.server.preemptions:
        yield Notice(
            "preemptions",
            f"The server preempted requests {run.server.preemptions:,.0f} times, as its KV cache was full. "
            "Give it more KV cache memory, or lower its --max-num-seqs.",
        )


def _method(run: Run, evidence: Evidence) -> Iterator[Notice]:
    if run.concurrency is not None:
        yield Notice(
            "closed_loop",
            "A closed loop slows down with the server, which hides queueing. Use --rate for the latency users see.",
        )
    elif run.window and not run.window.steady and evidence.last_due_s and run.measured_requests:
        yield Notice(
            "short_run",
            "The run was too short to have a steady window, so throughput includes ramp-up and drain, and reads low. "
            f"Run for several times as long as one {'session' if run.sessions else 'request'} takes.",
        )
    if run.slo and run.slo.met and not run.slo.proven:
        bound = max(run.slo.bounds, key=lambda bound: (bound.needed or 0) - bound.samples)
        yield Notice(
            "too_few_requests",
            f"{bound.samples:,} samples ({bound.misses:,} over the limit) are too few to claim {bound.metric}."
            f"{bound.statistic} at 99% confidence. That takes {bound.needed:,}: raise --requests.",
        )

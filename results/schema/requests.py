"""A schedule of requests and the samples that running it gives. Measured and simulated runs share both."""

from dataclasses import dataclass, field, replace
from enum import IntEnum
from typing import Any

import numpy as np
from msgspec import Struct
from msgspec.structs import astuple
from numpy.typing import NDArray

from roofcal.results.schema.runs import Clock


class Outcome(IntEnum):
    """How a request ended. The numbers are stored."""

    OK = 0
    CONNECT = 1  # no connection could be opened
    DISCONNECT = 2  # the connection broke before the reply ended
    TIMEOUT = 3
    HTTP = 4  # a status other than 200
    STREAM_ERROR = 5  # an error inside a 200
    MALFORMED = 6
    TRUNCATED = 7  # the reply ended with neither a finish reason nor [DONE]
    NO_TOKENS = 8
    TOO_LARGE = 9
    CUT_SHORT = 10  # we ended the run; no fault of the server's


# Times are seconds from the start of the run, NaN where the moment never came.
REQUEST = np.dtype(
    [
        ("index", "<u4"),  # position in the schedule
        ("scheduled_s", "<f8"),
        ("sent_s", "<f8"),
        ("first_s", "<f8"),  # first chunk with a token
        ("last_s", "<f8"),  # last chunk with a token
        ("prompt_tokens", "<i4"),  # as the server counted them
        ("output_tokens", "<i4"),
        ("asked_prompt_tokens", "<i4"),
        ("asked_output_tokens", "<i4"),
        ("first_chunk_tokens", "<i4"),
        ("cached_tokens", "<i4"),  # -1 where the server does not say
        ("gaps", "<i4"),  # chunks after the first: this request's entries in Samples.gap_s
        ("error", "u1"),  # an Outcome: 0 is success
        ("ended_s", "<f8"),  # when the reply ended or failed
        ("status", "<u2"),  # HTTP status, 0 if none came
        ("waited", "?"),  # no connection was ready when it fell due
        ("counted", "?"),  # the server gave no usage, so chunks were counted as tokens
        ("turn", "<u2"),  # earlier turns of its session, whose first request is therefore at index - turn
    ]
)

# A moment at which the client's timer fired late, and the CPU time that the client used meanwhile.
STALL = np.dtype([("at_s", "<f8"), ("late_s", "<f4"), ("cpu_s", "<f4")])


@dataclass(frozen=True)
class Prefixes:
    """Prompts as numbered blocks. Request i opens with blocks[starts[i]:starts[i + 1]]; equal numbers, equal text."""

    blocks: NDArray[np.int64]
    starts: NDArray[np.int64]
    block_tokens: int

    def take(self, rows: NDArray[np.intp]) -> "Prefixes":
        counts = np.diff(self.starts)[rows]
        starts = np.concatenate(([0], np.cumsum(counts)))
        sources = np.repeat(self.starts[rows] - starts[:-1], counts) + np.arange(starts[-1])
        return Prefixes(self.blocks[sources], starts, self.block_tokens)


@dataclass(frozen=True)
class Sessions:
    """Makes a schedule's requests the turns of sessions. A session's turns are consecutive rows.

    A later turn is due `think_s` after the reply before it has ended, but no sooner than `not_before_s` after its
    session's arrival. If it carries history, its prompt opens with the prompt and the reply of the row before.
    """

    turn: NDArray[np.uint16]  # 0 opens a session
    think_s: NDArray[np.float32]
    not_before_s: NDArray[np.float32]
    carries_history: NDArray[np.bool_]

    def take(self, rows: slice | NDArray[np.intp]) -> "Sessions":
        return Sessions(self.turn[rows], self.think_s[rows], self.not_before_s[rows], self.carries_history[rows])


@dataclass(frozen=True)
class Schedule:
    """When each request is due, and its lengths. Arrival times ascend: every turn has that of its session.

    `prompt_tokens` is always the whole prompt. What request i shares with others is the first of these that applies:

    1. `sessions.carries_history[i]`: it opens with all of request i - 1, prompt and reply. The rest is its own.
    2. `prefixes`: it opens with its blocks, the last of which may be cut short.
    3. `prefix_tokens`: it opens with that many tokens of one common text, or with all but its last if it is shorter.
       Every replica has seen that text before the run starts or, with the user's own prompts, at its first request.
    4. `shared_prefix`: that share of it is the start of one common text, which no replica has seen yet.
    """

    arrival_s: NDArray[np.float64]
    prompt_tokens: NDArray[np.int32]
    output_tokens: NDArray[np.int32]
    # Closed loop: this many clients each take the next request when their last ends, and `arrival_s` is unused.
    concurrency: int | None = None
    # Closed loop: go round the lengths until this time, rather than once.
    duration_s: float | None = None
    # Closed loop: the clients start together, and go again when the last of them has ended.
    lockstep: bool = False
    shared_prefix: float = 0.0
    prefixes: Prefixes | None = None
    prefix_tokens: int = 0
    # With sessions, a closed loop's client goes through a whole session before it takes the next.
    sessions: Sessions | None = None

    def __len__(self) -> int:
        return len(self.arrival_s)

    @property
    def shares_prefixes(self) -> bool:
        return bool(self.shared_prefix or self.prefixes or self.prefix_tokens or self.has_history)

    @property
    def has_history(self) -> bool:
        return bool(self.sessions and self.sessions.carries_history.any())

    @property
    def arrivals(self) -> int:
        """The number of sessions. A request outside any is a session of one turn."""
        return len(self) - int(np.count_nonzero(self.sessions.turn)) if self.sessions else len(self)

    @property
    def rate(self) -> float | None:
        """Arrivals per second, or None if they all come at once."""
        return (self.arrivals - 1) / span_s if (span_s := float(self.arrival_s[-1])) else None

    def session_numbers(self) -> NDArray[np.intp]:
        """Number each request's session, from 0."""
        return np.cumsum(self.sessions.turn == 0) - 1 if self.sessions else np.arange(len(self))

    def take(self, rows: NDArray[np.intp]) -> "Schedule":
        """Return these rows, in this order. No turn may come without those before it."""
        return replace(
            self,
            arrival_s=self.arrival_s[rows],
            prompt_tokens=self.prompt_tokens[rows],
            output_tokens=self.output_tokens[rows],
            prefixes=self.prefixes and self.prefixes.take(rows),
            sessions=self.sessions and self.sessions.take(rows),
        )

    def repeated(self, arrival_s: NDArray[np.float64]) -> "Schedule":
        """Return a session for each of these arrival times, going round this schedule's own as often as it takes."""
        turns = np.resize(np.bincount(self.session_numbers()), len(arrival_s))
        return replace(self.take(np.arange(turns.sum()) % len(self)), arrival_s=np.repeat(arrival_s, turns))


class StreamCounts(Struct, omit_defaults=True):
    """What the client counted in the streams, beyond their rows. The parts of a run add up."""

    reads: int = 0
    unstamped_reads: int = 0  # timed when the client got to them, for want of a timestamp from the kernel
    clock_steps: int = 0
    hidden_reasoning_tokens: int = 0  # counted as output by the server, and generated before the first chunk
    unstreamed_tokens: int = 0  # counted as output by the server, and generated at an unknown time

    def __add__(self, other: "StreamCounts") -> "StreamCounts":
        return StreamCounts(*(one + two for one, two in zip(astuple(self), astuple(other), strict=True)))

    def __sub__(self, other: "StreamCounts") -> "StreamCounts":
        return StreamCounts(*(one - two for one, two in zip(astuple(self), astuple(other), strict=True)))

    @property
    def clock(self) -> Clock:
        """The clock that timed the reads, or all but a hundredth of them."""
        share = self.unstamped_reads / self.reads if self.reads else 1.0
        return "kernel" if share <= 0.01 else "process" if share >= 0.99 else "mixed"


@dataclass(frozen=True)
class Samples:
    """One REQUEST row per request, and the gaps between its chunks, joined in row order."""

    requests: NDArray[Any]
    gap_s: NDArray[np.float32]
    gap_tokens: NDArray[np.uint16]  # tokens in the chunk that ended each gap
    stalls: NDArray[Any] = field(default_factory=lambda: np.zeros(0, STALL))
    messages: dict[str, str] = field(default_factory=dict)  # the first message of each kind of error
    cpu_s: float = 0.0  # that the client used
    # None in samples from releases that withheld no figure. Those are still summarised as they were then.
    counts: StreamCounts | None = field(default_factory=StreamCounts)

    def chunk_times_s(self) -> NDArray[np.float64]:
        """When each gap ended."""
        counts = self.requests["gaps"]
        elapsed = np.concatenate(([0.0], np.cumsum(self.gap_s, dtype=np.float64)))
        before = elapsed[np.cumsum(counts) - counts]
        times: NDArray[np.float64] = np.repeat(self.requests["first_s"] - before, counts) + elapsed[1:]
        return times

    def streams(self) -> list[tuple[NDArray[np.float64], NDArray[np.int64]]]:
        """For each row: when each chunk came, the first included, and the tokens in it."""
        times, ends = self.chunk_times_s(), np.cumsum(self.requests["gaps"])
        streams = []
        for row, end in zip(self.requests, ends, strict=True):
            later, skip = slice(end - row["gaps"], end), int(np.isnan(row["first_s"]))
            tokens = np.append(row["first_chunk_tokens"], self.gap_tokens[later]).astype(np.int64)
            streams.append((np.append(row["first_s"], times[later])[skip:], tokens[skip:]))
        return streams


def error_kind(outcome: int, status: int) -> str:
    """The name under which a failure is counted, such as `timeout` or `http_503`."""
    return f"http_{status}" if outcome == Outcome.HTTP else Outcome(outcome).name.lower()


def join_samples(parts: list[Samples]) -> Samples:
    parts = parts or [Samples(np.zeros(0, REQUEST), np.zeros(0, np.float32), np.zeros(0, np.uint16))]
    counts = [part.counts for part in parts if part.counts is not None]
    return Samples(
        np.concatenate([part.requests for part in parts]),
        np.concatenate([part.gap_s for part in parts]),
        np.concatenate([part.gap_tokens for part in parts]),
        np.concatenate([part.stalls for part in parts]),
        {kind: text for part in reversed(parts) for kind, text in part.messages.items()},
        sum(part.cpu_s for part in parts),
        sum(counts, StreamCounts()) if counts else None,
    )


def in_schedule_order(samples: Samples) -> Samples:
    """Rows arrive as requests end. This sorts them by index, with their gaps."""
    order = np.argsort(samples.requests["index"], kind="stable")
    gaps = np.argsort(np.repeat(samples.requests["index"], samples.requests["gaps"]), kind="stable")
    return replace(
        samples, requests=samples.requests[order], gap_s=samples.gap_s[gaps], gap_tokens=samples.gap_tokens[gaps]
    )

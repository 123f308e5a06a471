"""Separate pools in simulated time: each request passes from a prefill worker to a decode worker."""

import heapq
import math
from collections.abc import Sequence

import numpy as np
from msgspec.structs import replace

from roofcal.calibration.model.arrivals import Arrivals
from roofcal.calibration.model.limits import Limits
from roofcal.calibration.model.scheduler import Request
from roofcal.calibration.model.step import Chunk, StepTimer
from roofcal.calibration.model.worker import Worker


def decode_limits(caps: Limits) -> Limits:
    """A decode worker takes a prompt as cached but for its last token, which joins the batch's next step."""
    return replace(caps, prefix_caching=True, mixed_steps=True)


def decode_timer(timer: StepTimer) -> StepTimer:
    """Time the last token of a prompt as one more decoding sequence. Only a preempted request has more to prefill."""

    def step_s(sequences: float, context_tokens: float, chunks: Sequence[Chunk]) -> float:
        joining = [cached for cached, new, _ in chunks if new == 1]
        return timer(sequences + len(joining), context_tokens + sum(joining), [one for one in chunks if one[1] > 1])

    return step_s


def run_pools(prefill: list[Worker], decode: list[Worker], arrivals: Arrivals, handover_s: list[float]) -> None:
    """Run the workers until every request has ended. `handover_s` is each one's time from one worker to the other."""
    prefill_places, decode_places = (
        {row: (worker, index) for worker in pool for index, row in enumerate(worker.rows.tolist())}
        for pool in (prefill, decode)
    )
    rows = {worker.requests[index]: row for row, (worker, index) in prefill_places.items()}

    def send_due() -> None:
        while arrivals.due:
            at_s, row = arrivals.due.pop()
            worker, index = prefill_places[row]
            heapq.heappush(worker.due, (at_s, index))

    def prefilled(request: Request, now: float) -> None:
        worker, index = decode_places[rows[request]]
        heapq.heappush(worker.due, (now + handover_s[rows[request]], index))

    def decoded(request: Request, now: float) -> None:
        arrivals.ended(request, now)
        send_due()

    all_sent = len(arrivals.due) == len(handover_s)
    send_due()
    workers, endings = [*prefill, *decode], [prefilled] * len(prefill) + [decoded] * len(decode)
    if all_sent:  # no request waits for a reply, so the workers can run one after another
        for worker, ended in zip(workers, endings, strict=True):
            worker.run(ended)
        return
    while min(starts_s := [worker.next_s for worker in workers]) < math.inf:
        first = int(np.argmin(starts_s))
        workers[first].run(endings[first], until_s=min(starts_s[:first] + starts_s[first + 1 :]))

"""Which replica gets each request of a schedule, and what that leaves of its cache hits."""

import random
from collections.abc import Hashable, Sequence

import numpy as np
from numpy.typing import NDArray

from roofcal.calibration.model.prefix_cache import Block, Sharing
from roofcal.calibration.specs.deployment import Routing
from roofcal.results.schema.requests import Schedule

# A cache-aware router gives up a hit rather than overload a replica. This one lets a replica have so many sessions
# more than the least loaded, counting about the last `_MEMORY` of each.
_MOST_EXCESS, _MEMORY = 4.0, 16


def route(
    schedule: Schedule, sharing: list[Sharing], routing: Routing | None, replicas: int, fleet: int = 0
) -> tuple[NDArray[np.intp], list[Sharing]]:
    """Return each request's replica, and what it shares there. A session's turns all get the same replica.

    `fleet` is the number of replicas that these stand for, where it is larger.
    """
    sessions = schedule.session_numbers()
    if (fleet or replicas) == 1 or not schedule.shares_prefixes or routing == "session":
        return sessions % replicas, sharing
    if routing == "prefix":
        firsts = np.flatnonzero(np.diff(sessions, prepend=-1)).tolist()
        return np.array(_by_prefix([sharing[row].blocks for row in firsts], replicas), np.intp)[sessions], sharing
    return sessions % replicas, _scattered(schedule, sharing, fleet or replicas)


def _by_prefix(openings: Sequence[Sequence[Block]], replicas: int) -> list[int]:
    """Send each prompt to the replica that has been sent the longest prefix of it, unless that one is overloaded."""
    seen: dict[Hashable, set[int]] = {}
    loads, chosen = np.zeros(replicas), []
    for blocks in openings:
        best = set(np.flatnonzero(loads < loads.min() + _MOST_EXCESS).tolist())
        for key, _ in blocks:
            if not (holders := best & seen.get(key, set())):
                break
            best = holders
        chosen.append(min(best, key=lambda replica: (loads[replica], replica)))
        loads *= 1 - 1 / (_MEMORY * replicas)
        loads[chosen[-1]] += 1
        for key, _ in blocks:
            seen.setdefault(key, set()).add(chosen[-1])
    return chosen


def _scattered(schedule: Schedule, sharing: list[Sharing], replicas: int) -> list[Sharing]:
    """Under round-robin, a turn lands on any replica, and finds only the history that earlier turns left there.

    Replicas are alike, so one stands in for all of them: it keeps a separate copy of a session's history for each.
    """
    if not schedule.sessions or not schedule.has_history:
        return sharing
    rng, found, opening = random.Random(0), [], 0
    for (blocks, later), carries in zip(sharing, schedule.sessions.carries_history.tolist(), strict=True):
        opening, copy = opening if carries else len(blocks), rng.randrange(replicas)
        history, rest = (tuple(Block((key, copy), size) for key, size in part) for part in (blocks[opening:], later))
        found.append(Sharing(blocks[:opening] + history, rest))
    return found

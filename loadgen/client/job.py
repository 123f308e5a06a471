"""What one client is asked to send."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import count

import numpy as np

from roofcal.loadgen.endpoint import Dialect, Endpoint
from roofcal.loadgen.workload.bodies import OwnPrompt, new_content_seed
from roofcal.results.schema.requests import Schedule


@dataclass(frozen=True, kw_only=True)
class Job:
    """One shard of a run. All shards hold the whole schedule, and each takes its own indexes."""

    endpoint: Endpoint
    dialect: Dialect
    schedule: Schedule
    content_seed: int = field(default_factory=new_content_seed)
    own_prompts: Sequence[OwnPrompt] = field(default=(), repr=False)
    deadline_s: float | None = None
    shard: int = 0
    shards: int = 1

    @property
    def clients(self) -> int:
        return len(range(self.shard, self.schedule.concurrency or 0, self.shards))

    def indexes(self) -> Iterator[int]:
        """Yield the index of each of this shard's requests or, with sessions, of their first turns."""
        schedule, clients = self.schedule, self.schedule.concurrency
        firsts = np.flatnonzero(schedule.sessions.turn == 0) if schedule.sessions else range(len(schedule))
        if clients is None:
            return map(int, firsts[self.shard :: self.shards])
        numbers = count() if schedule.duration_s else range(len(firsts))
        mine = (divmod(number, len(firsts)) for number in numbers if number % clients % self.shards == self.shard)
        return (lap * len(schedule) + int(firsts[place]) for lap, place in mine)

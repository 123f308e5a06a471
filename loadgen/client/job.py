"""What one client is asked to send."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import count

from roofcal.loadgen.server.endpoint import Endpoint
from roofcal.loadgen.server.info import Dialect
from roofcal.loadgen.workload.bodies import OwnPrompt
from roofcal.results.schema.requests import Schedule


@dataclass(frozen=True, kw_only=True)
class Job:
    """One shard of a run. All shards hold the whole schedule, and each takes its own indexes."""

    endpoint: Endpoint
    dialect: Dialect
    schedule: Schedule
    content_seed: int
    own_prompts: Sequence[OwnPrompt] = field(default=(), repr=False)
    deadline_s: float | None = None
    shard: int = 0
    shards: int = 1

    @property
    def clients(self) -> int:
        return len(range(self.shard, self.schedule.concurrency or 0, self.shards))

    def indexes(self) -> Iterator[int]:
        schedule = self.schedule
        if schedule.concurrency is None:
            return iter(range(self.shard, len(schedule), self.shards))
        everyone = count() if schedule.duration_s else range(len(schedule))
        return (index for index in everyone if index % schedule.concurrency % self.shards == self.shard)

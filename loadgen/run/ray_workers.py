"""Run shards as actors on a Ray cluster. Their samples come back to this process, into one record."""

import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from roofcal.loadgen.run.shard import Shard
from roofcal.loadgen.run.workers import WorkerPool
from roofcal.results.errors import InputError, RoofcalError
from roofcal.results.store.redact import redact_text, redact_url

_START_S = 60.0
_CALL_S = 120.0


class _Actor(Shard):
    def node(self) -> str:
        import ray

        return str(ray.get_runtime_context().get_node_id())


class RayWorker:
    def __init__(self, ray: Any, actor: Any) -> None:
        self._ray, self.actor = ray, actor

    def call(self, method: str, *args: Any) -> Callable[[], Any]:
        pending = getattr(self.actor, method).remote(*args)

        def result() -> Any:
            try:
                return self._ray.get(pending, timeout=_CALL_S)
            except self._ray.exceptions.RayError as error:
                said = redact_text(str(error).strip().splitlines()[-1])[:200].rstrip(".")
                raise RoofcalError(
                    f"a Ray worker failed: {said}. Check that its node is up and has this release of roofcal."
                ) from None

        return result


@contextmanager
def ray_pool(address: str, workers: int | None) -> Iterator[WorkerPool]:
    """Start `workers` actors, spread over the nodes. By default there is one for each node that has a CPU."""
    try:
        import ray
    except ImportError:
        raise InputError("--ray needs Ray. Install it with pip install 'roofcal[ray]'.") from None
    if address == "local":
        raise InputError("--ray local would start a cluster. Give a running one's address, or use --workers alone.")
    ours = not ray.is_initialized()
    try:
        if ours:
            ray.init(address=address, log_to_driver=False, logging_level=logging.ERROR)
    except (OSError, ValueError, RuntimeError, ray.exceptions.RayError) as error:
        raise InputError(
            f"cannot join a Ray cluster at {redact_url(address)} ({type(error).__name__}). "
            "Check it, and its token if it has one, with ray status."
        ) from None
    pool: list[RayWorker] = []
    try:
        nodes = [node["NodeID"] for node in ray.nodes() if node["Alive"] and node["Resources"].get("CPU")]
        cpus = ray.cluster_resources().get("CPU", 0)
        count = workers or len(nodes)
        if not 0 < count <= cpus:
            raise InputError(f"the Ray cluster has {cpus:.0f} CPUs, and each worker needs one. Lower --workers.")
        actor = ray.remote(num_cpus=1)(_Actor)
        for place in range(count):
            near = ray.util.scheduling_strategies.NodeAffinitySchedulingStrategy(
                nodes[place % len(nodes)], soft=True, _spill_on_unavailable=True
            )
            pool.append(RayWorker(ray, actor.options(scheduling_strategy=near).remote()))
        if ray.wait([worker.actor.clock.remote() for worker in pool], num_returns=count, timeout=_START_S)[1]:
            raise InputError(f"Ray did not start {count} workers in {_START_S:.0f} s. Free CPUs, or lower --workers.")
        yield pool
    finally:
        for worker in pool:
            ray.kill(worker.actor)
        if ours:
            ray.shutdown()

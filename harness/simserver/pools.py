"""Separate pools in the simulated server: a paced engine for each worker, with the KV transfer between them."""

import asyncio
from collections.abc import Callable
from itertools import cycle

from roofcal.calibration.model.limits import limits
from roofcal.calibration.model.network import kv_transfer_s
from roofcal.calibration.model.pool_simulation import decode_limits, decode_timer
from roofcal.calibration.model.scheduler import Request
from roofcal.calibration.model.speculation import acceptance_length
from roofcal.calibration.model.step import Factors, StepTimer, front_end_s, step_timer
from roofcal.calibration.specs.deployment import Deployment
from roofcal.calibration.specs.pools import decode_pool, prefill_pool
from roofcal.harness.simserver.engine import PacedEngine
from roofcal.results.errors import InputError

_MOST_WORKERS = 64


class PacedPools:
    """Stands in for one `PacedEngine`. Requests go round-robin in each pool, and `timer` is the decode workers'."""

    def __init__(self, deployment: Deployment, factors: Factors, timer: StepTimer) -> None:
        first, second = prefill_pool(deployment), decode_pool(deployment)
        if first.replicas + second.replicas > _MOST_WORKERS:
            raise InputError(
                f"one process can simulate {_MOST_WORKERS} workers. Lower --prefill-workers or --decode-workers."
            )
        caps, gained = decode_limits(limits(second)), acceptance_length(second, factors)
        prefill = [PacedEngine(limits(first), step_timer(first, factors)) for _ in range(first.replicas)]
        decode = [PacedEngine(caps, decode_timer(timer), acceptance_length=gained) for _ in range(second.replicas)]
        self._deployment, self._factors, self._engines = deployment, factors, prefill + decode
        self._prefill, self._decode = cycle(prefill), cycle(decode)
        self.counters = decode[0].counters  # as a router passes on one worker's page

    async def generate(self, request: Request, on_tokens: Callable[[int], None]) -> None:
        tokens, decoder = request.prompt_tokens, next(self._decode)
        prompt = Request(tokens, 1, sharing=request.sharing)
        await next(self._prefill).generate(prompt, lambda _: None)
        await asyncio.sleep(kv_transfer_s(self._deployment, tokens) + front_end_s(self._factors, tokens))
        request.computed, request.cached = tokens - 1, prompt.cached
        await decoder.generate(request, on_tokens)

    async def run(self) -> None:
        await asyncio.gather(*(engine.run() for engine in self._engines))

"""The steady state of one replica that holds a given number of requests, each replaced as it ends."""

import math
from collections.abc import Iterator
from functools import cached_property
from typing import NamedTuple

from roofcal.calibration.model.limits import Limits
from roofcal.calibration.model.speculation import decode_steps
from roofcal.calibration.model.step import Factors, Steps, front_end_s

_RARE = 0.01  # counts of prompts rarer than this are timed together, at their mean


class Cycle(NamedTuple):
    """The steps that prefill some waiting prompts, or the one decode step that runs when none waits."""

    duration_s: float
    decodes: float  # the tokens that each decoding request gets in it
    first_token_s: float  # from its start, the mean over its prompts


class Batch(NamedTuple):
    """The steady state of `size` requests."""

    size: float
    decode_s: float  # a step with no prefill
    prefill_step_s: float  # a step with some
    prompts: float  # in such a step
    prefill_steps: float  # their share of all steps
    prefill_s: float  # the GPU time that one prompt adds
    first_token_s: float  # the steps of a request's own prefill
    service_s: float  # from its first step to its last

    @property
    def req_s(self) -> float:
        return self.size / self.service_s

    @property
    def step_s(self) -> float:
        return self.decode_s + self.prefill_steps * (self.prefill_step_s - self.decode_s)


class OperatingPoint(NamedTuple):
    """What one replica does under a load."""

    batch: float
    req_s: float
    ttft_s: float
    tpot_s: float
    prefill_s: float
    saturated: bool


class Replica:
    """One replica serving requests of one shape. `room` is the most that it holds at once.

    All that the closed form knows of an engine's scheduling and of a step's cost is in this class. It computes only
    `prompt` tokens of a prompt, after the `cached` ones. It counts a reply in steps, of which each after the first
    gains `gained` tokens: `output` is the steps, and `tpot_s` the time between two.
    """

    def __init__(
        self,
        steps: Steps,
        factors: Factors,
        caps: Limits,
        room: float,
        prompt: float,
        output: float,
        cached: float = 0.0,
        gained: float = 1.0,
    ) -> None:
        self.steps, self.caps, self.room = steps, caps, room
        self.front_s, self.wait_steps = front_end_s(factors, prompt), factors.wait_steps
        self.cached, self.context, self.final_context = cached, prompt + output / 2, prompt + output
        self.prompt, self.output = prompt - cached, 1 + decode_steps(output - 1, gained)
        self.step_tokens = (output - 1) / (self.output - 1) if output > 1 else gained  # that a step really gains
        fitting = caps.max_step_tokens / self.prompt
        self.step_prompts = fitting if caps.chunked_prefill else max(1.0, fitting)
        self.own_steps = max(1.0, 1 / self.step_prompts)  # that one prompt takes
        self.life_steps = self.own_steps + self.output - 1
        # Short replies leave the batch as fast as the token budget lets new prompts in, unless those stall it.
        self.largest = max(1.0, min(self.room, self.step_prompts * self.life_steps)) if caps.mixed_steps else self.room

    @cached_property
    def full(self) -> Batch:
        """The batch of a saturated replica."""
        return self.batch(self.largest)

    def tpot_s(self, batch: Batch, missed_s: float = 0.0) -> float:
        """`missed_s` is others' prefill that passes before the request's first token, and so delays no later one."""
        if self.output < 2:
            return batch.decode_s
        return max(batch.decode_s, (batch.service_s - batch.first_token_s - missed_s) / (self.output - 1))

    def cycle(self, decoding: float, prompts: float) -> Cycle:
        if not prompts:
            return Cycle(self.steps.mean_s(decoding, self.context), 1.0, 0.0)
        steps, mixed = max(1.0, prompts / self.step_prompts), self.caps.mixed_steps
        step_s = self.steps.mean_s(decoding if mixed else 0, self.context, prompts / steps, self.prompt, self.cached)
        # Prompts are served in order, and the first tokens come as the steps end.
        earliest = min(steps, self.own_steps)
        return Cycle(steps * step_s, steps if mixed else 0.0, (earliest + steps) / 2 * step_s)

    def batch(self, size: float) -> Batch:
        return self._mixed(size) if self.caps.mixed_steps else self._alternating(size)

    def _mixed(self, size: float) -> Batch:
        """Each step advances every request, whether by a token or by a chunk of its prompt."""
        any_start, counts = _starts(size, self.life_steps)
        starts = size / self.life_steps
        prompts = min(starts / any_start, self.step_prompts)
        # The fuller the steps, the more of a large count waits for the next step.
        spread, decoding = 1 - prompts / self.step_prompts, max(0.0, size - max(prompts, 1.0))
        step_s = sum(
            share
            * self.steps.mean_s(
                decoding, self.context, prompts + spread * (count - starts / any_start), self.prompt, self.cached
            )
            for count, share in (counts if spread else [(prompts, 1.0)])
        )
        decode_s, share = self.steps.mean_s(size, self.context), min(1.0, starts / prompts)
        token_s = decode_s + share * (step_s - decode_s)
        prefill_s = max(0.0, step_s - decode_s * decoding / size) / prompts
        first_token_s, service_s = self.own_steps * step_s, self.life_steps * token_s
        return Batch(size, decode_s, step_s, prompts, share, prefill_s, first_token_s, service_s)

    def _alternating(self, size: float) -> Batch:
        """After each decode step, the prompts that replace the ended requests are prefilled while the batch waits."""
        decodes = max(1.0, self.output - 1)
        any_start, counts = _starts(size, decodes)
        cycles = [(count, share, self.cycle(0, count)) for count, share in counts]
        cycle_s = sum(share * cycle.duration_s for _, share, cycle in cycles)
        prompts = size / decodes / any_start
        first_token_s = sum(count * share * cycle.first_token_s for count, share, cycle in cycles) / prompts
        steps, decode_s = max(1.0, prompts / self.step_prompts), self.steps.mean_s(size, self.context)
        token_s = min(1.0, self.output - 1) * decode_s + any_start * cycle_s
        share = any_start * steps / (1 + any_start * steps)
        return Batch(
            size, decode_s, cycle_s / steps, prompts / steps, share, cycle_s / prompts, first_token_s, decodes * token_s
        )


def _starts(size: float, life_steps: float) -> tuple[float, Iterator[tuple[float, float]]]:
    """The chance that some request starts in a step, and each count that then does, with its share of such steps."""
    any_start = 1 - (1 - 1 / life_steps) ** size
    return any_start, _binomial(size, life_steps, any_start)


def _binomial(size: float, life_steps: float, any_start: float) -> Iterator[tuple[float, float]]:
    """Counts above 0. Neighbours are merged at their mean until they are no longer rare."""
    share_left, count_left = 1.0, size / life_steps / any_start
    if life_steps > 1:
        log_share = size * math.log1p(-1 / life_steps) - math.log(any_start)
        shares = counts = 0.0
        for count in range(1, math.floor(size)):
            log_share += math.log((size - count + 1) / count / (life_steps - 1))
            share = math.exp(log_share)
            if share_left - shares - share < _RARE:
                break
            shares, counts = shares + share, counts + count * share
            if shares > _RARE:
                yield counts / shares, shares
                share_left, count_left, shares, counts = share_left - shares, count_left - counts, 0.0, 0.0
    yield count_left / share_left, share_left

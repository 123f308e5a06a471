"""The mean step of a window: what it held, how long it took, and how long the step model says that it takes.

A busy engine's time is the sum of its steps, so a step takes seconds / steps. An engine that idles at times shows its
step in the inter-token latency. Either way, that is a decode step and the prefill that falls to it.
"""

import math
from typing import NamedTuple

from roofcal.calibration.model.limits import Limits
from roofcal.calibration.model.step import Chunk, Factors, StepTimer, front_end_s
from roofcal.calibration.watch.windows import MetricsWindow

_LEAST_DECODES = 20
_BUSY_REQUESTS = 4  # with so many decoding on average, Poisson arrivals leave an engine idle for under 2% of the time
_MOST_CHUNKS = 8


class Prompts(NamedTuple):
    """The mean prompt."""

    computed: float
    cached: float
    spread: float  # see `MetricsWindow.prompt_spread`

    def chunk(self, new: float) -> Chunk:
        """A chunk of mean tokens. Long prompts hold more than their share of tokens, and those attend to more."""
        attended = self.spread * (self.cached + self.computed / 2)
        return max(0.0, attended - new / 2), new, True


class MeanStep(NamedTuple):
    batch: float
    context: float
    prefill_steps: float  # that a decoding request sees for each of its own steps
    chunks: list[Chunk]  # of one such step

    def decode_s(self, timer: StepTimer) -> float:
        return timer(self.batch, self.batch * self.context, ())

    def time_s(self, timer: StepTimer, caps: Limits) -> float:
        decode_s = self.decode_s(timer)
        if not self.chunks:
            return decode_s
        if caps.mixed_steps:
            return decode_s + self.prefill_steps * (
                timer(self.batch, self.batch * self.context, self.chunks) - decode_s
            )
        return decode_s + self.prefill_steps * timer(0, 0, self.chunks)


def mean_step(batch: float, context: float, starts: float, prompts: Prompts, caps: Limits) -> MeanStep:
    """Describe the steps of a batch that `starts` prompts join for each of its decodes."""
    if starts * prompts.computed <= 0:
        return MeanStep(batch, context, 0.0, [])
    steps = -math.expm1(-starts)  # prompts that arrive during the same step share the next
    if caps.chunked_prefill:
        room = caps.max_step_tokens - (batch if caps.mixed_steps else 0)  # the decodes come first
        steps = max(steps, starts * prompts.computed / max(room, 1.0))
    steps = min(steps, 1.0) if caps.mixed_steps else steps
    count = min(max(1, round(starts / steps)), _MOST_CHUNKS)
    new = starts * prompts.computed / steps / count
    return MeanStep(batch, context, steps, [prompts.chunk(new)] * count)


def mean_prompts(window: MetricsWindow) -> Prompts:
    count = max(window.prompts, 1.0)
    computed = max(0.0, window.prompt_tokens - window.cached_tokens)
    return Prompts(computed / count, window.cached_tokens / count, window.prompt_spread)


def context_tokens(window: MetricsWindow) -> float | None:
    """The mean KV length of a running request. Where no scrape met one, it follows from the lengths."""
    if window.running_s and window.context_s:
        return window.context_s / window.running_s
    return (window.prompt_tokens + window.decode_tokens / 2) / window.prompts if window.prompts else None


class Timing(NamedTuple):
    """A window of one replica, ready to be fitted."""

    window: MetricsWindow
    step: MeanStep
    step_s: float
    joining: float  # the prompts that start for each of its steps
    prefill_doubt: float  # the relative error in how much prefill the steps held
    lag_doubt: float  # where requests are counted as they end: the share of the work that is another window's
    # Of a lightly loaded replica only, where a first token's time is mostly that of its own prefill:
    ttft_s: float | None
    starts_per_s: float  # of the other prompts
    busy_share: float

    def under(self, caps: Limits) -> "Timing":
        """The same window, had the engine these limits."""
        step = mean_step(self.step.batch, self.step.context, self.joining, mean_prompts(self.window), caps)
        return self._replace(step=step)

    def noise(self, timer: StepTimer, caps: Limits) -> float:
        """The relative error in `step_s` that comes of how the window was counted."""
        prefill_share = 1 - self.step.decode_s(timer) / self.step.time_s(timer, caps)
        return math.hypot(self.prefill_doubt * prefill_share, self.lag_doubt)

    def predicted_ttft_s(self, timer: StepTimer, factors: Factors, caps: Limits) -> float:
        prompts = mean_prompts(self.window)
        steps = max(1.0, prompts.computed / caps.max_step_tokens) if caps.chunked_prefill else 1.0
        prefill_s = steps * timer(0, 0, [prompts.chunk(prompts.computed / steps)])
        in_prefill = min(0.5, self.starts_per_s * prefill_s)
        queue_s = in_prefill / (1 - in_prefill) * prefill_s * prompts.spread / 2  # Pollaczek-Khinchine
        wait_s = self.busy_share * (0.5 + factors.wait_steps) * self.step.decode_s(timer)
        return front_end_s(factors, prompts.computed + prompts.cached) + wait_s + queue_s + prefill_s


def timing(window: MetricsWindow, replicas: float, caps: Limits) -> Timing | None:
    """Read a window of a server with so many replicas. None if too little was decoded in it."""
    decodes, starts, context = window.decodes / replicas, window.prompts / replicas, context_tokens(window)
    if decodes < _LEAST_DECODES or not (window.itl_s and window.itl_tokens and context):
        return None
    itl_s = window.itl_s / window.itl_tokens * window.decode_tokens / window.decodes
    decoding = itl_s * decodes / window.seconds  # Little's law
    if window.steps:
        batch = max(1.0, decodes / window.steps)
        others = batch - 1 / batch  # that a new prompt finds decoding: none at batch 1, and nearly all of a large one
    else:
        others = window.running_s / window.seconds / replicas
        batch = others + 1
    never_idle = not window.idle_readings and decoding >= _BUSY_REQUESTS
    if never_idle and window.seconds < 1.15 * itl_s * window.steps:
        step_s, seen = window.seconds / window.steps, starts / window.steps
        doubt = 0.5 / max(starts, 1.0)  # a prefill may straddle either end of the window
    else:
        step_s, seen = itl_s, starts * others / decodes
        doubt = 1 / math.sqrt(max(starts, 1.0) * min(max(others, 0.1), 4.0))
        batch += (1 - 1 / batch) / 2 if window.steps else 0.0  # more tokens see the larger batches
    prompts = mean_prompts(window)
    is_light = decoding < _BUSY_REQUESTS and window.ttft_count and prompts.computed and not window.waiting_s
    return Timing(
        window=window,
        step=mean_step(batch, context, seen, prompts, caps),
        step_s=step_s,
        joining=seen,
        prefill_doubt=doubt,
        lag_doubt=0.0 if window.steps else _lag_doubt(window),
        ttft_s=window.ttft_s / window.ttft_count if is_light and window.ttft_s else None,
        starts_per_s=max(0.0, starts - 1) / window.seconds * min(1.0, others / max(decoding, 1e-9)),
        busy_share=-math.expm1(-others),
    )


def _lag_doubt(window: MetricsWindow) -> float:
    """Under steady traffic, the requests that end in a window ran for as long as those that its gauge saw."""
    ran_s = window.itl_s + window.ttft_s
    return abs(ran_s - window.running_s) / max(ran_s, window.running_s)

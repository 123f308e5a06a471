"""The simulated server's counters, under the names that its engine gives them."""

from bisect import bisect_left
from collections import Counter, defaultdict
from dataclasses import dataclass
from itertools import accumulate

from roofcal.calibration.model.scheduler import Request, Scheduler
from roofcal.calibration.specs.engines.engine import Metrics
from roofcal.loadgen.server.counters import SIMULATED_GAUGE, split_selector

_BOUNDS: dict[str, tuple[float, ...]] = {
    "prompt_lengths": tuple(digit * 10**power for power in range(6) for digit in (1, 2, 5)),
    "itls": (0.01, 0.025, 0.05, 0.075, 0.1, 0.15, 0.2, 0.3, 0.4, 0.5, 0.75, 1.0, 2.5, 5.0),
}


@dataclass(slots=True)
class _Progress:
    arrived_s: float
    first_s: float = 0.0
    last_s: float = 0.0
    tokens: int = 0


class Counters:
    """Counts an engine's work. Call `arrive` or `drop` for each request, and `step` as each step ends."""

    def __init__(self, scheduler: Scheduler) -> None:
        self._scheduler = scheduler
        self._open: dict[Request, _Progress] = {}
        self._live: dict[str, float] = defaultdict(float)  # counted as the work is done
        self._ended: dict[str, float] = defaultdict(float)  # counted as requests end
        self._buckets: dict[str, Counter[int]] = {key: Counter() for key in _BOUNDS}

    def arrive(self, request: Request, now_s: float) -> None:
        self._open[request] = _Progress(now_s)

    def drop(self, request: Request) -> None:
        self._open.pop(request, None)

    def step(self, done: list[Request], now_s: float) -> None:
        live = self._live
        live["steps"] += bool(self._scheduler.gained)
        for request in self._scheduler.sampled(done):
            progress = self._open[request]
            if progress.tokens:
                live["decodes"] += 1
                live["decode_tokens"] += self._scheduler.generated(request) - progress.tokens
                live["itl_s"] += now_s - progress.last_s
                self._observe("itls", now_s - progress.last_s)
            else:
                progress.first_s = now_s
                _count_prompt(live, request, progress)
            progress.last_s, progress.tokens = now_s, self._scheduler.generated(request)
        for request in done:
            progress = self._open.pop(request)
            _count_prompt(self._ended, request, progress)
            self._ended["decode_tokens"] += progress.tokens - 1
            self._ended["itl_s"] += now_s - progress.first_s
            self._observe("prompt_lengths", request.prompt_tokens)

    def _observe(self, histogram: str, value: float) -> None:
        self._buckets[histogram][bisect_left(_BOUNDS[histogram], value)] += 1

    def series(self, metrics: Metrics) -> dict[str, float]:
        """Return the counters and the load gauges, by name and labels."""
        scheduler, ended = self._scheduler, self._ended
        counted = self._live if "steps" in metrics.counters else ended
        values = counted | {
            "running": scheduler.running,
            "waiting": len(scheduler.waiting),
            "kv_usage": scheduler.used_tokens / scheduler.limits.kv_tokens,
            "preemptions": scheduler.preemptions,
            "context_tokens": sum(one.prompt_tokens + self._open[one].tokens for one in scheduler.decoding),
            "computed_tokens": counted["prompt_tokens"] - counted["cached_tokens"],
            "output_tokens": counted["decode_tokens"] + counted["prompts"],
            "itl_tokens": counted["decode_tokens"],
            "prefilled": counted["prompts"],
            "ttft_count": counted["prompts"],
            "finished": ended["prompts"],
            "finished_prompt_tokens": ended["prompt_tokens"],
            "finished_output_tokens": ended["decode_tokens"] + ended["prompts"],
        }
        if scheduler.cache:
            values |= {"cache_hits": counted["cached_tokens"], "cache_queries": counted["prompt_tokens"]}
        if drafted := scheduler.limits.draft_tokens:
            steps, tokens = self._live["decodes"], self._live["decode_tokens"]
            values |= {"verifications": steps, "draft_tokens": drafted * steps, "accepted_tokens": tokens - steps}
            values["generated_tokens"] = values["output_tokens"]
        found = {names[0]: values[key] for key, names in metrics.values.items() if key in values}
        for key, (selector, *_) in metrics.counters.items():
            name, label, start = split_selector(selector)
            if key in _BOUNDS:
                bounds = (*_BOUNDS[key], "+Inf")
                up_to = accumulate(self._buckets[key][at] for at in range(len(bounds)))
                found |= {f'{name}{{le="{bound}"}}': count for bound, count in zip(bounds, up_to, strict=True)}
            else:
                found[f'{name}{{{label}="{start}"}}' if label else name] = values.get(key, 0)
        return found | {SIMULATED_GAUGE: 1}


def _count_prompt(counts: dict[str, float], request: Request, progress: _Progress) -> None:
    counts["prompts"] += 1
    counts["prompt_tokens"] += request.prompt_tokens
    counts["cached_tokens"] += request.cached
    counts["ttft_s"] += progress.first_s - progress.arrived_s

"""A simulated server in simulated time, seen only through its pages of metrics."""

import random
from collections import deque

from roofcal.calibration.model.limits import limits
from roofcal.calibration.model.scheduler import Request, Scheduler
from roofcal.calibration.model.step import Factors, step_timer
from roofcal.calibration.specs.engines import ENGINES
from roofcal.harness.resolve import resolve_deployment
from roofcal.harness.simserver.counters import Counters
from roofcal.harness.simserver.dialects import DIALECTS, Served

START_S = 1_800_000_000.0
TRUTH = Factors(bandwidth_efficiency=0.3, kv_efficiency=0.3, mfu=0.2, layer_overhead_s=2e-3 / 32)
DECLARED = {"gpu": "h100", "model": "llama-3.1-8b", "dtype": "bf16", "max_batch": 128}
# Phases of traffic: a rate, and the ranges of the prompts' and the replies' lengths.
VARIED = (
    (1, (100, 600), (100, 300)),
    (2, (2000, 6000), (100, 400)),
    (6, (300, 1500), (50, 200)),
    (0.7, (6000, 12000), (300, 600)),
    (4, (1000, 3000), (20, 100)),
    (3, (200, 1000), (300, 600)),
)


def deployment_of(engine="vllm", **changes):
    chunked = {"chunked_prefill": True} if engine != "trtllm" else {}
    return resolve_deployment(**DECLARED | {"engine": engine, "kv_tokens": 400_000} | chunked | changes)


def arrivals(phases=VARIED, phase_s=50, seed=0, pace=1.0):
    """Poisson arrivals, as (time, prompt, output)."""
    rng, found = random.Random(seed), []
    for number, (rate, prompts, outputs) in enumerate(phases):
        at_s = number * phase_s
        while (at_s := at_s + rng.expovariate(rate * pace)) < (number + 1) * phase_s:
            found.append((at_s, rng.randint(*prompts), rng.randint(*outputs)))
    return found


def pages(requests, deployment=None, factors=TRUTH, *, until_s=300, every_s=2, cached=0.4, slowdown=lambda at_s: 1):
    """Yield (Unix time, page). The share `cached` of each prompt hits the prefix cache."""
    deployment = deployment or deployment_of()
    caps, timer, waiting = limits(deployment), step_timer(deployment, factors), deque(requests)
    scheduler = Scheduler(caps, acceptance_length=deployment.acceptance_length or 1.0)
    counters, metrics = Counters(scheduler), ENGINES[deployment.engine].metrics
    settings = DIALECTS[deployment.engine].setting_gauges(Served(deployment, caps, 131_072, "0"))
    now_s = scrape_s = 0.0
    while scrape_s <= until_s:
        while waiting and waiting[0][0] <= now_s:
            at_s, prompt, output = waiting.popleft()
            request = Request(prompt, output, computed=int(cached * prompt))
            scheduler.add(request)
            counters.arrive(request, at_s)
        busy = scheduler.busy
        end_s = now_s + timer(*scheduler.plan()) * slowdown(now_s) if busy else waiting[0][0] if waiting else 1e9
        while scrape_s < end_s and scrape_s <= until_s:
            series = counters.series(metrics) | settings
            yield START_S + scrape_s, "".join(f"{name} {value}\n" for name, value in series.items())
            scrape_s += every_s
        now_s = end_s
        if busy:
            counters.step(scheduler.finish(), now_s)


def save(path, scrapes):
    """Write pages into one file, as a loop of `date +%s.%N; curl` does."""
    path.write_text("".join(f"{at_s:.3f}\n{page}" for at_s, page in scrapes))
    return path


def overloaded_req_s(requests, deployment=None, factors=TRUTH, cached=0.4):
    """The rate that the same server sustains with the same requests, shuffled and all queued."""
    deployment = deployment or deployment_of()
    scheduler = Scheduler(limits(deployment), acceptance_length=deployment.acceptance_length or 1.0)
    timer = step_timer(deployment, factors)
    for _, prompt, output in random.Random(0).sample(requests * 3, 3 * len(requests)):
        scheduler.add(Request(prompt, output, computed=int(cached * prompt)))
    now_s, ends_s = 0.0, []
    while scheduler.waiting:
        now_s += timer(*scheduler.plan())
        ends_s += [now_s] * len(scheduler.finish())
    first = len(ends_s) // 4
    return (len(ends_s) - 1 - first) / (ends_s[-1] - ends_s[first])

"""Find a token budget that the server does not report, from the steps in which a prompt joins a batch."""

import math
from typing import NamedTuple

import numpy as np

from roofcal.results.schema.requests import Samples

_BUDGETS = tuple(2**power for power in range(4, 11))
_SAME_GAP = 1.25  # a prompt that fits one step makes that step longer than this, when it is three times as long
_SPLIT = 0.75  # a prompt whose longest step is a smaller share of its slow ones came in chunks
_SAME_STEP = 0.2  # of a step: how far apart the tokens of one step may arrive


class Joining(NamedTuple):
    """How prompts of one length passed through a decoding batch."""

    prompt_tokens: int
    steps: float  # from sending one to its first token
    longest_step_s: float
    longest_share: float  # of all the steps that it clearly slowed, or 1 if there were none


def joining(samples: Samples, batch: int) -> Joining | None:
    """Read a probe whose first `batch` requests decode while the others join. None if they ran on other GPUs."""
    streams, prompts = [times_s for times_s, _ in samples.streams()[:batch]], samples.requests[batch:]
    start_s, end_s = max(times_s[0] for times_s in streams), min(times_s[-1] for times_s in streams)
    steps, longest_s, shares, apart = [], [], [], []
    for row in prompts[(prompts["sent_s"] > start_s) & (prompts["first_s"] < end_s)]:
        for times_s in streams:
            before, last = np.searchsorted(times_s, row["sent_s"]) - 1, abs(times_s - row["first_s"]).argmin()
            gaps_s = np.diff(times_s[before : max(last, before + 1) + 1])
            steps.append(len(gaps_s))
            longest_s.append(gaps_s.max())
            slow_s = gaps_s[gaps_s > max(2 * np.median(np.diff(times_s)), gaps_s.max() / 3)]
            shares.append(slow_s.max() / slow_s.sum() if len(slow_s) else 1.0)
            apart.append(abs(times_s[last] - row["first_s"]) / gaps_s[-1])
    if not steps or np.quantile(apart, 0.75) > _SAME_STEP:
        return None
    tokens = int(prompts["prompt_tokens"].mean())
    return Joining(tokens, float(np.mean(steps)), float(np.median(longest_s)), float(np.median(shares)))


def token_budget(short: Joining, long: Joining, batch: int) -> int | None:
    """Work out the budget, or return None if the long prompt took one step. A power of two is preferred."""
    # The wait before a prompt's first step is the same for both, so only the difference counts.
    more = long.steps - short.steps
    if more > 1.5 and long.longest_step_s < _SAME_GAP * short.longest_step_s:  # both came in chunks

        def miss(budget: int) -> float:
            chunks = [math.ceil(one.prompt_tokens / (budget - batch)) for one in (short, long)]
            return abs(chunks[1] - chunks[0] - more)

        usual = min((budget for budget in _BUDGETS if budget > batch), key=miss)
        fits, tokens = miss(usual) < 0.5 + more / 20, (long.prompt_tokens - short.prompt_tokens) / more
    elif long.longest_share < _SPLIT:
        tokens = long.longest_share * long.prompt_tokens
        usual = min(_BUDGETS, key=lambda budget: abs(budget - tokens))
        fits = abs(usual / tokens - 1) < 0.15
    else:
        return None
    return usual if fits else batch + round(tokens)

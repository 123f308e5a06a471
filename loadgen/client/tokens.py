"""From chunks to tokens. The server's own count decides how many there were; the chunks decide when."""

from collections.abc import Sequence

import numpy as np

FINISH = -1  # the size of a chunk with a finish reason and no text


def attribute(sizes: Sequence[int], counts: Sequence[int], total: int | None) -> tuple[list[int], list[int]]:
    """Which chunks held tokens, and how many each. A chunk can hold several, and a token can have no text."""
    if counts and len(counts) == len(sizes) and counts[-1] == total:
        steps = [after - before for before, after in zip([0, *counts], counts, strict=False)]
        # Counts that skip a chunk with text are not a running count, but a total given early or late.
        if min(steps) >= 0 and sum(1 for step, size in zip(steps, sizes, strict=True) if size > 0 and not step) <= 1:
            return [place for place, step in enumerate(steps) if step], [step for step in steps if step]
    texts = [place for place, size in enumerate(sizes) if size > 0]
    bare = [place for place, size in enumerate(sizes) if size != FINISH]
    if not total:
        places = [place for place in bare if texts and place >= texts[0]]
    elif len(texts) >= total:
        places = texts[: total - 1] + texts[-1:]
    elif len(bare) >= total:
        empty = [place for place in bare if not sizes[place]]
        places = sorted(texts + empty[len(bare) - total :])
    elif len(sizes) == total:
        places = list(range(total))
    else:
        places = texts or list(range(len(sizes)))
        return places, _share([max(sizes[place], 1) for place in places], total)
    return places, [1] * len(places)


def _share(sizes: list[int], total: int) -> list[int]:
    """The total among chunks by the length of their text, with at least one each."""
    if not sizes:
        return []
    extra = np.maximum(np.array(sizes) * (total / sum(sizes)) - 1, 1e-9)
    reached = np.round(np.cumsum(extra) * ((total - len(sizes)) / extra.sum()))
    return [int(step) + 1 for step in np.diff(reached, prepend=0)]

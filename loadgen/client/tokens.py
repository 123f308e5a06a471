"""Assign a reply's tokens to its chunks. The server's usage says how many there were; the chunks say when."""

from collections.abc import Sequence

import numpy as np

FINISH = -1  # the size of a chunk with a finish reason and no text
NO_COUNT = -1  # the running count of a chunk that has none

_BYTES_PER_TOKEN = 4  # of ordinary text
_LEAST_BYTES_PER_TOKEN = 2


def attribute(
    sizes: Sequence[int], counts: Sequence[int], total: int | None, hidden: int = 0
) -> tuple[list[int], list[int]]:
    """Return which chunks held tokens, and how many each. A chunk can hold several, and a token can have no text.

    `hidden` tokens of the total were generated before the first chunk and never streamed, so they count with it.
    """
    if steps := running_steps(sizes, counts, total):
        return [place for place, step in enumerate(steps) if step], [step for step in steps if step]
    places, tokens = _by_text(sizes, total and total - hidden)
    if tokens:
        tokens[0] += hidden
    return places, tokens


def running_steps(sizes: Sequence[int], counts: Sequence[int], total: int | None) -> list[int] | None:
    """Return each chunk's tokens by the server's running count, or None if it kept none.

    Chunks may lack a count, as a finish chunk often does. What the counts leave of the total came with the last chunk.
    """
    if not counts or not total:
        return None
    steps, reached = [0] * len(sizes), 0
    for place, count in enumerate(counts):
        if count != NO_COUNT:
            steps[place], reached = count - reached, count
    steps[-1] += total - reached
    # Counts that skip chunks with text are not a running count, but a total given early or late.
    skipped = sum(1 for step, size in zip(steps, sizes, strict=True) if size > 0 and not step)
    sparse = skipped and NO_COUNT in counts[: len(sizes) - 1]
    return steps if min(steps) >= 0 and skipped <= 1 and not sparse else None


def unstreamed(sizes: Sequence[int], total: int) -> int:
    """Estimate how many of `total` tokens were never streamed. It is 0 unless the text is too short to hold them."""
    text_bytes = sum(size for size in sizes if size > 0)
    if total <= len(sizes) or text_bytes >= _LEAST_BYTES_PER_TOKEN * total:
        return 0
    return total - max(len(sizes), text_bytes // _BYTES_PER_TOKEN)


def _by_text(sizes: Sequence[int], total: int | None) -> tuple[list[int], list[int]]:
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
    """Split the total among chunks by the length of their text, with at least one token each."""
    if not sizes:
        return []
    extra = np.maximum(np.array(sizes) * (total / sum(sizes)) - 1, 1e-9)
    reached = np.round(np.cumsum(extra) * ((total - len(sizes)) / extra.sum()))
    return [int(step) + 1 for step in np.diff(reached, prepend=0)]

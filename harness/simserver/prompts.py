"""What the simulated server's prefix cache sees of a request. There is no tokenizer: a word counts as a token."""

from collections.abc import Sequence

from roofcal.calibration.model.prefix_cache import BLOCK_TOKENS, Sharing, chained

TOKEN_TEXT = " the"  # every token of a reply


def sharing_of(prompt: Sequence[str | int], output_tokens: int, salt: str | None) -> Sharing:
    """Cut a prompt and its reply into whole blocks, as vLLM does. Requests with different salts share none."""
    tokens = (*prompt, *[TOKEN_TEXT.strip()] * output_tokens)
    ends = range(BLOCK_TOKENS, len(tokens) + 1, BLOCK_TOKENS)
    blocks = chained(((salt, tokens[end - BLOCK_TOKENS : end]), BLOCK_TOKENS) for end in ends)
    own = (len(prompt) - 1) // BLOCK_TOKENS  # the block of the prompt's last token is always computed
    return Sharing(blocks[:own], blocks[own:])

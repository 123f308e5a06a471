"""The cost of tokens."""


def usd_per_mtok(usd_per_hour: float, tok_s: float, utilization: float = 1.0) -> float:
    """Return $/M tokens for GPUs that are paid for all the time, and busy for `utilization` of it."""
    return usd_per_hour / 3600 / tok_s * 1e6 / utilization

"""The prefix-cache hits that a question assumes: a stated share, a record's, or a fixed prefix."""

from collections.abc import Iterator
from pathlib import Path

from roofcal.calibration.model.limits import caches_prefixes
from roofcal.calibration.specs.deployment import Deployment
from roofcal.results.errors import InputError
from roofcal.results.schema.findings import Notice
from roofcal.results.schema.record import Record
from roofcal.results.store.archive import open_record

_NOTABLE_SHARE = 0.05


def measured_share(record: Record) -> float | None:
    """The share of prompt tokens that hit the cache, over the record's runs or fitted rows. None if it is not known."""
    parts = [(run.cached_share, run.prompt_tokens) for run in record.runs if run.cached_share is not None]
    parts += [(fit.cached_share, fit.measured_rows) for fit in record.fits if fit.cached_share is not None]
    total = sum(weight for _, weight in parts)
    return sum(share * weight for share, weight in parts) / total if total else None


def cached_share(given: float | str | None, archive: Path) -> float | None:
    """Read --cached-share, which is a share or the name of a record that measured one."""
    if not isinstance(given, str):
        return given
    try:
        record = open_record(given, archive).record
    except InputError as error:
        raise InputError(f"--cached-share takes a share, such as 0.7, or a record: {error}") from None
    if (share := measured_share(record)) is None:
        raise InputError(
            f"record {record.id} has no count of cache hits, as its server reported none. "
            "Give --cached-share as a number, such as 0.7."
        )
    return share


def check_prefix(prefix_tokens: int, prompt_tokens: int) -> None:
    if prefix_tokens >= prompt_tokens:
        raise InputError(
            f"--prefix-tokens {prefix_tokens:,} is counted in --prompt-tokens, which is only {prompt_tokens:,}. "
            "Give the length of the whole prompt."
        )


def hit_notices(deployment: Deployment, hits_asked: bool, calibration: Record | None) -> Iterator[Notice]:
    """Warn where hits that were asked for, or that the calibration measured, are not in the answer."""
    if hits_asked and not caches_prefixes(deployment):
        message = "Prefix caching is off in this deployment, so no cache hits are assumed. Add --prefix-caching."
        yield Notice("prefixes_ignored", message)
    elif not hits_asked and calibration and (share := measured_share(calibration) or 0) > _NOTABLE_SHARE:
        message = f"The calibration's traffic had {share:.0%} cache hits, and this answer assumes none."
        yield Notice("prefixes_ignored", f"{message} For the same traffic, add --cached-share {share:.2f}.")

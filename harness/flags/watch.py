"""The flags of `watch`."""

from pathlib import Path

from roofcal.harness.flags.groups import (
    ArchiveFlags,
    CredentialFlags,
    DeploymentFlags,
    HitRateFlags,
    LabelFlags,
    PriceFlags,
    SloFlags,
)
from roofcal.harness.flags.options import flag
from roofcal.harness.flags.parsers import path, seconds, share
from roofcal.results.errors import InputError

_MONTH_S = 31 * 86400

_POOL_FLAGS = [name for name in DeploymentFlags.flags if name.startswith(("prefill_", "decode_"))]


class WatchOptions(
    CredentialFlags, SloFlags, HitRateFlags, DeploymentFlags, PriceFlags, LabelFlags, ArchiveFlags, without=_POOL_FLAGS
):
    url: tuple[str, ...] = flag("URL", "A server to watch. Repeat it for each replica.", default=(), repeats=True)
    prometheus: str | None = flag("URL", "Read the history that this Prometheus server holds.")
    selector: str | None = flag("MATCHERS", "Labels that pick the servers in Prometheus, such as 'job=\"vllm\"'.")
    end: str | None = flag("TIME", "When that history ends, such as 2026-03-01T14:00:00Z. Default: now.")
    scrapes: tuple[Path, ...] = flag(
        "PATH",
        "Read saved pages of metrics, from a file or a folder. Repeat it for each replica.",
        path,
        (),
        repeats=True,
    )
    duration: float | None = flag(
        "TIME", "How long to watch. Default: 5m live, 1h of Prometheus, all saved scrapes.", seconds(_MONTH_S)
    )
    interval: float = flag("TIME", "Time between live scrapes.", seconds(600, least=0.1), 2.0)
    served_model: str | None = flag("NAME", "The model to watch, where the metrics hold several.")
    ca_file: Path | None = flag("FILE", "Certificate of a private CA.", path)
    threshold: float = flag("SHARE", "Flag gaps above this.", share(), 0.2)

    def __post_init__(self) -> None:
        super().__post_init__()
        if sum(map(bool, (self.url, self.prometheus, self.scrapes))) != 1:
            raise InputError("give one source of metrics: --url, --prometheus or --scrapes.")
        if not self.prometheus and (stray := self.first_given(["selector", "end"])):
            raise InputError(f"{stray} is for --prometheus. Leave it out.")
        if not self.url and self.differs("interval"):
            raise InputError("--interval is for --url: a history has its own. Leave it out.")
        if self.scrapes and (stray := self.first_given([*CredentialFlags.flags, "ca_file"])):
            raise InputError(f"{stray} is for --url or --prometheus. Leave it out.")

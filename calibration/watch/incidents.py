"""Warnings about the course of a watch: servers that restart, hang or go, and holes in their history."""

from collections.abc import Iterator, Sequence
from itertools import groupby
from statistics import median

from roofcal.calibration.watch.observed import by_source
from roofcal.calibration.watch.windows import MetricsWindow, Tracker, total
from roofcal.results.schema.findings import Notice
from roofcal.results.schema.watch import WatchReport
from roofcal.results.text import clock, counted

_HUNG_S = 30.0
_HOLE_S, _HOLE_WINDOWS = 120.0, 10
_GONE_S, _GONE_WINDOWS = 20.0, 3


def mixed_up(trackers: Sequence[Tracker], sources: Sequence[str]) -> Iterator[Notice]:
    """Counters that keep falling are those of several servers in turn."""
    for tracker, source in zip(trackers, sources, strict=True):
        if tracker.restarts >= max(3, tracker.readings / 10):
            yield Notice(
                "mixed_counters",
                f"The counters of {source} started again {tracker.restarts:,} times in {tracker.readings:,} scrapes. "
                "Unless its clock was set back, it is a load balancer before several replicas. Give --url for each.",
                invalidates=True,
            )


def incidents(report: WatchReport, windows: Sequence[MetricsWindow]) -> Iterator[Notice]:
    sources = {report.sources[number]: own for number, own in by_source(windows).items()}
    usual_s = median(window.seconds for window in windows)
    yield from _hung(sources)
    if report.restarts:
        message = f"The counters started again {counted(report.restarts, 'time')}, as on a restart. "
        yield Notice("server_restarted", message + "The interval around each is left out.")
    if report.missed_scrapes:
        message = f"{counted(report.missed_scrapes, 'scrape')} failed. The counters' growth across them is kept."
        yield Notice("scrapes_skipped", message)
    if (hole := max(windows, key=lambda window: window.seconds)).seconds > max(_HOLE_S, _HOLE_WINDOWS * usual_s):
        message = f"There is no scrape from {clock(hole.start_s)} to {clock(hole.end_s)}, and the counters' growth is "
        yield Notice("scrapes_skipped", f"{message}spread over that time. If the clock jumped, the rates are too low.")
    ends_s = {name: sources[name][-1].end_s if name in sources else 0.0 for name in report.sources}
    if gone := [name for name in ends_s if report.duration_s - ends_s[name] > max(_GONE_S, _GONE_WINDOWS * usual_s)]:
        yield Notice(
            "scrapes_skipped",
            f"{counted(len(gone), 'server')} stopped answering, such as {gone[0]} after {clock(ends_s[gone[0]])}. "
            f"Rates and capacity are those of a replica while it answered, times {report.replicas:,}.",
        )


def _hung(sources: dict[str, list[MetricsWindow]]) -> Iterator[Notice]:
    """Name the first server that made no token for long. One that counts no steps shows tokens only as requests end."""
    for name, own in sources.items():
        for is_stuck, group in groupby(own, lambda one: not (one.idle_readings or one.decodes or one.prompt_tokens)):
            if is_stuck and (stuck := total(group)).seconds >= _HUNG_S and any(window.steps for window in own):
                when = f"From {clock(stuck.start_s)} to {clock(stuck.end_s)}"
                message = f"{when}, {name} had requests running and made no token. The load reads low for that."
                yield Notice("server_slowed", f"{message} Its engine may have hung: see its log.")
                return

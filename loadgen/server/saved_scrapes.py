"""A server's history from files: saved pages of /metrics, or a saved reply of Prometheus's query API."""

import math
import re
from collections import defaultdict
from collections.abc import Iterator
from datetime import UTC, datetime
from pathlib import Path

from roofcal.loadgen.server.counters import WATCHED_NAMES, Scrape, engine_in, parse_page
from roofcal.loadgen.server.metrics import Sample, parse_line
from roofcal.loadgen.server.prometheus import decode_reply, page_of, scrapes_of, source_of
from roofcal.results.errors import InputError
from roofcal.results.readers.documents import read_text

MAX_FILE_BYTES = 256 << 20

_MOST_SERIES = 10_000
_INSTANCE = re.compile(r'[{,]instance="([^"]*)"')
_UNIX_TIME = r"(?<![\d.])(?P<unix>1\d{9}(?:\d{3}){0,3}(?:[.,]\d+)?)(?!\d)"
_DATE_TIME = (
    r"(?<!\d)(?P<date>20\d\d-?\d\d-?\d\d)[T _-]?(?P<time>\d\d[:_-]?\d\d[:_-]?\d\d)(?P<part>[.,]\d+)?"
    r"(?P<zone>Z|[+-]\d\d:\d\d)?(?!\d)"
)
_TIME = re.compile(f"{_UNIX_TIME}|{_DATE_TIME}")
_TIME_LINE = re.compile(rf"(?!# (?:HELP|TYPE) )(?:[#=-]+[^\d\n]{{0,40}})?(?:{_TIME.pattern})[\s=#-]*")


def _unix_s(stamp: float) -> float:
    """Convert a Unix time to seconds. Prometheus uses ms, OpenMetrics seconds, and `date +%s%N` ns."""
    while stamp > 1e11:
        stamp /= 1e3
    return stamp


def time_in(text: str) -> float | None:
    """Find a Unix time, or a date and time, in some text. One with no zone is in UTC."""
    if not (found := _TIME.search(text)):
        return None
    if found["unix"]:
        return _unix_s(float(found["unix"].replace(",", ".")))
    digits = [re.sub(r"\D", "", found[part]) for part in ("date", "time")]
    try:
        moment = datetime.fromisoformat("T".join(digits) + (found["part"] or "") + (found["zone"] or ""))
    except ValueError:
        return None
    return moment.replace(tzinfo=moment.tzinfo or UTC).timestamp()


class SavedScrapes:
    """The scrapes of one file or folder. Each is one server's, unless its series have an `instance` label."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.found = False
        self.timed_by_file = 0  # pages whose only time is that of their file's last change
        self.skipped: list[str] = []  # files with no metric of an engine
        self.failed = 0  # times with no page after them
        self.untimed = 0  # pages with no time of their own, as when a page that was cut off swallows the next time

    def __iter__(self) -> Iterator[Scrape]:
        """Yield the scrapes in order of time, each once. Many pages that overlap in time are another replica's."""
        seen: set[int] = set()
        last_s: dict[str, float] = {}
        for scrape in self._scrapes():
            if (mark := hash((scrape.source, scrape.at_s, *(one.value for one in scrape.samples)))) in seen:
                continue
            if scrape.at_s <= last_s.get(scrape.source, -math.inf):
                self.untimed += 1
                if self.untimed < max(3, len(seen) / 10):
                    continue
                when = f"{datetime.fromtimestamp(scrape.at_s, UTC):%F %T} UTC"
                raise InputError(
                    f"{self.path} has pages that share a time or files that overlap, at {when}. Give each replica a "
                    "--scrapes of its own, and each page its time from `date +%s.%N`."
                )
            seen.add(mark)
            last_s[scrape.source] = scrape.at_s
            yield scrape

    def _scrapes(self) -> Iterator[Scrape]:
        """Read one file at a time."""
        if not self.path.is_dir():
            scrapes = self._read(self.path, str(self.path))
            self.found = bool(scrapes)
            yield from scrapes
            return
        files = [path for path in self.path.rglob("*") if path.is_file() and not path.name.startswith(".")]
        for path in sorted(files, key=lambda path: (time_in(path.name) or path.stat().st_mtime, path)):
            try:
                scrapes = self._read(path, str(path.parent))
            except InputError:
                scrapes = []
            self.found |= bool(scrapes)
            self.skipped += [path.name] * (not scrapes)
            yield from scrapes

    def _read(self, path: Path, source: str) -> list[Scrape]:
        return [scrape for scrape in self._pages(path, source) if engine_in(scrape.samples)]

    def _pages(self, path: Path, source: str) -> list[Scrape]:
        text = read_text(path, MAX_FILE_BYTES)
        if text.lstrip().startswith("{"):
            series = decode_reply(text, str(path))
            scrapes = scrapes_of(series)
            pages = {name: page_of(series, name) for name in {scrape.source for scrape in scrapes}}
            return [one._replace(source=one.source or source, page=pages[one.source]) for one in scrapes]
        samples_at: dict[tuple[float | None, str], list[Sample]] = defaultdict(list)
        first_lines: dict[str, dict[str, str]] = defaultdict(dict)  # of each series, by instance
        page_s, times = None, set()
        for line in map(str.strip, text.splitlines()):
            if line[:1] in "#=-12" and _TIME_LINE.fullmatch(line):
                times.add(page_s := time_in(line))
                continue
            if found := parse_line(line, WATCHED_NAMES):
                sample, stamp = found
                samples_at[page_s if stamp is None else _unix_s(stamp), source_of(sample.labels)].append(sample)
            own = first_lines[instance[1] if (instance := _INSTANCE.search(line)) else ""]
            if len(own) < _MOST_SERIES:
                own.setdefault(line.rpartition("}")[0] or line.partition(" ")[0], line)
        pages, scrapes = {name: "\n".join(lines.values()) for name, lines in first_lines.items()}, []
        answered = times & {at_s for at_s, _ in samples_at}  # none, where each sample has a time of its own
        self.failed += len(times - answered) if answered else 0
        for (at_s, name), samples in samples_at.items():
            page = pages.get(samples[0].labels.get("instance", ""), "")
            if at_s is None and len(samples) > len(parse_page(page)):
                raise InputError(
                    f"{path} holds several pages, and not their times. Put the output of `date +%s.%N` before each."
                )
            if at_s is None and (at_s := time_in(path.name)) is None:
                at_s, self.timed_by_file = path.stat().st_mtime, self.timed_by_file + 1
            scrapes += [Scrape(at_s, name or source, own, page) for own in _apart(samples)]
        return sorted(scrapes, key=lambda scrape: scrape.at_s)


def _apart(samples: list[Sample]) -> list[list[Sample]]:
    """Split the samples of one time into pages. The next begins where a series comes again."""
    pages: list[dict[tuple[object, ...], Sample]] = [{}]
    for sample in samples:
        if (series := (sample.name, *sample.labels.items())) in pages[-1]:
            pages.append({})
        pages[-1][series] = sample
    return [list(page.values()) for page in pages]

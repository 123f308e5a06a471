"""Turn a trace's time column into seconds. Its unit is inferred from the file, or else must be given."""

import re
from array import array

import numpy as np
from numpy.typing import NDArray

from roofcal.results.errors import InputError, did_you_mean
from roofcal.results.readers.cells import to_instant_s
from roofcal.results.readers.tables import Row, Table, fold
from roofcal.results.schema.findings import Notice

UNITS_S = {"s": 1.0, "ms": 1e-3, "us": 1e-6, "ns": 1e-9, "days": 86_400.0}
_SUFFIXES = {unit: unit for unit in UNITS_S} | {"sec": "s", "seconds": "s", "millis": "ms", "milliseconds": "ms"}
_STEMS = ("timestamp", "time", "arrival", "arrival_time", "arrived_at", "start", "start_time", "offset", "ts", "t")
_NAMED_UNITS = {fold(stem + suffix): unit for stem in _STEMS for suffix, unit in _SUFFIXES.items()}
TIME_NAMES = [*_NAMED_UNITS, *_STEMS, "datetime", "date", "created_at"]
del _NAMED_UNITS["ts"]  # short for timestamp, and not t_s

_UNIX_S = (1e9, 2.5e9)  # the years 2001 to 2049
_SERIAL_DAYS = (42_005, 54_789)  # the years 2015 to 2049, as spreadsheets count
_COMPACT_DATE = re.compile(r"(20\d\d(?:0[1-9]|1[0-2])[0-3]\d)((?:[0-5]\d){0,2}|(?:[0-5]\d){3}(?:\.\d+|\d{3}|\d{6})?)")
# Read as seconds, a median gap over the first suggests milliseconds, and one over the second leaves real doubt.
_LONG_GAP, _DOUBTFUL_GAP = 5, 60
_IMPOSSIBLE_GAP_DAYS = 300  # under the year that one day becomes when 24-03-05 is read day first


class Times:
    """Collects the time of each row. `unit` is --time-unit, which applies to bare numbers."""

    def __init__(self, table: Table, unit: str | None = None) -> None:
        if unit is not None and unit not in UNITS_S:
            raise InputError(f"--time-unit cannot be {unit[:20]!r}. {did_you_mean(unit, UNITS_S)}")
        self._table, self._title, self._declared = table, table.title("timestamp"), unit
        self._unit = unit or _NAMED_UNITS.get(fold(self._title))
        self._is_dated = self._is_compact = self._has_exponent = False
        self._date_place = next((at for at, title in enumerate(table.header) if fold(title) in ("date", "day")), None)
        self._dates: set[str] = set()  # that stand beside times of day
        self.values = array("d")
        self.notices: list[Notice] = []

    def add(self, row: Row, may_be_empty: bool = False) -> None:
        """Note a row's time. A session's later turn may have none, and then gets NaN."""
        if may_be_empty and row.text("timestamp") is None:
            self.values.append(np.nan)
            return
        if not self.values:
            self._is_compact = not self._unit and bool(_COMPACT_DATE.fullmatch(row.text("timestamp") or ""))
            self._has_exponent = "e" in (row.text("timestamp") or "").lower()
        found = self._compact_date(row) if self._is_compact else row.instant("timestamp")
        if found is None:
            raise row.error(f"{self._title} is empty. Give each request a time.")
        if self.values and found[1] != self._is_dated:
            raise row.error(f"{self._title} mixes dates with bare numbers. Use one or the other.")
        if self._date_place is not None and found[1] and found[0] < _UNIX_S[0] and (day := row.cells[self._date_place]):
            self._dates.add(str(day))
        self._is_dated = found[1]
        self.values.append(found[0])

    def arrival_s(self) -> NDArray[np.float64]:
        """Return the seconds after the earliest request, in the order of the rows."""
        every_row = np.asarray(self.values)
        values = every_row[~np.isnan(every_row)]
        if self._is_dated:
            self._check_dates(values)
        else:
            self._check_numbers(values)
        unit = "s" if self._is_dated else self._unit or self._unit_by_size(values) or self._unit_by_form(values)
        arrival_s: NDArray[np.float64] = ((values - values.min()) * UNITS_S[unit]).round(6)
        if (gap_days := np.diff(np.sort(arrival_s)).max(initial=0) / 86_400) > _IMPOSSIBLE_GAP_DAYS:
            fix = "Write dates year first, as 2024-03-05" if self._is_dated else "Give all times in one unit"
            cause = "a two-digit year may be read as the day" if self._is_dated else "it may mix s and ms"
            raise self._error(f"has a gap of {gap_days:,.0f} days between requests, so {cause}. {fix}.")
        if arrival_s.any() and not (arrival_s % 1).any() and (shared := _shared(arrival_s)) > len(values) / 2:
            message = (
                f"The trace's times are whole seconds, so {shared:,} of its {len(values):,} requests are sent together "
                "with another. That overstates queueing and TTFT. Use finer times if you have them."
            )
            self.notices.append(Notice("coarse_times", message))
        every_row = every_row.copy()
        every_row[~np.isnan(every_row)] = arrival_s
        return every_row

    def _compact_date(self, row: Row) -> tuple[float, bool] | None:
        """Parse the likes of 20231116181559, with or without milliseconds."""
        if (text := row.text("timestamp")) is None:
            return None
        try:
            if not (match := _COMPACT_DATE.fullmatch(text)):
                raise ValueError
            iso = f"{match[1]}T{match[2][:6]:0<6}.{match[2][6:].lstrip('.') or 0}"
            return to_instant_s(iso, lambda: False, set()), True
        except ValueError:
            fix = "Correct it, or give --time-unit if these are not dates."
            raise row.error(f"{self._title} {text[:40]!r} is not a date, as the first row's is. {fix}") from None

    def _check_dates(self, values: NDArray[np.float64]) -> None:
        if self._declared:
            raise self._error("holds dates, which need no unit. Leave out --time-unit.")
        if not (values % 60).any() and _shared(values):
            raise self._error(
                "has no seconds, which is too coarse: each minute's requests would be sent as one burst. "
                "Spreadsheets drop the seconds when they save a CSV. Export the trace again with them."
            )
        has_days = len(self._dates) > 1 or (np.diff(values) < -43_200).any()
        if np.ptp(values) < 86_400 and values.max() < _UNIX_S[0] and has_days:
            raise self._error("has times of day that may cross midnight. Put the date in the same column.")

    def _check_numbers(self, values: NDArray[np.float64]) -> None:
        first, unix = float(values.min()), _unix_unit(values)
        is_cut = self._has_exponent and first >= _UNIX_S[0] and not (values % 10 ** (int(np.log10(first)) - 7)).any()
        if is_cut and _shared(values):
            raise self._error(
                f"is rounded to the likes of {first:.5E}, so its requests would be sent in bursts. Spreadsheets do "
                "that to Unix times when they save a CSV. Export the trace again with every digit."
            )
        if unix and self._unit and self._unit != unix and not self._declared:
            doubt = f"is named as {self._unit}, but {first:.0f} looks like a Unix time in {unix}"
            if UNITS_S[self._unit] > UNITS_S[unix]:
                raise self._error(f"{doubt}. Rename it, or give --time-unit {unix}.")
            # In a finer unit it may as well be the time since boot.
            message = f"The trace's {self._title} {doubt}. If it is one, give --time-unit {unix}."
            self.notices.append(Notice("trace_assumed", message))
        # Offsets start at 0, or rise from near it. Latencies do neither.
        is_arrival = unix or not first or ((np.diff(values) >= 0).all() and first < np.ptp(values) / 2)
        names = set(map(fold, TIME_NAMES)) - {fold(self._title)}
        others = [title for title in self._table.header if fold(title) in names]
        if others and not is_arrival and fold(self._title).removeprefix("time") in ("", *_SUFFIXES):
            fix = "Name the column of arrival times timestamp or timestamp_ms, or remove the other."
            raise self._error(f"may be a latency, with the arrival times in {others[0]}. {fix}")

    def _unit_by_size(self, values: NDArray[np.float64]) -> str | None:
        """Recognise Unix times, whose size shows their unit."""
        first = float(values.min())
        if unit := _unix_unit(values):
            return unit
        if first >= _UNIX_S[0]:
            raise self._ambiguous(f"{first:.0f} is not a Unix time, and may be in any unit", "ns")
        if _SERIAL_DAYS[0] < first < _SERIAL_DAYS[1] and np.ptp(values) < 100 and (values % 1).any():
            raise self._ambiguous(f"{first:.6f} may be seconds, or a spreadsheet's date in days", "days")
        return None

    def _unit_by_form(self, values: NDArray[np.float64]) -> str:
        """Use the unit of the published trace whose columns these are, or else seconds, unless the gaps cast doubt."""
        table, span = self._table, float(np.ptp(values))
        names = set(map(fold, table.header))
        if not span or names & {"chatid", "parentchatid", "requesttokens"}:  # Bailian and BurstGPT
            return "s"
        gap, is_whole = float(np.median(np.diff(np.unique(values)))), not (values % 1).any()
        has_names = "timestamp" in names and bool(names & {"inputlength", "textinput"})
        is_mooncake = "hash_ids" in table or (has_names and not table.is_csv)
        if is_mooncake and is_whole:
            unit, is_odd, is_doubtful = "ms", span < 1000, span < min(1000, 4 * (len(values) - 1))
        else:
            unit, is_odd = "s", is_mooncake or (is_whole and gap > _LONG_GAP)
            is_doubtful = gap > (_LONG_GAP if is_mooncake else _DOUBTFUL_GAP) or (has_names and is_whole)
        is_clock = 10_000 <= values.max() < 240_000 and ((values % 100 < 60) & (values % 10_000 < 6000)).all()
        if is_clock and not is_mooncake and np.ptp(values // 100):  # within one minute, both readings agree
            raise self._error("may be times of day (HHMMSS). If so, write them as 10:59:59. If not, give --time-unit.")
        if is_doubtful:
            raise self._ambiguous(
                f"may be seconds or milliseconds, for a span of {span:,g} s or {span / 1e3:,g} s", "ms"
            )
        if is_odd:
            message = f"The trace's {self._title} was read as {unit}, for a span of {span * UNITS_S[unit]:,g} s."
            self.notices.append(Notice("trace_assumed", f"{message} If that is wrong, give --time-unit."))
        return unit

    def _ambiguous(self, doubt: str, other: str) -> InputError:
        fix = f"Name the column time_s or time_{other}, or give --time-unit s or {other}."
        return self._error(f"{doubt}. {fix}")

    def _error(self, message: str) -> InputError:
        return InputError(f"{self._table.path}: {self._title} {message}")


def _unix_unit(values: NDArray[np.float64]) -> str | None:
    units = ("s", "ms", "us", "ns")
    return next((unit for unit in units if _UNIX_S[0] <= values.min() * UNITS_S[unit] < _UNIX_S[1]), None)


def _shared(values: NDArray[np.float64]) -> int:
    """Count the values that are not unique."""
    counts = np.unique(values, return_counts=True)[1]
    return int(counts[counts > 1].sum())

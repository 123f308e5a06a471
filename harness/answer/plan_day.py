"""Read `--daily-profile`, and price that day for a fixed fleet and an autoscaled one."""

import os
import re
from itertools import pairwise
from pathlib import Path

from roofcal.calibration.decide.daily import HOURS_A_DAY, DemandPeriod, autoscale, mean_share
from roofcal.calibration.decide.fleet import Fleet, Goal
from roofcal.harness.answer.plan_output import DailyCost, DayBill, DayPeriod
from roofcal.harness.flags.answer import PlanOptions
from roofcal.harness.flags.parsers import listed, number
from roofcal.results.errors import InputError
from roofcal.results.readers.tables import Row, Table

_FLAG = "--daily-profile"
_MOST_PERIODS = 1440
_COLUMNS = {
    "rate": ["request_rate", "req_s", "rps", "qps", "share", "traffic", "load"],
    "hour": ["start_hour", "hour_of_day", "time", "start"],
}
_CLOCK = re.compile(r"(\d{1,2})(?::([0-5]\d)(?::00)?)?\s*(?:([ap])\.?m\.?)?", re.IGNORECASE)
_LEVEL = number(1e12, least=0)


def read_day(options: PlanOptions) -> tuple[PlanOptions, list[DemandPeriod] | None]:
    """Return the options with the peak rate filled in, and the day's periods."""
    if (text := options.daily_profile) is None:
        return options, None
    if flag := options.first_given(["utilization", "trace", "ramp"]):
        raise InputError(f"{_FLAG} and {flag} both say how the traffic varies. Leave one out.")
    is_list = re.fullmatch(r"[-+\d\s.,%kKeE]*", text) and not os.path.isfile(text)
    starts, cells = (None, listed(_level)(text, _FLAG)) if is_list else _of_table(Path(text))
    levels, percentages = [level for level, _ in cells], {is_share for level, is_share in cells if level}
    if len(levels) < 2 or not any(levels):
        raise InputError(f"{_FLAG} needs two or more periods, and traffic in some, such as 20%,60%,100%,50%.")
    if len(percentages) > 1:
        raise InputError(f"{_FLAG} mixes percentages and rates. Give all as one or the other.")
    if not options.rate and percentages == {True}:
        raise InputError(f"{_FLAG} is in percentages. Give the peak requests per second with --rate.")
    starts = starts or [HOURS_A_DAY * place / len(levels) for place in range(len(levels))]
    spans = pairwise([*starts, starts[0] + HOURS_A_DAY])
    day = [
        DemandPeriod(start, end - start, level / max(levels)) for (start, end), level in zip(spans, levels, strict=True)
    ]
    return options if options.rate else options.changed(rate=f"{max(levels):.10g}"), day


def _level(text: str, name: str) -> tuple[float, bool]:
    """A rate or a percentage, and whether it is the second."""
    return _LEVEL(text.strip().removesuffix("%"), name), text.strip().endswith("%")


def _of_table(path: Path) -> tuple[list[float] | None, list[tuple[float, bool]]]:
    """Read the hours at which the periods start, where the table has them, and the periods' levels."""
    rows = list(table := Table(path, _COLUMNS, required=["rate"], max_rows=_MOST_PERIODS))
    if "hour" not in table:
        if others := table.unused():
            raise InputError(f"{path} has no column named hour (found: {others[0][:40]}). Rename or remove that one.")
        return None, [_row_level(row) for row in rows]
    by_hour: dict[float, tuple[float, bool]] = {}
    for row in rows:
        if (hour := _hour(row)) in by_hour:
            raise row.error(f"{table.title('hour')} {row.text('hour')} comes twice. Give one day, with each time once.")
        by_hour[hour] = _row_level(row)
    return sorted(by_hour), [by_hour[hour] for hour in sorted(by_hour)]


def _row_level(row: Row) -> tuple[float, bool]:
    text, title = row.text("rate") or "", row.table.title("rate")
    if text.endswith("%"):
        try:
            return _level(text.replace(",", "."), title)
        except InputError as error:
            raise row.error(str(error)) from None
    if (level := row.number("rate")) is None or level < 0:
        raise row.error(f"{title} is {text[:40] or 'empty'}. Give requests per second, or 0 for none.")
    return level, False


def _hour(row: Row) -> float:
    text = row.text("hour") or ""
    if clock := _CLOCK.fullmatch(text):
        whole, half = int(clock[1]), (clock[3] or "").lower()
        hour: float | None = (whole % 12 + 12 * (half == "p") if half else whole) + int(clock[2] or 0) / 60
    else:
        hour = None if ":" in text else row.number("hour")
    if hour is None or not 0 <= hour <= HOURS_A_DAY:
        raise row.error(f"{row.table.title('hour')} cannot be {text[:40]!r}. Give a time of day, such as 9 or 09:30.")
    return hour % HOURS_A_DAY


def price_day(peak: Fleet, goal: Goal, day: list[DemandPeriod], most_work: float) -> DailyCost:
    fleets, estimated = autoscale(peak, goal, {period.share for period in day}, most_work)
    traffic = goal.traffic
    mtok = mean_share(day) * traffic.rate * traffic.mean_output * HOURS_A_DAY * 3600 / 1e6

    def bill(hourly: list[Fleet]) -> DayBill:
        gpu_hours = sum(period.hours * fleet.gpus for period, fleet in zip(day, hourly, strict=True))
        usd = gpu_hours * peak.layout.price
        return DayBill(gpu_hours=gpu_hours, usd_per_day=usd, usd_per_mtok=usd / mtok)

    scaled = [fleets[period.share] for period in day]
    return DailyCost(
        fixed=bill([peak] * len(day)),
        autoscaled=bill(scaled),
        periods=[
            DayPeriod(period.start_hour, period.hours, period.share * traffic.rate, fleet.gpus)
            for period, fleet in zip(day, scaled, strict=True)
        ],
        all_simulated=not estimated,
    )

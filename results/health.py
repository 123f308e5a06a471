"""Whether a calibrated or watched system is healthy. How well the model fits it is another question, asked second."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal

from roofcal.results.labels import gap_label, slo_label
from roofcal.results.schema.record import Record
from roofcal.results.text import counted, figure, percent

Tone = Literal["good", "warn", "bad", "plain"]

# Shares of what the system could deliver. The typical engine's speed is itself a prediction, so it gets more room.
_CRIPPLED = 0.5
_HELD_BACK = 0.8
_SLOW = 0.7
_NEAR_CAPACITY = 0.9

_FAULTS: dict[str, tuple[Tone, str]] = {
    "server_slowed": ("bad", "the server slowed down"),
    "slow_card": ("bad", "one GPU is slower than the others"),
    "failed_requests": ("warn", "requests failed"),
    "stopped_answering": ("warn", "the server stalled"),
    "server_restarted": ("warn", "the server restarted"),
    "front_end": ("warn", "requests are delayed outside the engine"),
    "drift": ("warn", "its speed changed during the run"),
}
_LIMITS = {"batch_cap": "the batch limit", "kv_capacity": "the size of the KV cache"}
# The causes of a gap that are faults of the server, and not of the model or the measurement.
_FAULTY_CAUSES: dict[str, tuple[Tone, str]] = {
    "throttling": ("bad", "the GPU throttled under load"),
    "scheduler_gaps": ("warn", "steps slow down under mixed load"),
    "front_end": _FAULTS["front_end"],
}
_GPU_FAULTS: dict[str, tuple[Tone, str]] = {
    "degraded": ("bad", "the GPU is degraded"),
    "throttled": ("bad", "the GPU is throttled"),
    "shared": ("warn", "other processes use the GPU"),
}


@dataclass(frozen=True)
class Headline:
    tone: Tone
    title: str
    detail: str


def health(record: Record) -> Headline:
    """Judge a valid calibration or watch by its worst fault."""
    faults = [*_gpu(record), *_settings(record), *_speed(record), *_objective(record), *_incidents(record)]
    if not faults:
        return _no_fault(record)
    worst = min(faults, key=lambda fault: fault.tone != "bad")
    others = dict.fromkeys(fault.title for fault in faults if fault.title != worst.title)
    title = f"{'Unhealthy' if worst.tone == 'bad' else 'Needs attention'}: {worst.title}"
    return Headline(worst.tone, title, worst.detail + f" Also: {'; '.join(others)}." * bool(others))


def model_fit(record: Record) -> Headline | None:
    """Say how well the predictions met the held-out measurements, if there were any."""
    if not record.gaps:
        return None
    count, limit = len(record.gaps), f"{record.threshold:.0%}"
    worst = max(record.gaps, key=lambda gap: (gap.conclusive, abs(gap.gap)))
    largest = f"{percent(worst.gap, signed=True)} ({worst.case}: {gap_label(worst)})"
    flagged = [gap for gap in record.gaps if gap.flagged]
    if not flagged:
        detail = f"All {count} predictions lie within {limit} of held-out measurements. The largest gap is"
        return Headline("good", "The roofline model explains this system", f"{detail} {largest}.")
    title = f"{len(flagged)} of {count} predictions miss{'es' * (len(flagged) == 1)} by over {limit}"
    if conclusive := sum(gap.conclusive for gap in flagged):
        return Headline("bad", title, f"Significant: {conclusive} of them. The largest is {largest}.")
    return Headline("warn", title, f"All are inconclusive: noise could explain them. The largest is {largest}.")


def _typical_share(record: Record) -> float | None:
    report = record.watch or record.server
    return report.typical_share if report else None


def _no_fault(record: Record) -> Headline:
    if share := _typical_share(record):
        detail = f"It runs at {share:.0%} of the speed predicted for a typical engine with the same GPUs and settings."
        return Headline("good", "This server is healthy", detail)
    if record.factors.engine and record.server:
        return Headline("plain", "No fault was found", "Its speed was not compared with that of a typical engine.")
    if record.watch or record.server:
        return Headline("plain", "Too little was measured to judge this server", "The warnings say what was missing.")
    checked = record.device and record.device.health
    if checked and checked.verdict == "healthy":
        passed = counted(sum(check.passed is True for check in checked.checks), "check")
        return Headline("good", "This GPU is healthy", f"It passed {passed}. No server was measured.")
    return Headline("plain", "Kernel speeds of this device", "Its health was not judged, and no server was measured.")


def _gpu(record: Record) -> Iterator[Headline]:
    checked = record.device and record.device.health
    if checked and checked.verdict in _GPU_FAULTS:
        failed = [f"{check.detail.rstrip('.')}." for check in checked.checks if check.passed is False]
        yield Headline(*_GPU_FAULTS[checked.verdict], " ".join(failed))


def _settings(record: Record) -> Iterator[Headline]:
    """Find a setting that holds the server back. Advice that alters outputs, or rests on a guess, does not count."""
    safe = [advice for advice in record.advice if advice.caveat is None]
    best = max(safe, key=lambda advice: advice.gain.value, default=None)
    if best and (share := 1 / (1 + max(best.gain.value, 0))) < _HELD_BACK:
        what = "capacity within the SLO" if best.metric == "slo_req_s" else "capacity"
        detail = f"`{best.flags or best.setting}` is predicted to give {1 / share:.1f}x the {what}."
        title = f"a setting holds this server to {share:.0%} of its {what}"
        yield Headline("bad" if share < _CRIPPLED else "warn", title, detail)
    elif not (record.advice or record.advice_notes):  # no search of the settings ran
        for notice in record.warnings:
            if notice.code in _LIMITS:
                yield Headline("warn", f"{_LIMITS[notice.code]} holds this server back", notice.message)


def _speed(record: Record) -> Iterator[Headline]:
    if (share := _typical_share(record)) and share < _SLOW:
        detail = "That is with the same GPUs and settings. Check the GPUs' clocks, CUDA graphs and the host's CPU."
        title = f"this server runs at {share:.0%} of a typical engine's speed"
        yield Headline("bad" if share < _CRIPPLED else "warn", title, detail)


def _objective(record: Record) -> Iterator[Headline]:
    judged = [run.slo for run in record.runs if run.slo and run.valid]
    if judged and not any(slo.met for slo in judged):
        yield Headline("bad", "no load met the SLO", f"The SLO is {slo_label(judged[0])}.")
    if (watch := record.watch) is None:
        return
    req_s = (watch.load_share or 0) * watch.capacity_req_s.value if watch.capacity_req_s else 0.0
    if watch.slo_req_s is not None and watch.slo_req_s < req_s:
        detail = f"{watch.slo} is predicted to hold up to {figure(watch.slo_req_s)} req/s, and {figure(req_s)} arrive."
        yield Headline("bad", "the load is beyond the SLO", detail)
    if watch.load_share and watch.load_share > _NEAR_CAPACITY:
        detail = "Queues grow quickly this close to capacity. Add a replica, or shed load."
        yield Headline("warn", f"the load is {watch.load_share:.0%} of capacity", detail)


def _incidents(record: Record) -> Iterator[Headline]:
    for notice in record.warnings:
        if notice.code in _FAULTS:
            yield Headline(*_FAULTS[notice.code], notice.message)
    for gap in record.gaps:
        slower = (gap.gap < 0) == gap.metric.endswith("tok_s")
        if gap.conclusive and slower and gap.causes and gap.causes[0].code in _FAULTY_CAUSES:
            yield Headline(*_FAULTY_CAUSES[gap.causes[0].code], gap.causes[0].message)

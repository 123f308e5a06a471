"""Choose the kernel for each case: every candidate runs a short trial, and the fastest with right values wins."""

import math
from collections.abc import Sequence

from msgspec.structs import replace

from roofcal.calibration.device.cases import parts_of
from roofcal.calibration.device.operations import REPACKING_KERNELS, operation
from roofcal.calibration.device.plan import has_room_to_repack
from roofcal.calibration.device.setup import DeviceSetup
from roofcal.results.schema.device import Case, CaseSamples

WRONG_VALUES = "its values are wrong"
_MOST_FAILURES = 2  # of a candidate that has never run. Each may cost a compilation or a new process.


def candidates(setup: DeviceSetup, case: Case) -> tuple[str, ...]:
    """The kernels that may run a case. One that the plan names has no rival."""
    declared, kind = operation(case).candidates, setup.device.kind
    names = (case.backend,) if case.backend else declared.get(f"{kind} {case.dtype}", declared.get(kind, ()))
    return tuple(name for name in names if name not in REPACKING_KERNELS or has_room_to_repack(setup))


def _trial(case: Case, kernel: str) -> Case:
    return replace(case, suite="backend", pace="steady", backend=kernel)


def trials_like(samples: Sequence[CaseSamples], case: Case) -> list[CaseSamples]:
    """List the trials of a case's operation and precision, at any size."""
    return [s for s in samples if (s.case.suite, s.case.op, s.case.dtype) == ("backend", case.op, case.dtype)]


def _is_out(trials: Sequence[CaseSamples], kernel: str) -> bool:
    """Whether a candidate is barred from every size: it gave wrong values once, or it only ever fails."""
    own = [trial for trial in trials if trial.case.backend == kernel]
    never_ran = len(own) >= _MOST_FAILURES and not any(trial.times_s for trial in own)
    return never_ran or any(trial.skipped == WRONG_VALUES for trial in own)


def trials_due(setup: DeviceSetup, samples: Sequence[CaseSamples], case: Case) -> list[Case]:
    """The trials to run before a case. Suites that time the same size share them."""
    names, trials = candidates(setup, case), trials_like(samples, case)
    done = {trial.case for trial in trials}
    due = [_trial(case, name) for name in names if not _is_out(trials, name)]
    # Even with no rival, a GPU kernel must pass a trial: there, wrong values cost only that kernel.
    needed = len(names) > 1 or (setup.device.kind == "cuda" and not case.backend)
    return [trial for trial in due if needed and trial not in done]


def _undisturbed_s(trial: CaseSamples) -> float:
    """The lower quartile. A trial has few samples, and whatever disturbs one only ever slows it."""
    return sorted(trial.times_s)[len(trial.times_s) // 4]


def ranked(setup: DeviceSetup, samples: Sequence[CaseSamples], case: Case) -> list[str]:
    """The candidates that passed their trial, fastest first: at this size, or else at the nearest that was tried."""
    names, trials = candidates(setup, case), trials_like(samples, case)
    if case.backend or not trials:
        return list(names)
    passed = [trial for trial in trials if trial.times_s and not _is_out(trials, trial.case.backend)]

    def distance(trial: CaseSamples) -> tuple[bool, float]:
        sizes = ((trial.case.batch, case.batch), (trial.case.traffic_bytes, case.traffic_bytes))
        return trial.case.name != case.name, sum(abs(math.log(theirs / ours)) for theirs, ours in sizes)

    nearest = min(map(distance, passed), default=None)
    rivals = sorted((t for t in passed if distance(t) == nearest), key=_undisturbed_s)
    return list(dict.fromkeys(trial.case.backend for trial in rivals))


def _rankings(setup: DeviceSetup, samples: Sequence[CaseSamples], case: Case) -> dict[Case, list[str]]:
    parts = [part for part, _ in parts_of(setup, case)] if case.suite == "pass" else [case]
    return {part: ranked(setup, samples, part) for part in parts if candidates(setup, part)}


def contenders(setup: DeviceSetup, samples: Sequence[CaseSamples], case: Case) -> list[Case]:
    """The case with its winning kernel, then with the runner-up to stand in. Empty where no candidate passed.

    A whole pass runs each of its parts on the kernel that won at that size.
    """
    rankings = _rankings(setup, samples, case)
    if not all(rankings.values()):
        return []

    def placed(place: int) -> Case:
        chosen = {part: names[min(place, len(names) - 1)] for part, names in rankings.items()}
        if case.suite != "pass":
            return replace(case, backend=chosen.get(case, ""))
        attention = next(name for part, name in chosen.items() if operation(part).part == "attention")
        return replace(case, backend=attention, kernels=tuple((part.name, name) for part, name in chosen.items()))

    return list(dict.fromkeys([placed(0), placed(1)]))


def why_no_kernel(setup: DeviceSetup, samples: Sequence[CaseSamples], case: Case) -> str:
    """The reason for a case with no contenders."""
    part = next(part for part, names in _rankings(setup, samples, case).items() if not names)
    failed = next(trial for trial in trials_like(samples, part) if trial.skipped)
    return f"no {part.name} kernel passed its trial ({failed.case.backend}: {failed.skipped})"

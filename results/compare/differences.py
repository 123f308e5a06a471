"""The conditions in which two records differ, and which of them mean that they did different work."""

import math
import re
from collections.abc import Collection, Sequence

from roofcal.results.schema.comparison import Difference
from roofcal.results.schema.conditions import CHECKPOINT_KEYS, IDENTITY, Scalar
from roofcal.results.schema.record import Record
from roofcal.results.schema.runs import Run

LENGTH_TOLERANCE = 0.05

# What work a load was. The hardware and software that did it are what a comparison is about, and never block it.
_WORK = ("scenario", "workload.arrivals", "workload.burstiness", "workload.time_scale", "workload.trace_blocks_sha256")
# More of the same, which roofcal records only where it applies. So its absence is a difference too.
_SPECIAL_WORK = (
    "workload.shared_prefix",
    "workload.trace_sha256",
    "workload.prompts_sha256",
    *(f"workload.{key}" for key in ("prefix_tokens", "turns", "turn_tokens", "think_time_ms", "ramp")),
)
_LENGTHS = ("prompt_tokens", "output_tokens")
_ALWAYS_DIFFERENT = ("source.sha256", "source.file", "host.load", "device.measured_in")
_LOOPBACK_PORT = re.compile(r"(?<=//)(localhost|127\.0\.0\.1|\[::1\]):\d+")
_LAUNCH_FLAG = re.compile(r"\s+(?=--?[A-Za-z])")

ByKey = dict[str, Scalar | None]  # the values of a record's conditions


def differing(old: Record, new: Record, runs: Sequence[tuple[Run, Run]], ignore: Collection[str]) -> list[Difference]:
    """List the conditions that differ. `runs` pairs the loads to be compared.

    One that only one record knows is listed if it is a setting of the engine or of the workload.
    """
    before, after = _values(old), _values(new)
    blocking = {"simulated", *(key for key in before if key.startswith("method."))}
    if not _same_model(before, after):
        blocking.add("model")
    if runs:
        blocking |= {*_WORK, *_SPECIAL_WORK}
        for values, record in ((before, old), (after, new)):
            if record.kind != "import":
                values |= {key: "none" for key in _SPECIAL_WORK if key not in values}
        for key in _LENGTHS:
            if lengths := _unlike_lengths(key, before, after, runs):
                before[key], after[key] = lengths
                blocking.add(key)
    _split_launch(before, after)
    settings = ("server.", "workload.") if old.kind == new.kind else ()
    found = []
    for key in dict.fromkeys([*IDENTITY, *before, *after]):
        a, b = before.get(key), after.get(key)
        known = a is not None and b is not None
        if a != b and str(a) != str(b) and (known or key in IDENTITY or key.startswith(settings)):
            found.append(Difference(key, a, b, known and key in blocking and key not in ignore))
    return sorted(found, key=lambda difference: not difference.blocks)


def unlike_repeats(repeats: Sequence[Record], ignore: Collection[str]) -> str | None:
    """Find a condition that differs between records that are meant to be repeats."""
    values = [_values(record) for record in repeats]
    # An import's lengths are the means that were counted, which vary from run to run.
    free = {"seed", *ignore, *(_LENGTHS if any(record.kind == "import" for record in repeats) else ())}
    keys = ("simulated", *IDENTITY, *_WORK, *_SPECIAL_WORK, *(key for key in values[0] if key.startswith("method.")))
    for key in keys:
        if key not in free and len({str(one[key]) for one in values if one.get(key) is not None}) > 1:
            return key
    return None


def _values(record: Record) -> ByKey:
    values = {key: condition.value for key, condition in record.conditions.items() if key not in _ALWAYS_DIFFERENT}
    if isinstance(url := values.get("server.url"), str):  # a server started for the run takes any free port
        values["server.url"] = _LOOPBACK_PORT.sub("localhost", url)
    methods = {f"method.{name}": version for name, version in record.methods.items()}
    return values | methods | {"simulated": record.simulated}


def _split_launch(*sides: ByKey) -> None:
    """Make each flag of two launch commands a condition of its own, such as `server.launch --max-num-seqs`."""
    if not all(side.get("server.launch") for side in sides):
        return
    flags: list[dict[str, str]] = []
    for side in sides:
        side["server.launch"], *words = _LAUNCH_FLAG.split(str(side["server.launch"]))
        flags.append({})
        for name, *value in (re.split(r"[=\s]+", word.rstrip("\\ "), maxsplit=1) for word in words):
            key = f"server.launch {name.replace('_', '-')}"
            flags[-1][key] = " ".join(filter(None, [flags[-1].get(key), *(value or ["set"])]))
    for side, own in zip(sides, flags, strict=True):
        side |= {key: own.get(key, "not set") for other in flags for key in other}


def _unlike_lengths(
    key: str, before: ByKey, after: ByKey, runs: Sequence[tuple[Run, Run]]
) -> tuple[Scalar, Scalar] | None:
    """Return both records' lengths, unless they were requested alike or their means came out alike."""
    asked = before.get(key), after.get(key)
    if asked[0] is not None and str(asked[0]) == str(asked[1]):
        return None
    for pair in runs:
        old, new = (getattr(run, key) / (run.measured_requests or run.requests.ok or 1) for run in pair)
        if old and new and not math.isclose(old, new, rel_tol=LENGTH_TOLERANCE):
            return asked[0] or round(old), asked[1] or round(new)
    return None


def _same_model(*sides: ByKey) -> bool:
    """Compare models by shape if it is known, so that a checkpoint and its quantised copy are one model."""
    skipped = [f"model.{key}" for key in CHECKPOINT_KEYS]
    old, new = ({k: v for k, v in side.items() if k.startswith("model.") and k not in skipped} for side in sides)
    if "model.layers" in old and "model.layers" in new:
        return old == new
    return len({str(side.get("model")).casefold() for side in sides}) == 1

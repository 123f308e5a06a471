"""Advice on a server's settings, in its engine's own flags."""

import shlex
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import replace
from typing import NamedTuple

from msgspec import structs

from roofcal.calibration.decide.launching import Flags, Launch, engine_flags
from roofcal.calibration.decide.setting_changes import Change, lifted_limits, well_set
from roofcal.calibration.decide.tuning import LEAST_GAIN, Gain, Tuner
from roofcal.calibration.model.limits import limits
from roofcal.calibration.model.memory import kv_capacity_tokens, step_limits
from roofcal.calibration.specs.deployment import Deployment
from roofcal.calibration.specs.engines import engine_of
from roofcal.calibration.specs.engines.engine import count
from roofcal.results.metrics.slo import slo_text
from roofcal.results.schema.findings import Estimate, SettingAdvice
from roofcal.results.text import figure

# What the server's command line and pages show, by the names of the engine's table of flags.
Stated = Mapping[str, str]

UNKNOWN_DRAFT = "the server speculates, and its draft is not known. Give --draft-method and --draft-tokens"
_UNSET = "unset"
_KV_LIMITS = ("kv_limit_tokens", "kv_limit_bytes", "kv_limit_blocks")
_UNSIZED = {
    "eager": "runs decode without CUDA graphs, which slows small batches most",
    "no_overlap": "leaves the GPU idle while the CPU prepares each step",
}


class Review(NamedTuple):
    advice: list[SettingAdvice]
    notes: list[str]


def review_settings(tuner: Tuner, stated: Stated, reported: Mapping[str, float | None] | None = None) -> Review:
    """Search the settings, and say what to change, what could not be judged, or that there is nothing to gain.

    `reported` has the present rates that the record gives elsewhere, by metric. The gains are quoted from those.
    """
    deployment, notes = tuner.simulator.deployment, []
    if deployment.prefill_workers:
        return without_search(deployment, stated, "for separate prefill and decode pools, use roofcal plan")
    guessed = []
    if typical := tuner.with_typical_mfu():
        tuner, mfu = typical, figure(typical.simulator.factors.mfu)
        guessed.append(
            f"No step was compute-bound, so the gains assume an MFU of {mfu}. Calibrate again after a change."
        )
    gains = tuner.gains()
    if tuner.slo and not tuner.present_req_s:
        notes = list(_when_no_rate_meets(tuner, gains, stated))
        tuner = replace(tuner, slo=())
        gains = tuner.gains()
    metric = "slo_req_s" if tuner.slo else "capacity_req_s"
    advice, before = [], (reported or {}).get(metric) or tuner.present_req_s
    for gain in gains:
        if problem := _obstacle(deployment, gain.change, stated):
            notes.append(problem)
        elif gain.ratio and (edit := _edit(deployment, gain.change, stated)):
            ratio, rates = gain.ratio, f"From {figure(before)} to {figure(before * gain.ratio.value)} req/s."
            advice.append(
                SettingAdvice(
                    **edit._asdict(),
                    metric=metric,
                    gain=Estimate(ratio.value - 1, ratio.low - 1, ratio.high - 1),
                    caveat=gain.change.caveat,
                    note=f"{rates} {gain.change.note}".strip(),
                )
            )
    notes += _together(tuner, gains, stated)
    if not notes and all(one.caveat for one in advice):
        what = f"the rate within {slo_text(tuner.slo)}" if tuner.slo else "capacity"
        subject = "Nothing else to gain: no other" if advice else "Nothing to gain: no"
        notes.append(f"{subject} setting is predicted to raise {what} by {LEAST_GAIN:.0%} for this workload.")
    notes += _prefix_caching_off(tuner)
    return Review(advice, [*notes, *_unsized(deployment, stated), *guessed, *_assumed(deployment, stated)])


def without_search(deployment: Deployment, stated: Stated, reason: str) -> Review:
    """Name only the settings that are known to cost speed."""
    return Review([], [f"No setting was searched: {reason}.", *_unsized(deployment, stated)])


def _prefix_caching_off(tuner: Tuner) -> list[str]:
    """Name it where the requests are not known to share anything: a server counts no hits that it missed."""
    deployment = tuner.simulator.deployment
    if limits(deployment).prefix_caching or tuner.simulator.hit_tokens(tuner.sample).any():
        return []
    edit = _edit(deployment, Change("prefix_caching", structs.replace(deployment, prefix_caching=True)), {})
    return [
        "Prefix caching is off, which costs speed if prompts share a system prompt or a history."
        + (f" To turn it on: {edit.flags}." if edit else "")
        + " To size the gain, give the hit rate that you expect with --cached-share."
    ]


class _Edit(NamedTuple):
    """A change to the engine's command line."""

    setting: str
    current: str | float | bool | None
    proposed: str | float | bool
    flags: str


def _edit(present: Deployment, change: Change, stated: Stated) -> _Edit | None:
    """Spell a change as the difference between two command lines. None if the engine has no flag for it."""
    table, changed = engine_of(present.engine).command.flags, change.deployment
    if change.field == "gpu_memory_utilization" and (limit := _kv_limit(present, stated)):
        flag, tokens = table[limit][0], kv_capacity_tokens(changed) // changed.attention_dp
        if limit == "kv_limit_tokens":  # the engine holds this to what really fits
            return _Edit(flag, _typed(stated[limit]), tokens, f"{flag} {tokens}")
        return _Edit(flag, _typed(stated[limit]), _UNSET, f"remove {flag}")
    if change.field in ("max_batch", "max_step_tokens"):
        batch, budget = step_limits(present)
        present = structs.replace(present, **{change.field: batch if change.field == "max_batch" else budget})
    before, lacked = engine_flags(Launch(present))
    launch = Launch(changed, checkpoint_dtype=present.dtype)
    after, lacking = engine_flags(launch)
    added = {flag: value for flag, value in after.items() if flag not in before or before[flag] != value}
    removed = [flag for flag in before if flag not in after and flag.replace("--no-", "--") not in added]
    if launch.needs_checkpoint:
        return _Edit("checkpoint", present.dtype, changed.dtype, f"serve a checkpoint in {changed.dtype}")
    if set(lacking) - set(lacked) or not (added or removed):
        return None
    named = table.get(change.field, ("",))[0]
    setting = named if named in (*added, *removed) else [*added, *removed][0]
    text = ", ".join(filter(None, (_spelled(added), *(f"remove {flag}" for flag in removed))))
    if setting in removed:
        return _Edit(setting, _typed(before[setting]), before[setting] is not None and _UNSET, text)
    if setting in before or added[setting] is None:
        return _Edit(setting, setting in before and _typed(before[setting]), _typed(added[setting]), text)
    unstated = {"draft_method": False, "gpu_memory_utilization": _share(present, stated)}
    return _Edit(setting, unstated.get(change.field, getattr(present, change.field)), _typed(added[setting]), text)


def _spelled(flags: Flags) -> str:
    return " ".join(
        flag if value is None else f"{flag}{'=' if ' ' in flag else ' '}{shlex.quote(value)}"
        for flag, value in flags.items()
    )


def _typed(value: str | None) -> str | float | bool:
    """A flag's value as JSON holds it. A switch has none, and is True."""
    if value is None:
        return True
    for kind in (int, float):
        with suppress(ValueError):
            return kind(value)
    return value


def _share(deployment: Deployment, stated: Stated) -> float | None:
    share = _typed(stated.get("gpu_memory_utilization", ""))
    return deployment.gpu_memory_utilization or (share if not isinstance(share, str) and 0 < share <= 1 else None)


def _kv_limit(deployment: Deployment, stated: Stated) -> str | None:
    """The setting that fixes the KV cache's size, whatever the memory share."""
    tokens = (count(stated.get("kv_limit_tokens")) or 0) * deployment.attention_dp
    if tokens > (1 + LEAST_GAIN) * kv_capacity_tokens(deployment):
        return None
    return next((name for name in _KV_LIMITS if name in stated), None)


def _obstacle(present: Deployment, change: Change, stated: Stated) -> str | None:
    """Explain a small KV cache that a higher memory share would not cure."""
    share, proposed = _share(present, stated), change.deployment.gpu_memory_utilization
    if change.field != "gpu_memory_utilization" or _kv_limit(present, stated) or not (share and proposed):
        return None
    if share < proposed - 0.02:
        return None
    return (
        f"The KV cache limits this workload, and holds {kv_capacity_tokens(present):,} tokens where a memory share of "
        f"{share:g} should give about {kv_capacity_tokens(change.deployment):,}. Look for another process on the GPU, "
        "and check --gpu, --tp and --dtype."
    )


def _together(tuner: Tuner, gains: list[Gain], stated: Stated) -> list[str]:
    """Say where one limit hides another, so that lifting several gains more than any one does."""
    present, lifted = tuner.simulator.deployment, lifted_limits(tuner.simulator.deployment)
    if tuner.slo or len(lifted) < 2 or any(_obstacle(present, change, stated) for change in lifted):
        return []
    best = max((gain.after_req_s for gain in gains if not gain.change.caveat), default=tuner.present_req_s)
    if (req_s := tuner.req_s(well_set(present))) < (1 + 2 * LEAST_GAIN) * best:
        return []
    flags = " and ".join(edit.flags for change in lifted if (edit := _edit(present, change, stated)))
    return [
        f"One limit hides another: {flags} together would raise capacity by {req_s / tuner.present_req_s - 1:,.0%}."
    ]


def _when_no_rate_meets(tuner: Tuner, gains: list[Gain], stated: Stated) -> Iterator[str]:
    yield f"As it is set, the server meets {slo_text(tuner.slo)} at no rate, so any gain above is in capacity."
    for gain in gains:
        if edit := _edit(tuner.simulator.deployment, gain.change, stated):
            met = f"With {edit.flags}, it would meet it up to {figure(gain.after_req_s)} req/s."
            yield f"{met} {gain.change.note}".strip()


def _unsized(deployment: Deployment, stated: Stated) -> Iterator[str]:
    switches = engine_of(deployment.engine).command.switches
    for name, cost in _UNSIZED.items():
        flag = next((flag for flag, sets in switches.items() if sets.get(name) == "yes"), None)
        if flag and stated.get(name) == "yes":
            yield f"The server {cost} ({flag}). The gain from removing that cannot be sized without trying it."


def _assumed(deployment: Deployment, stated: Stated) -> Iterator[str]:
    engine = engine_of(deployment.engine)
    if deployment.engine != engine.id:
        yield f"The engine is not known, so the flags and defaults are {engine.title}'s. Name it with --engine."
    if deployment.max_step_tokens is None and "engine" not in stated and "max_step_tokens" in engine.command.flags:
        yield (
            f"The server does not report its {engine.command.flags['max_step_tokens'][0]}, so that was taken as "
            f"{step_limits(deployment)[1]:,}. If it is lower, give it with --max-step-tokens."
        )

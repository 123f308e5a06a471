"""Choose the probes that separate an engine's factors, within its limits and a time budget.

Prompt lengths separate MFU from per-request overhead. Batches of short sequences give the per-sequence overhead, and
find the batch limit. Batches of long ones give the bandwidth, as only their KV bytes differ. Prompts that join a
running batch show how much of a prefill holds the GPU. Each probe is sized from a rough fit of those before it.
"""

import dataclasses
import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from msgspec.structs import replace
from numpy.typing import NDArray

from roofcal.calibration.model.limits import limits
from roofcal.calibration.model.memory import held_tokens
from roofcal.calibration.model.speculation import draft_steps
from roofcal.calibration.model.step import Factors, front_end_s, step_timer
from roofcal.calibration.server.draft_steps import in_steps, tokens_per_chunk
from roofcal.calibration.server.fit import fit_roughly
from roofcal.calibration.server.occupancy import served
from roofcal.calibration.server.probe_times import client_paused, read_probe, why_untimed
from roofcal.calibration.server.token_budget import joining, token_budget
from roofcal.calibration.specs.deployment import Deployment
from roofcal.calibration.specs.pools import prefill_pool
from roofcal.results.errors import RoofcalError
from roofcal.results.schema.requests import Outcome, Samples, Schedule
from roofcal.results.schema.server import Probe, ProbeKind

SHORT_TOKENS = 32
CONTEXT_FILL = 0.98  # as text is counted only roughly
_PROMPT_LENGTHS = (32, 128, 512, 1024, 2048, 4096, 8192, 16384)
_SINGLE_LENGTHS = (24, 96, 384)
REPLICA_TOLERANCE = 1.4  # a few prompts count a large fleet only roughly
_KV_FILL = 0.8  # of the cache, which leaves room for its rounding to blocks
_FEWEST_GAINS = 16  # steps of a reply, for its acceptance length to count
_MEMORY_BOUND = 1.5  # a prefill step that is within so many times a decode step may be bound by reading the weights
_ARRIVAL_S = 0.003  # allowed per request for a front end to take in a batch


@dataclass(frozen=True, kw_only=True)
class Budget:
    """How long each part of a calibration may take."""

    repeats: int  # of each prompt
    prompt_s: float  # for all repeats of one length
    window_s: float  # of a decode probe
    fill_s: float  # to prefill the largest one
    largest_batch: int
    kv_shares: tuple[float, ...]  # of the largest fill, a probe each
    request_s: float  # for one request of the default workload, alone
    arrivals_s: float  # of a validation run
    overload_s: float


QUICK = Budget(
    repeats=5,
    prompt_s=1.5,
    window_s=0.8,
    fill_s=5,
    largest_batch=512,
    kv_shares=(1, 0.4),
    request_s=3,
    arrivals_s=9,
    overload_s=15,
)
FULL = Budget(
    repeats=12,
    prompt_s=5,
    window_s=3,
    fill_s=14,
    largest_batch=1024,
    kv_shares=(1, 0.6, 0.3, 0.15),
    request_s=8,
    arrivals_s=70,
    overload_s=50,
)

# Runs a schedule on the server and stores its samples. Takes the probe's name and a description.
Runner = Callable[[str, str, Schedule], Samples]


class Prober:
    """Runs the probes. It adds each result to `probes`, and any limit that it finds to `deployment`."""

    def __init__(
        self, deployment: Deployment, start: Factors, budget: Budget, context_tokens: int | None, run: Runner
    ) -> None:
        self.deployment, self.budget = deployment, budget
        self.probes: list[Probe] = []
        self.lost: list[str] = []
        self.refused_above: int | None = None  # the longest request that worked, once a longer one has not
        self.context_tokens = min(CONTEXT_FILL * (context_tokens or math.inf), _KV_FILL * limits(deployment).kv_tokens)
        self._longest, self._chunk_tokens = 0, 1.0
        self._start = self._rough = start
        self._run, self._runs = run, 0
        self.gains: list[float] = []  # each probe's tokens per step, where the server speculates

    @property
    def replicas_seen(self) -> int | None:
        """How many replicas the last joining prompts found the batch spread over, if they showed it."""
        return next((probe.replicas_seen for probe in reversed(self.probes) if probe.replicas_seen), None)

    def probe_all(self, prompt_tokens: float, output_tokens: float, replicas_known: bool = True) -> None:
        """Run every probe, sized to cover a workload of these lengths. Count the replicas, unless they are known."""
        self._send("warming up", _at_once(1, SHORT_TOKENS, 4))
        self._prompt_lengths(prompt_tokens)
        self._single_stream()
        context = held_tokens(self.deployment, prompt_tokens + output_tokens / 4)
        given, single = self.deployment, list(self.probes)
        self._batches(context, self.deployment.decoders * (1 if replicas_known else 2))
        if not replicas_known and (replicas := self.replicas_seen or 1) > REPLICA_TOLERANCE * given.replicas:
            # The batches so far were spread over all replicas, and the limits that they met were the sum of theirs.
            self.deployment, self.probes[:], self.lost = replace(given, replicas=replicas), single, []
            self._batches(context, replicas)
        elif self.deployment.max_step_tokens != given.max_step_tokens:
            # The batches so far were sized for prompts that start at once, and may have met limits that are none.
            self.deployment = replace(given, max_step_tokens=self.deployment.max_step_tokens)
            self.probes[:], self.lost = single, []
            self._batches(context, given.decoders)
        self._long_prompt()

    def _single_stream(self) -> None:
        """Time a decode step at batch 1, and stop if the stream does not show when its tokens were generated."""
        what, doubt = "decode, batch 1", None
        for length in _SINGLE_LENGTHS:  # a pause of the client can make one short reply look buffered
            outputs = int(min(length, self.context_tokens - SHORT_TOKENS))
            name, samples = self._send(what, _at_once(1, SHORT_TOKENS, outputs))
            doubt = why_untimed(samples, speculates=bool(self.deployment.draft_method))
            is_excused = doubt and length == _SINGLE_LENGTHS[-1] and client_paused(samples)
            if (not doubt or is_excused) and self._keep("decode", what, name, samples, 1):
                return
        raise RoofcalError(
            f"cannot time a decode step, so there are no factors. {doubt}"
            if doubt
            else "the server's replies are too short, or come in too few chunks, to time a decode step. "
            "It must honour ignore_eos and stream its tokens."
        )

    def _batches(self, workload_context: float, sharing: int) -> None:
        self._batch_sizes(workload_context)
        self._cache_sizes()
        if not self.deployment.prefill_workers:  # where a prompt would meet no batch
            self._joining_prompts(sharing)

    def repeat(self) -> tuple[Probe, Probe] | None:
        """Repeat a small decode probe to tell drift from model error. Returns the first and the repeat."""
        small = [p for p in self.probes if p.kind == "decode" and p.batch <= 16 and p.batch == p.asked_batch]
        first = max(small, key=lambda probe: (probe.context < 512, probe.batch, probe.samples))
        outputs = self._window_steps(first.batch, first.context) + self._edge_steps()
        schedule = _at_once(first.batch, max(SHORT_TOKENS, round(first.context - outputs / 2)), outputs)
        name, samples = self._send(f"decode, batch {first.batch}, again", schedule)
        if not (again := read_probe("decode", name, samples, first.batch)) or again.batch != first.batch:
            return None
        self.probes.append(replace(again, repeat=True))
        return first, again

    def _prompt_lengths(self, workload_tokens: float) -> None:
        each_s = 0.0
        for count, tokens in enumerate(t for t in _PROMPT_LENGTHS if t <= self._longest_prompt()):
            needed = count < 3 or tokens < 2 * workload_tokens
            if each_s > self.budget.prompt_s * (1 if needed else 0.2) and count >= 2:
                break
            repeats = int(np.clip(self.budget.prompt_s / max(2 * each_s, 1e-9), 3, self.budget.repeats))
            schedule = Schedule(np.zeros(repeats), *_lengths(repeats, tokens, 1), concurrency=1)
            if probe := self._take("prefill", f"prefill, {tokens:,} tokens", schedule, 0):
                each_s = probe.time_s.value
        if not self.probes:
            raise RoofcalError(
                f"a context of {self.context_tokens:,.0f} tokens is too short to probe. Raise the server's."
            )

    def _batch_sizes(self, workload_context: float) -> None:
        caps = limits(self.deployment)
        top = int(min(caps.max_batch, max(caps.kv_tokens / workload_context, 16), self.budget.largest_batch))
        sizes = {1, min(2, top) if top <= 4 else 4, top, *(size for size in (16, 64, 256) if 1.6 * size <= top)}
        for batch in sorted(sizes):
            outputs = self._outputs(batch, SHORT_TOKENS)
            batch = min(batch, int(_KV_FILL * caps.kv_tokens / (SHORT_TOKENS + outputs)))
            if batch < 1 or (batch > 4 and batch * self._prefill_s(SHORT_TOKENS, batch) > 2 * self.budget.fill_s):
                return
            probe = self._decode(batch, SHORT_TOKENS)
            if probe is None:  # a larger batch would be slower still to form
                return
            if probe.batch < probe.asked_batch:
                self.deployment = replace(self.deployment, max_batch=math.ceil(probe.batch / self.deployment.decoders))
                return

    def _cache_sizes(self) -> None:
        replicas = self.deployment.decoders
        sizes = sorted({probe.batch // replicas or 1 for probe in self.probes if probe.kind == "decode"})
        sample = int(min(4096, self.context_tokens))
        affordable = self.budget.fill_s * sample / self._prefill_s(sample)
        for number, share in enumerate(self.budget.kv_shares):
            tokens = share * min(affordable, _KV_FILL * limits(self.deployment).kv_tokens)
            # A batch that was timed with short sequences, so that the two probes differ in KV bytes alone.
            wanted = max(4, tokens / (1024 if number % 2 else 4096))
            batch = sizes[int(abs(np.log(np.array(sizes) / wanted)).argmin())]
            for _ in range(2):  # again, shorter, if the server refuses this length
                refused, length = self.refused_above, min(tokens / batch, self.context_tokens, 32768)
                prompt = int(min(length - self._outputs(batch, length), self._longest_prompt()))
                probe = self._decode(batch, prompt) if prompt > 2 * SHORT_TOKENS else None
                if self.refused_above == refused:
                    break
            if probe and probe.batch < probe.asked_batch:
                held = int((probe.batch / replicas + 0.5) * prompt)
                self.deployment = replace(self.deployment, kv_tokens=max(held, math.ceil(length)))

    def _joining_prompts(self, sharing: int) -> None:
        """Send prompts into a decoding batch. Up to `sharing` replicas may share the prompts between them."""
        caps, repeats = limits(self.deployment), self.budget.repeats
        batch = min(8, caps.max_batch - 1)
        quick = [
            p.prompt_tokens for p in self.probes if p.kind == "prefill" and p.time_s.value < self.budget.prompt_s / 4
        ]
        longest = min(max(quick, default=SHORT_TOKENS), 2000, caps.max_step_tokens - batch)
        step_s, joined = self._step_s(batch, SHORT_TOKENS), []
        for tokens in sorted({max(longest // 3, SHORT_TOKENS), longest}) if batch else []:
            stall_s = self._prefill_s(tokens)
            # No whole number of steps, so that the prompts meet the batch at every point of one.
            every_s = 1.3 * (stall_s + front_end_s(self._rough, tokens)) + (4.37 + 2 * self._chunk_tokens) * step_s
            first_s = (
                0.1
                + 2 * batch * self._prefill_s(SHORT_TOKENS)
                + batch * (self.deployment.decoders - 1) * _ARRIVAL_S
                + 2 * front_end_s(self._rough, 0)
                + self._edge_steps() * step_s
            )
            outputs = (
                math.ceil(1.2 * (first_s + repeats * (every_s - 0.8 * stall_s / sharing)) / step_s)
                + 2 * self._edge_steps()
            )
            held = batch * (SHORT_TOKENS + outputs) + tokens
            if SHORT_TOKENS + outputs > self.context_tokens or held > _KV_FILL * caps.kv_tokens:
                continue
            streams = batch * self.deployment.decoders
            arrivals = np.concatenate([np.zeros(streams), first_s + every_s * np.arange(repeats)])
            lengths = zip(_lengths(streams, SHORT_TOKENS, outputs), _lengths(repeats, tokens, 1), strict=True)
            prompts, replies = map(np.concatenate, lengths)
            what = f"{tokens:,} tokens join batch {streams}"
            name, samples = self._send(what, Schedule(arrivals, prompts, replies))
            probe = self._keep("mixed", what, name, samples, streams)
            if probe and self._budget_shows() and (passage := joining(samples, streams)):
                joined.append(passage)
            if probe and not probe.replicas_seen and (self.deployment.decoders > 1 or self._missed(probe, step_s)):
                self.probes.pop()  # it timed streams that the prompts never met
        if len(joined) == 2 and (budget := token_budget(joined[0], joined[1], batch)):
            self.deployment = replace(self.deployment, max_step_tokens=budget)

    def _budget_shows(self) -> bool:
        """Whether the token budget is unknown, and each chunk of a prompt gives every stream one token."""
        one, caps = self.deployment, limits(self.deployment)
        is_one_batch = one.decoders == one.attention_dp == one.pp == self._chunk_tokens == 1
        return one.max_step_tokens is None and caps.mixed_steps and caps.chunked_prefill and is_one_batch

    def _long_prompt(self) -> None:
        """Where the token budget keeps prefill memory-bound, only attention over a long context can show the MFU."""
        caps = limits(self.deployment)
        longest = max((p for p in self.probes if p.kind == "prefill"), key=lambda probe: probe.prompt_tokens)
        steps = longest.prompt_tokens / caps.max_step_tokens
        chunk_s = longest.time_s.value / steps
        if steps < 3 or not caps.chunked_prefill or chunk_s > _MEMORY_BOUND * self._step_s(1, longest.prompt_tokens):
            return
        tokens = int(min(self._longest_prompt(), 4 * self.budget.fill_s / chunk_s * caps.max_step_tokens))
        if tokens > 2 * longest.prompt_tokens:
            self._take("prefill", f"prefill, {tokens:,} tokens", _at_once(1, tokens, 1), 0)

    def _missed(self, probe: Probe, step_s: float) -> bool:
        """Whether prompts that take several steps alone hardly delayed the batch, so that they ran on other GPUs."""
        alone = [(one.prompt_tokens, one.time_s.value) for one in self.probes if one.kind == "prefill"]
        tokens, times_s = np.array(sorted(alone)).T
        prefill_s = float(np.interp(probe.prompt_tokens, tokens, times_s) - times_s[0])
        return prefill_s > 2 * step_s and probe.time_s.value - step_s < prefill_s / 5

    def _decode(self, batch: int, prompt: int) -> Probe | None:
        """Probe one batch size per replica. Retry with longer outputs if the requests never all decode together."""
        asked, outputs = batch * self.deployment.decoders, self._outputs(batch, prompt)
        room = int(min(self.context_tokens, 0.95 * limits(self.deployment).kv_tokens / batch) - prompt)
        what = f"decode, batch {asked} at {prompt:,} tokens"
        for length in sorted({min(outputs, room), min(3 * outputs, room)}):
            fits = length > 0 and prompt + length <= self.context_tokens
            if fits and (probe := self._take("decode", what, _at_once(asked, prompt, length), asked)):
                return probe
        return None

    def _take(self, kind: ProbeKind, what: str, schedule: Schedule, asked_batch: int) -> Probe | None:
        return self._keep(kind, what, *self._send(what, schedule), asked_batch)

    def _keep(self, kind: ProbeKind, what: str, name: str, samples: Samples, asked_batch: int) -> Probe | None:
        probe = read_probe(kind, name, samples, asked_batch)
        self.lost = [lost for lost in self.lost if lost != what]
        if probe is None:
            self.lost += [what] if len(served(samples)) else []
            return None
        self.probes.append(probe)
        if kind == "decode" and probe.batch == 1:  # where chunks are merged by a setting, and not by load
            self._chunk_tokens = float(np.median(samples.gap_tokens))
        if kind == "decode":
            self._rough = fit_roughly(self.deployment, self.probes, self._start)
        return probe

    def _send(self, what: str, schedule: Schedule) -> tuple[str, Samples]:
        name = f"probe-{self._runs}"
        self._runs += 1
        samples = (
            self._run_steps(name, what, schedule) if self.deployment.draft_method else self._run(name, what, schedule)
        )
        longest = int((schedule.prompt_tokens + schedule.output_tokens).max())
        refused = np.isin(samples.requests["error"], (Outcome.HTTP, Outcome.STREAM_ERROR)).all()
        if len(served(samples)):
            self._longest = max(self._longest, longest)
        elif refused and longest > self._longest > _PROMPT_LENGTHS[2]:
            self.context_tokens = self.refused_above = self._longest
        else:
            kind, message = next(iter(samples.messages.items()), ("timeout", "no whole reply came"))
            raise RoofcalError(
                f"every request of a probe ({what}) failed with {kind}: {message}. See the server's log"
                + (", or raise --timeout." if kind == "timeout" else ".")
            )
        return name, samples

    def _run_steps(self, name: str, what: str, schedule: Schedule) -> Samples:
        """Run a probe on a speculating server, with replies that last as many steps as it asks for tokens."""
        steps, most = schedule.output_tokens, draft_steps(self.deployment) + 1
        room = np.maximum(steps, self.context_tokens - schedule.prompt_tokens)
        tokens = np.minimum(1 + (steps - 1) * (np.median(self.gains) if self.gains else most), room).astype(np.int32)
        samples = self._run(name, what, dataclasses.replace(schedule, output_tokens=tokens))
        if steps.max() >= _FEWEST_GAINS and len(served(samples)):
            if (gained := tokens_per_chunk(samples)) > most and not self.gains:
                raise RoofcalError(
                    f"the server sent {gained:.1f} tokens per chunk, and a step with this draft gains at most {most}. "
                    "Check --draft-tokens, and have the server stream every step."
                )
            self.gains.append(min(gained, most))
        return in_steps(samples)

    def _longest_prompt(self) -> float:
        """Return the longest prompt to probe. Without chunked prefill it must fit in one step."""
        caps = limits(self.deployment)
        return min(self.context_tokens - 2, math.inf if caps.chunked_prefill else CONTEXT_FILL * caps.max_step_tokens)

    def _edge_steps(self) -> int:
        """Return the number of steps that a timing window loses at its start."""
        return math.ceil(2 * self._chunk_tokens) + 2

    def _step_s(self, batch: int, context: float) -> float:
        return step_timer(self.deployment, self._rough)(batch, batch * context, ())

    def _prefill_s(self, tokens: int, together: int = 1) -> float:
        return step_timer(prefill_pool(self.deployment), self._rough)(0, 0, [(0, tokens, True)] * together) / together

    def _window_steps(self, batch: int, context: float) -> int:
        # Bandwidth rests on the few probes of long sequences, and their fill costs more than a longer window.
        # But where the KV cache's size is unknown, long replies could outgrow it and spoil the probe.
        is_long = context > 16 * SHORT_TOKENS and self.deployment.kv_tokens
        window_s = self.budget.fill_s / 2 if is_long else self.budget.window_s
        return int(np.clip(window_s / self._step_s(batch, context), max(16, 4 * self._chunk_tokens), 400))

    def _outputs(self, batch: int, prompt: float) -> int:
        """Choose an output length at which the first request still decodes for a window after the last starts."""
        chunks = batch * prompt / limits(self.deployment).max_step_tokens
        if prefillers := self.deployment.prefill_workers:  # the first requests decode at full speed meanwhile
            prompts = batch * (self.deployment.decode_workers or 1) / prefillers
            chunks = prompts * self._prefill_s(round(prompt), min(batch, 16)) / self._step_s(batch, prompt / 2)
        arriving = min(batch, batch * _ARRIVAL_S / self._step_s(1, 0))
        return self._window_steps(batch, prompt) + math.ceil(max(chunks, arriving)) + self._edge_steps()


def _lengths(count: int, prompt: int, output: int) -> tuple[NDArray[np.int32], NDArray[np.int32]]:
    return np.full(count, prompt, np.int32), np.full(count, output, np.int32)


def _at_once(count: int, prompt: int, output: int) -> Schedule:
    prompts, outputs = _lengths(count, prompt, output)
    return Schedule(np.zeros(count), prompts, outputs)

"""The validation runs of a calibration: the user's own loads, or shares of the predicted capacity."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

from roofcal.calibration.server.forecast import Simulator
from roofcal.calibration.server.probe_plan import CONTEXT_FILL, Budget
from roofcal.harness.flags.measure import LoadOptions
from roofcal.harness.workload import read_workload, workload_conditions
from roofcal.loadgen.endpoint import Endpoint
from roofcal.loadgen.run.priming import counted_by_server
from roofcal.loadgen.server.info import ServerInfo
from roofcal.loadgen.workload.bodies import OwnPrompt
from roofcal.loadgen.workload.description import WorkloadSpec
from roofcal.loadgen.workload.lengths import fixed
from roofcal.loadgen.workload.schedules import fit_context, longest_request, open_loop
from roofcal.results.errors import InputError
from roofcal.results.schema.conditions import Conditions
from roofcal.results.schema.requests import Schedule
from roofcal.results.schema.runs import Ramp
from roofcal.results.store.archive import Stored
from roofcal.results.text import figure

DEFAULT_LENGTHS = 1000, 250  # prompt and output tokens
LOADS = {"light": 0.25, "medium": 0.5, "near capacity": 0.8}
# Below capacity, throughput only echoes the offered rate. This far above it, even a short run is the server's limit.
OVERLOAD = 3.0

# Rates are taken from a grid, so that two calibrations of one server mostly run the same ones and can be compared.
_RATE_GRID = 1.08
_FEWEST_REQUESTS = 8
_FEWEST_OUTPUT_TOKENS = 12


@dataclass(frozen=True)
class ValidationLoad:
    name: str
    schedule: Schedule
    rate: float | None
    arrivals: str | None
    warmup_s: float = 0.0
    ramp: Ramp | None = None
    own_prompts: Sequence[OwnPrompt] = field(default=(), repr=False)

    @property
    def req_s(self) -> float:
        """The offered requests per second, or 0 if there is no rate. With sessions, `rate` counts those."""
        return (self.rate or 0) * len(self.schedule) / self.schedule.arrivals


@dataclass(frozen=True)
class Validation:
    """`options` are what the user gave, and `workload` has the defaults filled in."""

    options: LoadOptions
    workload: WorkloadSpec
    context_tokens: int | None = None
    earlier_capacity_req_s: float | None = None  # of a run that this one repeats, at the same rates

    def sample(self) -> Schedule:
        """Draw requests with the lengths of the runs."""
        return self._fitted(self.workload.sample(2000))

    def mean_lengths(self) -> tuple[float, float]:
        sample = self.sample()
        return float(sample.prompt_tokens.mean()), float(sample.output_tokens.mean())

    def counted(self, endpoint: Endpoint, server: ServerInfo) -> "Validation":
        """Estimate the lengths of the user's own text from how the server counts some of it."""
        own = self.workload.own and counted_by_server(self.workload.own, endpoint, server)
        return replace(self, workload=replace(self.workload, own=own))

    def within(self, context_tokens: int | None) -> "Validation":
        """Default lengths shrink to a short context. The user's own must fit it, or be cut at the user's wish."""
        if context_tokens is None:
            return self
        room, traffic = int(CONTEXT_FILL * context_tokens), self
        while longest_request(traffic.sample()) > room and (shorter := traffic._halved()):
            traffic = shorter
        if (longest := longest_request(traffic.sample())) > context_tokens and not self.options.fit_context:
            raise InputError(
                f"the longest request has {longest:,} tokens, and the server holds {context_tokens:,}. "
                + (
                    "Take it out of the file."
                    if self.workload.own
                    else "Ask for less, or add --fit-context to shorten such requests."
                )
            )
        return replace(traffic, context_tokens=room if longest > context_tokens else context_tokens)

    def paced(self, simulator: Simulator, budget: Budget) -> "Validation":
        """Default lengths shrink until one request suits the time budget."""
        traffic = self
        while shorter := traffic._halved():
            prompt, output = traffic.mean_lengths()
            alone = simulator.run(open_loop(1, round(prompt), round(output), requests=1))
            if alone.samples.requests["last_s"][0] <= budget.request_s:
                break
            traffic = shorter
        return traffic

    def cases(self, capacity_req_s: float, budget: Budget) -> list[ValidationLoad]:
        """List the runs to predict and make: the user's loads, or else shares of this capacity."""
        grid_steps = math.log(self.earlier_capacity_req_s or capacity_req_s, _RATE_GRID)
        own = self.workload.own.prompts if self.workload.own else ()
        loads = self._loads(_RATE_GRID ** round(grid_steps) / self.workload.mean_turns, budget)
        return [replace(load, own_prompts=own) for load in loads]

    def _loads(self, capacity: float, budget: Budget) -> list[ValidationLoad]:
        """`capacity` is in arrivals per second, which are sessions if there are turns."""
        workload, arrivals = self.workload, self.workload.arrivals
        if workload.trace:
            schedule = self._fitted(workload.schedule(None, None))
            return [ValidationLoad("trace", schedule, schedule.rate, arrivals, workload.warmup_s)]
        if ramp := workload.ramp:
            name, schedule = f"ramp {ramp.from_rate:g}..{ramp.to_rate:g}/s", self._fitted(workload.schedule(None, None))
            return [ValidationLoad(name, schedule, workload.rates[0], arrivals, workload.warmup_s, ramp)]
        if workload.concurrencies:
            return [self._closed(clients, capacity, budget) for clients in dict.fromkeys(workload.concurrencies)]
        if self.options.rate:
            return [self._open("", rate, budget.arrivals_s) for rate in dict.fromkeys(workload.rates)]
        below = [self._open(f"{name}, ", share * capacity, budget.arrivals_s) for name, share in LOADS.items()]
        rate = float(f"{OVERLOAD * capacity:.3g}")
        count = max(round(capacity * budget.overload_s), _FEWEST_REQUESTS)
        schedule = self._fitted(replace(workload, requests=count, duration_s=None).schedule(rate, None))
        return [*below, ValidationLoad(f"above capacity, {figure(rate)}/s", schedule, rate, arrivals)]

    def conditions(self) -> Conditions:
        return workload_conditions(self.workload, self.options)

    def _open(self, label: str, rate: float, arrivals_s: float) -> ValidationLoad:
        workload = self.workload
        rate = float(f"{rate:.3g}") if label else rate
        if not workload.sized and math.isfinite(rate):
            count = round(rate * workload.warmup_s) + max(round(rate * arrivals_s), _FEWEST_REQUESTS)
            workload = replace(workload, requests=count, duration_s=None)
        schedule = self._fitted(workload.schedule(rate, None))
        if math.isinf(rate):
            return ValidationLoad("all at once", schedule, None, None)
        return ValidationLoad(
            f"{label}{figure(rate) if label else f'{rate:g}'}/s", schedule, rate, workload.arrivals, workload.warmup_s
        )

    def _closed(self, clients: int, capacity: float, budget: Budget) -> ValidationLoad:
        """A prediction needs a count of requests, where a closed loop would otherwise go by the clock."""
        rounds = min(max(2, round(capacity * budget.arrivals_s / clients)), math.ceil(budget.arrivals_s / 3))
        requests = self.options.requests or clients * rounds
        workload = replace(self.workload, requests=requests, duration_s=None)
        name = f"{clients:,} client{'s' * (clients > 1)}"
        return ValidationLoad(name, self._fitted(workload.schedule(None, clients)), None, None, workload.warmup_s)

    def _fitted(self, schedule: Schedule) -> Schedule:
        if self.workload.own:  # the user's text is never cut
            return schedule
        too_long = self.context_tokens and longest_request(schedule) > self.context_tokens
        return fit_context(schedule, self.context_tokens) if too_long and self.context_tokens else schedule

    def _halved(self) -> "Validation | None":
        """Halve each length that the user left open. None where there is nothing to cut."""
        workload, options = self.workload, self.options
        prompt = (
            workload.prompt
            if options.prompt_tokens
            else fixed((workload.prompt.values[0] + workload.prefix_tokens) // 2)
        )
        output = workload.output if options.output_tokens else fixed(workload.output.values[0] // 2)
        shrunk = [new.values[0] for new, old in ((prompt, workload.prompt), (output, workload.output)) if new != old]
        if workload.trace or workload.own or not shrunk or min(shrunk) < _FEWEST_OUTPUT_TOKENS:
            return None
        return replace(self, workload=replace(workload, prompt=prompt, output=output))


def plan_traffic(options: LoadOptions, earlier: Stored | None = None) -> Validation:
    """Read the workload of a calibration, or again that of an `earlier` one."""
    workload = read_workload(options, earlier, DEFAULT_LENGTHS)
    if workload.concurrencies and workload.sized and not workload.requests:
        raise InputError("--concurrency is predicted by the request, not by --duration. Give --requests.")
    return Validation(options, workload)

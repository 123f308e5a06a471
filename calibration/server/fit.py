"""Fit the engine's factors to the probes of a live server.

The weights are the same in every decode step, so timing cannot separate reading them from per-step overhead.
The KV cache can be varied, though, and its slope gives the bandwidth. The fit therefore ties the weights'
efficiency to the cache's, and widens the interval for that assumption. Intervals come from refitting with
noise added to the probes and the priors.
"""

import math
from collections.abc import Callable, Mapping, Sequence

import numpy as np
from msgspec.structs import replace
from numpy.typing import NDArray
from scipy.optimize import least_squares
from scipy.stats import t as student

from roofcal.calibration.model import counts
from roofcal.calibration.model.limits import limits
from roofcal.calibration.model.network import kv_transfer_s
from roofcal.calibration.model.step import FACTOR_NAMES, Chunk, Factors, front_end_s, step_timer
from roofcal.calibration.specs.deployment import Deployment
from roofcal.calibration.specs.dtypes import bytes_per_weight, peak_flops_per_s
from roofcal.calibration.specs.pools import prefill_pool
from roofcal.results.metrics.quantiles import spanning
from roofcal.results.schema.device import KernelFactors
from roofcal.results.schema.factors import DEFAULTS, EngineFactors
from roofcal.results.schema.findings import Estimate
from roofcal.results.schema.server import Probe

# A server's timing cannot separate the small operations or the experts from the rest. So these factors are switched
# off, and a fitted efficiency holds each.
HELD_BY = {"activation_traffic": "mfu", "expert_mfu": "mfu", "expert_efficiency": "bandwidth_efficiency"}
DRAWS = 120
# How far, in log, the weights' efficiency may stand from the cache's. NVIDIA's published kernel timings put them
# within 5% on the H100, H200 and B200 in 16 bits. Twice that is allowed, and more where weights are unpacked or routed.
_TIE_SIGMA, _LOOSE_TIE_SIGMA = 0.1, 0.25
# The scatter of probes about the model is estimated from the fit, starting from this much on this many probes.
_SCATTER, _SCATTER_WEIGHT = 0.015, 2
_OUTLIER_SIGMAS = 2.5
_HOST_DOUBT = 0.25
_LEAST_WEIGHTS_SHARE = 0.1
_FREE_PARAMETERS = 6  # of those fitted, about two end on a bound
_MOST_CHUNKS = 16  # of a prompt that are timed. Beyond that, each stands for its neighbours.

_Floats = NDArray[np.float64]
_Work = list[tuple[float, tuple[float, float, list[Chunk]]]]  # how many steps there are like each one


def tie_sigma(deployment: Deployment) -> float:
    is_plain = bytes_per_weight(deployment.dtype) >= 2 and not deployment.model.experts
    return _TIE_SIGMA if is_plain else _LOOSE_TIE_SIGMA


def with_fitted(start: Factors, values: Mapping[str, float], tp: int) -> Factors:
    """Put fitted values in. A layer's two all-reduces are part of its fitted overhead, and at most the whole of it."""
    factors = replace(start, **values)
    if tp == 1:
        return factors
    latency_s = min(start.allreduce_latency_s, factors.layer_overhead_s / 2)
    return replace(factors, allreduce_latency_s=latency_s, layer_overhead_s=factors.layer_overhead_s - 2 * latency_s)


def with_intervals(best: Factors, drawn: Sequence[Factors]) -> EngineFactors:
    """Give each factor the interval that the draws span, and keep the draws of those that vary."""
    draws = {name: [getattr(factors, name) for factors in drawn] for name in FACTOR_NAMES}
    estimates = {name: spanning(getattr(best, name), values) for name, values in draws.items()}
    kept = {name: [float(f"{value:.5g}") for value in values] for name, values in draws.items() if len(set(values)) > 1}
    return EngineFactors(**estimates, draws=kept)  # type: ignore[arg-type]


def probe_timer(deployment: Deployment, probes: Sequence[Probe]) -> Callable[[Factors], _Floats]:
    """Build a function from factors to the predicted time of each probe."""
    prefillers = prefill_pool(deployment)
    caps = limits(prefillers)
    size = caps.max_step_tokens if caps.chunked_prefill else math.inf
    steps = [_steps(probe, size, deployment.decoders, caps.mixed_steps) for probe in probes]

    def times_s(factors: Factors) -> _Floats:
        timer = step_timer(deployment, factors)
        prefill_timer = step_timer(prefillers, factors) if deployment.prefill_workers else timer

        def time_s(probe: Probe, work: _Work) -> float:
            if probe.kind != "prefill":
                return sum(count * timer(*step) for count, step in work)
            tokens, front_s = probe.prompt_tokens, front_end_s(factors, probe.prompt_tokens)
            # With separate pools, the first token comes from the decode worker.
            handover_s = (
                kv_transfer_s(deployment, tokens) + front_s + timer(1, tokens, ()) if deployment.prefill_workers else 0
            )
            return front_s + sum(count * prefill_timer(*step) for count, step in work) + handover_s

        return np.array([time_s(probe, work) for probe, work in zip(probes, steps, strict=True)])

    return times_s


def _steps(probe: Probe, step_tokens: float, replicas: int, mixes: bool) -> _Work:
    tokens = probe.prompt_tokens
    if probe.kind == "prefill":
        size = int(min(step_tokens, max(tokens, 1)))
        full = max(tokens - 1, 0) // size  # the chunks before the last
        timed = min(full, _MOST_CHUNKS)
        starts = [((number + 0.5) * full / timed - 0.5) * size for number in range(timed)]
        earlier: _Work = [(full / timed, (0, 0, [(start, size, False)])) for start in starts]
        return [*earlier, (1, (0, 0, [(full * size, tokens - full * size, True)]))]
    batch = max(1, probe.batch / replicas)
    prompt: list[Chunk] = [(0, tokens, True)] if probe.kind == "mixed" else []
    if prompt and not mixes:  # the streams wait out a step of prefill alone
        return [(1, (0, 0, prompt)), (1, (batch, batch * probe.context, []))]
    return [(1, (batch, batch * probe.context, prompt))]


def _work(deployment: Deployment, probe: Probe) -> tuple[float, float]:
    """Count the bytes and FLOPs of a probe on one replica, with its prompt taken as one step."""
    shape, tokens = deployment.model, probe.prompt_tokens
    batch = probe.batch and max(1, probe.batch / deployment.decoders)
    moved = counts.streamed_weight_bytes(shape, deployment.dtype, batch + tokens)
    moved += batch * counts.kv_traffic_bytes(shape, deployment.kv_dtype, probe.context, deployment.attention_tp)
    moved += counts.kv_bytes(shape, deployment.kv_dtype, tokens, deployment.attention_tp)
    return moved, batch * counts.decode_flops(shape, probe.context) + (tokens and counts.prefill_flops(shape, tokens))


def described(deployment: Deployment, factors: Factors, probes: Sequence[Probe]) -> list[Probe]:
    """Return the probes with their bytes, FLOPs and fitted times filled in."""
    times_s, works = probe_timer(deployment, probes)(factors).tolist(), [_work(deployment, probe) for probe in probes]
    return [
        replace(probe, fitted_s=time_s, traffic_bytes=moved, flops=flops)
        for probe, time_s, (moved, flops) in zip(probes, times_s, works, strict=True)
    ]


def _lightest(probes: Sequence[Probe]) -> Probe:
    """Pick the fastest decode probe of the smallest batch, whose step is almost all weight reads."""
    return min((probe for probe in probes if probe.kind == "decode"), key=lambda p: (p.batch, p.time_s.value))


def plain_ratios(deployment: Deployment, probes: Sequence[Probe]) -> tuple[float, float]:
    """Compute work / time / peak: the MBU of the lightest decode step, and the MFU of the best prefill."""
    gpu, tp = deployment.gpu, deployment.replica_gpus
    lightest = _lightest(probes)
    bytes_per_s = _work(deployment, lightest)[0] / lightest.time_s.value
    flops_per_s = max(_work(deployment, probe)[1] / probe.time_s.value for probe in probes if probe.kind == "prefill")
    peak = peak_flops_per_s(gpu, deployment.dtype) * prefill_pool(deployment).replica_gpus
    return bytes_per_s / (gpu.bandwidth_bytes_per_s * tp), flops_per_s / peak


class _Problem:
    """The least-squares problem. Efficiencies are fitted in log, and overheads from zero in prior widths."""

    def __init__(
        self, deployment: Deployment, probes: Sequence[Probe], start: Factors, kernels: KernelFactors | None
    ) -> None:
        self.start = replace(start, **{name: DEFAULTS[name] for name in HELD_BY})
        self.times_s, self.tp = probe_timer(deployment, probes), deployment.tp
        self.log_times = np.log([probe.time_s.value for probe in probes])
        self.noise = np.array([_relative_error(probe) for probe in probes])
        self.batches = np.array([probe.batch / deployment.decoders for probe in probes])
        self.sigmas = np.hypot(self.noise, _SCATTER)
        self.plain_mbu, mfu = plain_ratios(deployment, probes)
        self.ratio = 1.0
        if kernels and kernels.kv_efficiency and not kernels.attention_is_slow:  # the engine has a better kernel
            self.ratio = kernels.bandwidth_efficiency.value / kernels.kv_efficiency.value
        step_s = self.step_s = min(probe.time_s.value for probe in probes if probe.kind == "decode")
        prefills = [probe for probe in probes if probe.kind == "prefill"]
        first_token_s = min(probe.time_s.value for probe in prefills)
        token_s = min(probe.time_s.value / probe.prompt_tokens for probe in prefills)
        layer_s = step_s / deployment.model.layers
        # Each cost could be a good part of the time that it hides in, so that time sets its prior's width.
        linear = {  # the prior's width, and in that unit two places to start from
            "overlap": (0.5, 1.8, 0.4),
            "layer_overhead_s": (layer_s / 2, 0.05, 0.5),
            "sequence_overhead_s": (step_s / 2, 1e-3, 1e-3),
            "request_overhead_s": (first_token_s, 0.3, 0.3),
            "prompt_token_overhead_s": (token_s / 10, 0.05, 0.05),
            "layer_launch_s": (2 * layer_s, 0.5, 1),
        } | ({"routing_skew": (4, 0.05, 0.8)} if deployment.model.experts else {})
        if not limits(deployment).mixed_steps and any(probe.kind == "mixed" for probe in probes):
            linear["prefill_step_overhead_s"] = (step_s / 2, 0.05, 0.5)
        self.names = ("kv_efficiency", "mfu", *linear)
        self.units, first, second = np.array(list(linear.values())).T
        self.bounds = np.array([(-np.inf, np.inf)] * 2 + [(0, 2)] + [(0, np.inf)] * (len(linear) - 1)).T
        costs = np.array([getattr(start, name) for name in linear]) / self.units
        logs = np.log([self.plain_mbu, mfu])
        self.centres, self.widths = np.array([*logs, *costs.clip(0, 2)]), np.array([2, 2] + [1] * len(costs))
        self.guesses = np.array([[*logs, *first], [*logs + 0.2, *second]])

    def factors(self, x: _Floats, untied: float = 0.0) -> Factors:
        """Convert a point to factors. `untied` is the weights' efficiency's log offset from the KV cache's."""
        values = dict(
            zip(self.names, [*np.exp(x[:2].clip(-30, 30)).tolist(), *(x[2:] * self.units).tolist()], strict=True)
        )
        # Even with no fixed cost at all, the weights are read in what one sequence leaves of the lightest step.
        least = self.plain_mbu / max(1 - values["sequence_overhead_s"] / self.step_s, _LEAST_WEIGHTS_SHARE)
        efficiency = max(max(values["kv_efficiency"] * self.ratio, least) * math.exp(untied), least)
        return with_fitted(self.start, values | {"bandwidth_efficiency": efficiency}, self.tp)

    def errors(self, x: _Floats, untied: float = 0.0) -> _Floats:
        errors: _Floats = np.log(self.times_s(self.factors(x, untied))) - self.log_times
        return errors

    def own_noise(self, x: _Floats) -> _Floats:
        """Combine each probe's noise with the uncertainty of per-sequence overhead, which is seldom linear."""
        host_share = self.factors(x).sequence_overhead_s * self.batches / np.exp(self.log_times)
        noise: _Floats = np.hypot(self.noise, _HOST_DOUBT * host_share)
        return noise

    def solve(
        self, guess: _Floats, shifts: _Floats | float = 0, prior_shifts: _Floats | float = 0, untied: float = 0.0
    ) -> tuple[float, _Floats]:
        def residuals(x: _Floats) -> _Floats:
            probes = (self.errors(x, untied) - shifts) / self.sigmas
            return np.concatenate([probes, (x - self.centres) / self.widths - prior_shifts])

        found = least_squares(
            residuals,
            guess,
            bounds=tuple(self.bounds),
            loss="cauchy",
            f_scale=_OUTLIER_SIGMAS,
            x_scale="jac",
            ftol=1e-4,
            max_nfev=60,
        )
        return found.cost, found.x


def _relative_error(probe: Probe) -> float:
    half = (probe.time_s.high - probe.time_s.value) / probe.time_s.value
    return min(float(half / student.ppf(0.975, max(probe.samples - 1, 1))), 0.5)


def _settle(problem: _Problem, x: _Floats, scatter: float, freedom: float) -> tuple[float, _Floats, _Floats]:
    """Fit and estimate the scatter in turn. Gives the fit's negative log posterior, the probes' sigmas and the fit."""
    for _ in range(4):
        noise = problem.own_noise(x)
        problem.sigmas = np.hypot(noise, scatter)
        cost, x = problem.solve(x)
        # Each probe speaks for the scatter as far as its own noise lets it, and a wild one for no more than that.
        share = scatter / problem.sigmas
        squares = np.minimum(abs(problem.errors(x)) * share, _OUTLIER_SIGMAS * scatter) ** 2
        scatter = math.sqrt((float(squares.sum()) + _SCATTER_WEIGHT * _SCATTER**2) / freedom)
    return cost + float(np.log(problem.sigmas).sum()), np.hypot(problem.own_noise(x), scatter), x


def _best(problem: _Problem) -> tuple[_Floats, float]:
    """Find the best fit, and the degrees of freedom of its scatter.

    The roofline's corner makes local minima. So does a wild probe: the fit can bend to it, or keep to the others.
    """
    freedom = max(len(problem.log_times) - _FREE_PARAMETERS, 0) + _SCATTER_WEIGHT
    starts = [(guess, scatter) for guess in problem.guesses for scatter in (_SCATTER / 3, 3 * _SCATTER)]
    _, problem.sigmas, x = min((_settle(problem, *start, freedom) for start in starts), key=lambda found: found[0])
    return x, freedom


def fit_roughly(deployment: Deployment, probes: Sequence[Probe], start: Factors) -> Factors:
    """Fit without intervals, to size the next probe. Needs a decode probe and a prefill probe."""
    problem = _Problem(deployment, probes, start, None)
    problem.sigmas = np.hypot(problem.noise, 0.2)  # no probe is an outlier yet
    return problem.factors(problem.solve(problem.guesses[0])[1])


def fit_probes(
    deployment: Deployment, probes: Sequence[Probe], start: Factors, kernels: KernelFactors | None = None, seed: int = 0
) -> EngineFactors:
    """Fit the factors with intervals. `start` centres the priors, and fixes the all-reduce latency."""
    problem = _Problem(deployment, probes, start, kernels)
    x, freedom = _best(problem)
    best, misses = _with_wait(deployment, problem.factors(x), probes, 0), problem.errors(x)
    (mbu, mfu), lightest = plain_ratios(deployment, probes), probes.index(_lightest(probes))
    rng = np.random.default_rng(seed)
    drawn = []
    for untied in rng.normal(0, tie_sigma(deployment), DRAWS).tolist():
        doubt = math.sqrt(freedom / rng.chisquare(freedom))  # the scatter is itself an estimate
        # The probes are drawn anew around the fit, so that a wild one does not pull every draw its way.
        noise = rng.normal(0, problem.sigmas * doubt)
        shifts, problem.plain_mbu = misses + noise, mbu * math.exp(-noise[lightest])
        found = problem.solve(x, shifts, rng.normal(size=len(x)), untied)[1]
        drawn.append(_with_wait(deployment, problem.factors(found, untied), probes, rng.normal()))
    return replace(with_intervals(best, drawn), plain_mbu=mbu, plain_mfu=mfu)


def bounds_mfu_only(mfu: Estimate) -> bool:
    """Whether the interval has no real upper end, as where every step was memory-bound."""
    return mfu.high > 2 * mfu.value


def sends_tokens_late(deployment: Deployment, probes: Sequence[Probe]) -> bool:
    """Tell whether a step's tokens leave only when the next step has run, as under SGLang's overlap scheduler
    when launching a step blocks. A prompt's first token then comes after the batch resumes, and not before.
    """
    lags_s = [probe.first_token_lag_s for probe in probes if probe.first_token_lag_s is not None]
    return bool(lags_s) and not limits(deployment).mixed_steps and min(lags_s) > _lightest(probes).time_s.value / 2


def _with_wait(deployment: Deployment, factors: Factors, probes: Sequence[Probe], sigmas: float) -> Factors:
    """Estimate `wait_steps`. A new request waits half a step, and up to one more under async scheduling."""
    timer = step_timer(deployment, factors)
    waits = []
    for probe in probes:
        if probe.first_token_s is not None:
            batch = probe.batch / deployment.decoders
            waited_s = probe.first_token_s - probe.time_s.value - front_end_s(factors, probe.prompt_tokens)
            # Where prefill has a step of its own, the probe's time holds a decode step that follows the first token.
            waits.append(waited_s / timer(batch, batch * probe.context, ()) + (not limits(deployment).mixed_steps))
    if not waits:
        return factors
    prompts = sum(probe.samples for probe in probes if probe.kind == "mixed")
    noise = 1 / math.sqrt(12 * prompts)  # of the mean of as many waits, each uniform over a step
    return replace(factors, wait_steps=float(np.clip(np.mean(waits) - 0.5 + sigmas * noise, 0, 1)))

"""Advice on a watched server's settings, for more of the traffic that was seen."""

from msgspec.structs import replace

from roofcal.calibration.decide.settings_advice import UNKNOWN_DRAFT, Review, Stated, review_settings, without_search
from roofcal.calibration.decide.tuning import Tuner
from roofcal.calibration.model.step import central, draws
from roofcal.calibration.server.forecast import Simulator
from roofcal.calibration.specs.engines import engine_flag
from roofcal.calibration.watch.capacity import traffic_sample
from roofcal.calibration.watch.findings import Analysis


def review_watch(analysis: Analysis, stated: Stated, cached_share: float | None) -> Review:
    """`cached_share` replaces the hit rate that was seen, which is 0 wherever prefix caching is off."""
    deployment, report = analysis.deployment, analysis.report
    if not (report.capacity_req_s and report.model):
        return without_search(deployment, stated, "the traffic does not show the server's capacity")
    if analysis.has_unknown_draft:
        return without_search(deployment, stated, UNKNOWN_DRAFT)
    seen = report.traffic.cached_share or 0.0
    if seen:
        deployment = replace(deployment, prefix_caching=True)
    simulator = Simulator(
        deployment, central(report.model), cached_share=seen if cached_share is None else cached_share
    )
    sample = traffic_sample(deployment, report.traffic)
    reported = {"capacity_req_s": report.capacity_req_s.value, "slo_req_s": report.slo_req_s}
    advice, notes = review_settings(Tuner(simulator, draws(report.model), sample, analysis.slo), stated, reported)
    if analysis.budgets.matter and len(analysis.budgets.fits) > 1:  # only a rise above them all is sure to gain
        flag, tokens = engine_flag(deployment.engine, "max_step_tokens"), analysis.budgets.tokens()
        if moot := [one for one in advice if one.setting == flag and float(one.proposed) <= max(tokens)]:
            advice.remove(moot[0])
            notes.append(
                f"{moot[0].flags} would be best. What it gains depends on the present budget, which is unknown."
            )
    return Review(advice, notes)

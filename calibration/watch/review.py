"""Advice on a watched server's settings, for more of the traffic that was seen."""

from msgspec.structs import replace

from roofcal.calibration.decide.settings_advice import Review, Stated, review_settings, without_search
from roofcal.calibration.decide.tuning import Tuner
from roofcal.calibration.model.step import central, draws
from roofcal.calibration.server.forecast import Simulator
from roofcal.calibration.specs.deployment import Deployment
from roofcal.calibration.watch.capacity import traffic_sample
from roofcal.results.metrics.slo import Slo
from roofcal.results.schema.watch import WatchReport


def review_watch(
    deployment: Deployment, report: WatchReport, stated: Stated, slo: Slo, cached_share: float | None
) -> Review:
    """`cached_share` replaces the hit rate that was seen, which is 0 wherever prefix caching is off."""
    if not (report.capacity_req_s and report.model):
        return without_search(deployment, stated, "the traffic does not show the server's capacity")
    seen = report.traffic.cached_share or 0.0
    if seen:
        deployment = replace(deployment, prefix_caching=True)
    simulator = Simulator(
        deployment, central(report.model), cached_share=seen if cached_share is None else cached_share
    )
    sample = traffic_sample(deployment, report.traffic)
    return review_settings(Tuner(simulator, draws(report.model), sample, slo), stated)

"""The HTML page of `predict` and `plan`: speed against concurrency, and cost against tok/s/user."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import cycle

from roofcal.results.figures import Shown
from roofcal.results.health import Headline
from roofcal.results.report.pages import drawn, render
from roofcal.results.report.plot import Axis, Chart, Colour, Point, Series
from roofcal.results.schema.findings import Notice
from roofcal.results.text import dollars, figure

_CEILINGS: dict[str, tuple[str, Colour]] = {
    "bandwidth": ("Memory-bandwidth-bound", "blue"),
    "compute": ("Compute-bound", "orange"),
    "capacity": ("Batch full: requests queue", "red"),
}
_GPU_COLOURS: tuple[Colour, ...] = ("blue", "orange", "purple", "green", "grey")


@dataclass(frozen=True)
class Load:
    """Predicted means at one concurrency, and the ceiling that binds there."""

    concurrency: float
    output_tok_s: float
    ttft_ms: float | None
    tpot_ms: float
    bound: str


@dataclass(frozen=True)
class CostPoint:
    """One way to run the model: its speed for a user, and its cost."""

    gpu: str
    name: str
    user_tok_s: float
    usd_per_mtok: float


@dataclass(frozen=True, kw_only=True)
class Decision:
    command: str
    subject: str
    headline: Headline
    tiles: Sequence[Shown] = ()
    loads: Sequence[Load] = ()
    choices: Sequence[CostPoint] = ()
    winner: CostPoint | None = None
    table: Sequence[Sequence[str]] = ()  # its first row holds the titles
    notes: Sequence[str] = ()
    warnings: Sequence[Notice] = ()


def decision_report(decision: Decision) -> str:
    caption = f"Predicted: {decision.subject}"
    return render(
        "report_decision.j2",
        decision=decision,
        notices=[("", notice) for notice in decision.warnings],
        costs=drawn([_cost(decision.choices, decision.winner)], caption),
        speeds=drawn(_speeds(decision.loads), caption),
    )


def frontier(choices: Iterable[CostPoint]) -> list[CostPoint]:
    """List the choices that no other beats in both speed and cost, fastest first."""
    kept: list[CostPoint] = []
    for choice in sorted(choices, key=lambda it: (-it.user_tok_s, it.usd_per_mtok)):
        if not kept or choice.usd_per_mtok < kept[-1].usd_per_mtok:
            kept.append(choice)
    return kept


def _cost(choices: Sequence[CostPoint], winner: CostPoint | None) -> Chart:
    def point(it: CostPoint, label: str = "") -> Point:
        tip = f"{it.name}: {figure(it.user_tok_s)} tok/s/user, {dollars(it.usd_per_mtok)}/M"
        return Point(it.user_tok_s, it.usd_per_mtok, tip, label)

    series = [
        Series(gpu, "joined", colour, [point(it) for it in frontier(it for it in choices if it.gpu == gpu)])
        for gpu, colour in zip(dict.fromkeys(it.gpu for it in choices), cycle(_GPU_COLOURS))
    ]
    series.append(Series("Frontier", "dashed", "ink", [point(it) for it in frontier(choices)]))
    if winner:
        series.append(Series(f"Winner: {winner.name}", "ring", "red", [point(winner, dollars(winner.usd_per_mtok))]))
    return Chart("Cost against speed per user", Axis("tok/s/user"), Axis("$/M output tokens", log=True), series)


def _speeds(loads: Sequence[Load]) -> Iterator[Chart]:
    titles = {"output_tok_s": "Throughput", "tpot_ms": "Mean TPOT", "ttft_ms": "Mean TTFT"}
    for name, title in titles.items():
        unit = "ms" if name.endswith("_ms") else "Output tok/s"
        points = [
            (it.bound, Point(it.concurrency, value, f"concurrency {it.concurrency:,.0f}: {figure(value)}"))
            for it in loads
            if (value := getattr(it, name))
        ]
        series = [Series("", "line", "grey", [point for _, point in points])]
        for bound, (label, colour) in _CEILINGS.items():
            series.append(Series(label, "dots", colour, [point for own, point in points if own == bound]))
        yield Chart(f"{title} against concurrency", Axis("Concurrent requests", log=True), Axis(unit), series)

"""A calibration in the terminal, and as JSON."""

from collections.abc import Iterator
from pathlib import Path

from msgspec import Struct
from msgspec.structs import replace

from roofcal.calibration.model.step import Factors, central, draws
from roofcal.calibration.server.fit import spanning
from roofcal.harness import terminal
from roofcal.harness.views.device import show_device
from roofcal.results.schema.conditions import Conditions
from roofcal.results.schema.device import DeviceReport
from roofcal.results.schema.factors import EngineFactors
from roofcal.results.schema.findings import Gap, Notice
from roofcal.results.schema.record import FactorSet, Record, Rung
from roofcal.results.schema.runs import Run
from roofcal.results.schema.server import ServerReport
from roofcal.results.text import figure, interval, percent

_METRICS = {"output_tok_s": "tok/s", "tpot_ms": "TPOT ms", "ttft_ms": "TTFT ms"}
_MOST_CAUSES = 3


class CalibrateOutput(Struct, kw_only=True):
    """`record` is the record's folder."""

    record: str
    valid: bool
    simulated: bool
    warnings: list[Notice]
    factors: FactorSet
    gaps: list[Gap]
    ladder: list[Rung]
    conditions: Conditions
    device: DeviceReport | None
    server: ServerReport | None
    runs: list[Run]


def calibrate_output(record: Record, folder: Path) -> CalibrateOutput:
    """The fit's draws, and the bulk of the cases and timelines, stay in the record."""
    engine = record.factors.engine
    return CalibrateOutput(
        record=str(folder),
        valid=record.valid,
        simulated=record.simulated,
        warnings=record.warnings,
        factors=replace(record.factors, engine=engine and replace(engine, draws={})),
        gaps=record.gaps,
        ladder=record.ladder,
        conditions=record.conditions,
        device=record.device and replace(record.device, cases=[]),
        server=record.server,
        runs=[replace(run, timeline=[]) for run in record.runs],
    )


def show_calibration(record: Record) -> None:
    show_device(record)
    if (server := record.server) is None:
        return
    if record.device:
        terminal.say()
    terminal.say(_title(record), "bold")
    if record.device is None and (device := record.conditions.get("device.name")):
        terminal.say(f"No kernels were measured: {device.note}.")
    if (factors := record.factors.engine) is None:
        terminal.say(f"{len(server.probes)} probes were kept. The run ended before they were fitted.")
        return
    terminal.say()
    terminal.table(["engine factor", "value (95% interval)", ""], _factor_rows(record, server, factors), "lll")
    _show_gaps(record, server)
    if record.ladder:
        top = record.ladder[0].output_tok_s
        rows = [
            [r.name, figure(r.output_tok_s), percent(r.output_tok_s / top), f"{r.basis}: {r.note}"]
            for r in record.ladder
        ]
        terminal.say()
        terminal.table(["ladder", "tok/s", "share", ""], rows, "lrrl")
    terminal.say()
    for line in _meaning(record, server):
        terminal.say(line)


def _title(record: Record) -> str:
    fact = {key: condition.value for key, condition in record.conditions.items()}
    engine = (
        "roofcal serve"
        if fact.get("server.simulated")
        else f"{fact['engine'] or 'Server'} {fact['engine_version'] or ''}"
    )
    cards = f"{fact['tp'] or 1} x {fact['gpu']}" + (f", {n} replicas" if (n := fact["replicas"] or 1) != 1 else "")
    simulated = "SIMULATED: " if record.simulated else ""
    return f"{simulated}{engine.strip()} at {fact.get('server.url')}: {fact['model']} in {fact['dtype']} on {cards}"


def _factor_rows(record: Record, server: ServerReport, factors: EngineFactors) -> Iterator[list[str]]:
    layers = float((record.conditions.get("model.layers") or record.conditions["tp"]).value or 1)
    peak_bytes, peak_flops = (
        f"{figure(server.peak_bytes_per_s / 1e9)} GB/s",
        f"{figure(server.peak_flops_per_s / 1e12)} TFLOP/s",
    )
    yield [
        "bandwidth_efficiency",
        interval(factors.bandwidth_efficiency),
        f"of {peak_bytes}; plain MBU {percent(factors.plain_mbu)}",
    ]
    yield ["kv_efficiency", interval(factors.kv_efficiency), f"of {peak_bytes}"]
    yield ["mfu", interval(factors.mfu), f"of {peak_flops}; plain MFU {percent(factors.plain_mfu)}"]
    reduces = 2 if record.conditions["tp"].value not in (None, 1) else 0
    step_s = spanning(_layer_s(central(factors), reduces), [_layer_s(drawn, reduces) for drawn in draws(factors)])
    yield [
        "cost a step",
        interval(step_s, layers * 1e3, decimals=2),
        "ms, all-reduce latency included" if reduces else "ms",
    ]
    yield ["cost a sequence", interval(factors.sequence_overhead_s, 1e6, decimals=1), "µs a step"]
    yield ["cost a request", interval(factors.request_overhead_s, 1e3, decimals=1), "ms outside the engine"]


def _layer_s(factors: Factors, reduces: int) -> float:
    return factors.layer_overhead_s + reduces * factors.allreduce_latency_s


def _show_gaps(record: Record, server: ServerReport) -> None:
    gaps = {(gap.case, gap.metric): gap for gap in record.gaps if gap.stage == "engine"}
    if not gaps:
        return
    rows = []
    for case in dict.fromkeys(case for case, _ in gaps):
        rows.append([case, *(cell for metric in _METRICS for cell in _gap_cells(gaps.get((case, metric))))])
    lengths = " and ".join(
        f"{record.conditions[f'{side}_tokens'].value} {word}" for side, word in (("prompt", "in"), ("output", "out"))
    )
    terminal.say()
    terminal.say(
        f"Predicted, then {'simulated' if record.simulated else 'measured'}, with {lengths}:".replace(
            "trace in and trace out", "the trace's lengths"
        )
    )
    header = ["load", *(title for name in _METRICS.values() for title in (name, "gap", ""))]
    terminal.table(header, rows, "l" + "rrl" * len(_METRICS))
    flagged = [gap for gap in gaps.values() if gap.flagged]
    terminal.say()
    terminal.say(f"{len(flagged) or 'None'} of {len(gaps)} gaps above {record.threshold:.0%}{':' if flagged else '.'}")
    told: set[str] = set()
    for gap in sorted(flagged, key=lambda gap: (not gap.conclusive, -abs(gap.gap))):
        causes = [cause for cause in gap.causes if cause.share != 0][:_MOST_CAUSES]
        shares = ", ".join(cause.code + ("" if cause.share is None else f" {cause.share:.0%}") for cause in causes)
        doubt = "" if gap.conclusive else ", inconclusive"
        terminal.say(
            f"  {gap.case}, {_METRICS[gap.metric].removesuffix(' ms')} {percent(gap.gap, signed=True)}{doubt}: {shares}"
        )
        for cause in causes:
            if cause.code not in told and (cause.code != "unexplained" or cause is causes[0]):
                told.add(cause.code)
                terminal.say(f"    {cause.message}")


def _gap_cells(gap: Gap | None) -> list[str]:
    if gap is None:
        return ["-", "-", ""]
    mark = "" if not gap.flagged else "FLAG" if gap.conclusive else "flag"
    return [f"{figure(gap.predicted)} > {figure(gap.measured)}", percent(gap.gap, signed=True), mark]


def _meaning(record: Record, server: ServerReport) -> Iterator[str]:
    alone = [probe for probe in server.probes if probe.kind == "decode" and probe.batch == 1]
    if alone:
        yield f"One stream decodes {figure(1 / alone[-1].time_s.value)} tokens a second."
    if server.capacity_req_s and server.capacity_tok_s:
        price = next((run.setup.usd_per_hour for run in record.runs if run.setup), None)
        cost = f", at ${figure(price / 3600 / server.capacity_tok_s * 1e6)} a million" if price else ""
        yield (
            f"Predicted capacity at these lengths: {figure(server.capacity_req_s)} requests and "
            f"{figure(server.capacity_tok_s)} output tokens a second{cost}."
        )

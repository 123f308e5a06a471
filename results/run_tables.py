"""A run's figures by turn and by stage, as columns of text for the terminal and the report."""

from collections.abc import Iterator, Sequence

from roofcal.results.labels import rate_unit
from roofcal.results.schema.runs import Latency, RequestGroup, Run
from roofcal.results.text import figure, percent

Columns = dict[str, list[str]]  # by title, whose lines are apart


def median_and_tail(latency: Latency | None) -> str:
    return f"{figure(latency.p50)} / {figure(latency.p99)}" if latency else "-"


def filled(columns: Columns) -> Columns:
    """Leave out the columns that hold no figure."""
    return {title: column for title, column in columns.items() if set(column) - {"-", ""}}


def run_tables(run: Run) -> Iterator[tuple[str, Columns]]:
    """Yield the title and the columns of each table that the run has."""
    if stages := run.stages:
        columns = {
            "time, s": [f"{stage.start_s:.4g}-{stage.end_s:.4g}" for stage in stages],
            f"offered\n{rate_unit(run.setup)}": [figure(stage.rate) for stage in stages],
            "done\nreq/s": [figure(stage.req_s) for stage in stages],
            "output\ntok/s": [figure(stage.output_tok_s) for stage in stages],
        }
        yield "By stage", filled(columns | _outcomes(stages))
    if turns := run.turns:
        columns = {
            "turn": [f"{one.turn}-{one.last_turn}" if one.last_turn > one.turn else str(one.turn) for one in turns],
            "prompt\ntokens": [f"{one.mean_prompt_tokens:,.0f}" if one.mean_prompt_tokens else "-" for one in turns],
            "cache\nhits": [percent(one.cached_share) for one in turns],
        }
        yield "By turn", filled(columns | _outcomes(turns))


def _outcomes(groups: Sequence[RequestGroup]) -> Columns:
    return {
        "ok": [f"{one.ok:,}" + f" of {one.requests:,}" * (one.ok < one.requests) for one in groups],
        "TTFT ms\np50 / p99": [median_and_tail(one.ttft_ms) for one in groups],
        "TPOT ms\np50 / p99": [median_and_tail(one.tpot_ms) for one in groups],
        "within\nSLO": [percent(one.slo_share) for one in groups],
    }

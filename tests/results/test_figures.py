"""The terminal and the report show the same figures, and only the factors that apply."""

import html
import re
from pathlib import Path

import msgspec
import pytest
from msgspec.structs import replace

from roofcal.harness import api
from roofcal.harness.views.results import show_findings
from roofcal.results import figures
from roofcal.results.report.pages import record_report
from roofcal.results.schema.conditions import Condition
from roofcal.results.schema.factors import DEFAULTS, FACTORS, EngineFactors
from roofcal.results.schema.findings import Estimate, Notice, exact
from roofcal.results.schema.runs import MaxRate
from roofcal.results.store.manifest import read_record

FIXTURES = Path(__file__).resolve().parent.parent / "fixtures" / "records" / "v1"


@pytest.mark.parametrize(
    ("name", "texts"),
    [
        # $2.50/hour is $0.700/M at 992 tok/s.
        ("calibrate-server", ["per-step overhead 0 ms 0 to 1.91", "capacity 992 output tok/s", "$0.700 per M"]),
        ("load", ["24 req/s", "SLO met", "513"]),
        ("fit", ["per-layer overhead 188 µs 168 to 210", "Output throughput, median error 55.6%"]),
    ],
)
def test_the_terminal_and_the_report_agree(name, texts, capsys):
    record = read_record(FIXTURES / name)
    show_findings(record)
    for shown in (capsys.readouterr().out, html.unescape(re.sub(r"<[^>]+>", " ", record_report(record)))):
        words = " ".join(shown.lower().split())
        assert [text for text in texts if text.lower() not in words] == []
        assert not re.search(r"\b814\b|routing skew|all-reduce|0\.00000", words)


def test_routing_skew_and_all_reduce_show_where_they_apply():
    (dense,) = read_record(FIXTURES / "fit").fits
    sparse = replace(dense, tp=2, shape={"experts": 8})
    added = figures.series_factors(sparse).keys() - figures.series_factors(dense).keys()
    assert added == {"allreduce_latency_s", "routing_skew", "expert_efficiency", "expert_mfu"}


@pytest.mark.parametrize(("tp", "value", "note"), [(1, "0.640", "0.320 to 0.960"), (2, "0.960", "0.640 to 1.28")])
def test_per_step_overhead_sums_the_layers_and_their_all_reduces(tp, value, note):
    """32 layers of 10 to 30 µs, and under TP two all-reduces of 5 µs in each."""
    record = read_record(FIXTURES / "calibrate-server")
    record.conditions["tp"] = Condition(tp, "declared")
    record.factors.engine = replace(
        record.factors.engine,
        layer_overhead_s=Estimate(20e-6, 10e-6, 30e-6),
        allreduce_latency_s=exact(5e-6),
        draws={"layer_overhead_s": [10e-6, 30e-6]},
    )
    assert figures.server_factors(record)["step_overhead_s"] == figures.Shown("per-step overhead", value, "ms", note)


def test_a_search_warns_of_short_trials_only_at_the_rate_that_it_found():
    record = read_record(FIXTURES / "load")
    short, lag = Notice("short_run", "short"), Notice("client_lag", "late", True)
    record.runs = [replace(run, warnings=[short, lag] if run.rate == 24 else [short]) for run in record.runs]
    assert figures.run_warnings(record) == [("", short), ("24 req/s", lag)]
    record.max_rate = MaxRate(rate=12, failing_rate=24, proven=True, limited_by="server")
    assert figures.run_warnings(record) == [("12 req/s", short), ("24 req/s", lag)]


def test_a_factor_that_a_record_lacks_is_switched_off():
    stored = {key: {"value": 1, "low": 1, "high": 1} for key in ("bandwidth_efficiency", "kv_efficiency", "mfu")}
    factors = msgspec.convert(stored, EngineFactors)
    assert {name: getattr(factors, name).value for name in FACTORS} == DEFAULTS
    assert (factors.overlap, factors.routing_skew) == (exact(1), exact(0))


def undetermined(fit):
    return {name for name, shown in figures.series_factors(fit).items() if "not determined" in shown.note}


def fitted_row(tmp_path, tpot_ms):
    header = "gpu,model,concurrency,prompt_tokens,output_tokens,tpot_ms"
    (tmp_path / "t.csv").write_text(f"{header}\nh100,llama-3.1-8b,1,128,128,{tpot_ms}")
    return api.fit(tmp_path / "t.csv", archive=tmp_path).fits[0]


def test_with_no_measured_row_every_factor_is_marked(tmp_path):
    fit = fitted_row(tmp_path, "")
    assert undetermined(fit) == figures.series_factors(fit).keys() - {"plain_mbu", "plain_mfu"}


def test_rows_of_decode_alone_determine_no_cost_of_a_request(tmp_path):
    """16 GB of weights and 131 kB of KV cache per token, at 60% of 3.35 TB/s."""
    rows = [
        f"h100,llama-3.1-8b,bf16,static,{batch},{prompt},16,{(16e9 + 131072 * batch * (prompt + 8)) / 2.01e9:.3f}"
        for batch in (1, 4, 16, 32)
        for prompt in (128, 2048, 8192)
    ]
    header = "gpu,model,weight_dtype,load,concurrency,prompt_tokens,output_tokens,tpot_ms"
    (tmp_path / "t.csv").write_text("\n".join([header, *rows]))
    record = api.fit(tmp_path / "t.csv", archive=tmp_path)
    marked = undetermined(record.fits[0])
    assert marked >= {"request_overhead_s", "prompt_token_overhead_s", "wait_steps"}
    assert "kv_efficiency" not in marked
    assert "not determined by the rows" in record_report(record)


def test_a_bandwidth_that_one_row_moves_far_from_its_prior_is_not_marked(tmp_path):
    """Reading 15 GB in 1 ms takes over four times an H100's bandwidth."""
    assert "bandwidth_efficiency" not in undetermined(fitted_row(tmp_path, 1.0))

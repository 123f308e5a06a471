"""The pages of predict and plan, and claims that come as a range or from a leaderboard."""

import pytest

from roofcal.results.report.decision_page import CostPoint, frontier
from tests.harness.answers import ask, refusal, text
from tests.harness.test_check_mlperf import SERVER
from tests.results.browser import Page, assert_sound, saved_charts

PREDICT = "predict --gpu h100 --model llama-3.1-70b --dtype fp8 --tp 2 --price 2 --concurrency 16"
PLAN = "plan --model llama-3.1-8b --rate 2 --tp 1 --dtype bf16 --no-pools"


def test_the_frontier_keeps_what_nothing_beats_in_both():
    choices = [
        CostPoint("", name, *at) for name, at in {"a": (10, 1), "b": (20, 3), "c": (30, 2), "d": (10, 1.5)}.items()
    ]
    assert [choice.name for choice in frontier(choices)] == ["c", "a"]


def test_the_page_of_a_prediction_has_its_figures_and_three_gpus(cli, tmp_path):
    (row,) = ask(cli, f"{PREDICT} --report {tmp_path}/page.html")["rows"]
    html = (tmp_path / "page.html").read_text()
    assert f"{row['output_tok_s']:,.0f} output tok/s at concurrency 16" in Page(html).text
    cost, throughput, *_ = saved_charts(html)
    assert all(name in cost for name in (">h100-sxm<", ">h200-sxm<", ">b200<", "Frontier", "Winner", "Predicted"))
    assert "Memory-bandwidth-bound" in throughput
    assert "does not end in .html" in refusal(cli, f"{PREDICT} --report {tmp_path}/record.json")


def test_a_bad_report_name_is_refused_before_the_search(cli):
    """A refusal has one line on standard error, so no layout was simulated."""
    assert "does not end in .html" in refusal(cli, f"{PLAN} --report plan.pdf")


@pytest.mark.browser
def test_the_pages_in_a_browser(cli, tmp_path):
    best = ask(cli, f"{PLAN} --report {tmp_path}/plan.html")["plans"][0]
    ask(cli, f"{PREDICT} --report {tmp_path}/predict.html")
    pages = {name: (tmp_path / f"{name}.html").read_text() for name in ("plan", "predict")}
    assert f"Winner: 1 x {best['deployment']['gpu']}" in Page(pages["plan"]).text
    assert_sound(pages, tmp_path)


def test_each_end_of_a_range_gets_a_verdict(cli):
    """15 GB of weights at 3.35 TB/s allow about 220 tok/s."""
    claim = "check --gpu h100 --model llama-3.1-8b --dtype bf16 --concurrency 1 --prompt-tokens 10 --output-tokens 100"
    answer = ask(cli, f"{claim} --tok-s 100..300")
    assert (answer["low_end"]["verdict"], answer["verdict"], answer["claim"]["tok_s"]) == (
        "plausible",
        "impossible",
        300,
    )
    assert "Plausible at the low end: 100 tok/s" in text(cli, f"{claim} --tok-s 100..300")
    assert "low to high" in refusal(cli, f"{claim} --tok-s 300..100")


def test_a_leaderboard_figure_gives_what_its_log_would(cli, tmp_path):
    (tmp_path / "log.txt").write_text(SERVER)
    mine = "check --gpu h100 --tp 8 --prompt-tokens 2000"
    figure = f"{mine} --tok-s 18000 --mlperf-benchmark llama2-70b-99"
    quoted = ask(cli, f"{figure} --mlperf-scenario Server --mlperf-output-tokens 300")
    assert quoted["mlperf"] == ask(cli, f"{mine} --mlperf {tmp_path}/log.txt")["mlperf"]
    assert "--mlperf-scenario" in refusal(cli, figure)

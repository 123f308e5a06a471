import json
import math
import re
from pathlib import Path
from xml.etree import ElementTree

import msgspec
import pytest
from hypothesis import given
from hypothesis import strategies as st
from msgspec.structs import replace

from roofcal.results.compare.verdict import compare
from roofcal.results.health import model_fit
from roofcal.results.report import plot
from roofcal.results.report.charts import load_curves
from roofcal.results.report.headline import headline
from roofcal.results.report.pages import comparison_report, record_report
from roofcal.results.report.plot import Axis, Chart, Point, Series
from roofcal.results.schema.conditions import Condition
from roofcal.results.schema.device import AllReduce, CardSummary, Telemetry
from roofcal.results.schema.findings import Cause, Notice, SettingAdvice, exact
from roofcal.results.schema.record import Record
from roofcal.results.schema.runs import MaxRate
from roofcal.results.store.archive import Stored
from roofcal.results.store.manifest import read_record
from tests.results.browser import Page, assert_sound, saved_charts
from tests.results.made import load_record

FIXTURES = Path(__file__).resolve().parent.parent / "fixtures" / "records" / "v1"
SECTIONS = {
    "calibrate-device": ["gaps", "roofline", "factors"],
    "calibrate-server": ["load", "ladder", "gaps", "roofline", "timeline", "factors"],
    "load": ["load", "timeline"],
    "fit": ["gaps", "factors"],
    "import": ["load"],
}
MARKUP = """"'></title></style></svg><img src=x onerror=alert(1)><script>alert(1)</script>`{{7*7}}\u202e"""
# Fields that hold one of a few fixed words, and so no one's text.
FIXED = {"kind", "status", "source", "stage", "basis", "suite", "op", "pace", "phase", "verdict", "stopped", "clock"}


def healthy():
    record = read_record(FIXTURES / "calibrate-server")
    return replace(record, warnings=[], server=replace(record.server, typical_share=0.95))


def advice(gain, caveat=None):
    change = {"setting": "--max-num-seqs", "current": 16, "proposed": 256, "flags": "--max-num-seqs 256"}
    return SettingAdvice(**change, metric="capacity_req_s", gain=exact(gain), caveat=caveat)


def with_text(record, text):
    """The record with the text added to every string in it."""

    def visit(value, key=""):
        if isinstance(value, dict):
            return {name: visit(item, name) for name, item in value.items()}
        if isinstance(value, list):
            return [visit(item, key) for item in value]
        return value + text if isinstance(value, str) and key not in FIXED and not key.endswith("_basis") else value

    return msgspec.convert(visit(json.loads(msgspec.json.encode(record))), Record)


def compared(old, new, name):
    return comparison_report(compare([Stored(old, FIXTURES / name)], [Stored(new, FIXTURES / name)]), old, new)


@pytest.mark.parametrize("name", SECTIONS)
def test_the_verdict_comes_first_and_each_section_where_there_is_data(name):
    record = read_record(FIXTURES / name)
    page = Page(record_report(record))
    ids = [value for key, value in page.attributes if key == "id" and not re.fullmatch(r"c\d+|warnings", value)]
    assert ids == ["verdict", *SECTIONS[name], "conditions"]
    assert ("Simulated: no figure" in page.text) == record.simulated
    assert not re.search(r"\b(None|nan|inf)\b", page.text)


@pytest.mark.parametrize("name", SECTIONS)
def test_text_stays_text_and_nothing_is_fetched(name):
    record = with_text(read_record(FIXTURES / name), MARKUP)
    record.conditions[MARKUP + ".key"] = Condition(MARKUP, "declared", MARKUP)
    record.warnings.append(Notice("code", MARKUP))
    for html in (record_report(record), compared(read_record(FIXTURES / name), record, name)):
        page = Page(html)
        assert not page.tags & {"script", "img", "link", "iframe"}
        assert not [key for key, _ in page.attributes if key == "src" or key.startswith("on")]
        assert all(url.startswith("data:image/svg+xml;base64,") for key, url in page.attributes if key == "href")
        assert "<script>alert(1)</script>" in page.text
        assert not re.search(r"\u202e|url\((?!#)|@import", html)


def test_a_huge_record_stays_under_two_megabytes():
    record, device = (
        with_text(read_record(FIXTURES / f"calibrate-{name}"), "<" * 2000) for name in ("server", "device")
    )
    record.device = replace(device.device, cases=device.device.cases * 100)
    record.runs, record.gaps = record.runs * 64, record.gaps * 50
    record.fits = with_text(read_record(FIXTURES / "fit"), "<" * 2000).fits * 500
    record.warnings = [Notice(f"w{number}", "<" * 2000) for number in range(500)]
    record.conditions |= {f"server.{number}": Condition("<" * 2000, "detected", "<" * 2000) for number in range(500)}
    assert len(record_report(record).encode()) < 2_000_000


def test_the_fit_of_the_model_follows_the_gaps_and_leaves_the_banner_alone():
    record = healthy()
    calm = replace(record.gaps[0], gap=0.05, flagged=False, conclusive=False)
    noisy = replace(calm, gap=-0.5, flagged=True)
    cases = [
        ([calm], "good", "The roofline model explains this system"),
        ([calm, noisy], "warn", "1 of 2 predictions misses by over 20%"),
        ([noisy, replace(noisy, conclusive=True)], "bad", "2 of 2 predictions miss by over 20%"),
    ]
    for gaps, tone, title in cases:
        found = model_fit(replace(record, gaps=gaps))
        assert (found.tone, found.title, headline(replace(record, gaps=gaps)).tone) == (tone, title, "good")


def test_the_banner_judges_the_server():
    record = healthy()
    slower = replace(record.gaps[1], gap=0.4, flagged=True, conclusive=True, causes=[Cause("throttling", "Hot.")])
    cases = [
        ({}, "good", "This server is healthy"),
        ({"advice": [advice(3)]}, "bad", "Unhealthy: a setting holds this server to 25% of its capacity"),
        ({"advice": [advice(0.6)]}, "warn", "Needs attention: a setting holds this server to 62% of its capacity"),
        ({"advice": [advice(0.1), advice(3, "accuracy")]}, "good", "This server is healthy"),
        ({"server": replace(record.server, typical_share=0.25)}, "bad", "Unhealthy: this server runs at 25% of a"),
        ({"server": replace(record.server, typical_share=None)}, "plain", "No fault was found"),
        ({"warnings": [Notice("batch_cap", "m")]}, "warn", "Needs attention: the batch limit"),
        ({"warnings": [Notice("not_separable", "m")]}, "good", "This server is healthy"),
        ({"warnings": [Notice("front_end", "m")], "gaps": [slower]}, "bad", "Unhealthy: the GPU throttled"),
        ({"valid": False, "warnings": [Notice("c", "m", True)]}, "bad", "Invalid: do not quote these figures"),
        ({"status": "interrupted"}, "warn", "Interrupted"),
    ]
    for change, tone, title in cases:
        found = headline(replace(record, **change))
        assert (found.tone, found.title[: len(title)]) == (tone, title)
    # $2.50 an hour buys 992 x 3,600 tokens.
    delivery = "delivers 992 output tok/s with 256 input / 24 output tokens, for $0.700 per M output tokens."
    assert headline(record).detail.endswith(f"As configured, the server {delivery}")
    advised = headline(replace(record, runs=[], advice=[advice(3)])).detail
    assert "4.0x the capacity. As configured, the server is predicted to deliver up to" in advised


def test_what_to_change_comes_before_the_fit():
    text = Page(record_report(replace(healthy(), advice=[advice(3)], advice_notes=["Eager mode is on."]))).text
    parts = ("What to change", "+300%", "Now: 16", "Eager mode is on.", "Does the model fit?")
    assert [text.index(part) for part in parts] == sorted(text.index(part) for part in parts)


def test_the_charts_show_the_percentile_that_the_objective_names():
    record = read_record(FIXTURES / "load")
    for run, value_ms in zip(record.runs, (11.0, 22.0, 33.0), strict=True):
        bound = replace(run.slo.bounds[0], statistic="p95", value_ms=value_ms, limit_ms=25)
        run.slo = replace(run.slo, bounds=[replace(bound, metric="ttft"), replace(bound, metric="itl")])
    found = {
        chart.title: {one.name: [p.y for p in one.points] for one in chart.series} for chart in load_curves(record)
    }
    for title in ("Time to first token", "Time between tokens"):
        assert (found[title]["p95"], found[title]["SLO: p95 within 25 ms"]) == ([11, 22, 33], [25])
        assert "p99" not in found[title]
    assert "p99" in found["Time per output token"]


def test_each_chart_saves_as_an_svg_that_stands_alone():
    html = record_report(with_text(read_record(FIXTURES / "calibrate-server"), MARKUP))
    assert len(saved_charts(html)) == html.count("<figure>") > 5
    for svg in saved_charts(html):
        assert not re.search(r"var\(|currentColor|<style|<script", svg)
        assert "SIMULATED: llama-3.1-8b" in "".join(ElementTree.fromstring(svg).itertext())
    assert any("Predicted mean" in svg for svg in saved_charts(html))


def test_a_sweep_is_judged_by_its_best_valid_run_within_the_objective():
    record = read_record(FIXTURES / "load")

    def title(*states):
        pairs = zip(record.runs, states, strict=True)
        runs = [replace(run, valid=valid, slo=replace(run.slo, met=met)) for run, (valid, met) in pairs]
        return headline(replace(record, runs=runs, warnings=[])).title

    assert title((True, True), (True, True), (True, False)) == "Meets the SLO at 12 req/s"
    assert title((True, True), (False, True), (True, False)) == "Meets the SLO at 4 req/s"
    assert title((True, False), (True, False), (False, True)) == "No load met the SLO"


def test_a_gpu_adds_its_clocks_and_its_cards():
    record = read_record(FIXTURES / "calibrate-device")
    hot = Telemetry(polls=1, sm_clock_hz=1.4e9, power_w=700)
    record.device.cases = [replace(case, telemetry=hot) for case in record.device.cases]
    record.device.cards = [CardSummary(card=3, read_bytes_per_s=2.345e12, sustained_flops_per_s=None, slow=True)]
    record.device.all_reduce = AllReduce(ranks=8, latency_s=exact(12e-6), bytes_per_s=exact(1), bus_bytes_per_s=4e11)
    text = Page(record_report(record)).text
    assert all(part in text for part in ("Clocks", "Power, W", "2,345", "8 ranks: 12.0 µs, and 400 GB/s"))


def test_points_lie_on_their_ticks():
    points = [Point(1, 0), Point(10, 50), Point(100, 100)]
    drawing = plot.draw(Chart("", Axis("", log=True), Axis(""), [Series("", "dots", "blue", points)]))
    across, down = ({text: at for at, text in ticks} for ticks in (drawing.x_ticks, drawing.y_ticks))
    first, middle, last = drawing.series[0].points
    assert [(p.x, p.y) for p in (first, last)] == [(across["1"], down["0"]), (across["100"], down["100"])]
    assert (middle.x, middle.y) == pytest.approx(((first.x + last.x) / 2, (first.y + last.y) / 2), abs=0.1)


@given(st.lists(st.tuples(st.floats(), st.floats())), st.sampled_from([True, False, None]))
def test_any_figures_are_drawn_inside_the_frame_or_left_out(pairs, log):
    drawing = plot.draw(
        Chart("", Axis("", log), Axis("", log), [Series("", "dots", "blue", [Point(*p) for p in pairs])])
    )
    if drawing is None:
        assert not any(1e-9 < x < 1e9 and 1e-9 < y < 1e9 for x, y in pairs)
    for point in drawing.series[0].points if drawing else ():
        assert math.isfinite(point.x + point.y)
        assert plot.LEFT <= point.x <= plot.WIDTH - plot.RIGHT
        assert plot.TOP <= point.y <= plot.HEIGHT - plot.BOTTOM


@pytest.mark.browser
def test_every_report_in_a_browser_on_a_phone_and_a_desktop(tmp_path):
    pages = {}
    for name in (*SECTIONS, "comparison"):
        record = read_record(FIXTURES / name.replace("comparison", "load"))
        record.conditions["model"] = Condition(MARKUP, "detected")
        pages[name] = compared(record, record, "load") if name == "comparison" else record_report(record)
    crowded = replace(healthy(), advice=[advice(30), advice(0.2, "assumption")])
    crowded.runs = [replace(run, output_tok_s=1e6 * run.output_tok_s) for run in crowded.runs * 5]
    assert_sound(pages | {"crowded": record_report(crowded)}, tmp_path)


def test_the_verdict_on_a_search_is_its_answer_and_not_its_fastest_trial(tmp_path):
    record = load_record(tmp_path, slo="ttft.p50=1s").record
    (run,) = record.runs
    runs = [replace(run, rate=20.0, output_tok_s=60.0), run]
    for rate, title in ((10.0, "Meets the SLO at 10 "), (None, "No load met")):
        found = MaxRate(rate=rate, failing_rate=20.0 if rate else 10.0, proven=True, limited_by="server")
        assert headline(replace(record, runs=runs, max_rate=found)).title.startswith(title)

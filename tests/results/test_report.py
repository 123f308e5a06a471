import json
import math
import os
import re
import shutil
import subprocess
from html.parser import HTMLParser
from pathlib import Path

import msgspec
import pytest
from hypothesis import given
from hypothesis import strategies as st
from msgspec.structs import replace

from roofcal.results.compare.verdict import compare
from roofcal.results.report import plot
from roofcal.results.report.headline import headline
from roofcal.results.report.pages import comparison_report, record_report
from roofcal.results.report.plot import Axis, Chart, Point, Series
from roofcal.results.schema.conditions import Condition
from roofcal.results.schema.device import AllReduce, CardSummary, Telemetry
from roofcal.results.schema.findings import Notice, exact
from roofcal.results.schema.record import Record
from roofcal.results.schema.runs import MaxRate
from roofcal.results.store.archive import Stored
from roofcal.results.store.manifest import read_record
from tests.results.made import load_record

FIXTURES = Path(__file__).resolve().parent.parent / "fixtures" / "records" / "v1"
SECTIONS = {
    "calibrate-device": ["roofline", "gaps", "factors"],
    "calibrate-server": ["roofline", "ladder", "gaps", "load", "timeline", "factors"],
    "load": ["load", "timeline"],
    "fit": ["gaps", "factors"],
    "import": ["load"],
}
MARKUP = """"'></title></style></svg><img src=x onerror=alert(1)><script>alert(1)</script>`{{7*7}}\u202e"""
# Fields that hold one of a few fixed words, and so no one's text.
FIXED = {"kind", "status", "source", "stage", "basis", "suite", "op", "pace", "phase", "verdict", "stopped", "clock"}


class Page(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.tags, self.attributes, self.text = set(), [], ""
        self.feed(html)

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.attributes += attributes

    def handle_data(self, data):
        self.text += data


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
        assert not page.tags & {"script", "img", "link", "a", "iframe"}
        assert not [key for key, _ in page.attributes if key in ("src", "href") or key.startswith("on")]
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


def test_the_verdict_follows_the_findings():
    record = replace(read_record(FIXTURES / "calibrate-server"), valid=True, warnings=[])
    calm = replace(record.gaps[0], gap=0.05, flagged=False, conclusive=False)
    noisy = replace(calm, gap=-0.5, flagged=True)
    cases = [
        ({"gaps": [calm]}, "good", "The roofline model explains this system"),
        ({"gaps": [calm, noisy]}, "warn", "1 of 2 predictions misses by over 20%"),
        ({"gaps": [noisy, replace(noisy, conclusive=True)]}, "bad", "2 of 2 predictions miss by over 20%"),
        ({"valid": False, "warnings": [Notice("c", "m", True)]}, "bad", "Invalid: do not quote these figures"),
        ({"status": "interrupted"}, "warn", "Interrupted"),
    ]
    for change, tone, title in cases:
        found = headline(replace(record, **change))
        assert (found.tone, found.title) == (tone, title)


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


# The report has no script of its own, so a page around it does the measuring.
PROBE = """<script>onload = () => {
const measure = ({contentDocument: page, contentWindow: view}) => ({
  overflow: page.documentElement.scrollWidth - page.documentElement.clientWidth,
  fetched: view.performance.getEntriesByType('resource').length,
  active: page.querySelectorAll('script, img').length,
  styled: view.getComputedStyle(page.getElementById('verdict')).borderLeftWidth,
  verdict_on_first_screen: page.getElementById('verdict').getBoundingClientRect().top < 600,
  outside: [...page.querySelectorAll('figure > svg text, figure > svg circle')].filter(mark => {
    const a = mark.getBoundingClientRect(), b = mark.closest('figure').getBoundingClientRect();
    return a.left < b.left || a.right > b.right || a.top < b.top || a.bottom > b.bottom;
  }).length,
});
const frames = [...document.querySelectorAll('iframe')];
document.documentElement.textContent = JSON.stringify(Object.fromEntries(frames.map(f => [f.name, measure(f)])));
}</script>"""


@pytest.mark.browser
def test_every_report_in_a_browser_on_a_phone_and_a_desktop(tmp_path):
    browser = next(filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))), None)
    if browser is None:
        pytest.skip("needs Chromium on PATH")
    frames = {}
    for name in (*SECTIONS, "comparison"):
        record = read_record(FIXTURES / name.replace("comparison", "load"))
        record.conditions["model"] = Condition(MARKUP, "detected")
        html = compared(record, record, "load") if name == "comparison" else record_report(record)
        (tmp_path / f"{name}.html").write_text(html)
        frames |= {f"{name}-{width}": f'src="{name}.html" width="{width}" height="900"' for width in (400, 1280)}
    probe = tmp_path / "probe.html"
    probe.write_text(PROBE + "".join(f'<iframe name="{name}" {rest}></iframe>' for name, rest in frames.items()))
    flags = "headless disable-gpu disable-quic no-first-run disable-background-networking disable-component-update"
    flags += " disable-sync allow-file-access-from-files dump-dom" + " no-sandbox" * (os.geteuid() == 0)
    command = [browser, *(f"--{flag}" for flag in flags.split()), f"--user-data-dir={tmp_path / 'profile'}"]
    shown = subprocess.run([*command, probe.as_uri()], capture_output=True, text=True, timeout=120)
    sound = {"overflow": 0, "fetched": 0, "active": 0, "styled": "5px", "verdict_on_first_screen": True, "outside": 0}
    assert json.loads(Page(shown.stdout).text) == dict.fromkeys(frames, sound)


def test_the_verdict_on_a_search_is_its_answer_and_not_its_fastest_trial(tmp_path):
    record = load_record(tmp_path, slo="ttft.p50=1s").record
    (run,) = record.runs
    runs = [replace(run, rate=20.0, output_tok_s=60.0), run]
    for rate, title in ((10.0, "Meets the SLO at 10 "), (None, "No load met")):
        found = MaxRate(rate=rate, failing_rate=20.0 if rate else 10.0, proven=True, limited_by="server")
        assert headline(replace(record, runs=runs, max_rate=found)).title.startswith(title)

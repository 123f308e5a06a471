"""Reading an engine's counters: from a page, from saved files, and from Prometheus's replies."""

import gzip
import json
import os

import pytest
from hypothesis import given
from hypothesis import strategies as st

from roofcal.calibration.watch.windows import Tracker, header, read_windows, row
from roofcal.loadgen.server.counters import engine_in, parse_page, reading
from roofcal.loadgen.server.saved_scrapes import SavedScrapes
from roofcal.results.errors import InputError

NOON_S = 1_772_366_400  # 2026-03-01T12:00:00Z


def read(page):
    samples = parse_page(page)
    return reading(engine_in(samples), samples)


def page(tokens, stamp=""):
    running = 'vllm:num_requests_running{a="} 1"} 2'
    return f"# TYPE x counter\n{running}{stamp}\nvllm:generation_tokens_total {tokens}{stamp}\n"


def times_and_tokens(path):
    return [(scrape.at_s - NOON_S, scrape.samples[1].value) for scrape in SavedScrapes(path)]


def test_sglang_counts_each_scheduler_once_and_picks_series_by_label():
    found = read(
        "".join(
            f'sglang:num_running_reqs{{dp_rank="{dp}",tp_rank="{tp}",priority=""}} 3\n'
            f'sglang:num_running_reqs{{dp_rank="{dp}",tp_rank="{tp}",priority="1"}} 2\n'
            f'sglang:cuda_graph_passes_total{{dp_rank="{dp}",tp_rank="{tp}",mode="decode_none"}} 10\n'
            f'sglang:cuda_graph_passes_total{{dp_rank="{dp}",tp_rank="{tp}",mode="decode_cuda_graph"}} 100\n'
            f'sglang:cuda_graph_passes_total{{dp_rank="{dp}",tp_rank="{tp}",mode="prefill_none"}} 1000\n'
            for dp in (0, 1)
            for tp in (0, 1)
        )
    )
    assert found == {"running": 6, "ranks": 2, "steps": 220}


def test_a_histogram_gives_the_spread_of_prompts():
    buckets = {"100.0": 0, "400.0": 3, "1600.0": 4, "+Inf": 4}  # three of about 200, and one of about 800
    found = read(
        page(0) + "".join(f'vllm:request_prompt_tokens_bucket{{le="{le}"}} {n}\n' for le, n in buckets.items())
    )
    assert (found["length_count"], found["length_sum"], found["length_squares"]) == (4, 1400, 760_000)


@given(st.lists(st.sampled_from(["vllm:num_requests_running", "{", "}", '"', " ", "a=", "1e400", "-1", "2", "\n"])))
def test_no_text_breaks_the_parser(pieces):
    assert all(0 <= sample.value < 1e18 for sample in parse_page("".join(pieces)))


def context_of(*readings):
    base = {"ranks": 1, "steps": 0, "output_tokens": 0, "finished": 0, "finished_prompt_tokens": 0}
    tracker = Tracker(0, kv_tokens=10_000)
    windows = [tracker.add(4 * number, base | one) for number, one in enumerate(readings)]
    return windows[-1].context_s / windows[-1].running_s, windows[-1].context_doubt_s


def test_a_shared_prefix_counts_for_each_request_though_the_gauge_counts_it_once():
    both = {"running": 2, "prompts": 2, "prompt_tokens": 2000, "cached_tokens": 900, "kv_usage": 0.11}
    assert context_of(both, both) == (1000, 0)


def test_aborted_requests_do_not_count_as_context():
    aborted = {"running": 0, "prompts": 5, "prompt_tokens": 50_000}
    then = {"running": 1, "prompts": 6, "prompt_tokens": 50_700, "kv_usage": 0.07}
    assert context_of(aborted, then, then) == (700, 0)
    assert context_of(then, then)[0] == pytest.approx(700)  # never seen idle, so the gauge tells


@given(st.lists(st.integers(0, 10**6), min_size=2, max_size=30))
def test_windows_hold_all_growth_but_that_across_a_reset_and_read_back_the_same(counts):
    tracker = Tracker(0, 1)
    found = [tracker.add(n * 1.1, {"ranks": 1, "running": 1, "prompt_tokens": count}) for n, count in enumerate(counts)]
    found = [window for window in (*found, tracker.close()) if window]
    rises = [after - before for before, after in zip(counts, counts[1:], strict=False)]  # noqa: RUF007
    assert sum(window.prompt_tokens for window in found) == sum(rise for rise in rises if rise > 0)
    assert tracker.restarts == sum(rise < 0 for rise in rises)
    assert list(read_windows([header(), *map(row, found)])) == found


@pytest.mark.parametrize(
    "text",
    [
        f"{NOON_S}\n{page(5)}{NOON_S + 1.5}\n{page(9)}",
        f"# scraped at 2026-03-01T12:00:00Z\n{page(5)}\n\n=== 2026-03-01 13:00:01,5+01:00 ===\n{page(9)}",
        page(9, f" {NOON_S * 1000 + 1500}") + page(5, f" {NOON_S * 1000}"),
        page(5, f" {NOON_S}") + page(9, f" {NOON_S + 1.5}") + "# EOF\n",
    ],
    ids=["unix-lines", "dated-lines", "millisecond-stamps", "openmetrics"],
)
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_pages_in_one_file(tmp_path, text, encoding):
    (tmp_path / "log").write_text(text, encoding, newline="\r\n")
    assert times_and_tokens(tmp_path / "log") == [(0, 5), (1.5, 9)]


def test_a_folder_takes_times_from_names_and_says_what_it_assumed_or_left_out(tmp_path):
    (tmp_path / "m-20260301-120002.txt").write_text(page(7))
    (tmp_path / f"{NOON_S}.prom.gz").write_bytes(gzip.compress(page(5).encode()))
    (tmp_path / "last").write_text(page(9))
    os.utime(tmp_path / "last", (NOON_S + 4, NOON_S + 4))
    (tmp_path / "notes.md").write_text("the server was busy")
    saved = SavedScrapes(tmp_path)
    assert [(scrape.at_s - NOON_S, scrape.samples[1].value) for scrape in saved] == [(0, 5), (2, 7), (4, 9)]
    assert (saved.timed_by_file, saved.skipped) == (1, ["notes.md"])


def test_pages_with_no_times_are_refused(tmp_path):
    (tmp_path / "log").write_text(page(5) + page(9))
    with pytest.raises(InputError, match="not their times"):
        times_and_tokens(tmp_path / "log")


def test_a_saved_reply_of_prometheus(tmp_path):
    result = [
        {"metric": {"__name__": name, "instance": "a:1"}, "values": [[NOON_S, "5"], [NOON_S + 15, "9"]]}
        for name in ("vllm:num_requests_running", "vllm:generation_tokens_total", "up")
    ]
    (tmp_path / "reply.json").write_text(json.dumps({"status": "success", "data": {"result": result}}))
    assert times_and_tokens(tmp_path / "reply.json") == [(0, 5), (15, 9)]


def test_each_instance_in_a_file_has_its_own_page(tmp_path):
    lines = [f'vllm:num_requests_running{{instance="{name}"}} 1 {NOON_S}' for name in "ab"]
    (tmp_path / "log").write_text("\n".join(lines))
    assert [(one.source, one.page) for one in SavedScrapes(tmp_path / "log")] == [("a", lines[0]), ("b", lines[1])]


def test_a_window_does_not_end_during_a_prefill():
    tracker = Tracker(0, 1)
    counts = [(5, 3), (5, 3), (6, 3), (6, 4), (6, 4), (7, 5)]  # two prompts were aborted earlier
    readings = [{"ranks": 1, "running": 1, "prompts": begun, "prefilled": ended} for begun, ended in counts]
    assert [window.end_s for n, one in enumerate(readings) if (window := tracker.add(2 * n, one))] == [6, 10]

import numpy as np
import pytest

import roofcal
from roofcal.results.compare.trend import level_starts
from tests.results.made import load_record, steady
from tests.schemas import checked


@pytest.fixture
def history(tmp_path, monkeypatch):
    monkeypatch.setattr("roofcal.results.report.pages.record_report", lambda _: "")

    def make(slowdowns):
        return [
            load_record(tmp_path / "records", steady(slow, noise), {"engine_version": f"<v{slow}>", "host.load": noise})
            for noise, slow in enumerate(slowdowns)
        ]

    return make


@pytest.mark.parametrize("half", [2, 5])
def test_a_step_is_marked_with_the_condition_that_changed(cli, tmp_path, history, half):
    ids = [stored.record.id for stored in history([1] * half + [1.5] * half)]
    found = checked("results-trend", cli("results", "trend", "--metric", "ttft.p95", "--json", "--out", "trend.html"))
    assert [point["record"] for point in found["points"]] == ids
    (change,) = found["changes"]
    assert (change["record"], change["metric"], change["worse"]) == (ids[half], "ttft_p95_ms", True)
    assert change["ratio"] == pytest.approx(1.5, rel=0.01)
    assert [(d["key"], d["candidate"]) for d in change["conditions"]] == [("engine_version", "<v1.5>")]
    page = (tmp_path / "trend.html").read_text()
    assert (page.count("<circle"), page.count('class="mark"'), "<v1" in page) == (2 * half, 1, False)
    assert "engine_version <v1> -> <v1.5>" in cli("results", "trend").stdout


def test_benchmarks_that_take_turns_are_separate_series(tmp_path):
    for noise, (model, slow) in enumerate([("small", 1), ("large", 3)] * 2):
        load_record(tmp_path, steady(slow, noise), {"model": model})
    found = roofcal.trend(archive=tmp_path, metric="tpot.mean")
    assert (len(found.lines()), found.changes, len(found.to_frame())) == (2, [], 4)
    with pytest.raises(roofcal.InputError, match="none of the 4 records has Goodput"):
        roofcal.trend(archive=tmp_path, metric="goodput")


def test_levels_are_found_in_noise_and_noise_alone_has_none():
    histories = np.random.default_rng(0).normal(0, 0.06, (100, 30))
    assert sum(bool(level_starts(logs)) for logs in histories) <= 5
    doubled = np.log(2) * np.isin(np.arange(30), [7, *range(20, 30)])  # one bad night, and then for good
    assert sum(level_starts(logs + doubled) == [7, 8, 20] for logs in histories) >= 90

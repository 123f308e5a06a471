import json
import tomllib
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

import roofcal
from roofcal.harness.flags.config import config_text, with_config
from roofcal.harness.flags.measure import LoadOptions
from roofcal.results.errors import InputError
from roofcal.results.store.manifest import encode
from tests.fake_server import fake_server
from tests.results.made import load_record

STORED = Path(__file__).parents[1] / "fixtures/records/v1"


@pytest.fixture
def parsed(tmp_path):
    def parse(text, encoding="utf-8", **flags):
        file = tmp_path / "bench" / "chat.toml"
        file.parent.mkdir(exist_ok=True)
        file.write_text(text, encoding=encoding)
        return LoadOptions.parse(**with_config(LoadOptions, flags | {"config": file}))

    return parse


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_keys_are_flags_and_flags_override_them(parsed, encoding):
    options = parsed(
        'rate = [4, 8.5]\r\nprompt-tokens = "2k"\nmax_num_seqs = 1_024\nengine_version = 0.10\nduration = "1m"\n'
        'gate = true\nallow-eos = true\nno-stop-early = true\nslo.ttft.p99 = "500ms"\nheader = {X-Team = "a"}\n'
        "[extra-body]\ntemperature = 0.5\n",
        encoding,
        duration="5",
        allow_eos=False,
    )
    assert (options.rate, options.max_batch, options.engine_version) == ((4, 8.5), 1024, "0.10")
    assert (options.duration, options.gate, options.allow_eos, options.stop_early) == (5, True, False, False)
    assert [str(bound) for bound in options.slo] == ["ttft.p99=500ms"]
    assert (options.headers, options.extra_body) == (("X-Team: a",), {"temperature": 0.5})


def test_paths_are_relative_to_the_file_and_names_stay_names(parsed, tmp_path):
    options = parsed('trace = "day.csv"\narchive = "/runs"\ngpu = "mine.json"\nmodel = "org/name"\nlabel = "chat.toml"')
    assert (options.trace, options.archive) == (tmp_path / "bench/day.csv", Path("/runs"))
    assert (options.gpu, options.model, options.label) == (str(tmp_path / "bench/mine.json"), "org/name", "chat.toml")


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("durations = 5", "unknown key 'durations'. Did you mean duration"),
        ("[load]\nrate = 5", r"no \[section\]"),
        ("max-batch = 4\nmax_num_seqs = 8", "are the same flag"),
        ("rate = 4\nrate = 8\n", "not valid TOML.*line 2"),
        ("duration = 60s", "not valid TOML.*line 1"),
        ("duration = -1", "--duration"),
        ("label = true", "takes a value"),
        ('config = "other.toml"', "unknown key"),
        ("# nothing yet", "sets no flag"),
    ],
)
def test_a_bad_file_is_named_with_the_cause(parsed, text, cause):
    with pytest.raises(InputError, match=f"chat.toml.*({cause})"):
        parsed(text)


@given(st.text(st.characters(codec="utf-8")))
def test_any_text_survives_being_written(text):
    written = config_text(LoadOptions, {"served_model": text}, Path(), "REDACTED")
    assert str(tomllib.loads(written)["served-model"]) == text


def test_the_command_line_and_the_api_read_the_same_file(cli, tmp_path):
    file = tmp_path / "ask.toml"
    file.write_text('gpu = "h100"\nmodel = "llama-3.1-8b"\nconcurrency = [1, 8]\njson = true')
    rows = json.loads(cli("predict", "--config", file, "--concurrency", 4).stdout)["rows"]
    assert [row["concurrency"] for row in rows] == [4]
    with pytest.warns(UserWarning, match="json = true"):
        assert [row.concurrency for row in roofcal.predict(config=file).rows] == [1, 8]


def test_a_file_can_hold_arguments_and_strict(cli, tmp_path):
    load_record(tmp_path / "records")
    load_record(tmp_path / "records", conditions={"model": "another"})
    (tmp_path / "compare.toml").write_text('baseline = "latest~1"\nstrict = true')
    assert cli("results", "compare", "--config", "compare.toml").returncode == 2
    assert cli("results", "compare", "--config", "compare.toml", "--no-strict").returncode == 0
    assert "BASELINE is missing" in cli("results", "compare").stderr


def test_a_labelled_run_is_gated_listed_and_writes_its_config(cli, tmp_path):
    with fake_server() as server:
        flags = ["--url", server.url, "--rate", 200, "--requests", 4, "--output-tokens", 3, "--header", "X-Key: hush"]
        missed = cli("load", *flags, "--slo", "e2e.p99=0.001ms", "--gate", "--label", "v1")
        assert missed.returncode == 3
        assert "over its limit of 0.001 ms" in missed.stderr
        assert cli("results", "export", "v1", "--out", "ci/bench.toml").returncode == 0
        text = (tmp_path / "ci/bench.toml").read_text()
        assert "hush" not in text
        assert tomllib.loads(text).items() >= {"rate": 200, "requests": 4, "gate": True}.items()
        with pytest.raises(roofcal.GateError, match=r"e2e\.p99") as failed:
            roofcal.load(config=tmp_path / "ci/bench.toml", label="v2", archive=tmp_path / "records")
        assert (failed.value.result.label, failed.value.result.runs[0].requests.ok) == ("v2", 4)
        assert cli("load", "--config", "ci/bench.toml", "--no-gate").returncode == 0
    listed = json.loads(cli("results", "list", "--json", "--label", "v*").stdout)["records"]
    assert [(entry["label"], entry["load"], entry["slo_met"]) for entry in listed] == [
        ("v1", "200 req/s", False),
        ("v2", "200 req/s", False),
    ]


def test_the_latest_calibration_is_not_the_latest_record(tmp_path):
    made = load_record(tmp_path)
    made.record.created = "2999-01-01T00:00:00.000000Z"
    (made.folder / "record.json").write_bytes(encode(made.record))
    with pytest.raises(InputError, match="no records with engine or kernel factors"):
        roofcal.predict(calibration="latest", archive=tmp_path)
    (tmp_path / "calibration").symlink_to(STORED / "calibrate-server")
    assert roofcal.read_record("latest", archive=tmp_path).kind == "load"
    by_path = roofcal.predict(calibration=STORED / "calibrate-server", concurrency=4)
    assert roofcal.predict(calibration="latest", archive=tmp_path, concurrency=4).rows == by_path.rows

import json
import shlex
import shutil
import socket
from pathlib import Path

import pytest

from roofcal.results.schema.conditions import detected
from roofcal.results.store.manifest import encode, read_record
from roofcal.results.store.samples import read_samples
from tests.fake_server import fake_server
from tests.schemas import checked

FIXTURES = Path(__file__).resolve().parent.parent / "fixtures" / "records" / "v1"


@pytest.fixture
def edited(tmp_path):
    def copy(name, **options):
        folder = shutil.copytree(FIXTURES / name, tmp_path / "theirs", dirs_exist_ok=True)
        record = read_record(folder)
        record.options |= options
        record.conditions["host.cpu"] = detected("Another CPU")
        record.conditions["host.name"] = detected(socket.gethostname())  # which anyone can write
        (folder / "record.json").write_bytes(encode(record))
        return folder

    return copy


def test_a_trace_is_replayed_from_the_record_alone(cli, tmp_path, served_url):
    trace = tmp_path / "trace.csv"
    trace.write_text("timestamp,prompt_tokens,output_tokens\n0,30,4\n0.1,50,5\n0.25,70,6\n")
    first = checked("load", cli("load", "--url", served_url, "--trace", trace, "--json"))
    trace.unlink()
    again = checked("rerun", cli("rerun", "latest", "--json"))
    assert again["record"] != first["record"]
    assert again["machine"] == []
    assert again["comparison"]["verdict"] != "not comparable"
    rows = read_samples(tmp_path / again["record"], first["runs"][0]["setup"]["name"]).requests
    assert rows[["prompt_tokens", "output_tokens"]].tolist() == [(30, 4), (50, 5), (70, 6)]
    assert rows["scheduled_s"].tolist() == pytest.approx([0, 0.1, 0.25])


def test_a_fit_is_repeated_and_the_other_machine_is_named(cli, edited):
    done = cli("rerun", edited("fit"), "--json")
    output = checked("rerun", done)
    assert "host.cpu was Another CPU" in done.stderr
    assert "host.cpu" in [difference["key"] for difference in output["machine"]]
    ratios = [figure["ratio"] for figure in output["comparison"]["figures"]]
    assert ratios == pytest.approx([1, 1], rel=0.2)


def test_a_launch_command_is_shown_and_runs_only_when_asked_for(cli, edited, tmp_path):
    command = shlex.join(["touch", str(tmp_path / "ran")])
    folder = edited("calibrate-server", launch=command)
    done = cli("rerun", folder)
    assert (done.returncode, (tmp_path / "ran").exists()) == (2, False)
    assert command in done.stderr
    assert "--launch" in done.stderr


@pytest.mark.parametrize(
    ("name", "options", "flags", "message"),
    [
        ("import", {}, [], "roofcal load --url URL --rate 24 --prompt-tokens 256 --output-tokens 24"),
        ("load", {}, ["--launch"], "holds no launch command"),
        ("calibrate-server", {"launch": "serve --api-key REDACTED"}, ["--launch"], "held a secret"),
        ("calibrate-device", {}, ["--url", "unused"], "used no server"),
    ],
)
def test_refusals(cli, edited, name, options, flags, message):
    done = cli("rerun", edited(name, **options), *flags)
    assert done.returncode == 2
    assert message in done.stderr


def test_another_machines_record_does_not_pick_a_remote_host(cli, edited, monkeypatch):
    monkeypatch.setattr("roofcal.harness.archive.rerun._repeat", lambda *_: pytest.fail("it would have connected"))
    done = cli("rerun", edited("load", url="http://theirs.invalid:8000"))
    assert done.returncode == 2
    assert "--url" in done.stderr


def test_a_key_goes_only_where_the_user_has_sent_it_before(cli, edited, monkeypatch, tmp_path):
    monkeypatch.setenv("ROOFCAL_API_KEY", "the-key-1234")
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "state"))
    with fake_server() as fake:
        refused = cli("rerun", edited("load", url=fake.url))
        assert (refused.returncode, "your key" in refused.stderr, fake.seen) == (2, True, [])
        assert cli("load", "--url", fake.url, "--concurrency", "1", "--requests", "2").returncode == 0
        assert cli("rerun", "latest").returncode == 0
        monkeypatch.setenv("OTHER_KEY", "another-key")
        assert cli("rerun", "latest", "--api-key-env", "OTHER_KEY").returncode == 2


def test_a_withheld_field_of_the_body_is_in_no_file_and_is_asked_for(cli, tmp_path):
    with fake_server() as fake:
        body = '{"clientSecret": "swordfish", "tenant": "swordfish", "top_k": 5}'
        cli("load", "--url", fake.url, "--concurrency", "1", "--requests", "2", "--extra-body", body)
        assert [b"swordfish" in path.read_bytes() for path in tmp_path.glob("records/*/re*")] == [False, False]
        assert "--extra-body: clientSecret, tenant." in cli("rerun", "latest").stderr
        assert cli("rerun", "latest", "--extra-body", '{"clientSecret": "a", "tenant": "b"}').returncode == 0
    assert fake.seen[-1].body.items() >= {"clientSecret": "a", "tenant": "b", "top_k": 5}.items()


@pytest.mark.slow
def test_a_device_calibration_is_repeated(cli, edited):
    comparison = json.loads(cli("rerun", edited("calibrate-device"), "--json").stdout)["comparison"]
    assert {"decode steps", "prefills", "weight streaming"} <= {figure["case"] for figure in comparison["figures"]}


def test_a_gate_fails_a_rerun_against_a_server_that_has_slowed(cli):
    delay_s = [0.0]
    with fake_server(lambda request: request.complete(delay_s[0])) as fake:
        flags = ["--concurrency", "8", "--requests", "24", "--prompt-tokens", "20", "--output-tokens", "1"]
        assert cli("load", "--url", fake.url, *flags).returncode == 0
        delay_s[0] = 0.4
        done = cli("rerun", "latest", "--gate", "ttft.p50=10%", "--json")
    status = checked("rerun", done)["comparison"]["gate"]["status"]
    assert (status, done.returncode) in [("failed", 3), ("not comparable", 2)]  # a busy host makes a run invalid

"""`roofcal load` against servers that freeze, buffer or die."""

import asyncio
import json

import pytest

from roofcal.harness.flags.measure import LoadOptions
from roofcal.harness.measure.load import run_load
from roofcal.loadgen.run import liveness, stopping
from tests.fake_server import DONE, fake_server, text, usage


def load(cli, fake, flags):
    done = cli("load", "--url", fake.url, "--json", "--prompt-tokens", 20, *flags.split())
    return done, json.loads(done.stdout)


def test_a_server_that_freezes_misses_its_slo_and_is_left_alone(cli, monkeypatch):
    monkeypatch.setattr(stopping, "SILENCE_S", 1.2)
    with fake_server(lambda request: request.complete(60 * (request.index >= 10))) as fake:
        done, result = load(cli, fake, "--rate 100 --requests 30 --output-tokens 1 --slo ttft.p99=500ms --strict")
    (run,) = result["runs"]
    assert (done.returncode, run["valid"], run["setup"]["stopped"]) == (3, False, "silence")
    assert (run["slo"]["bounds"][0]["met"], run["ttft_ms"]["p99"] > 1000) == (False, True)
    assert cli("results", "verify", result["record"]).returncode == 0


def test_a_buffered_stream_has_no_tpot_in_the_summary_or_the_export(cli):
    async def buffered(request):
        await asyncio.sleep(0.05)
        await request.stream(text(" the") * 15 + text(" the", "length") + usage(16, 20) + DONE)

    with fake_server(buffered) as fake:
        _, result = load(cli, fake, "--rate 100 --requests 5 --output-tokens 16")
    (run,) = result["runs"]
    assert (run["tpot_ms"], "buffered_stream" in [warning["code"] for warning in run["warnings"]]) == (None, True)
    header, row, *_ = cli("results", "export", result["record"], "--table", "requests").stdout.splitlines()
    assert dict(zip(header.split(","), row.split(","), strict=True)).get("tpot_ms", "") == ""


@pytest.mark.parametrize("dies", [True, False])
def test_a_search_tells_a_dead_server_from_an_overloaded_one(cli, monkeypatch, dies):
    monkeypatch.setattr(liveness, "PAUSE_S", 0)

    async def answer(request):
        if len(fake.scheduled) > 15 and (dies or len(request.prompt) == 20):
            request.respond(500, {"error": "EngineDeadError"})
        else:
            await request.complete()

    with fake_server(answer) as fake:
        flags = "--find-max-rate --rate 100,110 --requests 10 --output-tokens 1 --slo ttft.p50=20s"
        done, result = load(cli, fake, flags)
    found = result["max_rate"]
    assert (found["limited_by"] == "server_died", done.returncode) == (dies, int(dies))
    if dies:
        assert (found["rate"], result["valid"], "died" in done.stderr) == (None, False, True)


def test_a_calibration_through_a_buffer_gives_no_factors_and_names_the_cause(cli):
    async def buffered(request):
        await asyncio.sleep(0.02)
        count = request.body["max_tokens"]
        await request.stream(
            text(" the") * (count - 1) + text(" the", "length") + usage(len(request.prompt), count) + DONE
        )

    with fake_server(buffered) as fake:
        done = cli(
            "calibrate", "--url", fake.url, "--quick", "--gpu", "h100", "--model", "llama-3.1-8b", "--dtype", "bf16"
        )
    assert (done.returncode, "no factors. The stream was buffered" in done.stderr) == (1, True)
    assert json.loads(cli("results", "show", "--json").stdout)["factors"].get("engine") is None


def test_a_readers_warning_is_told_before_any_request(tmp_path):
    trace = tmp_path / "trace.csv"
    trace.write_text("timestamp,prompt_tokens,output_tokens,tenant\n0,30,4,a\n0.1,50,5,b\n")
    said = []
    with fake_server() as fake:
        options = LoadOptions.parse(url=fake.url, trace=trace, archive=tmp_path / "records")
        run_load(options, lambda line: said.append((line, len(fake.scheduled))))
    assert [sent for line, sent in said if "tenant" in line] == [0]

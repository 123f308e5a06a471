"""`roofcal load` as a user runs it."""

import asyncio
import json
import os
import resource
import signal
import subprocess
import sys
import threading
import time

import pytest

from roofcal.harness import api
from roofcal.loadgen.run import stopping
from roofcal.results.errors import InputError
from roofcal.results.store.archive import open_record
from roofcal.results.store.samples import derive_run, read_samples
from tests.fake_server import fake_server

SMALL = ("--prompt-tokens", 20, "--output-tokens", 3)


@pytest.fixture
def load(cli):
    def run(fake, *flags, status=0):
        done = cli("load", "--url", fake.url, "--json", *flags)
        assert done.returncode == status, done.stderr
        return json.loads(done.stdout)

    return run


def stored_bytes(folder):
    return b"".join(path.read_bytes() for path in folder.rglob("*") if path.is_file())


def test_a_sweep_gives_the_promised_json_and_a_record_that_derives_again(load, tmp_path):
    pages = {"/metrics": "vllm:num_requests_waiting 4\n", "/version": {"version": "9.9"}}
    flags = "--rate 100,200 --requests 10 --slo ttft.p50=20s --price 2 --tp 2 --replicas 3 --gpu H100 --model mine"
    with fake_server(pages=pages) as fake:
        result = load(fake, *SMALL, *flags.split())
    stored = open_record(str(tmp_path / result["record"]), tmp_path)
    for run, rate, kept in zip(result["runs"], (100, 200), stored.record.runs, strict=True):
        assert (run["rate"], run["concurrency"]) == (rate, None)
        assert run["requests"] == {"scheduled": 10, "ok": 10, "failed": 0}
        assert (run["prompt_tokens"], run["output_tokens"], run["server"]["waiting_max"]) == (200, 30, 4)
        assert run["goodput_req_s"] == run["req_s"]
        assert run["usd_per_mtok"] == pytest.approx(12 / 3600 / run["output_tok_s"] * 1e6)
        for name in ("ttft_ms", "tpot_ms", "itl_ms", "e2e_ms", "send_lag_ms"):
            assert name[:-3] in run["withheld"] or list(run[name]) == ["mean", "p50", "p90", "p99", "max"]
        assert derive_run(stored.folder, kept.setup.name) == kept
    told = {key: (value.value, value.source) for key, value in stored.record.conditions.items()}
    assert (told["engine"], told["engine_version"]) == (("vllm", "detected"), ("9.9", "detected"))
    assert (told["gpu"], told["model"], told["dtype"][1]) == (("h100-sxm", "declared"), ("mine", "declared"), "unknown")


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ("--scenario offline", "all at once: 8 of 8 requests ok"),
        ("--scenario SingleStream", "hides queueing"),
        ("--scenario multi-stream", "query"),
        ("--concurrency 1,2", "2 clients"),
        ("--rate 200 --burstiness 0.5 --slo e2e.max=1us", "MISSED"),
    ],
)
def test_each_scenario_runs_and_is_shown(cli, flags, words):
    with fake_server() as fake:
        done = cli("load", "--url", fake.url, "--requests", 8, *SMALL, *flags.split())
    assert (done.returncode, words in done.stdout, "Record: records/" in done.stdout) == (0, True, True), done


def test_workers_share_one_schedule_and_no_prompt(load, tmp_path):
    with fake_server() as fake:
        results = [
            load(
                fake, "--rate", 200, "--requests", 20, "--prompt-tokens", "20..90", "--output-tokens", 2, "--workers", n
            )
            for n in (1, 2)
        ]
    alone, shared = (read_samples(tmp_path / result["record"], "run-00").requests for result in results)
    assert shared["scheduled_s"] == pytest.approx(alone["scheduled_s"], abs=1e-6)
    assert shared[["index", "prompt_tokens", "error"]].tolist() == alone[["index", "prompt_tokens", "error"]].tolist()
    assert len({tuple(request.prompt[:8]) for request in fake.scheduled}) == 40


def test_no_key_header_or_prompt_is_stored_or_shown_though_the_server_echoes_them(cli, tmp_path, monkeypatch):
    async def echo(request):
        said = f"{request.headers['authorization']} {request.headers['x-team']} {request.path} {request.body['prompt']}"
        request.respond(500, {"error": {"message": f"cannot serve {said}"}})

    monkeypatch.setenv("ROOFCAL_API_KEY", "key-0123456789")
    (tmp_path / "p.jsonl").write_text('{"prompt": "my private diagnosis is here"}\n')
    with fake_server(echo) as fake:
        done = cli(
            "load", "--url", f"{fake.url}?sig=query-secret", "--header", "X-Team: team-secret", "--prompts", "p.jsonl"
        )
    assert (done.returncode, "no request succeeded (http_500: cannot serve" in done.stderr) == (1, True)
    assert fake.scheduled[0].headers["authorization"] == "Bearer key-0123456789"
    everything = done.stdout + done.stderr + stored_bytes(tmp_path / "records").decode(errors="replace")
    assert not [word for word in ("0123456789", "team-secret", "query-secret", "diagnosis") if word in everything]


def test_own_prompts_are_sent_as_they_are_and_salted_anew_for_each_run(load, tmp_path):
    (tmp_path / "p.jsonl").write_text('{"prompt": "a \\"b\\" 你", "output_tokens": 2}\n{"prompt": "c"}\n')
    with fake_server(pages={"/metrics": "vllm:num_requests_running 0\n"}) as fake:
        result = load(fake, "--prompts", "p.jsonl", "--output-tokens", 5, "--concurrency", "1,1")
    assert [(one.body["prompt"], one.body["max_tokens"]) for one in fake.scheduled] == [('a "b" 你', 2), ("c", 5)] * 2
    assert len({request.body["cache_salt"] for request in fake.scheduled}) == 2
    assert result["runs"][0]["prompt_tokens"] == 4


def test_what_a_prompt_file_or_a_trace_holds_is_sent_or_named(cli, load, tmp_path):
    row = {"messages": [{"role": "user", "content": "Hi"}], "tools": [{"name": "hush"}], "max_completion_tokens": 2}
    (tmp_path / "p.jsonl").write_text(json.dumps(row))
    (tmp_path / "t.csv").write_text("time,isl,osl,user\n0,20,2,a\n100,20,2,b\n")
    with fake_server() as fake:
        results = [load(fake, "--prompts", "p.jsonl", "--concurrency", 1)]
        assert "--time-unit" in cli("load", "--url", fake.url, "--trace", "t.csv").stderr
        results += [load(fake, "--trace", "t.csv", "--time-unit", "ms")]
    assert fake.scheduled[0].body.items() >= row.items()
    assert b"hush" not in stored_bytes(tmp_path / "records")
    assert "prompt_fields" in json.dumps(results[0])
    assert ("not used: user" in json.dumps(results[1]), results[1]["runs"][0]["rate"]) == (True, 10)


def test_short_replies_are_invalid_unless_allowed(load):
    with fake_server(lambda request: request.complete(tokens=2)) as fake:
        strict = load(fake, *SMALL, "--requests", 1, "--strict", status=3)
        allowed = load(fake, *SMALL, "--requests", 1, "--allow-eos")
    assert ["output_length" in json.dumps(result) for result in (strict, allowed)] == [True, False]
    assert ["ignore_eos" in request.body for request in fake.scheduled] == [True, False]


def test_requests_beyond_the_context_are_refused_or_shortened(cli, load, tmp_path):
    with fake_server() as fake:
        refused = cli("load", "--url", fake.url, "--prompt-tokens", "8k")
        assert (refused.returncode, fake.scheduled, list((tmp_path / "records").iterdir())) == (2, [], [])
        result = load(fake, "--prompt-tokens", "8k", "--output-tokens", 5, "--requests", 1, "--fit-context")
    assert "8,128 tokens, and the server's context holds 4,096" in refused.stderr
    assert (result["runs"][0]["prompt_tokens"], result["warnings"][0]["code"]) == (4090, "lengths_cut")


def test_a_trace_is_run_again_from_its_record_alone(tmp_path):
    (trace := tmp_path / "t.csv").write_text("t,isl,osl\n0,10,1\n0.2,20,2\n0.4,30,3\n9,40,4\n")
    with fake_server() as fake:
        first = api.load(fake.url, trace=trace, time_scale=4, duration=1, archive=tmp_path)
        trace.unlink()
        again = api.read_record(api.rerun(first.id, archive=tmp_path).record)
    rows = read_samples(tmp_path / again.id, "run-00").requests
    assert rows["scheduled_s"] == pytest.approx([0, 0.05, 0.1])
    assert rows[["prompt_tokens", "output_tokens"]].tolist() == [(10, 1), (20, 2), (30, 3)]


def test_a_record_does_not_choose_which_secret_a_rerun_sends(tmp_path, monkeypatch):
    monkeypatch.setenv("OTHER_KEY", "other-secret")
    with fake_server() as fake:
        options = {"requests": 1, "output_tokens": 1, "api_key_env": "OTHER_KEY", "headers": ["X-A: abc"]}
        record = api.load(fake.url, archive=tmp_path, **options)
        with pytest.raises(InputError, match=r"headers \(X-A\)"):
            api.rerun(record.id, archive=tmp_path)
        api.rerun(record.id, archive=tmp_path, headers=["X-A: abc"])
    assert ["authorization" in request.headers for request in fake.scheduled] == [True, False]


def test_the_search_reports_its_rate_and_that_it_is_unproven(load):
    with fake_server() as fake:
        result = load(fake, *SMALL, "--find-max-rate", "--slo", "ttft=20s", "--rate", "100,200", "--requests", 2)
    found = result["max_rate"]
    assert found["proven"] is False
    assert found["rate"] == 200 or found["limited_by"] == "client"


@pytest.mark.parametrize("size", [("--requests", 20), ("--duration", 0.1)])
def test_a_trial_offers_the_very_rate_that_it_claims(load, tmp_path, size):
    with fake_server() as fake:
        result = load(fake, *SMALL, "--find-max-rate", "--slo", "ttft=20s", "--rate", "200,200", *size)
    due_s = sorted(read_samples(tmp_path / result["record"], "run-00").requests["scheduled_s"])
    assert (len(due_s), due_s[-1]) == (20, pytest.approx(19 / 200))


def test_an_interrupted_search_keeps_what_it_found(load, monkeypatch):
    def interrupt(*_):
        raise KeyboardInterrupt

    monkeypatch.setattr("roofcal.loadgen.run.max_rate._Search.next_rate", interrupt)
    with fake_server() as fake:
        result = load(fake, *SMALL, "--find-max-rate", "--slo", "ttft=1us", "--rate", 100, "--requests", 2, status=130)
    assert (result["max_rate"]["rate"], result["max_rate"]["failing_rate"]) == (None, 100)


def test_a_cost_on_an_unknown_number_of_gpus_says_so(load):
    with fake_server() as fake:
        results = [load(fake, *SMALL, "--requests", 1, "--price", 2, *flags) for flags in ((), ("--tp", 1))]
    assert [[warning["code"] for warning in one["warnings"]] for one in results] == [["one_gpu_assumed"], []]


def test_an_offline_run_takes_a_warmup_of_zero(load):
    with fake_server() as fake:
        (run,) = load(fake, *SMALL, "--scenario", "offline", "--requests", 2, "--warmup", 0)["runs"]
    assert run["measured_requests"] == 2


def test_overload_stops_the_run_and_the_sweep(load, monkeypatch):
    monkeypatch.setattr(stopping.Runaway, "__call__", lambda *_: "overload")
    with fake_server() as fake:
        result = load(fake, *SMALL, "--rate", "20,40", "--duration", 60)
    (run,) = result["runs"]
    assert (run["saturated"], run["setup"]["stopped"], result["warnings"][0]["code"]) == (
        True,
        "overload",
        "rate_skipped",
    )


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ("--rate 0", "--rate"),
        ("--rate 1 --concurrency 2", "--rate does not go with --concurrency"),
        ("--scenario ofline", "Did you mean offline"),
        ("--scenario offline --duration 5", "--duration does not go with --scenario offline"),
        ("--trace gone.csv", "gone.csv"),
        ("--trace t.csv --prompt-tokens 5", "--prompt-tokens does not go with --trace"),
        ("--time-scale 2", "Add --trace"),
        ("--find-max-rate", "needs an objective"),
        ("--duration 5 --warmup 5", "--warmup covers the whole run"),
        ("--rate 1e6 --duration 1h", "over 100,000,000 requests"),
        ("--workers 0", "--workers"),
        ("--seed -1", "--seed"),
        ("--shared-prefix 50", "Did you mean 50%"),
        ("--extra-body [1]", "not a JSON object"),
        ("--ca-file gone.pem", "gone.pem"),
        ("--price free", "--price"),
    ],
)
def test_bad_input_gets_one_line_before_any_load(cli, flags, words):
    with fake_server() as fake:
        done = cli("load", "--url", fake.url, *flags.split())
    assert (done.returncode, done.stdout, fake.scheduled) == (2, "", [])
    assert words in done.stderr.splitlines()[-1]


def start(fake, folder, *flags, python=(), **options):
    command = [sys.executable, *python, "-m", "roofcal.harness", "load", "--url", fake.url, "--json", *map(str, flags)]
    return subprocess.Popen(command, cwd=folder, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True, **options)


@pytest.mark.parametrize("workers", [1, 2])
def test_ctrl_c_keeps_what_was_measured(tmp_path, workers):
    under_way = threading.Event()

    async def answer(request):
        if request.index >= 5:
            under_way.set()
            await asyncio.sleep(60)
        await request.complete()

    with fake_server(answer) as fake:
        flags = (*SMALL, "--concurrency", 2, "--requests", 50, "--workers", workers)
        process = start(fake, tmp_path, *flags, start_new_session=True)
        assert under_way.wait(60)
        while fake.open < 2 or len(fake.scheduled) < 7:
            time.sleep(0.01)
        os.killpg(process.pid, signal.SIGINT)
        output, errors = process.communicate()
    assert (process.returncode, "Traceback" in errors) == (130, False)
    record = open_record(str(tmp_path / json.loads(output)["record"]), tmp_path).record
    (run,) = record.runs
    assert (record.status, run.requests.ok, run.requests.failed, run.valid) == ("interrupted", 5, 0, False)


def test_a_low_soft_limit_on_files_is_raised_and_nothing_heavy_is_imported(tmp_path):
    def limit():
        resource.setrlimit(resource.RLIMIT_NOFILE, (64, 400))

    with fake_server() as fake:
        flags = (*SMALL, "--concurrency", 100, "--requests", 100)
        output, imports = start(fake, tmp_path, *flags, python=["-X", "importtime"], preexec_fn=limit).communicate()
        _, errors = start(fake, tmp_path, "--concurrency", 1000, preexec_fn=limit).communicate()
    assert json.loads(output)["runs"][0]["requests"]["ok"] == 100
    assert "may open 400 files. Raise the hard limit" in errors
    imported = [line.rpartition("|")[2].strip() for line in imports.partition("probing")[0].splitlines()]
    assert "numpy" in imported
    assert not {"scipy", "pandas", "matplotlib"} & set(imported)
    assert "| torch" not in " ".join(imports.split())

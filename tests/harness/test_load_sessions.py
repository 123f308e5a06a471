"""Sessions, ramps and a fixed prefix through whole commands."""

import json

import pytest

from roofcal.harness import api
from roofcal.results.errors import InputError, RoofcalError
from roofcal.results.report.pages import record_report
from roofcal.results.store.archive import open_record
from roofcal.results.store.export import to_frame
from roofcal.results.store.samples import derive_run
from tests.fake_server import fake_server

CHAT = {"prompt_tokens": 40, "turn_tokens": 20, "output_tokens": 4, "turns": 3, "rate": 100, "requests": 4}


def with_cache():
    """A server that counts a word as a token and 3 more for each message, and caches whatever it has seen or said."""
    seen = set()

    async def answer(request):
        body, tokens = request.body, []
        for message in body.get("messages", ()):
            tokens += ["<", message["role"], ">", *message["content"].split()]
        tokens += ["<", "assistant", ">"] if tokens else request.prompt
        cached = max((size for size in range(len(tokens)) if tuple(tokens[:size]) in seen), default=0)
        whole = tokens + ["the"] * body["max_tokens"]
        seen.update(tuple(whole[:size]) for size in range(8, len(whole) + 1))
        await request.complete(gap_s=0.001, prompt_tokens=len(tokens), prompt_tokens_details={"cached_tokens": cached})

    return answer


def stored_bytes(folder):
    return b"".join(path.read_bytes() for path in folder.rglob("*") if path.is_file())


def test_sessions_give_cache_hits_and_latency_by_turn_everywhere(cli, tmp_path):
    flags = [part for name, value in CHAT.items() for part in (f"--{name.replace('_', '-')}", value)]
    with fake_server(every=with_cache()) as fake:
        done = cli("load", "--url", fake.url, *flags, "--price", 3.6, "--workers", 2)
    assert done.returncode == 0, done.stderr
    stored = open_record("latest", tmp_path / "records")
    (run,) = stored.record.runs
    assert (run.sessions, run.requests.ok, run.rate) == (4, 12, 100)
    # Each prompt is the one before, its 4-token reply and 20 more, the template's tokens among them.
    assert [(turn.turn, turn.ok, turn.mean_prompt_tokens) for turn in run.turns] == [(1, 4, 40), (2, 4, 64), (3, 4, 88)]
    assert run.cached_share == pytest.approx((44 + 68) / (40 + 64 + 88))
    assert (run.input_tok_s, run.usd_per_request) == pytest.approx((64 * run.req_s, 0.001 / run.req_s))
    assert derive_run(stored.folder, "run-00") == run
    for text, cost in ((done.stdout, "per 1,000 requests"), (record_report(stored.record), "$/1k req")):
        assert [words for words in ("100 sessions/s", "By turn", "58.3%", cost) if words not in text] == []
    assert to_frame([stored], "turns")["cached_share"].tolist() == pytest.approx([0, 44 / 64, 68 / 88])
    assert to_frame([stored], "requests")["turn"].tolist() == [1, 2, 3] * 4
    assert to_frame([stored], "runs")[["session_rate", "request_rate"]].values.tolist() == [[100, 300]]


def test_a_fixed_prefix_is_cached_before_the_first_timed_request(tmp_path):
    flags = {"prefix_tokens": 50, "prompt_tokens": "60..99", "output_tokens": 2, "rate": 200, "requests": 5}
    with fake_server(every=with_cache()) as fake:
        (run,) = api.load(fake.url, **flags, archive=tmp_path).runs
    assert (run.requests.ok, run.cached_tokens) == (5, 5 * 50)


def test_a_server_that_refuses_the_system_prompt_stops_the_run(tmp_path):
    async def no_system(request):
        refuses = request.body["messages"][0]["role"] == "system"
        return request.respond(400, {"error": "no system role"}) if refuses else await request.complete()

    with fake_server(every=no_system) as fake, pytest.raises(RoofcalError, match=r"no system role.*--api completions"):
        api.load(fake.url, api="chat", prefix_tokens=50, requests=1, archive=tmp_path)


def test_a_failed_turn_is_reported_and_leaves_no_text_and_a_rerun_needs_the_same_file(tmp_path):
    async def echo(request):
        if len(request.body["messages"]) == 1:
            return await request.complete()
        return request.respond(500, {"error": f"cannot: {request.body['messages'][0]['content']}"})

    path, archive = tmp_path / "chats.jsonl", tmp_path / "records"
    path.write_text(json.dumps({"time_s": 0, "turns": ["my private diagnosis is here", "and?", "so?"]}))
    with fake_server(echo) as fake:
        (run,) = api.load(fake.url, trace=path, output_tokens=2, archive=archive).runs
        assert (run.requests.ok, run.requests.failed, run.valid) == (1, 1, False)
        assert "turns_not_sent" in [warning.code for warning in run.warnings]
        assert b"diagnosis" not in stored_bytes(archive)
        api.rerun("latest", archive=archive)
        assert open_record("latest", archive).record.runs[0].requests == run.requests
        path.write_text(json.dumps({"time_s": 0, "turns": ["other"]}))
        with pytest.raises(InputError, match="has changed"):
            api.rerun("latest", archive=archive)


def test_a_trace_with_sessions_is_searched_whole_and_rerun_without_its_file(tmp_path):
    rows = [f"{0.01 * k:.2f},{k // 2},20,2" for k in range(8)]
    (path := tmp_path / "t.csv").write_text("\n".join(["time_s,session_id,new_tokens,osl", *rows]))
    with fake_server() as fake:
        flags = {"find_max_rate": True, "slo": "ttft.p50=9s", "rate": "50,100"}
        record = api.load(fake.url, trace=path, **flags, archive=tmp_path)
        path.unlink()
        api.rerun("latest", archive=tmp_path)
    for one in (record, open_record("latest", tmp_path).record):
        assert {(run.requests.ok, run.sessions) for run in one.runs} == {(8, 4)}
        found = one.max_rate  # a busy host may have spoiled a trial
        assert found.time_scale == (found.rate and pytest.approx(found.rate / 50))

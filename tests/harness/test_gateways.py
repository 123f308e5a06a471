"""Whole commands against servers that stand behind something, or stop answering."""

import asyncio
import json
import threading

from roofcal.harness.terminal import heartbeat
from tests.fake_server import fake_server

FEW = ("--requests", "3", "--output-tokens", "4", "--json")


def loaded(done):
    result = json.loads(done.stdout)
    [run] = result["runs"]
    return run["requests"]["ok"], run["requests"]["failed"]


def test_a_load_runs_under_another_root(cli):
    async def answer(request):
        await request.complete() if request.path == "/v1beta/openai/completions" else request.respond(404, "no")

    pages = {"/v1/models": None, "/models": {"data": [{"id": "m"}]}}
    with fake_server(every=answer, pages=pages, prefix="/v1beta/openai") as fake:
        assert loaded(cli("load", "--url", fake.url, "--concurrency", "1", *FEW)) == (3, 0)


def test_an_adapters_requests_are_cut_to_its_parents_context(cli):
    models = [{"id": "base", "max_model_len": 256}, {"id": "adapter", "parent": "base", "max_model_len": None}]
    with fake_server(pages={"/v1/models": {"data": models}}) as fake:
        flags = ("--served-model", "adapter", "--prompt-tokens", "400", "--fit-context", "--concurrency", "1")
        assert loaded(cli("load", "--url", fake.url, *flags, *FEW)) == (3, 0)
    assert {len(request.prompt) for request in fake.scheduled} == {251}


def test_prompts_are_cut_to_trtllms_step_and_the_replies_are_not(cli):
    async def answer(request):
        await request.complete() if len(request.prompt) <= 500 else request.respond(400, "exceeds max_num_tokens")

    listing = {"data": [{"id": "m", "owned_by": "tensorrt_llm", "max_model_len": 4096}]}
    with fake_server(every=answer, pages={"/v1/models": listing}) as fake:
        flags = ("--prompt-tokens", "2000", "--fit-context", "--concurrency", "1")
        assert loaded(cli("load", "--url", fake.url, *flags, *FEW)) == (3, 0)
    assert all(495 <= len(one.prompt) <= 500 and one.body["max_tokens"] == 4 for one in fake.scheduled)


def test_the_probe_does_not_add_to_the_rate_that_a_gateway_sees(cli):
    with fake_server() as fake:
        cli("load", "--url", fake.url, "--rate", "4", "--arrivals", "constant", *FEW)
    probe, first, *_ = [request.at_s for request in fake.seen if request.body]
    assert first - probe >= 0.25


def test_a_server_that_freezes_in_a_calibration_is_given_up_at_the_timeout(cli):
    with fake_server(load=lambda request: asyncio.sleep(60)) as fake:
        subject = ("--gpu", "h100", "--model", "llama-3.1-8b", "--dtype", "bf16")
        done = cli("calibrate", "--quick", "--url", fake.url, *subject, "--timeout", "1")
    assert (done.returncode, "raise --timeout" in done.stderr) == (1, True)


def test_a_long_wait_for_a_reply_is_reported():
    said, twice = [], threading.Event()
    with heartbeat(lambda line: (said.append(line), said[1:] and twice.set()), "probing", 600, every_s=0.001):
        assert twice.wait(30)
    assert said[:2] == ["probing", "probing: still waiting for a reply (--timeout: 600 s)"]

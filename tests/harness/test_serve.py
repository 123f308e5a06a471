import asyncio
import json
import socket

import pytest
from aiohttp.test_utils import TestClient, TestServer

from roofcal.calibration.model.limits import limits
from roofcal.calibration.model.scheduler import Request
from roofcal.harness.simserver.engine import PacedEngine
from roofcal.harness.simserver.server import SimulatedServer
from tests.harness.simulated_bench import TRUTH, deployment


def toy_step(sequences, cached, chunks):
    return 0.010 + 0.001 * sum(new for _, new, _ in chunks)


def token_times_ms(requests, oversleep_s=0.0, give_up_after=None):
    """When each request got its tokens, on a clock that moves only when the engine sleeps."""
    now, times = [0.0], [[] for _ in requests]

    async def sleep(deadline_s):
        await asyncio.sleep(0)
        now[0] = max(now[0], deadline_s) + oversleep_s

    async def main():
        engine = PacedEngine(limits(deployment(max_batch=1 if give_up_after else 8)), toy_step, lambda: now[0], sleep)

        def note(index):
            times[index].append(round(now[0] * 1000))
            if index == 0 and len(times[0]) == give_up_after:
                tasks[0].cancel()

        tasks = [
            asyncio.create_task(engine.generate(Request(*lengths), lambda _, i=i: note(i)))
            for i, lengths in enumerate(requests)
        ]
        stepping = asyncio.create_task(engine.run())
        await asyncio.wait(tasks)
        stepping.cancel()

    asyncio.run(main())
    return times


def test_requests_share_steps_of_the_modelled_length():
    assert token_times_ms([(100, 3), (50, 2)]) == [[160, 170, 180], [160, 170]]


def test_oversleeping_does_not_add_up():
    assert token_times_ms([(100, 4)], oversleep_s=0.002) == [[112, 122, 132, 142]]


def test_a_client_that_hangs_up_frees_its_place():
    first, second = token_times_ms([(10, 1000), (10, 1)], give_up_after=2)
    assert first == [20, 30]
    assert second == [60]  # the step under way ends first


def ask(method, route, body=None, headers=None, settings=None, **server):
    async def main():
        simulated = SimulatedServer(deployment(kv_tokens=1000, **settings or {}), TRUTH, timer=lambda *_: 0.0, **server)
        stepping = asyncio.create_task(simulated.engine.run())
        async with TestClient(TestServer(simulated.app())) as client:
            data = body if isinstance(body, bytes | None) else json.dumps(body)
            response = await client.request(method, route, data=data, headers=headers)
            answer = response.status, await response.text()
        stepping.cancel()
        return answer

    return asyncio.run(main())


def test_a_stream_has_a_chunk_a_token_then_usage():
    body = {"prompt": [1, 2, 3, 4], "max_tokens": 3, "stream": True, "stream_options": {"include_usage": True}}
    *events, done, end = ask("POST", "/v1/completions", body)[1].split("\n\n")
    *tokens, usage = (json.loads(event.removeprefix("data: ")) for event in events)
    assert [token["choices"][0]["finish_reason"] for token in tokens] == [None, None, "length"]
    assert usage["usage"] == {
        "prompt_tokens": 4,
        "completion_tokens": 3,
        "total_tokens": 7,
        "prompt_tokens_details": {"cached_tokens": 0},
    }
    assert (done, end) == ("data: [DONE]", "")


def test_chat_counts_a_word_as_a_token():
    messages = [{"role": "system", "content": "be brief"}, {"role": "user", "content": [{"text": "one two three"}]}]
    reply = json.loads(ask("POST", "/v1/chat/completions", {"messages": messages, "max_completion_tokens": 2})[1])
    assert reply["choices"][0]["message"]["content"] == " the the"
    assert reply["usage"]["prompt_tokens"] == 5


@pytest.mark.parametrize(
    ("body", "status", "message"),
    [
        (b"{", 400, "Bad request body"),
        ({"prompt": "a", "max_tokens": 0}, 400, "max_tokens"),
        ({"prompt": ""}, 400, "empty"),
        ({"prompt": "a", "max_tokens": 1000}, 400, "context length is 1000"),
        ({"prompt": "a", "model": "other"}, 404, "llama-3.1-8b"),
    ],
)
def test_bad_requests_are_refused(body, status, message):
    answer = ask("POST", "/v1/completions", body)
    assert answer[0] == status
    assert message in answer[1]


@pytest.mark.parametrize(
    ("engine", "route", "line"),
    [
        ("vllm", "/metrics", "vllm:num_requests_running 0"),
        ("sglang", "/metrics", "sglang:num_running_reqs 0"),
        ("sglang", "/server_info", '"max_req_input_len": 994'),
        ("trtllm", "/prometheus/metrics", "trtllm_kv_cache_utilization 0"),
        ("trtllm", "/metrics", "trtllm_kv_cache_utilization 0"),
        ("llamacpp", "/props", '"n_ctx": 1000'),
    ],
)
def test_each_engine_has_its_own_pages(engine, route, line):
    status, page = ask("GET", route, settings={"engine": engine})
    assert (status, line in page, "vllm" in page) == (200, True, engine == "vllm")


@pytest.mark.parametrize(
    ("settings", "body", "message"),
    [
        ({"engine": "sglang"}, {"prompt": [1] * 995}, "maximum allowed length (994 tokens)"),
        ({"engine": "sglang"}, {"prompt": [1] * 994, "model": "other", "odd": 1}, None),
        ({"engine": "trtllm"}, {"prompt": [1], "odd": 1}, "not permitted: odd"),
        ({"engine": "trtllm"}, {"prompt": [1], "stream_options": {}}, "only be set if stream"),
        ({"engine": "trtllm", "max_step_tokens": 100}, {"prompt": [1] * 101}, "max_num_tokens (100)"),
        ({"engine": "trtllm", "max_step_tokens": 100, "chunked_prefill": True}, {"prompt": [1] * 101}, None),
    ],
)
def test_each_engine_has_its_own_refusals(settings, body, message):
    status, reply = ask("POST", "/v1/completions", body | {"max_tokens": 1}, settings=settings)
    assert status == (400 if message else 200)
    assert not message or message in json.loads(reply)["message"]


def test_a_key_guards_the_api_alone():
    assert ask("GET", "/v1/models", api_key="right")[0] == 401
    assert ask("GET", "/health", api_key="right")[0] == 200
    status, listing = ask("GET", "/v1/models", headers={"Authorization": "Bearer right"}, api_key="right")
    assert (status, json.loads(listing)["data"][0]["owned_by"]) == (200, "roofcal")


def test_a_taken_port_and_a_model_too_large_are_bad_input(roofcal, cli):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        done = roofcal("serve", "--port", taken.getsockname()[1])
    assert (done.returncode, "already in use" in done.stderr) == (2, True)
    assert "does not fit" in cli("serve", "--model", "llama-3.1-70b").stderr

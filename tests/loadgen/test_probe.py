import socket

import pytest

from roofcal.loadgen.endpoint import make_endpoint
from roofcal.loadgen.server import http
from roofcal.loadgen.server.handshake import probe
from roofcal.loadgen.server.metrics import parse_reading, scrape
from roofcal.results.errors import InputError, RoofcalError
from tests.fake_server import DONE, event, fake_server


def strict(*forbidden, ids=True):
    """A server that refuses some fields, and does not say which."""

    async def answer(request):
        sent = {*request.body, *request.body.get("stream_options", ())}
        if sent & set(forbidden) or (not ids and isinstance(request.body.get("prompt"), list)):
            request.respond(422, {"detail": "no"})
        else:
            await request.complete()

    return answer


def probed(hint=None, endpoint=None, **behaviour):
    with fake_server(**behaviour) as fake:
        return probe(make_endpoint(fake.url, **(endpoint or {})), hint), fake


def test_a_willing_server_is_probed_with_one_request():
    server, fake = probed()
    (request,) = [request for request in fake.seen if request.body]
    assert request.body["max_tokens"] == 4
    assert "max_completion_tokens" not in request.body
    assert request.headers["accept-encoding"] == "identity"
    assert (server.served_model, server.rejected, server.dialect.token_ids) == ("fake", [], True)


@pytest.mark.parametrize(
    ("answer", "rejected", "kept"),
    [
        (strict("continuous_usage_stats"), ["continuous_usage_stats"], ["usage", "ignore_eos", "token_ids"]),
        (strict("stream_options"), ["stream_options"], ["ignore_eos", "token_ids"]),
        (strict("ignore_eos"), ["ignore_eos"], ["min_tokens", "usage"]),
        (strict("ignore_eos", "min_tokens", ids=False), ["ignore_eos", "token ids", "min_tokens"], ["usage"]),
    ],
)
def test_only_the_rejected_fields_are_dropped(answer, rejected, kept):
    server, _ = probed(every=answer)
    assert server.rejected == rejected
    assert all(getattr(server.dialect, name) for name in kept)


def test_ids_beyond_a_small_vocabulary_fall_back_to_text():
    async def answer(request):
        if any(isinstance(token, int) and token >= 9000 for token in request.prompt):
            await request.stream(event({"error": {"message": "out of vocabulary"}}), DONE)
        else:
            await request.complete()

    assert not probed(every=answer)[0].dialect.token_ids


def test_a_chat_only_server_that_wants_the_newer_length_field():
    async def answer(request):
        if "messages" not in request.body:
            request.respond(404, {"detail": "Not Found"})
        elif "max_tokens" in request.body:
            request.respond(400, {"error": {"message": "Use 'max_completion_tokens' instead."}})
        else:
            await request.complete()

    dialect = probed(every=answer)[0].dialect
    assert (dialect.api, dialect.length_field, dialect.added_tokens) == ("chat", "max_completion_tokens", 7)


def test_a_field_that_is_accepted_and_ignored_is_found_by_its_effect():
    server, _ = probed(every=lambda request: request.complete(tokens=request.body.get("min_tokens", 2)))
    assert (server.dialect.min_tokens, server.honours_length) == (True, True)
    assert not probed(every=lambda request: request.complete(tokens=2))[0].honours_length


def test_the_users_own_field_is_named_and_never_dropped():
    async def answer(request):
        request.respond(400, {"object": "error", "message": "Extra inputs are not permitted: top_q"})

    with pytest.raises(InputError, match=r"top_q.*--extra-body"):
        probed(every=answer, endpoint={"extra_body": {"top_q": 1}})


def test_a_passing_fault_is_not_taken_for_a_refusal():
    faults = [503]

    async def answer(request):
        request.respond(faults.pop(), "busy") if faults else await request.complete()

    assert probed(every=answer)[0].rejected == []


def test_a_server_that_always_fails_is_a_failed_run_and_not_bad_input():
    async def answer(request):
        request.respond(500, {"error": {"message": "engine is dead"}})

    with pytest.raises(RoofcalError, match="engine is dead") as raised:
        probed(every=answer)
    assert raised.value.exit_status == 1


def test_one_of_several_models_is_picked_by_name():
    pages = {"/v1/models": {"data": [{"id": "org/Alpha-8B"}, {"id": "org/beta"}]}}
    assert probed("alpha-8b", pages=pages)[0].served_model == "org/Alpha-8B"
    with pytest.raises(InputError, match=r"several models \(org/Alpha-8B, org/beta\)"):
        probed(pages=pages)
    with pytest.raises(InputError, match="Did you mean org/beta"):
        probed(pages=pages, endpoint={"served_model": "org/bet"})


@pytest.mark.parametrize(
    ("status", "headers", "words"),
    [
        (401, "", "wants an API key.*ROOFCAL_API_KEY"),
        (503, "", "not ready.*Loading model"),
        (404, "", "--served-model"),
        (308, "", "redirects"),
        (200, "content-encoding: gzip\r\n", "compresses"),
    ],
)
def test_an_unusable_listing_is_explained(status, headers, words):
    with pytest.raises(InputError, match=words):
        probed(pages={"/v1/models": lambda request: request.respond(status, {"error": "Loading model"}, headers)})


def test_a_proxy_is_not_used_and_is_named_when_the_server_is_out_of_reach(monkeypatch):
    with fake_server() as proxy, socket.socket() as unheard:
        unheard.bind(("127.0.0.1", 0))
        monkeypatch.setenv("HTTPS_PROXY", proxy.url)
        monkeypatch.setenv("http_proxy", proxy.url)
        assert probed()[0].served_model == "fake"
        with pytest.raises(InputError, match=r"cannot reach.*HTTPS_PROXY is set"):
            probe(make_endpoint(f"127.0.0.1:{unheard.getsockname()[1]}"))
    assert not proxy.seen


def test_a_redirect_is_not_followed_so_the_key_goes_nowhere_else(monkeypatch):
    monkeypatch.setenv("ROOFCAL_API_KEY", "the-key-1234")
    with fake_server() as elsewhere:
        moved = f"location: {elsewhere.url}/v1/models\r\n"
        with pytest.raises(InputError, match="redirects"):
            probed(pages={"/v1/models": lambda request: request.respond(307, "", moved)})
    assert not elsewhere.seen


def test_a_page_past_the_limit_is_refused(monkeypatch):
    monkeypatch.setattr(http, "MAX_PAGE_BYTES", 1 << 20)
    with pytest.raises(InputError, match="passed the limit of 1 MiB"):
        probed(pages={"/v1/models": "x" * (2 << 20)})


def test_trtllm_is_read_without_touching_the_page_that_reading_consumes():
    metrics = """trtllm_num_requests_running{model_name="m"} 3
trtllm_kv_cache_utilization 0.25
trtllm_max_batch_size_runtime 64
trtllm_kv_cache_max_blocks 1000
trtllm_kv_cache_tokens_per_block 32
trtllm_parallel_config_info{tensor_parallel_size="2"} 1
trtllm_model_config_info{dtype="bfloat16",quantization="FP8",gpu_type="NVIDIA H100 80GB HBM3"} 1
"""
    listing = {"data": [{"id": "m", "owned_by": "tensorrt_llm"}]}
    with fake_server(
        pages={"/v1/models": listing, "/prometheus/metrics": metrics, "/version": {"version": "1.2"}}
    ) as fake:
        server = probe(endpoint := make_endpoint(fake.url))
        reading = scrape(endpoint, server)
    facts = server.engine, server.version, server.max_batch, server.kv_tokens, server.tp, server.dtype, server.gpu
    assert facts == ("trtllm", "1.2", 64, 32_000, 2, "FP8", "h100-sxm")
    assert (reading.running, reading.kv_usage) == (3, 0.25)
    assert "/metrics" not in [request.path for request in fake.seen]


def test_sglang_is_read_from_its_settings_and_its_key_is_left_there():
    info = {
        "version": "1.0.1",
        "tp_size": 4,
        "max_total_num_tokens": 5000,
        "chunked_prefill_size": -1,
        "api_key": "k3y",
    }
    server, _ = probed(pages={"/v1/models": {"data": [{"id": "m", "owned_by": "sglang"}]}, "/server_info": info})
    facts = server.engine, server.version, server.tp, server.kv_tokens, server.chunked_prefill, server.max_step_tokens
    assert facts == ("sglang", "1.0.1", 4, 5000, False, None)
    assert "k3y" not in repr(server)


def test_replicas_are_summed_ranks_are_not_and_bad_lines_are_passed_over():
    reading = parse_reading(
        'sglang:num_running_reqs{dp_rank="0",tp_rank="0"} 3\nsglang:num_running_reqs{dp_rank="0",tp_rank="1"} 3\n'
        'sglang:num_running_reqs{dp_rank="1",tp_rank="0"} 4\nsglang:num_queue_reqs NaN\nsglang:num_queue_reqs{x 1\n'
        'sglang:token_usage{dp_rank="0"} 0.2\nsglang:token_usage{dp_rank="1"} 0.9\n'
    )
    assert (reading.running, reading.waiting, reading.kv_usage) == (7, None, 0.9)

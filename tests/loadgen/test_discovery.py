"""What servers tell of themselves, directly and from behind a front end or a gateway.

The pages of SGLang, Dynamo and vllm-router have the form that the running programs gave.
"""

import pytest

from roofcal.loadgen.endpoint import make_endpoint
from roofcal.loadgen.server import handshake
from roofcal.loadgen.server.handshake import check_long_replies, hidden_prompt_limit, pause_before_load_s, probe
from roofcal.loadgen.server.info import server_conditions
from roofcal.loadgen.server.metrics import parse_reading, scrape
from roofcal.results.errors import InputError
from tests.fake_server import fake_server


def discovered(pages, owner=None, **listing):
    with fake_server(pages={"/v1/models": {"data": [{"id": "m", "owned_by": owner, **listing}]}} | pages) as fake:
        server = probe(endpoint := make_endpoint(fake.url))
        return server, scrape(endpoint, server)


@pytest.mark.parametrize(
    ("settings", "layout"),
    [
        ({"tp_size": 1, "dp_size": 2, "attn_dp_size": 1}, (1, 2, 1, 100, 5000)),
        ({"tp_size": 2, "dp_size": 1, "attn_dp_size": 2, "enable_dp_attention": True}, (2, 1, 2, 200, 10_000)),
        pytest.param({"tp_size": 8, "dp_size": 8, "enable_dp_attention": True}, (8, 1, 8, 800, 40_000), id="pre-1.0"),
    ],
)
def test_sglangs_layout_and_limits(settings, layout):
    limits = {"max_total_num_tokens": 5000, "max_req_input_len": 4994}
    states = {"internal_states": [{"effective_max_running_requests_per_dp": 100}]}
    server, _ = discovered({"/server_info": settings | limits | states}, "sglang", max_model_len=32768)
    assert (server.tp, server.replicas, server.attention_dp, server.max_batch, server.kv_tokens) == layout
    assert server.context_tokens == 4994
    assert "--enable-metrics" in server_conditions(server)["server.metrics"].note


def test_each_scheduler_is_counted_once():
    ranks = [(0, 0, 0, 3), (0, 1, 0, 3), (0, 0, 1, 3), (1, 2, 0, 4), (1, 3, 0, 0)]
    lines = [f'sglang:num_running_reqs{{dp_rank="{d}",tp_rank="{t}",pp_rank="{p}"}} {n}' for d, t, p, n in ranks]
    reading = parse_reading("\n".join(lines))
    assert (reading.running, reading.preemptions) == (7, 0)  # that counter appears with the first retraction


def test_sglangs_gauges_have_a_total_over_priorities_and_its_counters_do_not():
    reading = parse_reading(
        'sglang:num_running_reqs{priority=""} 5\nsglang:num_running_reqs{priority="1"} 5\n'
        'sglang:prompt_tokens_total{priority=""} 100\nsglang:prompt_tokens_total{priority="1"} 900\n'
        'sglang:cached_tokens_total{priority="1"} 600\n'
    )
    assert (reading.running, reading.cache_queries, reading.cache_hits) == (5, 1000, 600)


def test_vllms_blocks_are_those_of_all_its_dp_ranks():
    metrics = """vllm:num_requests_running{engine="0"} 0
vllm:num_requests_running{engine="1"} 0
vllm:cache_config_info{block_size="16",num_gpu_blocks="2000"} 1"""
    server, _ = discovered({"/metrics": metrics}, "vllm")
    assert (server.replicas, server.kv_tokens) == (2, 16_000)


def test_trtllms_gauges_come_after_a_request_and_its_inbox_is_no_queue():
    gauges = """trtllm_num_requests_running 9
trtllm_num_scheduled_requests 8
trtllm_num_requests_waiting 0
trtllm_max_batch_size_runtime 0
trtllm_max_num_active_requests 8"""
    pages = iter([""])
    server, reading = discovered({"/prometheus/metrics": lambda r: r.respond(200, next(pages, gauges))}, "tensorrt_llm")
    assert (server.max_batch, reading.running, reading.waiting) == (8, 8, None)


def test_dynamo_tells_its_workers_its_limits_and_its_queue():
    metrics = """dynamo_frontend_model_kv_cache_block_size{model="m"} 64
dynamo_frontend_model_total_kv_blocks{model="m"} 100
dynamo_frontend_model_max_num_seqs{model="m"} 256
dynamo_frontend_inflight_requests{model="m"} 7
dynamo_frontend_queued_requests{model="m"} 2"""
    endpoints = [("backend", "generate")] * 2 + [("backend", "worker_kv_query_source_1"), ("prefill", "generate")]
    health = {"instances": [{"component": component, "endpoint": name} for component, name in endpoints]}
    server, reading = discovered({"/metrics": metrics, "/health": health}, "nvidia", context_window=0)
    assert (server.front_end, server.replicas, server.prefill_workers) == ("dynamo", 2, 1)
    assert (server.max_batch, server.kv_tokens, server.context_tokens) == (256, 6400, None)
    assert (reading.running, reading.waiting) == (5, 2)


def test_a_routers_healthy_workers_are_counted_and_one_workers_metrics_are_not_taken_for_all():
    workers = [{"url": f"http://w{n}", "worker_type": "regular", "is_healthy": n < 2} for n in range(3)]
    pages = {"/workers": {"workers": workers}, "/metrics": "sglang:num_running_reqs 1", "/server_info": {"dp_size": 2}}
    server, reading = discovered(pages, "sglang")
    assert (server.front_end, server.engine, server.replicas, reading) == ("router", "sglang", 4, None)


@pytest.mark.parametrize(("prefix", "engine"), [("", None), ("vllm:", "vllm")])
def test_nims_metrics_are_under_v1(prefix, engine):
    server, reading = discovered({"/v1/metrics": f"{prefix}num_requests_running 3\n{prefix}gpu_cache_usage_perc 0.5"})
    assert (server.front_end, server.engine, reading.running, reading.kv_usage) == ("nim", engine, 3, 0.5)


def test_a_front_end_whose_workers_are_loading_is_said_to_be():
    with fake_server(pages={"/v1/models": {"data": []}}) as fake, pytest.raises(InputError, match="no model yet"):
        probe(make_endpoint(fake.url))


@pytest.mark.parametrize("listing", [{"data": [{"id": "m"}]}, None], ids=["listed", "unlisted"])
@pytest.mark.parametrize("end", ["", "/chat/completions"])
def test_an_api_whose_root_is_not_v1(listing, end):
    async def answer(request):
        found = request.path == "/v1beta/openai/chat/completions"
        await request.complete() if found else request.respond(404, "no such route")

    with fake_server(every=answer, pages={"/v1/models": None, "/models": listing}, prefix="/v1beta/openai") as fake:
        endpoint = make_endpoint(fake.url + end, served_model="m")
        assert endpoint.target(probe(endpoint).dialect.route()) == "/v1beta/openai/chat/completions"


def test_an_adapter_has_the_context_and_the_checkpoint_of_its_parent():
    base = {"id": "base", "root": "org/base", "max_model_len": 256}
    adapter = {"id": "adapter", "root": "/loras/a", "parent": "base", "max_model_len": None}
    with fake_server(pages={"/v1/models": {"data": [base, adapter]}}) as fake:
        server = probe(make_endpoint(fake.url, served_model="adapter"))
    assert (server.served_model, server.context_tokens, server.root) == ("adapter", 256, "org/base")


def test_a_rate_limit_is_waited_out_and_not_taken_for_a_refused_field(monkeypatch):
    waited = []
    monkeypatch.setattr(handshake.time, "sleep", waited.append)

    async def answer(request):
        await request.complete() if sum(waited) >= 10 else request.respond(429, "slow down")

    with fake_server(every=answer) as fake:
        server = probe(make_endpoint(fake.url))
    assert (server.rejected, server.dialect.ignore_eos, server.requests_sent) == ([], True, 5)
    assert [pause_before_load_s(server, rate) for rate in (0.5, 1e-6, None)] == [10, 60, 0]


@pytest.mark.parametrize("honoured", ["ignore_eos", "min_tokens", None])
def test_a_length_field_that_is_dropped_shows_on_a_longer_reply(honoured):
    def answer(request):
        return request.complete(tokens=None if honoured in request.body else min(request.body["max_tokens"], 6))

    with fake_server(every=answer) as fake:
        server = probe(endpoint := make_endpoint(fake.url))
        assert server.honours_length
        check_long_replies(endpoint, server)
    assert (server.honours_length, server.dialect.min_tokens) == (bool(honoured), honoured == "min_tokens")


def test_a_limit_on_prompts_that_the_server_does_not_tell_is_found():
    async def answer(request):
        await request.complete() if len(request.prompt) <= 1000 else request.respond(400, "exceeds max_num_tokens")

    with fake_server(every=answer) as fake:
        server = probe(endpoint := make_endpoint(fake.url))
        assert hidden_prompt_limit(endpoint, server, 900) is None
        assert 990 <= hidden_prompt_limit(endpoint, server, 4000) <= 1000

"""Cache hits and speculation, through the commands and the simulated server."""

import asyncio
import json
import re

import pytest
from aiohttp.test_utils import TestClient, TestServer
from msgspec.structs import replace

from roofcal.calibration.model.speculation import acceptance_length
from roofcal.calibration.model.step import central
from roofcal.calibration.specs.engines import ENGINES
from roofcal.harness.simserver.server import SimulatedServer
from roofcal.loadgen.server.metrics import parse_reading
from roofcal.results.metrics.timeline import _acceptance_length
from tests.harness.answers import ROOFLINE, ask, refusal, store, text
from tests.harness.simulated_bench import TRUTH, SimulatedBench, calibrate, deployment, simulator

H100 = "--gpu h100 --model llama-3.1-8b"
EAGLE = {"draft_method": "eagle3", "draft_tokens": 3}


def test_hits_save_their_prefill_and_a_prefix_also_its_memory(cli, tmp_path):
    store(tmp_path, engine=ROOFLINE)
    question = "predict --calibration latest --prompt-tokens 4000 --output-tokens 2 --concurrency 1 --kv-tokens 40k"
    plain, stated, fixed = (ask(cli, f"{question} {it}") for it in ("", "--cached-share 75%", "--prefix-tokens 3000"))
    flops = 1000 * (13.96e9 + 4 * 32 * 4096 * 3500)
    assert (
        stated["rows"][0]["ttft_ms"] == fixed["rows"][0]["ttft_ms"] == pytest.approx(1e3 * flops / 494.7e12, rel=0.01)
    )
    assert [one["max_batch"] for one in (plain, stated, fixed)] == [9, 9, 36]
    off = ask(cli, f"{question} --cached-share 0.75 --no-prefix-caching")
    assert (off["rows"], [warning["code"] for warning in off["warnings"]]) == (plain["rows"], ["prefixes_ignored"])


@pytest.mark.parametrize(
    ("line", "said"),
    [
        ("predict --cached-share 70", "--cached-share"),
        ("predict --cached-share yesterday", "a share, such as 0.7, or a record"),
        ("predict --prefix-tokens 500 --prompt-tokens 500", "counted in --prompt-tokens"),
        ("predict --cached-share 0.5 --first-order", "first-order"),
        ("predict --draft-tokens 3", "needs --draft-method"),
        ("predict --draft-method mtp --draft-tokens 1 --acceptance-length 2.5", "at most 2 tokens"),
        ("predict --draft-method eagle --draft-tokens 2 --draft-steps 3", "--draft-steps 3"),
        ("plan --rate 1 --acceptance-length 2", "needs --draft-method"),
        ("check --tok-s 9 --draft-method mtp --speculative 2 --acceptance-length 2", "Leave one out"),
    ],
)
def test_contradictions_are_refused(cli, line, said):
    assert said in refusal(cli, f"{line} {H100}")


def test_predict_shows_where_speculation_stops_paying(cli):
    shown = text(cli, f"predict {H100} --draft-method mtp --acceptance-length 2 --prompt-tokens 100")
    assert re.search(r"stops paying above \d+ concurrent requests", shown)
    assert "has no MTP layer" in shown


def test_check_raises_the_ceiling_by_the_draft_and_by_the_hits(cli):
    def ceiling(flags):
        return ask(cli, f"check {H100} --dtype bf16 --tok-s 9 {flags}")["ceiling_tok_s"]

    stream = "--concurrency 1 --prompt-tokens 100 --output-tokens 100"
    assert ceiling(f"{stream} --draft-method eagle3 --draft-tokens 2") == ceiling(f"{stream} --speculative 3")
    prefill = "--concurrency 8 --prompt-tokens 4000 --output-tokens 1"
    assert ceiling(f"{prefill} --cached-share 0.5") == pytest.approx(2 * ceiling(prefill), rel=0.05)


def test_a_fit_tells_hits_from_mfu_and_hands_them_on(cli, tmp_path):
    """Rows of one client, on a roofline of efficiency 0.3 and MFU 0.2, with 70% hits."""
    lines = ["gpu,model,concurrency,prompt_tokens,output_tokens,cached_share,ttft_ms,tpot_ms"]
    for prompt in (2000, 4000, 8000, 16000):
        ttft_ms = 0.3 * prompt * (13.96e9 + 4 * 32 * 4096 * 0.85 * prompt) / (989.4e9 * 0.2)
        lines.append(f"h100,llama-3.1-8b,1,{prompt},100,0.7,{ttft_ms},{(15.01e9 + prompt * 131072) / (3.35e9 * 0.3)}")
    (tmp_path / "runs.csv").write_text("\n".join(lines))
    assert ask(cli, "fit runs.csv")["series"][0]["factors"]["mfu"]["value"] == pytest.approx(0.2, rel=0.1)
    assert ask(cli, "predict --calibration latest --cached-share latest --rate 1")["cached_share"] == pytest.approx(0.7)
    assert "add --cached-share 0.70" in text(cli, "predict --calibration latest --rate 1")


@pytest.mark.slow
def test_a_plan_needs_fewer_gpus_where_sessions_stay_with_their_cache(cli):
    chat = f"plan {H100} --tp 1 --dtype bf16 --rate 60 --turns 4 --prompt-tokens 4000 --output-tokens 8 --think-time 1s"
    sticky, scattered = (ask(cli, f"{chat} {flag}")["plans"][0] for flag in ("--routing session", ""))
    assert sticky["cached_share"] == pytest.approx(1 - (4000 + 3 * 101) / (4 * 4000 + 6 * 108), abs=0.01)
    assert scattered["cached_share"] < 0.1
    assert scattered["gpus"] > 2.5 * sticky["gpus"]
    assert max(sticky["load"], scattered["load"]) <= 0.9


def exchange(bodies, **settings):
    """Send completions one after another. Returns their events, and the metrics before and after."""

    async def main():
        server = SimulatedServer(deployment(**settings), TRUTH, timer=lambda *_: 0.0)
        stepping, replies = asyncio.create_task(server.engine.run()), []
        async with TestClient(TestServer(server.app())) as client:
            readings = [parse_reading(await (await client.get("/metrics")).text())]
            for body in bodies:
                options = {"stream": True, "stream_options": {"include_usage": True}}
                events = (await (await client.post("/v1/completions", json=body | options)).text()).split("\n\n")
                replies.append([json.loads(event.removeprefix("data: ")) for event in events[:-2]])
            readings.append(parse_reading(await (await client.get("/metrics")).text()))
        stepping.cancel()
        return replies, readings

    return asyncio.run(main())


@pytest.mark.parametrize(("caching", "hits"), [(None, [0, 32, 0, 48]), (False, [0] * 4)])
def test_the_simulated_server_caches_whole_blocks_of_prompts_and_replies(caching, hits):
    words = " ".join(map(str, range(40)))
    bodies = [
        {"prompt": words},
        {"prompt": words},
        {"prompt": words, "cache_salt": "other"},
        {"prompt": f"{words}{' the' * 16} and then"},
    ]
    replies, (_, reading) = exchange(bodies, prefix_caching=caching)
    assert [events[-1]["usage"]["prompt_tokens_details"]["cached_tokens"] for events in replies] == hits
    assert (reading.cache_hits or 0) == sum(hits)


@pytest.mark.parametrize("engine", ["vllm", "sglang"])
def test_the_simulated_server_speculates_and_its_metrics_tell_the_acceptance(engine):
    [events], readings = exchange([{"prompt": "a", "max_tokens": 101}], engine=engine, acceptance_length=2.5, **EAGLE)
    assert sorted({len(event["choices"][0]["text"].split()) for event in events[1:-1]}) == [2, 3]
    assert _acceptance_length(readings) == 2.5


@pytest.mark.parametrize(
    ("info", "method"),
    [
        ({"speculative_algorithm": "EAGLE", "model_path": "a", "speculative_draft_model_path": "a"}, "mtp"),
        ({"speculative_algorithm": "EAGLE", "model_path": "a", "speculative_draft_model_path": "b"}, "eagle"),
        ({"speculative_algorithm": "STANDALONE"}, None),
    ],
)
def test_sglang_tells_its_draft(info, method):
    class Pages:
        def document(self, route):
            return info | {"speculative_num_draft_tokens": 4, "speculative_num_steps": 3}

        def values(self, metric):
            return []

    told = ENGINES["sglang"].read_settings(Pages())
    assert (told["draft_method"], told["draft_tokens"], told["draft_steps"]) == (method, 3, 3)


@pytest.mark.slow
def test_a_calibration_predicts_the_hits_of_its_workload():
    record = calibrate(SimulatedBench(simulator()), prompt_tokens="2000", prefix_tokens="1400", rate="20", requests=60)
    assert max(abs(gap.gap) for gap in record.gaps) < 0.05


@pytest.mark.slow
def test_a_speculating_server_is_calibrated_by_the_step():
    truth = simulator(replace(TRUTH, draft_overhead_s=3e-4), acceptance_length=2.2, **EAGLE)
    record = calibrate(SimulatedBench(truth), believed=deployment(**EAGLE), rate="8", requests=40)
    found = central(record.factors.engine)
    assert (found.bandwidth_efficiency, found.mfu) == pytest.approx((0.62, 0.43), rel=0.1)
    assert acceptance_length(deployment(**EAGLE), found) == pytest.approx(2.2, rel=0.03)
    assert max(abs(gap.gap) for gap in record.gaps) < 0.1

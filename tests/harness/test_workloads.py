"""The simulator, `calibrate` and `plan` take the same workloads as `load`."""

import json

import pytest

from roofcal.calibration.decide.traffic import Traffic
from roofcal.calibration.model.simulation import simulate
from roofcal.harness.flags.measure import LoadOptions
from roofcal.harness.workload import read_workload, workload_conditions
from roofcal.loadgen.endpoint import make_endpoint
from roofcal.loadgen.run.priming import counted_by_server
from roofcal.loadgen.server.handshake import probe
from tests.calibration.test_simulate import FACTORS, deployment, toy_step
from tests.fake_server import fake_server
from tests.harness.answers import ask
from tests.harness.simulated_bench import SimulatedBench, calibrate, simulator

CHAT = {"prompt_tokens": 100, "turn_tokens": 7, "output_tokens": 3, "turns": 2, "think_time": 1, "requests": 2}
PLAN = "plan --model llama-3.1-8b --gpu h100 --dtype bf16 --tp 1"


def workload(**flags):
    return read_workload(LoadOptions.parse(**flags))


@pytest.mark.parametrize(
    ("flags", "replicas", "sent_ms"),
    [
        # A step is 10 ms and 1 ms a prefilled token, so the first turn takes 130 ms, and the second 140.
        ({"rate": 2, "arrivals": "constant"}, 1, [0, 1130, 500, 1630]),
        ({"rate": "inf"}, 1, [0, 1230, 0, 1230]),
        ({"rate": "inf"}, 2, [0, 1130, 0, 1130]),
        ({"concurrency": 1}, 1, [0, 1130, 1270, 2400]),
    ],
)
def test_a_simulated_turn_waits_for_the_reply_and_the_think_time(flags, replicas, sent_ms):
    described = workload(**CHAT, **flags)
    schedule = described.schedule(*described.loads()[0])
    served = deployment(replicas=replicas, prefix_caching=False)
    rows = simulate(served, FACTORS, schedule, timer=toy_step).samples.requests
    assert (1e3 * rows["scheduled_s"]).tolist() == pytest.approx(sent_ms)
    assert rows["turn"].tolist() == [0, 1, 0, 1]


@pytest.mark.slow
def test_a_calibration_offers_sessions_at_shares_of_its_capacity_in_requests():
    bench = SimulatedBench(simulator())
    record = calibrate(bench, turns=4, think_time="200ms", prompt_tokens=300, output_tokens=40)
    shares = [4 * run.rate / record.server.capacity_req_s for run in bench.runs]
    assert shares == pytest.approx([0.25, 0.5, 0.8, 3], rel=0.05)
    assert ([len(run.turns) for run in bench.runs], any(gap.flagged for gap in record.gaps)) == ([4] * 4, False)


def test_the_lengths_of_text_are_learnt_from_the_server(tmp_path):
    (path := tmp_path / "p.jsonl").write_text("\n".join(json.dumps({"text": "a " * words}) for words in (50, 300)))
    with fake_server() as fake:  # it counts words, and adds 7 tokens to a chat
        endpoint = make_endpoint(fake.url, api="chat")
        own = counted_by_server(workload(prompts=path).own, endpoint, probe(endpoint))
    assert (own.tokens_per_byte, own.template_tokens) == (0.5, 7)


def test_a_plan_counts_every_turn_and_hands_the_sessions_to_its_load_test(cli):
    answer = ask(cli, f"{PLAN} --rate 5 --turns 3 --think-time 2s --prompt-tokens 500 --output-tokens 20")
    assert (answer["rate"], answer["prompt_tokens"]) == (15, 620)
    assert [
        flag for flag in ("--rate 5 ", "--turns 3 ", "--think-time 2s ") if flag not in answer["verify_command"]
    ] == []


def test_a_ramp_is_planned_for_its_peak(cli):
    answer = ask(cli, f"{PLAN} --ramp 2..9 --output-tokens 20")
    assert (answer["rate"], "--rate 9 " in answer["verify_command"]) == (9, True)


def test_a_trial_of_long_sessions_still_reaches_their_full_load():
    sample = workload(turns=10, think_time=600).sample(100)
    excerpt = Traffic(200, sample).excerpt(replicas=1, in_flight=10)
    thinking_s = 9 * float(excerpt.schedule.sessions.think_s.max())
    assert thinking_s < excerpt.warmup_s < excerpt.schedule.arrival_s[-1] / 2
    assert excerpt.schedule.rate == pytest.approx(20, rel=0.1)


def test_traces_that_differ_only_in_what_their_prompts_share_are_not_the_same_work(tmp_path):
    def conditions(*blocks):
        rows = [{"timestamp": 1000 * at, "input_length": 1024, "output_length": 4} for at in range(len(blocks))]
        trace = tmp_path / "trace.jsonl"
        trace.write_text("\n".join(json.dumps(row | ids) for row, ids in zip(rows, blocks, strict=True)))
        options = LoadOptions.parse(trace=trace, time_unit="ms")
        return workload_conditions(read_workload(options), options)

    shared, apart = ({"hash_ids": [1, 2]}, {"hash_ids": [1, 3]}), ({"hash_ids": [1, 2]}, {"hash_ids": [4, 3]})
    found = [conditions(*blocks) for blocks in (shared, apart, ({}, {}))]
    assert conditions(*shared) == found[0]
    assert len({one["workload.trace_blocks_sha256"].value for one in found}) == 3
    assert len({one["workload.trace_sha256"].value for one in found}) == 1

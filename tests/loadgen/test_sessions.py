"""Sessions, ramps and a fixed prefix: their schedules, and their pacing on a controlled clock."""

import json
import math
import random

import numpy as np
import pytest

from roofcal.harness.flags.measure import LoadOptions
from roofcal.harness.workload import read_workload
from roofcal.loadgen.client.job import Job
from roofcal.loadgen.client.session_pacing import new_pacer
from roofcal.loadgen.endpoint import Dialect, make_endpoint
from roofcal.loadgen.workload.bodies import Requests
from roofcal.loadgen.workload.schedules import first_part, fit_context
from roofcal.loadgen.workload.sessions import whole_prompts
from roofcal.loadgen.workload.traces import encode_trace, load_trace, read_stored_trace
from roofcal.results.errors import InputError
from roofcal.results.schema.requests import Outcome

CHAT = {"prompt_tokens": 20, "turn_tokens": 5, "output_tokens": 3, "turns": 3, "arrivals": "constant"}
TOOLS = [{"type": "function", "function": {"name": "find"}}]


def workload(**flags):
    return read_workload(LoadOptions.parse(**flags))


def schedule_of(**flags):
    described = workload(**flags)
    return described.schedule(*described.loads()[0])


def replay(described, *, api="chat", takes_s=1.0, fails=(), reply=lambda index: f' "re" {index} é', shard=0, shards=1):
    """Run a pacer against a server whose every reply takes as long. Returns each request's index, time and body."""
    schedule, own = described.schedule(*described.loads()[0]), described.own.prompts if described.own else ()
    endpoint, dialect = make_endpoint("localhost:1"), Dialect(model="m", api=api)
    job = Job(endpoint=endpoint, dialect=dialect, schedule=schedule, content_seed=1, shard=shard, shards=shards)
    requests = Requests(endpoint, dialect, schedule, 1, own)
    pacer, sent, in_flight = new_pacer(job, requests), [], []
    pacer.start(0.0)
    while in_flight or not pacer.exhausted:
        if in_flight and in_flight[0].now <= pacer.due_s:
            pacer.ended(in_flight.pop(0))
            continue
        due_s, (exchange, request) = pacer.due_s, pacer.take()
        pacer.advance()
        sent.append((exchange.index, round(due_s, 4), json.loads(request.partition(b"\r\n\r\n")[2])))
        exchange.now = due_s + takes_s
        if exchange.index in fails:
            exchange.fail(Outcome.HTTP, "no")
        elif exchange.text is not None:
            exchange.text.append(reply(exchange.index))
        in_flight.append(exchange)
    held = requests._transcripts.keys() | requests._own_requests.keys()
    assert not held & times(sent).keys(), "a session that has ended must free its history"
    return sent


def times(sent):
    return {index: at_s for index, at_s, _ in sent}


def said(body):
    return [(message["role"], message["content"]) for message in body["messages"]]


@pytest.fixture
def saved(tmp_path):
    def save(*rows):
        (path := tmp_path / "given").write_text("\n".join(r if isinstance(r, str) else json.dumps(r) for r in rows))
        return path

    return save


def test_sessions_arrive_open_loop_and_each_turn_waits_for_the_reply_and_the_think_time():
    sent = replay(workload(**CHAT, rate=2, requests=2, think_time="250ms"))
    assert times(sent) == {0: 0, 1: 1.25, 2: 2.5, 3: 0.5, 4: 1.75, 5: 3.0}


def test_a_turn_carries_the_history_with_the_servers_own_replies():
    first, second, third = (body for _, _, body in replay(workload(**CHAT, requests=1)))
    assert (third["messages"][:3], second["messages"][:1]) == (second["messages"], first["messages"])
    assert said(third)[1::2] == [("assistant", ' "re" 0 é'), ("assistant", ' "re" 1 é')]
    assert [len(text.split()) for _, text in said(third)[::2]] == [20, 5, 5]
    assert schedule_of(**CHAT, requests=1).prompt_tokens.tolist() == [20, 28, 36]


def test_on_completions_the_history_is_one_text_and_half_a_character_does_not_break_it():
    first, second, _ = (
        body for _, _, body in replay(workload(**CHAT, requests=1), api="completions", reply=lambda _: "\ud83d")
    )
    assert second["prompt"].startswith(first["prompt"] + "\ufffd ")


def test_a_failed_turn_ends_its_session_and_no_other():
    assert set(times(replay(workload(**CHAT, requests=2), fails=[1]))) == {0, 1, 3, 4, 5}


def test_a_closed_loops_client_finishes_a_session_before_the_next_and_stops_on_time(monkeypatch):
    monkeypatch.setattr("roofcal.loadgen.client.pacing.monotonic", lambda: 0.0)
    flags = CHAT | {"arrivals": None, "turns": 2, "concurrency": 1, "think_time": 1}
    assert times(replay(workload(**flags, requests=2))) == {0: 0, 1: 2, 2: 3, 3: 5}
    assert times(replay(workload(**flags, duration=4.5))) == {0: 0, 1: 2, 2: 3}


def test_shards_split_a_schedule_by_whole_sessions():
    described = workload(**CHAT | {"turns": "1..4"}, requests=9)
    parts = [times(replay(described, shard=shard, shards=2)) for shard in (0, 1)]
    assert parts[0] | parts[1] == times(replay(described))
    assert not parts[0].keys() & parts[1].keys()


def test_ten_thousand_sessions_can_be_open_at_once():
    sent = replay(workload(**CHAT | {"turns": 2}, rate=1000, requests=10_000, think_time=60))
    assert [len(body["messages"]) for _, _, body in sent] == [1] * 10_000 + [3] * 10_000


def test_a_fixed_prefix_is_one_system_message_under_prompts_that_vary():
    described = workload(prefix_tokens=30, prompt_tokens="40..90", requests=20)
    bodies = [said(body) for _, _, body in replay(described)]
    ((role, system),) = {body[0] for body in bodies}
    assert (role, len(system.split()), len({body[1] for body in bodies})) == ("system", 30, 20)
    assert [30 + len(body[1][1].split()) for body in bodies] == described.schedule(1, None).prompt_tokens.tolist()


def test_whole_prompts_match_a_plain_loop():
    draws = random.Random(0)
    for _ in range(50):
        rows = [(draws.randint(1, 99), draws.randint(1, 99), k > 0 and draws.random() < 0.7) for k in range(20)]
        expected = []
        for k, (added, _, carries) in enumerate(rows):
            expected.append(added + (expected[-1] + rows[k - 1][1] if carries else 0))
        assert whole_prompts(*map(np.array, zip(*rows, strict=True))).tolist() == expected


def test_a_session_ends_before_the_turn_that_overflows_the_context():
    fitted = fit_context(schedule_of(**CHAT, requests=2), 35)
    assert (fitted.prompt_tokens.tolist(), fitted.sessions.turn.tolist()) == ([20, 28, 20, 28], [0, 1, 0, 1])


@pytest.mark.parametrize(
    ("flags", "per_10_s"),
    [
        ({"ramp": "0..40", "duration": 40}, [50, 150, 250, 350]),
        ({"ramp": "40..0", "duration": 40}, [350, 250, 150, 50]),
        ({"ramp": (10, 40), "duration": 40, "warmup": 10}, [100, 150, 250, 350]),
        ({"ramp": "0..40", "requests": 800}, [50, 150, 250, 350]),
    ],
)
def test_a_ramps_rate_changes_linearly_after_the_warm_up(flags, per_10_s):
    arrival_s = schedule_of(**flags, arrivals="constant").arrival_s
    assert np.histogram(arrival_s, [0, 10, 20, 30, 40])[0] == pytest.approx(per_10_s, abs=1)


@pytest.mark.parametrize(("text", "mean_s"), [("2", 2), ("500ms..1.5s", 1), ("exponential:3s", 3), ("0..4", 2)])
def test_think_times_have_the_mean_asked_for(text, mean_s):
    think_s = schedule_of(turns=5, think_time=text, requests=2000).sessions.think_s
    assert think_s.mean() == pytest.approx(mean_s, rel=0.03)


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ({"think_time": 1}, "Add --turns"),
        ({"turn_tokens": 5}, "Add --turns"),
        ({"turns": 2, "think_time": "lognormal:0,1"}, "cannot have 0"),
        ({"turns": 2, "think_time": "soon"}, "500ms..5s"),
        ({"turns": 70_000, "requests": 1}, "limit is 65,535"),
        ({"turns": 2000, "turn_tokens": "10k", "requests": 1}, "grows to"),
        ({"turns": 2, "scenario": "multi-stream"}, "--turns does not go"),
        ({"prefix_tokens": 100, "prompt_tokens": 100}, "counted in the prompt"),
        ({"prefix_tokens": 10, "shared_prefix": 0.5}, "does not go"),
        ({"ramp": "5"}, "such as 1..20"),
        ({"ramp": "0..0"}, "such as 1..20"),
        ({"ramp": "1..2", "rate": 3}, "--rate does not go with --ramp"),
        ({"ramp": "1..2", "concurrency": 3}, "--ramp does not go"),
        ({"ramp": "1..2", "duration": 5, "warmup": 5}, "covers the whole ramp"),
    ],
)
def test_flags_that_cannot_work_are_refused(flags, words):
    with pytest.raises(InputError, match=words):
        schedule_of(**flags)


def mooncake(session, prompt, **more):
    return {"session_id": session, "input_length": prompt, "output_length": 10, **more}


def test_a_traces_turn_waits_for_its_time_and_for_the_reply_and_its_history_grows(saved):
    path = saved(*(mooncake("a", n, timestamp=at) for at, n in ((0, 100), (1000, 20), (2000, 20))))
    assert load_trace(path).schedule.prompt_tokens.tolist() == [100, 130, 160]
    assert times(replay(workload(trace=path), takes_s=0.1)) == {0: 0, 1: 1, 2: 2}
    assert times(replay(workload(trace=path), takes_s=1.5)) == {0: 0, 1: 1.5, 2: 3}
    assert times(replay(workload(trace=path, time_scale=2), takes_s=0.1)) == {0: 0, 1: 0.5, 2: 1}


def test_a_traces_delay_counts_from_the_reply_and_survives_the_record(saved, tmp_path):
    rows = [mooncake("b", 50, timestamp=3000), mooncake("a", 100, timestamp=0), mooncake("b", 7, delay=100)]
    path = saved(*rows, mooncake("a", 20, delay=500))
    assert times(replay(workload(trace=path))) == {0: 0, 1: 1.5, 2: 3, 3: 4.1}
    (tmp_path / "kept.npz").write_bytes(encode_trace(load_trace(path).schedule))
    kept = read_stored_trace(tmp_path / "kept.npz")
    assert (kept.prompt_tokens.tolist(), kept.sessions.think_s[1]) == ([100, 130, 50, 67], 0.5)
    assert len(first_part(kept, 1, None)) == 2


def test_bailians_rows_are_whole_prompts_that_wait_for_their_parents(saved):
    def row(chat, parent, at_s, blocks):
        lengths = {"input_length": 16 * len(blocks), "output_length": 5, "hash_ids": blocks}
        return {"chat_id": chat, "parent_chat_id": parent, "timestamp": at_s, **lengths}

    path = saved(row(0, -1, 0, [1]), row(1, -1, 0.2, [2]), row(2, 0, 0.5, [1, 3]), row(3, 0, 0.7, [1, 4]))
    sent = replay(workload(trace=path), api="completions", fails=[0])
    assert times(sent) == {0: 0, 1: 1, 2: 0.2, 3: 0.7}  # the branch is a session of its own
    prompts = {index: body["prompt"].split() for index, _, body in sent}
    assert (len(prompts[1]), prompts[1][:16]) == (32, prompts[0])


@pytest.mark.parametrize(
    ("column", "lengths", "whole", "warns"),
    [
        ("prompt_tokens", (100, 150), [100, 150], False),
        ("prompt_tokens", (100, 40), [100, 150], True),
        ("new_tokens", (100, 150), [100, 260], False),
        ("input_length", (100, 150), [100, 260], True),
    ],
)
def test_a_trace_says_where_it_assumed_that_lengths_leave_out_the_history(saved, column, lengths, whole, warns):
    trace = load_trace(saved(f"time_s,conversation_id,{column},osl", f"0,a,{lengths[0]},10", f"1.5,a,{lengths[1]},10"))
    assert (trace.schedule.prompt_tokens.tolist(), bool(trace.notices)) == (whole, warns)


def sharegpt(*speakers):
    return [{"from": speaker, "value": f"{speaker} {place}"} for place, speaker in enumerate(speakers)]


def user(text):
    return {"role": "user", "content": text}


@pytest.mark.parametrize(
    "rows",
    [
        [
            [
                {
                    "id": "x",
                    "conversations": [
                        {"from": "human", "value": "A"},
                        {"from": "gpt", "value": "x"},
                        {"from": "human", "value": "B"},
                    ],
                }
            ]
        ],
        [
            {
                "model": "vicuna",
                "conversation": [user("A") | {"toxic": False}, {"role": "assistant", "content": "x"}, user("B")],
            }
        ],
        [{"conversation": [{"human": "A", "assistant": "x"}, {"human": "B", "assistant": "y"}]}],
        [
            {
                "messages": [
                    user("A"),
                    {"role": "assistant", "content": "x"},
                    user("B"),
                    {"role": "assistant", "content": "y"},
                ]
            }
        ],
        [{"question_id": 81, "turns": ["A", "B"]}],
        [{"session_id": "s", "turns": [{"text": "A"}, {"text": "B"}]}],
        [{"session_id": 0, "text": "A"}, {"session_id": 0, "text": "B"}],
        [{"session_id": 0, "messages": [user("A")]}, {"session_id": 0, "messages": [user("B")]}],
        ["conversation_id,prompt", "7,A", "7,B"],
    ],
)
def test_every_form_of_conversation_is_replayed_with_the_servers_replies(saved, rows):
    sent = replay(workload(prompts=saved(*rows), output_tokens=9, think_time=2), reply=lambda _: "real")
    messages = [user("A"), {"role": "assistant", "content": "real"}, user("B")]
    assert sent[1:] == [(1, 3, {"model": "m", "stream": True, "max_tokens": 9, "messages": messages})]


def test_a_row_that_ends_with_a_question_is_one_request_unless_turns_are_asked_for(saved):
    messages = [
        user("A"),
        {"role": "assistant", "content": "x"},
        user("B"),
        {"role": "assistant", "content": "y"},
        user("C"),
    ]
    path = saved({"messages": messages})
    assert [body["messages"] for _, _, body in replay(workload(prompts=path))] == [messages]
    assert [len(body["messages"]) for _, _, body in replay(workload(prompts=path, turns=2))] == [1, 3]


def test_tools_go_with_every_turn_and_a_result_follows_the_call_that_it_answers(saved):
    entries = [{"from": "human", "value": "A"}, {"from": "function_call", "value": '{"name": "find", "arguments": {}}'}]
    entries += [{"from": "observation", "value": "found"}, {"from": "gpt", "value": "x" * 40}]
    path = saved({"conversations": entries, "system": "S", "tools": '[{"name": "find"}]', "temperature": 0.1})
    first, second = (body for _, _, body in replay(workload(prompts=path)))
    assert (first["tools"], second["tools"], second["temperature"], second["max_tokens"]) == (TOOLS, TOOLS, 0.1, 10)
    assert [role for role, _ in said(second)] == ["system", "user", "assistant", "tool"]
    assert second["messages"][2]["tool_calls"][0]["id"] == second["messages"][3]["tool_call_id"]


def test_text_that_opens_every_prompt_is_a_prefix_for_the_model(saved):
    rows = [{"system": "s" * 400, "prompt": letter * 40} for letter in "abc"]
    schedule = schedule_of(prompts=saved(*rows))
    assert (schedule.prefix_tokens, schedule.prompt_tokens.tolist()) == (100, [110] * 3)
    assert schedule_of(prompts=saved(*rows, {"prompt": "other"})).prefix_tokens == 0


def test_cut_and_empty_conversations_are_read_as_they_come(saved):
    rows = [{"conversations": sharegpt(*speakers)} for speakers in (("gpt", "human", "gpt"), (), ("gpt",))]
    described = workload(prompts=saved(rows))
    assert [said(body) for _, _, body in replay(described)] == [[("user", "human 1")]]
    assert "2 conversations" in described.notices[0].message


@pytest.mark.parametrize("flag", ["trace", "prompts"])
def test_real_text_is_sent_at_its_real_times(saved, flag):
    rows = [{"time_s": 12, "text": "late"}, {"time_s": 10, "text": "early", "session_id": "a"}]
    path = saved(*rows, {"text": "again", "session_id": "a", "delay_ms": 250})
    sent = replay(workload(**{flag: path}))
    assert [(at_s, said(body)[-1][1]) for _, at_s, body in sent] == [(0, "early"), (1.25, "again"), (2, "late")]
    assert all("time_s" not in body for _, _, body in sent)


def test_a_trace_gives_its_times_and_output_lengths_to_prompts_from_another_file(saved, tmp_path):
    (tmp_path / "t.csv").write_text("time_s,isl,osl\n0,9,4\n0.5,9,6\n0.75,9,8\n")
    sent = replay(workload(trace=tmp_path / "t.csv", prompts=saved({"text": "A"}, {"text": "B"})), api="completions")
    assert [(at_s, body["prompt"], body["max_tokens"]) for _, at_s, body in sent] == [
        (0, "A", 4),
        (0.5, "B", 6),
        (0.75, "A", 8),
    ]


def test_rows_that_hold_their_whole_history_are_sent_as_given_after_the_reply(saved):
    whole = [user("A"), {"role": "assistant", "content": "x"}, user("B")]
    path = saved({"session_id": 1, "messages": whole[:1]}, {"session_id": 1, "messages": whole, "delay": 500})
    assert [(at_s, body["messages"]) for _, at_s, body in replay(workload(prompts=path))] == [
        (0, whole[:1]),
        (1.5, whole),
    ]


@pytest.mark.parametrize(
    ("rows", "flags", "words"),
    [
        ([{"conversations": [{"from": "narrator", "value": "A"}]}], {}, "line 1: .*from 'narrator'"),
        ([{"conversations": [{"from": "human"}]}], {}, "no text"),
        ([{"turns": [{"text": "A", "delay": "long"}]}], {}, "delay is 'long'"),
        ([{"text": "A", "session_id": 1, "delay": -1}], {}, "delay is -1"),
        ([{"text": "A"}], {"think_time": 1}, "file of conversations"),
        ([{"text": "A"}], {"turns": 2}, "this file has none"),
        ([{"turns": ["A", "B"]}], {"turns": "1..2"}, "Give one number"),
    ],
)
def test_conversations_that_cannot_be_replayed_are_refused(saved, rows, flags, words):
    with pytest.raises(InputError, match=words):
        workload(prompts=saved(*rows), **flags)


def test_the_shared_cases_are_conversations(shared):
    timed, delayed = (load_trace(shared / f"cases/session-{name}.jsonl").schedule for name in ("timed", "delay"))
    assert (timed.prompt_tokens.tolist(), delayed.prompt_tokens.tolist()) == ([100, 130, 160], [100, 130])
    assert math.isclose(delayed.sessions.think_s[1], 0.5)
    sent = replay(workload(prompts=shared / "cases/sharegpt.json"))
    assert [said(body) for _, _, body in sent] == [[("user", f"tell me {number}")] for number in range(4)]

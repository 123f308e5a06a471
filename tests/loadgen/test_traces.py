import json

import pytest

from roofcal.loadgen.workload.own_prompts import read_prompts
from roofcal.loadgen.workload.schedules import faster, first_part
from roofcal.loadgen.workload.traces import encode_trace, load_trace, read_stored_trace
from roofcal.results.errors import InputError

REQUESTS = [(0, 100, 10), (1.5, 2000, 20), (62, 300, 30)]


@pytest.fixture
def saved(tmp_path):
    def save(text):
        (path := tmp_path / "trace").write_text(text)
        return path

    return save


def read_trace(path, time_scale=1):
    return faster(load_trace(path).schedule, time_scale)


def requests(schedule):
    return list(zip(schedule.arrival_s, schedule.prompt_tokens, schedule.output_tokens, strict=True))


@pytest.mark.parametrize(
    "text",
    [
        pytest.param(
            "TIMESTAMP,ContextTokens,GeneratedTokens\n2024-05-10 23:59:00.2500000,100,10\n"
            "2024-05-10 23:59:01.7500000,2000,20\n2024-05-11 00:00:02.2500000,300,30\n",
            id="azure",
        ),
        pytest.param(
            "Timestamp,Model,Request tokens,Response tokens,Total tokens,Log Type\n5,A,100,10,110,API log\n"
            "6.5,A,2000,20,2020,API log\n7,A,50,0,50,API log\n67,B,300,30,330,API log\n",
            id="burstgpt-with-a-failed-request",
        ),
        pytest.param(
            '{"timestamp":0,"input_length":100,"output_length":10}\n{"timestamp":1500,"input_length":2000,'
            '"output_length":20}\n{"timestamp":62000,"input_length":300,"output_length":30}\n',
            id="mooncake-in-milliseconds",
        ),
        pytest.param(
            "\ufeffTraffic in May;;\r\n\r\nTIME (S);Output Tokens;Prompt Tokens\r\n62;30;300\r\n;;\r\n0;10;100\r\n"
            "1,5;20;2000\r\n",
            id="spreadsheet-unsorted",
        ),
        pytest.param(
            "time\tinput\toutput\n13/05/2024 10:00:00\t100\t10\n13/05/2024 10:00:01.5\t2,000\t20\n"
            "13/05/2024 10:01:02\t300\t30\n",
            id="day-first",
        ),
        pytest.param("timestamp,input_length,output_length\n0,100,10\n1.5,2000,20\n62,300,30\n", id="not-mooncake"),
        pytest.param("arrival_ms,isl,osl\n0,100,10\n1500,2000,20\n62000,300,30\n", id="unit-in-the-name"),
        pytest.param("ts,isl,osl\n1715000000000,100,10\n1715000001500,2000,20\n1715000062000,300,30\n", id="unix-ms"),
    ],
)
def test_every_form_gives_the_same_schedule(saved, text):
    assert requests(read_trace(saved(text))) == REQUESTS


def test_the_order_of_simultaneous_rows_does_not_matter(saved):
    one = requests(read_trace(saved("t,isl,osl\n0,5,1\n0,9,2\n0,5,3\n")))
    assert one == requests(read_trace(saved("t,isl,osl\n0,5,3\n0,9,2\n0,5,1\n")))


def test_a_time_scale_of_two_is_twice_as_fast(saved):
    assert read_trace(saved("t,isl,osl\n4,1,1\n10,1,1\n"), 2).arrival_s.tolist() == [0, 3]


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("t,isl\n0,1\n", "no column named output_tokens"),
        ("t,isl,osl\n0,1,1\n1,many,1\n", "line 3: isl 'many'"),
        ("t,isl,osl\n0,1,1\n1,-4,1\n", "line 3: isl is -4"),
        ("t,isl,osl\n0,1,\n", "line 2: osl is empty"),
        ("t,isl,osl\n,1,1\n", "line 2: t is empty"),
        ("t,isl,osl\n0,1,1\n2024-05-10 10:00,1,1\n", "line 3: t mixes dates"),
        ("t,isl,osl\n45425.76094,1,1\n45425.76099,1,1\n", "Name the column time_s or time_days"),
        ("t,isl,osl\n0,1,0\n", "holds no request"),
        ('{"t":0,"isl":1,"osl":1,"hash_ids":[[1]]}\n', "line 1: hash_ids"),
    ],
)
def test_a_bad_trace_gets_the_line_and_the_cause(saved, text, words):
    with pytest.raises(InputError, match=words):
        read_trace(saved(text))


def test_shared_blocks_follow_their_rows_through_sorting_cutting_and_storing(saved, tmp_path):
    schedule = read_trace(
        saved(
            '{"timestamp":9,"input_length":100,"output_length":1,"hash_ids":[5]}\n'
            '{"timestamp":3,"input_length":1100,"output_length":1,"hash_ids":[70,71,72]}\n'
            '{"timestamp":1,"input_length":600,"output_length":1,"hash_ids":[70,99]}\n'
        )
    )
    (tmp_path / "t.npz").write_bytes(encode_trace(first_part(schedule, 2, None)))
    prefixes = read_stored_trace(tmp_path / "t.npz").prefixes
    assert (prefixes.starts.tolist(), prefixes.block_tokens) == ([0, 2, 5], 512)
    assert prefixes.blocks[0] == prefixes.blocks[2]
    assert len(set(prefixes.blocks)) == 4


def test_the_published_traces(shared):
    azure = load_trace(shared / "data/traces/AzureLLMInferenceTrace_conv.csv").schedule
    assert (len(azure), requests(azure)[:2]) == (2000, [(0, 374, 44), (4.314579, 396, 109)])
    mooncake = load_trace(shared / "data/traces/mooncake_conversation_trace.jsonl").schedule
    assert (len(mooncake), mooncake.prefixes.block_tokens) == (2000, 512)
    assert 60 < mooncake.arrival_s[-1] < 3600  # the whole trace covers an hour


def test_own_prompts_are_text_or_messages(saved):
    own = read_prompts(saved('{"prompt":" Hi ","max_tokens":5}\n\n{"messages":[{"role":"user","content":"Yo"}]}\n'))
    assert (own.prompts[0], own.rows.output_tokens.tolist(), own.need_chat) == (" Hi ", [5, 0], True)
    with pytest.raises(InputError, match="line 2: there is no prompt"):
        read_prompts(saved('{"prompt":"a"}\n{"prompt":7}\n'))


def jsonl(times, **more):
    return "\n".join(json.dumps({"timestamp": time, "input_length": 32, "output_length": 1} | more) for time in times)


def csv(times, header="time,isl,osl"):
    return "\n".join([header, *(f"{time},32,1" for time in times)])


@pytest.mark.parametrize(
    ("text", "span_s", "codes"),
    [
        (jsonl([0.5, 1, 3.5], hash_ids=[1, 2]), 3, ["trace_assumed"]),
        (jsonl([0, 1, 3], hash_ids=[1, 2], parent_chat_id=-1), 3, ["unused_columns"]),
        (jsonl([0, 1000, 3000], hash_ids=[1, 2]), 3, []),
        (jsonl([0, 1000, 3000], hash_ids=[1, 2, 3]), 3, ["trace_assumed"]),
        (jsonl([0, 50]), 0.05, ["trace_assumed"]),
        (csv([0, 1, 2, 900]), 900, []),
        (csv([0, 20, 40]), 40, ["trace_assumed"]),
        (csv([0, 2000], "Timestamp,Request tokens,Response tokens"), 2000, []),
        (csv([20240131235959, 20240201000002]), 3, []),
        (csv([20240131235959250, 20240201000002251]), 3.001, []),
        (csv([20240131235959, 20240201000002], "time_ns,isl,osl"), 0.069764, []),
        (csv([1_700_000_000_000_000, 1_700_000_003_000_000]), 3, []),
        (csv([0, 0, 0, 1, 1, 3]), 3, ["coarse_times"]),
        (csv(["2024-05-10 10:00", "2024-05-10 10:01"]), 60, []),
    ],
)
def test_the_unit_of_time_comes_from_evidence_and_an_assumption_is_stated(saved, text, span_s, codes):
    trace = load_trace(saved(text))
    assert (trace.schedule.arrival_s[-1], [notice.code for notice in trace.notices]) == (span_s, codes)


@pytest.mark.parametrize(
    "text",
    [
        csv([0, 30, 60], "timestamp,input_length,output_length"),
        csv([0, 3000, 6000]),
        jsonl([0, 1, 2]),
        jsonl([0.5, 300, 600.5], hash_ids=[1, 2]),
        csv([86_400_000_000_000, 86_400_000_000_900]),
    ],
)
def test_a_unit_in_doubt_is_asked_about_and_can_be_given(saved, text):
    with pytest.raises(InputError, match="give --time-unit"):
        load_trace(saved(text))
    in_s, in_ms = (load_trace(saved(text), unit).schedule.arrival_s[-1] for unit in ("s", "ms"))
    assert in_s == pytest.approx(1000 * in_ms)
    assert in_s in (60, 6000, 2, 600, 900)


@pytest.mark.parametrize(
    ("text", "words"),
    [
        (csv(["5/13/2024 10:00", "5/13/2024 10:00", "5/13/2024 10:01"]), "too coarse"),
        (csv([202405131000, 202405131000]), "too coarse"),
        (csv([20240513100000, 20240513106100]), "line 3: .* is not a date"),
        (csv(["23:59:58", "00:00:01"]), "cross midnight"),
        ("t\tisl\tosl\n0\t3.000\t1\n1\t512\t1\n", "line 2: isl '3.000' could be 3000 or 3"),
        ("t\tisl\tosl\n0\t1\t1\n1,250\t1\t1\n", "could be 1250 or 1.25"),
        (jsonl([0]) + '\n{"delay": 500, "input_length": 1, "output_length": 1}', "line 2: .*Add a session_id"),
    ],
)
def test_a_trace_that_would_be_replayed_wrongly_is_refused(saved, text, words):
    with pytest.raises(InputError, match=words):
        load_trace(saved(text))


def test_columns_that_are_not_used_are_named(saved):
    (notice,) = load_trace(saved(",t,isl,osl,max_tokens,Model,session_id,\n0,0,1,1,1,a,x,\n")).notices
    assert notice.message == "These columns of trace are not used: column 1, max_tokens, Model, session_id."


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("time_s;isl;osl\n0.5;1.000;1\n1.25;500;1\n", "line 2: isl '1.000' could be 1000 or 1"),
        (csv([0, 500, "1.000", "1.500"], "time_ms,isl,osl"), "line 4: time_ms '1.000' could be 1000 or 1"),
        (csv(["2024-11-03 01:59:59 PDT", "2024-11-03 01:00:00 PST"]), "line 3: .* time zones PDT and PST"),
        (csv(["24-03-05 23:59:59", "24-03-06 00:00:01"]), "two-digit year"),
        (csv([105958, 105959, 110000]), "HHMMSS"),
        (csv(["1.70000E+12"] * 3), "every digit"),
        (csv(["1.7001E+18", "1.7001E+18", "1.7002E+18"], "time_ns,isl,osl"), "every digit"),
        (csv([1_700_000_000_000, 1_700_000_000_500], "time_s,isl,osl"), "give --time-unit ms"),
        (csv([1_700_000_000, 1_700_000_001, 1_700_000_002_000]), "mix s and ms"),
        (csv(["2024-01-01 10:00:00,650", "2024-01-01 10:00:10,812"], "created_at,time_ms,isl,osl"), "in created_at"),
        (csv(["0,2.5", "1,0.3", "2,9.1"], "arrival,time,isl,osl"), "may be a latency"),
        (csv(["2024-01-01,10:00:00", "2024-01-02,10:00:02"], "date,time,isl,osl"), "date in the same column"),
    ],
)
def test_a_column_with_two_readings_is_refused_with_the_cause(saved, text, words):
    with pytest.raises(InputError, match=words):
        load_trace(saved(text))


@pytest.mark.parametrize(
    ("text", "arrival_s"),
    [
        (csv([0, 0.125, "1.250", 2]), [0, 0.125, 1.25, 2]),
        (csv(["1.000", "1.250"]), [0, 0.25]),
        (csv([0, 1, 2, 7.813]), [0, 1, 2, 7.813]),
        (csv([0, "1.2500", "2.500"]), [0, 1.25, 2.5]),
        (csv([0, "1.250", 1000], "time_s,isl,osl"), [0, 1.25, 1000]),
        (csv([0, 500, 1000.0], "time_ms,isl,osl"), [0, 0.5, 1]),
        (csv(["2024-11-03 01:59:57 PDT", "2024-11-03 01:59:59 PDT"]), [0, 2]),
        (csv(["Nov 03 2024 01:59:59 GMT-0700", "Nov 03 2024 01:00:01 GMT-0800"]), [0, 2]),
        (csv(["31/12/23 23:59:59", "01/01/24 00:00:01"]), [0, 2]),
        (csv([105959, 110000], "time_s,isl,osl"), [0, 4041]),
        (csv([105958, 105961, 106001]), [0, 3, 43]),
        (csv(["1.7E12", "1.7E12", "1.7000000005E12"]), [0, 0, 0.5]),
        (csv(["2024-01-01 10:00:00,20", "2024-01-01 10:00:01,1520"], "created_at,time_ms,isl,osl"), [0, 1.5]),
        (csv(["2024-01-01 10:00:00,812", "2024-01-01 10:00:10,650"], "timestamp,time_ms,isl,osl"), [0, 10]),
        (csv(["2024-01-01,10:00:00", "2024-01-01,10:00:02"], "date,time,isl,osl"), [0, 2]),
    ],
)
def test_a_column_that_settles_its_reading_is_read(saved, text, arrival_s):
    assert load_trace(saved(text)).schedule.arrival_s.tolist() == arrival_s


def test_a_name_that_belies_a_unix_time_is_doubted_and_can_be_overruled(saved):
    path = saved(csv([1_700_000_000, 1_700_000_002], "time_ms,isl,osl"))
    assert "give --time-unit s" in load_trace(path).notices[0].message
    assert load_trace(path, "s").schedule.arrival_s.tolist() == [0, 2]


def test_a_row_behind_a_hash_is_named_and_a_comment_is_not(saved):
    trace = load_trace(saved("t,isl,osl\n0,1,1\n#1,5,5\n# warm, then cold, twice\n# 2,5,5\n3,1,1\n"))
    (notice,) = trace.notices
    assert (trace.schedule.arrival_s.tolist(), "(lines 3, 5)" in notice.message) == ([0, 3], True)


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ('id\tprompt\n1\t"To be\n2\tsecond\n3\t5" tall\n', "line 2: a quote"),
        ('id;prompt\n1;"two\nlines"\n2;"Hamlet" is a play\n', "line 4: a quote"),
        ("prompt,max_tokens\nHi,5\nYo,7\nTotal,12\n", "Total row"),
    ],
)
def test_a_prompt_table_that_would_be_sent_wrongly_is_refused(saved, text, words):
    with pytest.raises(InputError, match=words):
        read_prompts(saved(text))


def test_quoted_prompts_keep_their_lines_and_quotes(saved):
    long = "word " * 40_000
    text = f'prompt\tmax_tokens\n"a\n2\t""b"" c"\t1\n5" tall\t1\n"{long}"\t"1" \nTotal\t1\n'
    assert read_prompts(saved(text)).prompts == ['a\n2\t"b" c', '5" tall', long, "Total"]

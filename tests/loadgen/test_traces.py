import pytest

from roofcal.loadgen.workload.own_prompts import read_prompts
from roofcal.loadgen.workload.schedules import first_part
from roofcal.loadgen.workload.traces import encode_trace, load_trace, read_stored_trace, read_trace
from roofcal.results.errors import InputError

REQUESTS = [(0, 100, 10), (1.5, 2000, 20), (62, 300, 30)]


@pytest.fixture
def saved(tmp_path):
    def save(text):
        (path := tmp_path / "trace").write_text(text)
        return path

    return save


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
    assert (own.prompts[0], own.output_tokens, own.need_chat) == (" Hi ", [5, 0], True)
    with pytest.raises(InputError, match="line 2: there is no prompt"):
        read_prompts(saved('{"prompt":"a"}\n{"prompt":7}\n'))

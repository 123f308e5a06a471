import json

import pytest

from roofcal.loadgen.endpoint import Dialect, make_endpoint
from roofcal.loadgen.workload.bodies import Bodies
from roofcal.loadgen.workload.own_prompts import read_prompts
from roofcal.results.errors import InputError

USER = [{"role": "user", "content": "Hi"}]
TOOLS = [{"type": "function", "function": {"name": "weather"}}]
OURS = {"model": "m", "stream": True, "max_tokens": 99}


@pytest.fixture
def read(tmp_path):
    def run(*rows):
        (path := tmp_path / "mine").write_text("\n".join(r if isinstance(r, str) else json.dumps(r) for r in rows))
        return read_prompts(path)

    return run


def sent(own, **extra_body):
    dialect = Dialect(model="m", api="chat" if own.need_chat else "completions")
    bodies = Bodies(make_endpoint("localhost:1", extra_body=extra_body), dialect, 0)
    limits = own.rows.output_tokens.tolist()
    return [json.loads(bodies.own(p, tokens or 99)) for p, tokens in zip(own.prompts, limits, strict=True)]


def said(own):
    return {notice.code: notice.message for notice in own.notices}


def test_every_field_is_sent_as_given_and_overrides_extra_body(read):
    row = {"messages": USER, "tools": TOOLS, "temperature": 0.1, "max_completion_tokens": 12, "seed": 0, "mine": [1]}
    own = read(row, {"prompt": "Hi", "max_tokens": 7})
    first, second = sent(own, temperature=1)
    assert first == OURS | row | {"max_tokens": 12}
    assert second == OURS | {"messages": USER, "max_tokens": 7, "temperature": 1}
    assert "tools, temperature, max_completion_tokens, seed, mine." in said(own)["prompt_fields"]
    assert own.digest != read(row | {"seed": 1}, {"prompt": "Hi", "max_tokens": 7}).digest


@pytest.mark.parametrize(
    ("row", "body", "unused"),
    [
        ({"instruction": "Add", "input": "1, 2", "output": "3"}, {"prompt": "Add\n\n1, 2"}, "output"),
        ({"instruction": "Sing", "input": ""}, {"prompt": "Sing"}, None),
        ({"question": "Who?", "context": "Me."}, {"prompt": "Who?\n\nMe."}, None),
        ({"prompt": "Hi", "text": "other", "stream": False}, {"prompt": "Hi"}, "text, stream"),
        ({"prompt": "Hi", "tools": TOOLS}, {"messages": USER, "tools": TOOLS}, None),
        ({"prompt": USER, "max_new_tokens": 5}, {"messages": USER, "max_tokens": 5}, None),
        ({"System": "Shh", "text": "Hi"}, {"messages": [{"role": "system", "content": "Shh"}, *USER]}, None),
        (
            {"custom_id": "a", "body": {"messages": USER, "max_tokens": 3}},
            {"messages": USER, "max_tokens": 3},
            "custom_id",
        ),
        ("prompt,top_p,tag\n12,0.5,blue", {"prompt": "12", "top_p": 0.5, "tag": "blue"}, None),
    ],
)
def test_other_forms_are_sent_whole_or_say_what_is_left(read, row, body, unused):
    own = read(row)
    assert sent(own) == [OURS | body]
    assert said(own).get("unused_columns") == (unused and f"These fields of mine are not sent: {unused}.")


def test_no_prompt_in_a_csv_is_taken_for_a_comment(read):
    own = read("prompt,max_tokens", "# Task,1", '"One,\ntwo",2', "", "// fix this,3", "---,4")
    assert (own.prompts, own.rows.output_tokens.tolist()) == (
        ["# Task", "One,\ntwo", "// fix this", "---"],
        [1, 2, 3, 4],
    )


@pytest.mark.parametrize(
    ("rows", "words"),
    [
        ([{"prompt": "Hi", "n": 4}], "several replies"),
        ([{"prompt": "Hi", "max_tokens": 4, "output_tokens": 5}], "different lengths"),
        ([{"body": {"prompt": "Hi", "max_tokens": "many"}}], "max_tokens is 'many'"),
        ([{"prompt": "Hi"}, json.dumps({"prompt": '{"a": 1}, ' * 100_000})[:-9]], "line 2, column 12: .*not closed"),
    ],
)
def test_what_cannot_be_sent_is_refused(read, rows, words):
    with pytest.raises(InputError, match=words):
        read(*rows)


def test_the_fence_around_a_pasted_csv_is_no_prompt(read):
    assert read("```csv", "prompt", "Hi", '"```python"', "```").prompts == ["Hi", "```python"]

"""A JSON key with two values is refused, wherever a user gives one."""

import pytest

from roofcal.harness.flags.measure import LoadOptions
from roofcal.harness.workload import read_workload
from roofcal.results.errors import InputError
from roofcal.results.importers.load_generators import read_results

ROW = '{"timestamp": 0, "prompt_tokens": 30, "output_tokens": 4}'
TWICE = '{"timestamp": 1.5, "prompt_tokens": 30, "output_tokens": 4, "prompt_tokens": 3000}'
RESULT = '{"completed": 10, "output_throughput": 50, "completed": 20}'


@pytest.mark.parametrize(
    ("flag", "content", "message"),
    [
        ("trace", f"{ROW}\n{TWICE}\n", "line 2: the key 'prompt_tokens'"),
        ("trace", f"[{ROW}, {TWICE}]", "'prompt_tokens'"),
        ("prompts", '{"messages": [{"role": "user", "content": "a", "content": "b"}]}\n', "'content'"),
    ],
)
def test_in_a_workload(tmp_path, flag, content, message):
    (file := tmp_path / "rows.jsonl").write_text(content)
    with pytest.raises(InputError, match=f"{message} appears twice"):
        read_workload(LoadOptions.parse(**{flag: file}), None)


@pytest.mark.parametrize("content", [RESULT, f"{RESULT}\n{RESULT}\n"])
def test_in_an_import(tmp_path, content):
    (file := tmp_path / "result.json").write_text(content)
    with pytest.raises(InputError, match="'completed' appears twice"):
        read_results(file)


def test_in_extra_body_unless_both_values_agree():
    assert LoadOptions.parse(extra_body='{"top_p": 1, "top_p": 1}').extra_body == {"top_p": 1}
    with pytest.raises(InputError, match="'top_p' appears twice"):
        LoadOptions.parse(extra_body='{"top_p": 1, "top_p": 0.5}')

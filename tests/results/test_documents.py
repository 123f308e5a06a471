import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from roofcal.results.errors import InputError
from roofcal.results.readers.documents import parse_json, read_document


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-be", "cp1252"])
def test_a_config_saved_by_hand(tmp_path, encoding):
    path = tmp_path / "config.json"
    path.write_bytes(
        '```json\r\n// mine\r\n{"url": "http://é/#,]", /* two */ "sizes": [1, 2,],\r\n}\r\n```'.encode(encoding)
    )
    assert read_document(path) == {"url": "http://é/#,]", "sizes": [1, 2]}


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (" ", "is empty"),
        ("[1]", "does not hold a JSON object"),
        ('{\n/* a\nb */ "a": 1\n"b": 2}', "line 4, column 1"),
        ('{"a": 1, "a": 2}', "'a' appears twice"),
        ('{"a":' + "[" * 64 + "]" * 64 + "}", "64 levels"),
        ("[" * 100_000, "64 levels"),
        ('{"a": ' + "9" * 5000 + "}", "line 1, column 7: not valid JSON"),
        (" " * 2**20 + "{}", "limit of 1 MiB"),
    ],
    ids=range(8),
)
def test_refusals(tmp_path, text, message):
    path = tmp_path / "config.json"
    path.write_text(text)
    with pytest.raises(InputError, match=message):
        read_document(path, max_bytes=2**20)


def test_what_python_writes_and_a_repeated_key_with_one_value_are_accepted(tmp_path):
    (path := tmp_path / "config.json").write_text(
        '{"a": 1,\n// "a": 2,\n# "b"\n"in": {"a": 3}, "b": [Infinity], "a": 1}'
    )
    assert read_document(path) == {"a": 1, "in": {"a": 3}, "b": [float("inf")]}


def test_a_missing_file_and_a_folder(tmp_path):
    with pytest.raises(InputError, match="no such file"):
        read_document(tmp_path / "none.json")
    with pytest.raises(InputError, match="is a directory"):
        read_document(tmp_path)


@given(st.dictionaries(st.text('/*#",]}\\a'), st.text('/*#",]}\\\n'), min_size=1))
def test_dropping_comments_leaves_strings_alone(fields):
    assert parse_json("// note\n" + json.dumps(fields)[:-1] + ",}", "text") == fields

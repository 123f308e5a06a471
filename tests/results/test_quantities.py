import contextlib
import math

import pytest
from hypothesis import given
from hypothesis import strategies as st

from roofcal.results.errors import InputError
from roofcal.results.readers.quantities import parse_count, parse_list, parse_number, parse_seconds, parse_share

PARSERS = [parse_count, parse_number, parse_seconds, parse_share]


@pytest.mark.parametrize(
    ("parse", "text", "value"),
    [
        (parse_count, "8k", 8000),
        (parse_count, " 8K ", 8000),
        (parse_count, "8Ki", 8192),
        (parse_count, "1.1k", 1100),
        (parse_count, "1,000", 1000),
        (parse_count, "1_000", 1000),
        (parse_count, "1e6", 1_000_000),
        (parse_count, 12, 12),
        (parse_number, "$2.50", 2.5),
        (parse_number, "21,605.79", 21605.79),
        (parse_number, ".5", 0.5),
        (parse_seconds, "30ms", 0.03),
        (parse_seconds, "30 ms", 0.03),
        (parse_seconds, "54µs", 54e-6),
        (parse_seconds, "2m", 120),
        (parse_seconds, "1.5", 1.5),
        (parse_share, "70%", 0.7),
        (parse_share, "0.7", 0.7),
        (parse_share, "100%", 1),
    ],
)
def test_reads_what_people_type(parse, text, value):
    assert parse(text, "--flag") == value


@pytest.mark.parametrize("parse", PARSERS)
@pytest.mark.parametrize(
    "text", ["", "0", "-1", "nan", "inf", "1e999", "1e-300", "ten", "0,5", "0,500", math.nan, True]
)
def test_refusals_name_the_flag(parse, text):
    with pytest.raises(InputError, match="--flag"):
        parse(text, "--flag")


@pytest.mark.parametrize("parse", PARSERS)
def test_zero_and_the_upper_limit_are_the_callers_choice(parse):
    assert parse("0", "--flag", allow_zero=True) == 0
    assert parse("5", "--flag", most=5) == 5
    with pytest.raises(InputError):
        parse("6", "--flag", most=5)


def test_a_count_is_whole():
    with pytest.raises(InputError, match="whole number"):
        parse_count("1.5", "--requests")


def test_a_bare_percentage_gets_a_suggestion():
    with pytest.raises(InputError, match="Did you mean 70%"):
        parse_share("70", "--mfu")


@pytest.mark.parametrize(
    ("text", "values"),
    [("1,128", [1, 128]), ("16, 1k,", [16, 1000]), ("1,024", [1024]), ("64,2,048,8", [64, 2048, 8])],
)
def test_lists(text, values):
    assert parse_list(text, "--concurrency", parse_count) == values


@pytest.mark.parametrize("text", ["", ",", "1,,2", ",".join(["1"] * 300)])
def test_bad_lists(text):
    with pytest.raises(InputError, match="--concurrency"):
        parse_list(text, "--concurrency", parse_count)


@given(st.integers(1, 10**9))
def test_a_printed_count_reads_back(count):
    assert parse_count(f"{count:,}", "--n") == parse_count(str(count), "--n") == count


@given(st.text() | st.text("0123456789.,e-+km%s_$ ", max_size=8))
def test_any_text_is_a_positive_number_or_a_refusal(text):
    for parse in PARSERS:
        with contextlib.suppress(InputError):
            assert 0 < parse(text, "--flag") < math.inf

"""The check that keeps the table of codes and the source in step, and the manual's page of codes."""

import pytest

from roofcal.results.schema import codes
from scripts.check_codes import problems
from scripts.regenerate import CODES_PAGE, codes_text

TABLES = {"WARNINGS": {"slow": ""}, "CAUSES": {}}


@pytest.mark.parametrize(
    "source",
    [
        'Notice("CODE", "text")',
        'Notice(code="CODE", message="text")',
        'self._warn("CODE", "text")',
        'Notice(f"CODE{suffix}", "text")',
        'code, message = ("CODE", "text") if late else other()',
        '_notices([("CODE", "text", rows)])',
    ],
)
def test_a_code_must_be_both_raised_and_declared(source):
    assert not list(problems({"a.py": source.replace("CODE", "slow")}, TABLES))
    undeclared, unused = problems({"a.py": source.replace("CODE", "fast")}, TABLES)
    assert "a.py raises fast" in undeclared
    assert "lists slow" in unused


def test_a_warning_code_is_not_a_cause_code():
    assert len(list(problems({"a.py": 'Cause("slow", "text")'}, TABLES))) == 2


def test_no_code_stands_under_two_topics():
    assert sum(map(len, codes.WARNINGS.values())) == len(codes.WARNING_MEANINGS)
    assert sum(map(len, codes.CAUSES.values())) == len(codes.CAUSE_MEANINGS)


def test_the_manual_lists_the_codes_of_today():
    assert CODES_PAGE.read_text() == codes_text(), "run python scripts/regenerate.py"

import pytest

from benchmarks.refresh_examples import refreshed
from tests.conftest import ROOT


@pytest.mark.slow
def test_the_page_shows_what_its_commands_print():
    page = (ROOT / "docs/decisions.md").read_text(encoding="utf-8")
    assert refreshed(page) == page, "run: python benchmarks/refresh_examples.py docs/decisions.md"


def test_stale_output_is_replaced_and_the_rest_is_kept():
    page = "Before\n```console\n$ roofcal check \\\n    --tok-s 800\nstale\n\n```\n```sh\nkept\n```\n"
    new = refreshed(page)
    assert new.startswith("Before\n```console\n$ roofcal check \\\n    --tok-s 800\nUnderspecified")
    assert new.endswith("\n```\n```sh\nkept\n```\n")
    assert "stale" not in new

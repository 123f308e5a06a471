"""A program written against a release keeps working. `fixtures/released` may gain names, and never lose one."""

import json
from pathlib import Path

import pytest

from tests import surface

RELEASED = Path(__file__).parent / "fixtures" / "released"


def lost(name, offered):
    released = json.loads((RELEASED / f"{name}.json").read_text())
    missing = {key: set(names) - set(offered.get(key, [])) for key, names in released.items()}
    return {key: names for key, names in missing.items() if names or key not in offered}


def test_every_released_flag_is_still_taken():
    assert lost("flags", surface.flags()) == {}


def test_every_released_json_key_is_still_given():
    assert lost("json_keys", surface.json_keys()) == {}


def test_every_released_code_is_still_declared():
    """`make lint` checks that each declared code is raised."""
    assert lost("codes", surface.codes()) == {}


def test_the_simulated_server_keeps_its_routes():
    assert lost("routes", surface.routes()) == {}


def test_the_api_keeps_its_names():
    assert lost("api", surface.api_names()).keys() <= {"predict", "load", "read_records", "dataframe"}


@pytest.mark.parametrize("function", ["predict", "load", "read_records", "dataframe"])
def test_the_api_keeps_its_keyword_arguments(function, tmp_path):
    """An unknown keyword is refused before anything is done, so it is named first only if the rest are known."""
    from roofcal.harness import api

    released = json.loads((RELEASED / "api.json").read_text())[function]
    arguments = dict.fromkeys(released) | {"archive": tmp_path, "no_such_flag": 1}
    with pytest.raises(api.InputError, match="no_such_flag"):
        getattr(api, function)(**arguments)

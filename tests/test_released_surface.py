"""A program written against a release keeps working. `fixtures/released` may gain names, and never lose one."""

from tests import surface


def lost(name, offered):
    missing = {key: set(names) - set(offered.get(key, [])) for key, names in surface.released(name).items()}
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


def test_the_api_keeps_its_names_and_keyword_arguments():
    assert lost("api", surface.api_names()) == {}

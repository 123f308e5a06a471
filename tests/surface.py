"""What roofcal offers to other programs, as plain data: flags, JSON keys, codes, the API and the server's routes.

For a release, `python -m tests.surface` adds today's names to fixtures/released. It never removes one.
"""

import inspect
import json
from pathlib import Path

import msgspec
from typer.main import get_command

from roofcal.calibration.specs.engines import ENGINES
from roofcal.harness import api
from roofcal.harness.cli import app
from roofcal.harness.simserver.server import SimulatedServer
from roofcal.results.schema.codes import CAUSE_MEANINGS, WARNING_MEANINGS
from tests.harness.simulated_bench import TRUTH, deployment
from tests.schemas import SCHEMAS

RELEASED = Path(__file__).parent / "fixtures" / "released"


def commands(group=None, prefix=""):
    for name, command in (group or get_command(app)).commands.items():
        if hasattr(command, "commands"):
            yield from commands(command, f"{prefix}{name} ")
        else:
            yield prefix + name, command


def flags():
    """Each command's flags, marked with = where they take a value and with * where they repeat, and its arguments."""

    def spellings(parameter):
        if parameter.param_type_name == "argument":
            return ["ARGUMENT*" if parameter.nargs < 0 else "ARGUMENT"]
        mark = "" if parameter.is_flag else "=*" if parameter.multiple else "="
        return [name + mark for name in parameter.opts + parameter.secondary_opts]

    return {
        name: sorted({spelling for parameter in command.params for spelling in spellings(parameter)})
        for name, command in commands()
    }


def json_keys():
    """The keys of each object in the published schemas."""
    keys = {}
    for path in sorted(SCHEMAS.glob("*.json")):
        schema = json.loads(path.read_text())
        keys[path.name] = [schema["$ref"].rpartition("/")[2]]
        for name, definition in schema["$defs"].items():
            keys[name] = sorted({*keys.get(name, []), *definition.get("properties", [])})
    return keys


def api_names():
    """Each function's parameters and each class's fields."""

    def parts(thing):
        if inspect.isfunction(thing):
            return [name for name, one in inspect.signature(thing).parameters.items() if one.kind != one.VAR_KEYWORD]
        return list(thing.__struct_fields__) if issubclass(thing, msgspec.Struct) else []

    return {name: parts(getattr(api, name)) for name in api.__all__}


def codes():
    return {"warnings": list(WARNING_MEANINGS), "causes": list(CAUSE_MEANINGS)}


def routes():
    """The methods of each path of the simulated server. Those of one engine go by its name too."""
    methods = {}
    for engine in ENGINES:
        for route in SimulatedServer(deployment(engine=engine), TRUTH).app().router.routes():
            path = route.resource.canonical
            methods.setdefault(path if engine == "vllm" else f"{engine} {path}", []).append(route.method)
    return methods


def released(name):
    return json.loads((RELEASED / f"{name}.json").read_text())


def pin(name, offered):
    pinned = released(name)
    for key, names in offered.items():
        pinned[key] = list(dict.fromkeys([*pinned.get(key, []), *names]))
    lines = ",\n".join(f" {json.dumps(key)}: {json.dumps(names)}" for key, names in pinned.items())
    (RELEASED / f"{name}.json").write_text(f"{{\n{lines}\n}}\n")


if __name__ == "__main__":
    for name, read in {
        "flags": flags,
        "json_keys": json_keys,
        "api": api_names,
        "codes": codes,
        "routes": routes,
    }.items():
        pin(name, read())

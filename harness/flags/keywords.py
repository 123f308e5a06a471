"""Give a function of the Python API the flags of its options class as keyword arguments."""

import functools
import inspect
import warnings
from collections.abc import Callable
from inspect import Parameter
from typing import Any, TypeVar

from roofcal.harness.flags.config import CONFIG, with_config
from roofcal.harness.flags.options import Flag, Options

Result = TypeVar("Result")

_COMMAND_LINE_ONLY = ("strict", "json")


def _parameter(flag: Flag) -> Parameter:
    kind = Parameter.POSITIONAL_OR_KEYWORD if flag.kind == "argument" else Parameter.KEYWORD_ONLY
    return Parameter(flag.key, kind, default=Parameter.empty if flag.required else flag.default)


def with_keywords(function: Callable[..., Result]) -> Callable[..., Result]:
    """Replace the parameter `options` by its flags. Naming a flag in the signature makes it positional."""
    declared = inspect.signature(function)
    own = dict(declared.parameters)
    kind: type[Options] = own.pop("options").annotation
    flags = {flag.key: flag for flag in (*kind.flags.values(), CONFIG)}
    parameters = sorted(({key: _parameter(flag) for key, flag in flags.items()} | own).values(), key=lambda p: p.kind)
    signature = declared.replace(parameters=parameters)

    @functools.wraps(function)
    def call(*args: Any, **keywords: Any) -> Result:
        # Binding checks the positional ones. An unknown keyword is left to `parse`, which suggests the right one.
        known = {key: value for key, value in keywords.items() if key in signature.parameters}
        given = keywords | signature.bind_partial(*args, **known).arguments
        given = with_config(kind, given, _COMMAND_LINE_ONLY)
        for key in _COMMAND_LINE_ONLY:
            if key not in keywords and given.pop(key, False):
                warnings.warn(f"the config's {key} = true only applies on the command line.", stacklevel=2)
        options = kind.parse(**{key: value for key, value in given.items() if key in flags or key not in own})
        return function(options=options, **{key: given[key] for key in own if key in given})

    call.__signature__ = signature  # type: ignore[attr-defined]
    call.__doc__ = f"{function.__doc__}\n\nArgs:\n" + "".join(f"    {key}: {one.help}\n" for key, one in flags.items())
    return call

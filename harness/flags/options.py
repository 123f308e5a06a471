"""How a flag is declared, and the one place where the text of flags becomes typed options."""

import json
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field, fields, replace
from typing import Any, ClassVar, Literal, Self, dataclass_transform

from roofcal.results.errors import InputError, did_you_mean

Parser = Callable[[str, str], Any]  # of the text, and of the name to blame for it

_YES, _NO = ("true", "yes", "y", "on", "1"), ("false", "no", "n", "off", "0")


@dataclass(frozen=True)
class Flag:
    """`key` is the API's keyword, the key in a record's options and the column in a table."""

    metavar: str
    help: str
    parse: Parser
    default: Any = None
    kind: Literal["value", "switch", "argument"] = "value"
    key: str = ""
    spellings: tuple[str, ...] = ()  # where they are not just --key
    repeats: bool = False
    required: bool = False
    stored_as: Literal["text", "value"] | None = "text"  # in a record's options

    @property
    def name(self) -> str:
        """The flag as messages name it."""
        if self.kind == "argument":
            return self.metavar.strip("[].")
        return self.spellings[0] if self.spellings else f"--{self.key.replace('_', '-')}"

    def as_text(self, value: Any) -> str:
        """Write a Python value as it would be typed."""
        if isinstance(value, Mapping):
            return json.dumps(value) if self.metavar == "JSON" else ",".join(f"{k}={v}" for k, v in value.items())
        return ",".join(map(str, _items(value))) if self.kind == "argument" else ", ".join(map(str, _items(value)))


def _items(value: Any) -> Iterable[Any]:
    return value if isinstance(value, Iterable) and not isinstance(value, str) else [value]


def _verbatim(text: str, name: str) -> str:
    return text


def truth(text: str, name: str) -> bool:
    if text.lower() not in (*_YES, *_NO):
        raise InputError(f"{name} cannot be {text[:40]!r}. Give true or false.")
    return text.lower() in _YES


def flag(metavar: str, help: str, parse: Parser = _verbatim, default: Any = None, **details: Any) -> Any:
    """Declare a flag as a field of an Options class. `details` are the other fields of Flag."""
    return field(default=default, metadata={"flag": Flag(metavar, help, parse, default, **details)})


def switch(help: str, default: bool | None = False, **details: Any) -> Any:
    """Declare a flag with no value. Its --no- form turns it off."""
    return flag("", help, truth, default, kind="switch", **{"stored_as": "value"} | details)


def argument(metavar: str, help: str, parse: Parser = _verbatim, default: Any = None, **details: Any) -> Any:
    """Declare a positional argument."""
    return flag(metavar, help, parse, default, kind="argument", **details)


@dataclass_transform(frozen_default=True, kw_only_default=True)
class _Fields:
    def __init_subclass__(cls) -> None:
        dataclass(frozen=True, kw_only=True, eq=False, repr=False)(cls)


class Options(_Fields):
    """A group of flags. A command's options inherit the groups that it takes, less the flags named in `without`."""

    flags: ClassVar[dict[str, Flag]] = {}  # by field, in the order of --help
    typed: Mapping[str, Any] = field(default_factory=dict)  # the text of each flag that was given, by key

    def __init_subclass__(cls, without: Iterable[str] = ()) -> None:
        super().__init_subclass__()
        declared = {one.name: one.metadata["flag"] for one in fields(cls) if one.metadata}
        own = {name: replace(one, key=one.key or name) for name, one in declared.items() if name in cls.__annotations__}
        inherited = [pair for base in cls.__bases__ if issubclass(base, Options) for pair in base.flags.items()]
        cls.flags = own | {name: one for name, one in inherited if name not in own and name not in without}

    def __post_init__(self) -> None:
        """A group refuses here what its parsers cannot, and calls the next group's check through `super()`."""

    @classmethod
    def parse(cls, **given: Any) -> Self:
        """Check and convert flags, given by key as text or as Python values. None is a flag that was not given."""
        names = {one.key: name for name, one in cls.flags.items()}
        if stray := [key for key in given if key not in names]:
            raise InputError(f"there is no option {stray[0]!r}. {did_you_mean(stray[0], names)}")
        typed: dict[str, Any] = {}
        values: dict[str, Any] = {}
        for key, name in names.items():
            one, value = cls.flags[name], given.get(key)
            if value is not None and one.repeats:
                typed[key] = [str(item) for item in _items(value)]
                values[name] = tuple(one.parse(text, one.name) for text in typed[key])
            elif value is not None:
                typed[key] = one.as_text(value)
                values[name] = one.parse(typed[key], one.name)
            if one.required and not typed.get(key):
                raise InputError(f"{one.name} is missing. {one.help}")
        return cls(typed=typed, **values)

    @classmethod
    def from_record(cls, stored: Mapping[str, Any], **changes: Any) -> Self:
        """Parse the options that a record keeps, with some changed."""
        keys = {one.key for one in cls.flags.values() if one.stored_as}
        return cls.parse(**{key: value for key, value in stored.items() if key in keys} | changes)

    def changed(self, **changes: Any) -> Self:
        return self.parse(**{**self.typed, **changes})

    def stored(self) -> dict[str, Any]:
        """List the options that a record keeps, so that the run can be repeated."""
        kept = {}
        for name, one in self.flags.items():
            value = getattr(self, name) if one.stored_as == "value" else self.typed.get(one.key)
            if one.stored_as and value not in (None, []) and not (one.kind == "switch" and value is one.default):
                kept[one.key] = value
        return kept

    def arguments(self) -> list[str]:
        """Write the flags that were given as words of a command line."""
        words = []
        for name, one in self.flags.items():
            if one.kind == "switch" and self.differs(name):
                words.append(one.name if getattr(self, name) else f"--no-{one.name[2:]}")
            elif one.kind == "value" and one.key in self.typed:
                words += [f"{one.name}={text}" for text in _items(self.typed[one.key])]
        return words

    def first_given(self, names: Iterable[str]) -> str | None:
        """Name the flag of the first of these fields that is not at its default."""
        given = (self.flags[name] for name in names if name in self.flags and self.differs(name))
        return next((one.name for one in given), None)

    def differs(self, name: str) -> bool:
        return bool(getattr(self, name) != self.flags[name].default)

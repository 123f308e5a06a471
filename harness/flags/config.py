"""`--config`: a TOML file whose keys are a command's flags."""

import json
import os
import re
from collections.abc import Collection, Iterator, Mapping
from pathlib import Path
from typing import Any, Self

from roofcal.harness.flags.options import Flag, Options, truth
from roofcal.harness.flags.parsers import path
from roofcal.results.errors import InputError, did_you_mean

CONFIG = Flag("FILE", "A TOML file whose keys are these flags. A flag overrides it.", path, key="config")
MAX_CONFIG_BYTES = 2**20

_NAMES_OR_PATHS = frozenset(
    {"gpu", "model", "calibration", "kernels", "cached_share", "record", "records", "baseline", "candidate"}
)


class _Float(float):
    """A TOML float that keeps its digits, so that `engine-version = 0.10` is not read as 0.1."""

    text: str

    def __new__(cls, text: str) -> Self:
        number = super().__new__(cls, text)
        number.text = text.replace("_", "")
        return number

    def __str__(self) -> str:
        return self.text


def with_config(kind: type[Options], given: Mapping[str, Any], switches: Collection[str] = ()) -> dict[str, Any]:
    """Fill the flags that were not given from the file that `given["config"]` names.

    `switches` are keys that the file may hold beside the flags of `kind`, such as `strict`.
    """
    merged = dict(given)
    if (name := merged.pop(CONFIG.key, None)) is None:
        return merged
    file = Path(os.path.expanduser(name))
    flags = [*kind.flags.values(), *(Flag("", "", truth, kind="switch", key=key) for key in switches)]
    seen: dict[str, str] = {}
    for key, written in _read_toml(file).items():
        try:
            flag, value = _setting(key, written, flags, file.parent)
            if seen.setdefault(flag.key, key) != key:
                raise InputError(f"{seen[flag.key]} and {key} are the same flag. Remove one.")
        except InputError as error:
            raise InputError(f"{file}: {error}") from None
        if merged.get(flag.key) is None:
            merged[flag.key] = value
    return merged


def _read_toml(file: Path) -> dict[str, Any]:
    import tomllib

    from roofcal.results.readers.documents import read_text

    try:
        table = tomllib.loads(read_text(file, MAX_CONFIG_BYTES), parse_float=_Float)
    except (ValueError, RecursionError) as error:
        raise InputError(
            f'{file} is not valid TOML: {str(error)[:200]}. Write lines such as rate = 8 and duration = "60s".'
        ) from None
    if not table:
        raise InputError(f"{file} sets no flag. Check that it was saved in full.")
    return table


def _spellings(flag: Flag) -> list[str]:
    return [*(name.removeprefix("--") for name in flag.spellings), flag.key.replace("_", "-")]


def _setting(key: str, value: Any, flags: list[Flag], folder: Path) -> tuple[Flag, Any]:
    """Find the flag that a key names, and check its value with that flag's parser."""
    known = {name: flag for flag in flags for name in _spellings(flag)}
    negated = {f"no-{name}": flag for name, flag in known.items() if flag.kind == "switch"}
    name = key.strip().lower().replace("_", "-").removeprefix("--")
    if (flag := known.get(name) or negated.get(name)) is None:
        hint = "Write the flags with no [section] above them. " * isinstance(value, dict)
        raise InputError(f"unknown key {key[:40]!r}. {hint}{did_you_mean(name[:40], known)}")
    if flag.kind == "switch":
        return flag, truth(str(value), key) == (name in known)
    if isinstance(value, bool):
        raise InputError(f"{key} takes a value ({flag.metavar}), not {str(value).lower()}.")
    if isinstance(value, dict) and flag.metavar != "JSON":
        value = [f"{k}: {v}" for k, v in value.items()] if flag.repeats else dict(_dotted(value))
    if flag.parse is path or flag.key in _NAMES_OR_PATHS:
        value = [_beside(folder, str(item), flag) for item in (value if isinstance(value, list) else [value])]
    try:
        for item in value if flag.repeats and isinstance(value, list) else [value]:
            flag.parse(flag.as_text(item), flag.name)
    except TypeError:
        raise InputError(f"{key} holds a date or a time, which JSON lacks. Put it in quotes.") from None
    return flag, value


def _dotted(table: dict[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Flatten a table, since TOML reads the key `ttft.p99` as two levels."""
    for key, value in table.items():
        yield from _dotted(value, f"{prefix}{key}.") if isinstance(value, dict) else [(prefix + key, value)]


def _is_path(text: str, flag: Flag, folder: Path) -> bool:
    """Say whether a value is a path. `--model` and a few more flags take a name as well."""
    looks_like_one = text.startswith(("./", "../", "~")) or text.endswith(".json")
    named = flag.key in _NAMES_OR_PATHS and (looks_like_one or os.path.exists(folder / text))
    return bool(text) and (flag.parse is path or named)


def _beside(folder: Path, text: str, flag: Flag) -> str:
    return os.path.join(folder, os.path.expanduser(text)) if _is_path(text, flag, folder) else text


def config_text(kind: type[Options], stored: Mapping[str, Any], folder: Path, withheld: str) -> str:
    """Write a record's options as a config that lies in `folder`. A value that holds `withheld` is commented out."""
    lines = []
    for flag in kind.flags.values():
        value = stored.get(flag.key)
        if value is None or not flag.stored_as or (value == flag.default and flag.key != "seed"):
            continue
        if isinstance(value, str) and _is_path(value, flag, Path()):
            value = os.path.relpath(value, folder)
        elif isinstance(value, str) and re.fullmatch(r"[1-9][0-9]{0,14}", value):
            value = int(value)
        # JSON's strings, numbers, booleans and arrays are TOML's too, but for the DEL character.
        text = json.dumps(value, ensure_ascii=False).replace("\x7f", r"\u007f")
        line = f"{_spellings(flag)[0]} = {text}"
        is_secret = withheld in text or flag.key == "headers"
        lines.append(f"# {line}  # not stored in full: give it as a flag" if is_secret else line)
    return "\n".join(lines) + "\n"

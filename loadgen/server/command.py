"""Read a server's command line: its engine, its settings, and the port that it will answer on."""

import os
import re
import shlex
from collections.abc import Iterator, Sequence
from itertools import groupby, pairwise
from pathlib import Path
from typing import Any

from roofcal.calibration.specs.engines import ENGINES
from roofcal.calibration.specs.engines.engine import CommandLine, Engine
from roofcal.calibration.specs.engines.front_ends import FRONT_ENDS
from roofcal.results.errors import InputError
from roofcal.results.readers.documents import read_text

_OPERATOR = re.compile(r"[;&|()<>]+")
_CONTAINERS = ("docker", "podman", "nerdctl")
_ELSEWHERE = ("ssh", "srun", "sbatch", "kubectl")  # these may start the server on another machine
_ADDRESS_FLAGS = {"port": ("--port",), "host": ("--host",), "unusual_address": ("--ssl-certfile", "--uds")}
_SWITCH = re.compile(r"--(enable|disable|no|trust|enforce|use|async|skip)-.*")
_LIST_FLAGS = ("--served-model-name", "--api-key", "--lora-modules")
_UNITS = {"k": 10**3, "m": 10**6, "K": 2**10, "M": 2**20}  # as vLLM reads them
_MAX_CONFIG_BYTES = 1 << 20


def split_command(command: str) -> list[str]:
    """Split a shell command into words and operators. Raises ValueError if a quote is left open."""
    lexer = shlex.shlex(command.replace("\\\n", ""), posix=True, punctuation_chars=True)
    lexer.whitespace_split, lexer.commenters = True, ""
    return list(lexer)


def command_facts(words: Sequence[str], folder: Path = Path()) -> dict[str, str]:
    """Read the settings of a command that runs in `folder`. `port` is there only where it is certain.

    `config` is there if a file of settings could not be read.
    """
    engines: list[dict[str, str]] = []
    front_ends: list[dict[str, str]] = []
    others: list[dict[str, str]] = []
    for command in _simple_commands(words):
        if command[0] == "cd" and command[1:]:
            folder = folder / os.path.expanduser(command[1])
        elif fronts := [f for one in FRONT_ENDS.values() if (f := _read(command, one.command, folder)) is not None]:
            front_ends.append(fronts[0])
        elif found := next((f for one in ENGINES.values() if (f := _read_engine(command, one, folder))), None):
            engines.append(found)
        elif found := _address(command, 0, _settings(command, CommandLine(port=0))):
            others.append(found)
    listeners = front_ends or engines or others
    address = {name: value for name, value in listeners[0].items() if name in _ADDRESS_FLAGS} if listeners else {}
    settings = {name: value for name, value in engines[0].items() if name not in _ADDRESS_FLAGS} if engines else {}
    return settings | (address if len(listeners) == 1 and not _runs(words, _ELSEWHERE) else {})


def _runs(words: Sequence[str], programs: Sequence[str]) -> bool:
    return any(os.path.basename(word) in programs for word in words)


def _simple_commands(words: Sequence[str]) -> Iterator[list[str]]:
    """Split at the shell's operators, and expand the script of a `bash -c`."""
    opened: list[str] = []
    for before, word in pairwise(["", *words]):
        try:
            opened += split_command(word) if re.fullmatch(r"-[a-z]*c", before) else [word]
        except ValueError:
            opened.append(word)
    for is_operator, command in groupby(opened, lambda word: bool(_OPERATOR.fullmatch(word))):
        if not is_operator:
            yield list(command)


def _read_engine(words: list[str], engine: Engine, folder: Path) -> dict[str, str] | None:
    if (settings := _read(words, engine.command, folder)) is None:
        return None
    laid_out = engine.layout(settings)
    return {"engine": engine.id} | {name: str(value) for name, value in laid_out.items() if value is not None}


def _read(words: list[str], line: CommandLine, folder: Path) -> dict[str, str] | None:
    """Read the settings of a simple command. None if it does not start this server."""
    if (start := _arguments_start(words, line)) is None:
        return None
    settings = _settings(words[start:], line)
    if "config" in settings:
        stored = _config_words(_outside_container(settings["config"], words[:start], folder))
        if stored is not None:
            del settings["config"]
            from_file = _settings(stored, line)
            disputed = {name for name in settings if from_file.get(name, settings[name]) != settings[name]}
            settings = {k: v for k, v in (from_file | settings).items() if line.flags_win or k not in disputed}
    default_port = 0 if "config" in settings and line.flags_win else line.port
    others = {name: value for name, value in settings.items() if name not in _ADDRESS_FLAGS}
    return others | _address(words[:start], default_port, settings)


def _arguments_start(words: list[str], line: CommandLine) -> int | None:
    """Find where the server's own arguments begin. A container or an environment may be named `vllm`, too."""
    start = None
    in_container = _runs(words, _CONTAINERS)
    for at, word in enumerate(words):
        for name, *rest in map(str.split, line.programs):
            if os.path.basename(word) == name and words[at + 1 : at + 1 + len(rest)] == rest:
                start = max(start or 0, at + 1 + len(rest))
        is_image = in_container and re.match(r"\w[\w.:-]*/", word) and any(part in word for part in line.images)
        if is_image and start is None:
            start = at + 1
    return start


def _settings(words: Sequence[str], line: CommandLine) -> dict[str, str]:
    flags = {_spelled(flag): name for name, own in {**_ADDRESS_FLAGS, **line.flags}.items() for flag in own}
    switches = {_spelled(flag): sets for flag, sets in line.switches.items()}
    settings: dict[str, str] = {}
    positional, takes_value = [], ""
    for word in words:
        typed, equals, value = word.partition("=")
        if not re.match(r"--?[A-Za-z]", word):
            if not takes_value:
                positional.append(word)
            elif takes_value in flags:
                settings[flags[takes_value]] = _in_digits(word)
            takes_value = takes_value if takes_value in _LIST_FLAGS else ""
            continue
        flag = _spelled(typed)
        if line.abbreviations and flag not in (*flags, *switches) and flag.startswith("--"):
            fuller = [known for known in (*flags, *switches) if known.startswith(flag)]
            flag = fuller[0] if len({flags.get(known, known) for known in fuller}) == 1 else flag
        settings |= switches.get(flag, {})
        if equals and flag in flags:
            settings[flags[flag]] = _in_digits(value)
        takes_value = "" if equals or flag in switches or _SWITCH.fullmatch(flag) else flag
    positional = [word for word in positional if not word.isdecimal()]  # the 2 of 2>&1
    return ({"model": positional[0]} if len(positional) == 1 and line.programs else {}) | settings


def _spelled(flag: str) -> str:
    return flag.replace("_", "-")


def _in_digits(value: str) -> str:
    match = re.fullmatch(r"(\d{1,12}(?:\.\d{1,6})?)([kmKM])", value)
    return str(round(float(match[1]) * _UNITS[match[2]])) if match else value


def _options(words: Sequence[str], *flags: str) -> list[str]:
    """List the values of a container's flag, whether written `-p X`, `-pX` or `--publish=X`."""
    joined = re.compile("|".join(f"{flag}=" if flag.startswith("--") else f"{flag}=?" for flag in flags))
    return [
        following if word in flags else word[match.end() :]
        for word, following in pairwise([*words, ""])
        if (match := joined.match(word + "="))
    ]


def _address(wrapper: Sequence[str], default_port: int, settings: dict[str, str]) -> dict[str, str]:
    """Find where the server answers, as seen from outside any container that `wrapper` starts."""
    port, host = settings.get("port", str(default_port or "")), settings.get("host")
    if _runs(wrapper, _CONTAINERS) and "host" not in _options(wrapper, "--network", "--net"):
        published = [text.removesuffix("/tcp").rsplit(":", 2) for text in _options(wrapper, "-p", "--publish")]
        matching = [parts for parts in published if parts[1:] and port in ("", parts[-1])]
        host, port = ["", *matching[0]][-3:-1] if len(matching) == 1 else ("", "")
    if "unusual_address" in settings or not (port.isdecimal() and 0 < float(port) < 2**16) or "$" in (host or ""):
        return {}
    return {"port": port} | ({"host": host.strip("[]")} if host and host.strip("[]") not in ("0.0.0.0", "::") else {})


def _outside_container(path: str, wrapper: Sequence[str], folder: Path) -> Path | None:
    """Find the path on this machine of a file that the server reads. None if it has none."""
    if not _runs(wrapper, (*_CONTAINERS, "ssh", "kubectl")):
        return folder / os.path.expanduser(path)
    for outer, inner, *_ in (text.split(":") for text in _options(wrapper, "-v", "--volume") if ":" in text):
        if Path(path).is_relative_to(inner):
            outer = re.sub(r"^\$\{?PWD\}?", ".", outer)
            return folder / os.path.expanduser(outer) / Path(path).relative_to(inner)
    return None


def _config_words(path: Path | None) -> list[str] | None:
    """Convert a YAML file of settings to the equivalent flags. None if it cannot be read."""
    import yaml

    try:
        document = yaml.safe_load(read_text(path, _MAX_CONFIG_BYTES)) if path and path.is_file() else None
    except (InputError, OSError, ValueError, RecursionError, yaml.YAMLError):
        return None
    if not isinstance(document, dict):
        return None
    flat: dict[str, Any] = {}
    for key, value in document.items():
        flat |= {f"{key}.{k}": v for k, v in value.items()} if isinstance(value, dict) else {str(key): value}
    return [
        f"--{key}" if value is True else f"--no-{key}" if value is False else f"--{key}={value}"
        for key, value in flat.items()
        if isinstance(value, str | int | float)
    ]

"""Commands, request bodies and URLs as records and messages show them.

Of a launch command or a body, only what `harmless` lists is kept. Free text, such as a server's error, has no
structure to go by, so there we strike what looks like a secret.
"""

import json
import os
import re
import shlex
from collections.abc import Sequence
from typing import Any

from roofcal.results.errors import InputError
from roofcal.results.readers.documents import parse_json
from roofcal.results.store import harmless
from roofcal.results.store.harmless import PROGRAMS, SECRET_NAME, SUBCOMMANDS, TAKES_ARGUMENT

REDACTED = "REDACTED"

_URL = re.compile(r"[A-Za-z][A-Za-z0-9+.-]{0,20}://[^\s\"']+")
_KNOWN_KEY = re.compile(r"\b(hf_[A-Za-z0-9]{20,}|(sk|nvapi|glpat)-[\w-]{16,}|(gh[pousr]|github_pat)_\w{20,})")
_JSON_FIELD = re.compile(r'"([\w.-]+)"(\s*:\s*)"(?:[^"\\]|\\.)*"')
_SHELL_TOKEN = re.compile(
    r"""(?P<blank>(?:[^\S\n]|\\\n)+)
      | (?P<opaque><<.*|\#[^\n]*)  # a here-document or a comment
      | (?P<operator>&>|>&|>>|[;&|()<>\n])
      | (?P<word>(?:\$\([^()]*\)|`[^`]*`|\\.|'[^']*'|"(?:[^"\\]|\\.)*+"|[^\s'"\\;&|()<>])++)
      | (?P<unclosed>.+)""",
    re.VERBOSE | re.DOTALL,
)
_FLAG = re.compile(r"--[a-z][a-z0-9_.-]*|-[A-Za-z]{1,3}|-O\d|--")
_ASSIGNMENT = re.compile(r"([A-Z_][A-Z0-9_]*|[a-z]+_proxy)=([^=].*)", re.DOTALL)
_SCRIPT = re.compile(r"(\.{0,2}|~|\$\w+)/.*|.*\.(sh|py)")
_ENV_FLAGS = ("-e", "--env", "--export", "-x")
_SHELLS = ("sh", "bash", "zsh")


def redact_url(url: str) -> str:
    """Removes a URL's user, password, query and fragment."""
    scheme, mark, rest = url.partition("://") if "://" in url else ("", "", url)
    address = re.split(r"[?#]", rest)[0]
    if "@" in address or not re.fullmatch(r"(\[.*\]|[^:]*)(:\d*)?", address.split("/")[0]):
        rest = rest.rpartition("@")[2]  # a password may itself hold / ? or #
    return scheme + mark + re.split(r"[?#]", rest)[0]


def redact_text(text: str) -> str:
    """Strikes URL secrets, secret JSON fields and keys of a well-known shape from free text."""
    text = _URL.sub(lambda match: redact_url(match[0]), text)
    text = _JSON_FIELD.sub(lambda m: f'"{m[1]}"{m[2]}"{REDACTED}"' if SECRET_NAME.search(m[1]) else m[0], text)
    return _KNOWN_KEY.sub(REDACTED, text)


def redact_header(header: str) -> str:
    """Keeps only the name of a `Name: value` header."""
    name = re.match(r"\s*([\w-]+)\s*[:=]", header)
    return f"{name[1]}: {REDACTED}" if name else REDACTED


def redact_body(text: str) -> str:
    """Keeps the field names and the known settings of a JSON object, such as the value of --extra-body."""
    try:
        document = parse_json(text, "a body")
    except InputError:
        return REDACTED
    kept = _kept_json("", document)
    # A comment may hold anything, so the text stands only where it is plain JSON.
    same = re.sub(r"\s", "", text) == re.sub(r"\s", "", json.dumps(kept, ensure_ascii=False))
    return text if same else json.dumps(kept, ensure_ascii=False)


def _kept_json(name: str, value: Any) -> Any:
    if value is None or isinstance(value, bool):
        return value
    if isinstance(value, list):
        return [_kept_json(name, item) for item in value]
    if isinstance(value, dict) and not SECRET_NAME.search(name):
        keys = [key if harmless.is_name(key) and redact_text(key) == key else REDACTED for key in value]
        return {key: _kept_json(key, item) for key, item in zip(keys, value.values(), strict=True)}
    kept = not isinstance(value, dict) and harmless.is_setting(name, str(value)) and not _KNOWN_KEY.search(str(value))
    return value if kept else REDACTED


def redact_command(argv: Sequence[str]) -> list[str]:
    """Redacts roofcal's own arguments. Only these few flags take anything secret."""
    redactors = {
        "--url": redact_url,
        "--ray": redact_url,
        "--header": redact_header,
        "--extra-body": redact_body,
        "--launch": redact_line,
    }
    clean = []
    for before, word in zip(["", *argv], argv, strict=False):
        flag, equals, value = word.partition("=")
        if equals and flag in redactors:
            clean.append(f"{flag}={redactors[flag](value)}")
        else:
            clean.append(word if word in redactors else redactors.get(before, redact_text)(word))
    return clean


def redact_line(line: str) -> str:
    """Redacts a shell command, such as the value of --launch. What is kept stays as it was typed."""
    command, kept = _Command(first=True), []
    for token in _SHELL_TOKEN.finditer(line):
        text = token[0]
        if token.lastgroup == "word":
            text = command.keep(text)
        elif token.lastgroup == "operator" and text in TAKES_ARGUMENT:
            command.before, command.flag = text, ""
        elif token.lastgroup == "operator":
            command = _Command(first=command.first)
        elif token.lastgroup != "blank":
            text = REDACTED
        kept.append(text)
    return "".join(kept)


def withheld(line: str) -> set[str]:
    """The pieces of a shell command that `redact_line` leaves out, and the values of the secret variables in reach."""
    pieces = re.compile(r"[^\s'\"=,:{}\[\]@\\]+")
    shown = set(pieces.findall(redact_line(line)))
    secrets = {value for name, value in os.environ.items() if SECRET_NAME.search(name) and not name.endswith("PWD")}
    return set(pieces.findall(line)) - shown | secrets


class _Command:
    """Reads one simple command word by word, as a word's meaning depends on those before it."""

    def __init__(self, first: bool) -> None:
        self.first = first  # the line's first program is kept under any name, as --launch checks that it exists
        self.program = self.before = self.flag = ""

    def keep(self, typed: str) -> str:
        word = typed if re.search(r"\$\(|`", typed) else "".join(shlex.split(typed.replace("\\\n", "")))
        kept = self._word(word.replace("$", "\0") if "'$" in typed else word)  # in single quotes, $ is no variable
        kept = _KNOWN_KEY.sub(REDACTED, kept).replace("\0", "$")
        if kept == word:
            return typed
        name, equals, value = kept.partition("=")
        return f"{name}={shlex.quote(value)}" if equals and harmless.is_name(name) else shlex.quote(kept)

    def _word(self, word: str) -> str:
        before, flag = self.before, self.flag
        name, equals, value = word.partition("=")
        self.before = ""
        if _FLAG.fullmatch(name) and harmless.is_name(name.replace("--", "_")):
            self.flag = "" if equals or name == "--" else name
            self.before = before if before == "tee" else ""
            return f"{name}={self._value(name, value)}" if equals else word
        if SECRET_NAME.search(flag) and flag != "--api-key-env":  # it stays the flag: vLLM takes several keys
            return self._value(flag, word)
        self.flag = ""
        if flag and (kept := self._value(flag, word)) != REDACTED:
            return kept
        if _ASSIGNMENT.fullmatch(word):
            return self._value("--env", word)
        return self._argument(word, before)

    def _argument(self, word: str, before: str) -> str:
        """A word that is no flag's value: a program, an image, a subcommand or what follows one."""
        name = re.sub(r"(?<=python3)\.\d+$", "", os.path.basename(word).partition(":")[0])
        leads, first = not self.program, self.first
        self.first = False
        is_plain = harmless.is_plain(word)
        if is_plain and (
            name in PROGRAMS or word.startswith("nvcr.io/") or (leads and (first or _SCRIPT.fullmatch(word)))
        ):
            self.program = self.before = name
            return word if " " not in word or _SCRIPT.fullmatch(word) else REDACTED
        if word in SUBCOMMANDS:
            self.program, self.before = self.program or word, word
            return word
        if before not in ("serve", "trtllm-serve"):  # it may be a script or a subcommand, with flags of its own
            self.program = REDACTED
        known = before in TAKES_ARGUMENT or harmless.is_variable(word) or harmless.is_setting("", word)
        return word if known and is_plain else REDACTED

    def _value(self, name: str, value: str) -> str:
        if harmless.is_variable(value) or harmless.is_setting(name, value):
            return value
        if name in PROGRAMS.get(self.program, ()) and harmless.is_plain(value):
            return value
        if SECRET_NAME.search(name):
            return REDACTED
        if name in _ENV_FLAGS and (assignment := _ASSIGNMENT.fullmatch(value)):
            return f"{assignment[1]}={self._value(assignment[1], assignment[2])}"
        if name in _ENV_FLAGS and re.fullmatch(r"[A-Z]+(_[A-Z]+)+", value):  # passed on from the environment
            return value
        if name == "--wrap" or (self.program in _SHELLS and re.fullmatch(r"-[a-z]*c", name)):
            return redact_line(value)
        if value.startswith("{"):
            return redact_body(value)
        return REDACTED

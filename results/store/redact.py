"""Commands and URLs without their secrets, as records and messages show them."""

import re
import shlex
from collections.abc import Sequence

REDACTED = "REDACTED"

# The last word of a flag's or variable's name decides: `HF_TOKEN` is a secret, `--max-tokens` and `--api-key-env` not.
_SECRET_NAME = re.compile(
    r"(^|[-_.])((api|access|auth|secret|private|hf)?(keys?|token)|secrets?|pass(word|wd|phrase)?|pwd|pat"
    r"|credentials?|auth(orization)?|cookie|bearer|signature)$",
    re.IGNORECASE,
)
_HEADER_FLAGS = ("--header", "--headers", "-H")
_LIST_FLAGS = ("--api-key", "--api-keys")  # vLLM takes several keys after one flag
_URL = re.compile(r"[A-Za-z][A-Za-z0-9+.-]{0,20}://[^\s\"']+")
_KNOWN_KEY = re.compile(r"\b(hf_[A-Za-z0-9]{20,}|(sk|nvapi|glpat)-[\w-]{16,}|(gh[pousr]|github_pat)_\w{20,})")
_JSON_FIELD = re.compile(r'"([\w.-]+)"(\s*:\s*)"(?:[^"\\]|\\.)*"')


def redact_url(url: str) -> str:
    """The URL without its user, password, query and fragment."""
    scheme, mark, rest = url.partition("://") if "://" in url else ("", "", url)
    address = re.split(r"[?#]", rest)[0]
    if "@" in address or not re.fullmatch(r"(\[.*\]|[^:]*)(:\d*)?", address.split("/")[0]):
        rest = rest.rpartition("@")[2]  # a password may itself hold / ? or #
    return scheme + mark + re.split(r"[?#]", rest)[0]


def redact_text(text: str) -> str:
    """Free text without URL secrets, secret JSON fields and keys of a well-known shape."""
    text = _URL.sub(lambda match: redact_url(match[0]), text)
    text = _JSON_FIELD.sub(lambda m: f'"{m[1]}"{m[2]}"{REDACTED}"' if _SECRET_NAME.search(m[1]) else m[0], text)
    return _KNOWN_KEY.sub(REDACTED, text)


def redact_line(line: str) -> str:
    """A shell command in one string, such as the value of --launch. One with no secret comes back unchanged."""
    try:
        # Operators need no space around them, and a line may be continued.
        lexer = shlex.shlex(line.replace("\\\n", " "), posix=True, punctuation_chars=";&|()")
        lexer.whitespace_split, lexer.commenters = True, ""
        words = list(lexer)
    except ValueError:
        words = line.split()
    clean = redact_command(words) if words != [line] else [redact_text(line)]
    return line if clean == words else shlex.join(clean)


def redact_command(argv: Sequence[str]) -> list[str]:
    """The arguments with keys, header values and URL secrets taken out, also from commands nested in them."""
    clean = []
    flag = ""
    for word in argv:
        name, equals, value = word.partition("=")
        if flag and not word.startswith("--") and _is_sensitive(flag):
            clean.append(_redact_value(flag, word))
            flag = (
                flag
                if flag.replace("_", "-") in _LIST_FLAGS and not word.startswith("-") and word not in ("&&", "|", ";")
                else ""
            )
        elif equals and re.fullmatch(r"[\w.-]+", name) and flag != "--launch":
            clean.append(f"{name}={_redact_value(name, value)}")
            flag = ""
        else:
            clean.append(_redact_value(flag if flag == "--launch" else "", word))
            flag = word if word.startswith("-") else ""
    return clean


def _is_sensitive(name: str) -> bool:
    return name in (*_HEADER_FLAGS, "--url") or bool(_SECRET_NAME.search(name))


def _redact_value(name: str, value: str) -> str:
    if name in _HEADER_FLAGS:
        header = re.match(r"\s*([\w-]+)\s*[:=]", value)
        return f"{header[1]}: {REDACTED}" if header else REDACTED
    if name == "--url":
        return redact_url(value)
    if _SECRET_NAME.search(name):
        return value if re.fullmatch(r"\$\{?[A-Z_][A-Z0-9_]*\}?", value) else REDACTED
    if value.lstrip().startswith("{") or not re.search(r"\s", value):
        inner, equals, rest = value.partition("=")  # as in --env=NAME=VALUE
        return (
            f"{inner}={REDACTED}"
            if equals and rest and _SECRET_NAME.search(inner) and "/" not in inner
            else redact_text(value)
        )
    return redact_line(value)

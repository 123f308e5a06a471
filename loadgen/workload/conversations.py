"""Turn the conversations of data sets into OpenAI's messages, and split them into turns."""

import json
from contextlib import suppress
from typing import Any, NamedTuple

from roofcal.results.errors import InputError
from roofcal.results.readers.documents import parse_json

Message = dict[str, Any]

_ROLES = {
    **dict.fromkeys(("human", "user", "prompter"), "user"),
    **dict.fromkeys(("gpt", "assistant", "chatgpt", "bing", "bard", "bot", "model", "function_call"), "assistant"),
    **dict.fromkeys(("observation", "tool", "function", "function_response"), "tool"),
    "system": "system",
    "developer": "developer",
}
_KEPT = ("name", "tool_calls", "tool_call_id")


class Round(NamedTuple):
    """What a turn adds to a conversation, and the reply that the file has for it."""

    added: list[Message]
    reply: list[Message]


def as_messages(entries: list[Any]) -> list[Message]:
    """Convert ShareGPT's from and value, role and content, or human and assistant pairs. Raises ValueError."""
    messages: list[Message] = []
    for entry in entries:
        if isinstance(entry, list) and len(entry) == 2:
            entry = {"human": entry[0], "assistant": entry[1]}
        if not isinstance(entry, dict):
            raise ValueError("has an entry that is not a message")
        if "human" in entry:
            messages.append({"role": "user", "content": entry["human"]})
            messages.append({"role": "assistant", "content": entry.get("assistant") or ""})
        else:
            messages.append(_message(entry, len(messages)))
    return messages


def _message(entry: Message, place: int) -> Message:
    speaker = str(entry.get("from", entry.get("role"))).strip().lower()
    if speaker not in _ROLES:
        raise ValueError(f"has a message from {speaker[:20]!r}")
    message = {"role": _ROLES[speaker], "content": entry.get("value", entry.get("content"))}
    message |= {name: entry[name] for name in _KEPT if entry.get(name)}
    if message["content"] is None and "tool_calls" not in message:
        raise ValueError("has a message with no text")
    # ShareGPT writes a call as JSON text, with no id for its result to name.
    if speaker == "function_call":
        with suppress(InputError, KeyError, TypeError):
            call = parse_json(str(message["content"]), "a call")
            function = {"name": call["name"], "arguments": json.dumps(call.get("arguments", {}))}
            message |= {"content": "", "tool_calls": [{"id": _id(place), "type": "function", "function": function}]}
    elif message["role"] == "tool":
        message.setdefault("tool_call_id", _id(place - 1))
    return message


def _id(place: int) -> str:
    return f"call{place:05d}"  # Mistral's templates want nine letters and digits


def as_tools(tools: Any) -> Any:
    """Convert ShareGPT's tools, which are JSON text that lists bare functions. Others stay as they are."""
    if not isinstance(tools, str):
        return tools
    listed = parse_json(tools, "tools") if tools.strip() else []
    if not isinstance(listed, list) or not all(isinstance(tool, dict) for tool in listed):
        raise ValueError("has tools that are not a list of functions")
    return [tool if "function" in tool else {"type": "function", "function": tool} for tool in listed]


def split_turns(messages: list[Message]) -> list[Round]:
    """Split a conversation at its replies. A reply before anything was asked, as in a cut conversation, is left out."""
    turns = [Round([], [])]
    for message in messages:
        if message["role"] != "assistant":
            turns += [Round([], [])] if turns[-1].reply else []
            turns[-1].added.append(message)
        elif _asks(turns[-1]):
            turns[-1].reply.append(message)
    return turns if _asks(turns[-1]) else turns[:-1]


def _asks(turn: Round) -> bool:
    return any(message["role"] not in ("system", "developer") for message in turn.added)

"""The user's own prompts, from JSONL. Their text is sent, and never stored."""

import hashlib
from dataclasses import dataclass, field
from pathlib import Path

import msgspec

from roofcal.loadgen.workload.bodies import OwnPrompt
from roofcal.loadgen.workload.traces import OUTPUT_NAMES, tokens_in
from roofcal.results.errors import InputError
from roofcal.results.readers.tables import Row, Table

MOST_PROMPTS = 1_000_000
MOST_BYTES = 1 << 30

_COLUMNS = {"prompt": ["text", "text_input", "input", "question"], "messages": [], "output_tokens": OUTPUT_NAMES}


@dataclass(frozen=True)
class OwnPrompts:
    prompts: list[OwnPrompt] = field(repr=False)
    output_tokens: list[int]  # 0 where a row gives none
    digest: str

    @property
    def need_chat(self) -> bool:
        return any(not isinstance(prompt, str) for prompt in self.prompts)


def read_prompts(path: Path) -> OwnPrompts:
    table = Table(path, _COLUMNS, max_rows=MOST_PROMPTS)
    if "prompt" not in table and "messages" not in table:
        raise InputError(f'{path} has no prompts. Put {{"prompt": "..."}} or {{"messages": [...]}} on each line.')
    prompts, outputs, digest, size = [], [], hashlib.sha256(), 0
    for row in table:
        prompts.append(_prompt(row))
        outputs.append(tokens_in(row, "output_tokens") if row.text("output_tokens") else 0)
        try:
            encoded = msgspec.json.encode([prompts[-1], outputs[-1]])
        except UnicodeError:
            raise row.error("the prompt holds half a character. Save the file as UTF-8.") from None
        digest.update(encoded)
        if (size := size + len(encoded)) > MOST_BYTES:
            raise InputError(f"{path} holds over {MOST_BYTES >> 30} GiB of prompts, which is the limit. Split it.")
    if not prompts:
        raise InputError(f"{path} holds no prompt. Add one on each line.")
    return OwnPrompts(prompts, outputs, digest.hexdigest()[:16])


def _prompt(row: Row) -> OwnPrompt:
    prompt, messages = row.value("prompt"), row.value("messages")
    if isinstance(messages, list) and messages and all(isinstance(one, dict) and "role" in one for one in messages):
        return messages
    if messages is None and isinstance(prompt, str) and prompt.strip():
        return prompt
    raise row.error('there is no prompt. Give "prompt" some text, or "messages" a list of roles and contents.')

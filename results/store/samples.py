"""A load run's files in its record, and the summary that they give.

NAME.setup.jsonl   a RunSetup, written before the run and again after it. The last line holds.
NAME.samples       blocks of samples as they came: a 4-byte little-endian length, then a MessagePack map
NAME.server.jsonl  one ServerSample a line

Each is only ever appended to, so a run that is killed loses at most its last block or line.
"""

from collections.abc import Iterator
from pathlib import Path
from typing import TypeVar

import msgspec
import numpy as np

from roofcal.results.errors import InputError
from roofcal.results.metrics.summary import summarize_pieces
from roofcal.results.schema.requests import (
    REQUEST,
    STALL,
    Outcome,
    Samples,
    StreamCounts,
    in_schedule_order,
    join_samples,
)
from roofcal.results.schema.runs import Run, RunSetup, ServerSample
from roofcal.results.store.archive import Stored, Writer
from roofcal.results.store.manifest import file_checksum

SETUP, SAMPLES, SERVER = ".setup.jsonl", ".samples", ".server.jsonl"

_PIECE_BYTES = 1 << 20
_Line = TypeVar("_Line")
# A block's rows keep the columns of the first release. `turn` lies beside them, where a run has sessions.
_FIRST_COLUMNS = [name for name in REQUEST.names or () if name != "turn"]
_STORED_REQUEST = np.dtype([(name, REQUEST[name]) for name in _FIRST_COLUMNS])


class _Block(msgspec.Struct):
    requests: bytes
    gap_s: bytes
    gap_tokens: bytes
    stalls: bytes
    messages: dict[str, str]
    cpu_s: float
    counts: StreamCounts | None = None
    turn: bytes = b""


def encode_block(samples: Samples) -> bytes:
    gap_s, gap_tokens = samples.gap_s.astype("<f4"), samples.gap_tokens.astype("<u2")
    rows, turn = samples.requests[_FIRST_COLUMNS].astype(_STORED_REQUEST), samples.requests["turn"]
    arrays = (rows.tobytes(), gap_s.tobytes(), gap_tokens.tobytes(), samples.stalls.tobytes())
    block = msgspec.msgpack.encode(
        _Block(*arrays, samples.messages, samples.cpu_s, samples.counts, turn=turn.tobytes() if turn.any() else b"")
    )
    return len(block).to_bytes(4, "little") + block


def store_samples(writer: Writer, name: str, samples: Samples) -> None:
    writer.append(name + SAMPLES, encode_block(samples))


def encode_line(value: RunSetup | ServerSample) -> bytes:
    return msgspec.json.encode(value) + b"\n"


def _decode_block(data: bytes) -> Samples:
    block = msgspec.msgpack.decode(data, type=_Block)
    stored = np.frombuffer(block.requests, _STORED_REQUEST)
    rows = np.zeros(len(stored), REQUEST)
    rows[_FIRST_COLUMNS] = stored
    rows["turn"] = np.frombuffer(block.turn, "<u2") if block.turn else 0
    gap_s, gap_tokens = np.frombuffer(block.gap_s, "<f4"), np.frombuffer(block.gap_tokens, "<u2")
    if (rows["gaps"] < 0).any() or not rows["gaps"].sum() == len(gap_s) == len(gap_tokens):
        raise ValueError("the gaps do not match the requests")
    if (rows["error"] > max(Outcome)).any() or not (np.isfinite(rows["scheduled_s"]).all() & np.isfinite(gap_s).all()):
        raise ValueError("a value is out of range")
    stalls = np.frombuffer(block.stalls, STALL)
    return Samples(rows, gap_s, gap_tokens, stalls, block.messages, block.cpu_s, block.counts)


def run_names(folder: Path) -> list[str]:
    """List the runs that were begun in a record, in order, whether or not they ended."""
    names = (path.name.removesuffix(SETUP) for path in folder.glob(f"*{SETUP}") if path.stat().st_size)
    return sorted(names, key=lambda name: (len(name), name))


def read_pieces(folder: Path, name: str) -> Iterator[Samples]:
    """Read a run's samples, about a megabyte at a time, in the order in which the requests ended."""
    path = _file(folder, name, SAMPLES)
    if not path.exists():
        return
    blocks, held, left = [], 0, path.stat().st_size
    with path.open("rb") as file:
        while 0 < (size := int.from_bytes(file.read(4), "little")) <= left - 4:
            try:
                blocks.append(_decode_block(file.read(size)))
            except (msgspec.DecodeError, ValueError) as error:
                raise InputError(f"{path} is damaged: {error}. Restore it from a copy, or rerun.") from None
            held, left = held + size, left - size - 4
            if held >= _PIECE_BYTES:
                yield join_samples(blocks)
                blocks, held = [], 0
    if blocks:
        yield join_samples(blocks)


def read_samples(folder: Path, name: str) -> Samples:
    """Read all of a run's samples into memory, in the order of the schedule."""
    return in_schedule_order(join_samples(list(read_pieces(folder, name))))


def require_intact(stored: Stored, run: Run, *, may_be_absent: bool = False) -> None:
    """Refuse a run whose samples are not those that its summary came from.

    A file that was cut short reads like that of a killed run, so only the record can tell.
    """
    path = _file(stored.folder, run.setup.name if run.setup else "", SAMPLES)
    if run.setup is None or (may_be_absent and not path.exists()):
        return
    if checksum := stored.record.checksums.get(path.name):
        is_intact = path.is_file() and file_checksum(path) == checksum
    else:
        is_intact = sum(len(piece.requests) for piece in read_pieces(stored.folder, run.setup.name)) >= run.requests.ok
    if not is_intact:
        raise InputError(f"{path} is damaged: it was cut short, changed or removed. Restore it from a copy, or rerun.")


def derive_run(folder: Path, name: str) -> Run:
    """Summarise a stored run from its files alone."""
    setups = _read_lines(_file(folder, name, SETUP), RunSetup)
    if not setups:
        raise InputError(f"{_file(folder, name, SETUP)} is missing or empty. Restore it from a copy, or rerun.")
    setup = setups[-1] if len(setups) > 1 else msgspec.structs.replace(setups[0], stopped="interrupted")
    readings = _read_lines(_file(folder, name, SERVER), ServerSample)
    return summarize_pieces(lambda: read_pieces(folder, name), setup, readings)


def _file(folder: Path, name: str, suffix: str) -> Path:
    """Build the path of a run's file. A record may be anyone's, so a name never leads out of the folder."""
    return folder / Path(name + suffix).name


def _read_lines(path: Path, kind: type[_Line]) -> list[_Line]:
    whole_lines = path.read_bytes().split(b"\n")[:-1] if path.exists() else []
    try:
        return [msgspec.json.decode(line, type=kind) for line in whole_lines]
    except (msgspec.DecodeError, ValueError) as error:
        raise InputError(f"{path} is damaged: {error}. Restore it from a copy, or rerun.") from None

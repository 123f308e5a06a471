"""The table of serving engines. To add one, write a module like `llamacpp.py` and list it here."""

from roofcal.calibration.specs.engines.engine import Engine
from roofcal.calibration.specs.engines.llamacpp import LLAMACPP
from roofcal.calibration.specs.engines.sglang import SGLANG
from roofcal.calibration.specs.engines.trtllm import TRTLLM
from roofcal.calibration.specs.engines.vllm import VLLM
from roofcal.results.errors import InputError, did_you_mean

ENGINES = {engine.id: engine for engine in (VLLM, TRTLLM, SGLANG, LLAMACPP)}


def engine_of(name: str | None) -> Engine:
    """The engine with this id. One that is not named, or not known, is modelled as vLLM."""
    return ENGINES.get(name or "", VLLM)


def engine_flag(engine: str | None, setting: str) -> str:
    """How an engine spells a setting, for a message. One that it lacks is spelled as vLLM does."""
    return (engine_of(engine).command.flags.get(setting) or VLLM.command.flags[setting])[0]


def parse_engine(text: str, flag: str = "--engine") -> str:
    """An engine's id, from any spelling of its name."""
    key = "".join(filter(str.isalnum, text.lower()))
    for engine in ENGINES.values():
        if key in (engine.id, *engine.aliases):
            return engine.id
    raise InputError(f"{flag} {text[:40]!r} is not a known engine. {did_you_mean(key, ENGINES)}")

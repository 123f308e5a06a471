"""roofcal: GPU benchmarking and roofline calibration for LLM inference. It offers the names of `harness.api`."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from roofcal.harness.api import *  # noqa: F403


def __getattr__(name: str) -> Any:
    """Import the API on first use, since every command and worker process imports this package."""
    api = import_module("roofcal.harness.api")
    if name != "__all__" and name not in api.__all__:
        raise AttributeError(f"module 'roofcal' has no attribute {name!r}")
    return getattr(api, name)


def __dir__() -> list[str]:
    return list(__getattr__("__all__"))

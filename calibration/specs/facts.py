"""A partly known deployment. Flags, servers, records and table rows all become Facts, and only Facts builds one."""

from collections.abc import Collection, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, Literal

import msgspec

from roofcal.calibration.specs.deployment import Deployment, Gpu, ModelShape
from roofcal.calibration.specs.dtypes import default_kv_dtype, supports
from roofcal.calibration.specs.models import shape_conditions
from roofcal.results.errors import InputError
from roofcal.results.schema.conditions import IDENTITY, Condition, Conditions, Scalar, unknown
from roofcal.results.schema.findings import Notice

FIELDS = Deployment.__struct_fields__
# How the engine was set up, as against what it serves and on what. A record has these as `server.NAME`.
SETTINGS = tuple(name for name in FIELDS if name not in IDENTITY)
# Beside a model: the precision of its checkpoint, or UNKNOWN where that is quantised in a way that is not known.
CHECKPOINT, UNKNOWN = "checkpoint_dtype", "unknown"

_TYPES = {one.name: one.type for one in msgspec.structs.fields(Deployment)}
_EXAMPLES = {"gpu": "no GPU was named. Add --gpu, such as --gpu h100."}
_EXAMPLES["model"] = "no model was named. Add --model, such as --model llama-3.1-8b."


def flag_of(name: str) -> str:
    return f"--{name.replace('_', '-')}"


@dataclass(frozen=True)
class Fact:
    value: Any
    source: Literal["declared", "detected", "assumed"]
    note: str = ""  # the evidence for a detected value

    @property
    def shown(self) -> Scalar:
        """The value as a record shows it: a GPU or a model goes by its name."""
        value = self.value
        return value.id if isinstance(value, Gpu) else value.name if isinstance(value, ModelShape) else value


@dataclass(frozen=True)
class Facts:
    """Keyed by the fields of Deployment. A GPU with no data sheet, or a model with no shape, is just its name."""

    known: Mapping[str, Fact] = field(default_factory=dict)

    @classmethod
    def declared(cls, **values: Any) -> "Facts":
        """What the user said. None is not known."""
        return cls({name: Fact(value, "declared") for name, value in values.items() if value not in (None, "")})

    @classmethod
    def detected(cls, note: str, /, **values: Any) -> "Facts":
        """What some evidence shows, which `note` names."""
        return cls({name: Fact(value, "detected", note) for name, value in values.items() if value not in (None, "")})

    @classmethod
    def of(cls, deployment: Deployment) -> "Facts":
        return cls.declared(**msgspec.structs.asdict(deployment))

    @classmethod
    def recorded(cls, note: str, values: Mapping[str, Any]) -> "Facts":
        """From a record's keys, with the GPU and model by name. A value of the wrong type counts as unknown."""
        found = {}
        for name in FIELDS:
            with suppress(msgspec.ValidationError):
                value = values.get(f"server.{name}", values.get(name))
                value = msgspec.convert(value, str if name in ("gpu", "model") else _TYPES[name])
                if isinstance(value, bool | str) or (value or 0) > 0:
                    found[name] = value
        return cls.detected(note, **found)

    def __or__(self, other: "Facts") -> "Facts":
        """Where both know a field, the right one stands."""
        return Facts({**self.known, **other.known})

    def __contains__(self, name: str) -> bool:
        return name in self.known

    def __getitem__(self, name: str) -> Any:
        """None where the field is not known."""
        return self.known[name].value if name in self.known else None

    def shown(self, name: str) -> Scalar | None:
        return self.known[name].shown if name in self.known else None

    @property
    def gpu(self) -> Gpu | None:
        """The data sheet, where there is one."""
        return value if isinstance(value := self["gpu"], Gpu) else None

    @property
    def shape(self) -> ModelShape | None:
        return value if isinstance(value := self["model"], ModelShape) else None

    def only(self, *names: str) -> "Facts":
        return Facts({name: fact for name, fact in self.known.items() if name in names})

    def without(self, *names: str) -> "Facts":
        return Facts({name: fact for name, fact in self.known.items() if name not in names})

    def unlike(self, other: "Facts", names: Collection[str] = FIELDS) -> list[str]:
        """The fields that both know, and disagree on."""
        return [name for name in names if name in self and name in other and self.shown(name) != other.shown(name)]

    def against(self, evidence: "Facts", unchecked: Collection[str] = ()) -> tuple["Facts", list[Notice]]:
        """Fill the gaps from the evidence. Where it disagrees, these facts stand, with a warning."""
        disputed = self.unlike(evidence)
        warnings = [
            Notice(
                "declared_differs",
                f"{flag_of(name)} says {self.shown(name)}, but the server has {evidence.shown(name)} "
                f"({evidence.known[name].note}). The results use your value: check the flag.",
            )
            for name in disputed
            if name not in unchecked
        ]
        confirmed = {
            name: Fact(self[name], fact.source, fact.note)
            for name, fact in evidence.known.items()
            if name in self and name not in disputed
        }
        return evidence | self | Facts(confirmed), warnings

    def with_defaults(self) -> "Facts":
        """Add the engine's defaults for settings that were not given."""
        dtype = self["dtype"] or self._checkpoint_dtype()
        assumed = {
            "dtype": dtype,
            "kv_dtype": default_kv_dtype(dtype, self["engine"], self.shape),
            "tp": 1,
            "replicas": 1,
        }
        return Facts({name: Fact(value, "assumed") for name, value in assumed.items()}) | self

    def _checkpoint_dtype(self) -> str:
        stored: str = self[CHECKPOINT] or "bf16"
        if stored == UNKNOWN:
            model = self.shown("model")
            raise InputError(f"{model} is quantised in a way that is not known. Give its precision with --dtype.")
        return "fp16" if stored == "bf16" and self.gpu and not supports(self.gpu, stored) else stored

    def deployment(self, **changes: Any) -> Deployment:
        """Build the deployment. Whether an engine could start it is left to `memory.check_deployment`."""
        facts = self | Facts.declared(**changes)
        for name, found in (("gpu", facts.gpu), ("model", facts.shape)):
            if found is None:
                raise InputError(_EXAMPLES[name])
        return Deployment(**{name: fact.value for name, fact in facts.with_defaults().only(*FIELDS).known.items()})

    def conditions(self) -> Conditions:
        """What is known, as a record keeps it. A value that was only assumed is unknown there."""
        found = {}
        for name, fact in self.only(*FIELDS).known.items():
            found[f"server.{name}" if name in SETTINGS else name] = (
                unknown(f"taken as {fact.shown}; declare it with {flag_of(name)}")
                if fact.source == "assumed"
                else Condition(fact.shown, fact.source, fact.note)
            )
        if self.shape:
            found |= shape_conditions(self.shape, "declared" if found["model"].source == "declared" else "detected")
        return found

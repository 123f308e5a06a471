"""What a server reports of its deployment, as Facts."""

from roofcal.calibration.specs.dtypes import parse_dtype
from roofcal.calibration.specs.facts import FIELDS, Facts
from roofcal.calibration.specs.gpus import GPUS
from roofcal.loadgen.server.info import ServerInfo
from roofcal.results.errors import InputError


def known_precision(text: str | None) -> str | None:
    """Our name for a precision that an engine spells in its own way. None where we have none."""
    try:
        return text and parse_dtype(text)
    except InputError:
        return None


def server_facts(server: ServerInfo) -> Facts:
    """Every field of ServerInfo that is named like one of a deployment. What we do not know stays as it was spelled."""
    reported = {name: getattr(server, name, None) for name in FIELDS}
    reported |= {name: known_precision(reported[name]) or reported[name] for name in ("dtype", "kv_dtype")}
    reported |= {"gpu": GPUS.get(server.gpu or "", server.gpu), "engine_version": server.version}
    if server.prefill_workers:  # its other workers are then no replicas, as they share those
        reported |= {"replicas": 1, "decode_workers": server.replicas or 1}
    else:
        reported["prefill_workers"] = None
    return Facts.detected("the server says so", **reported)

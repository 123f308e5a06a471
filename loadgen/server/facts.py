"""What a server reports of its deployment, as Facts."""

from roofcal.calibration.specs.dtypes import parse_dtype
from roofcal.calibration.specs.facts import FIELDS, Facts
from roofcal.calibration.specs.gpus import GPUS
from roofcal.loadgen.server.info import ServerInfo
from roofcal.results.errors import InputError


def known_precision(text: str | None) -> str | None:
    """Translate an engine's name for a precision into ours. None if it is unknown."""
    try:
        return text and parse_dtype(text)
    except InputError:
        return None


def server_facts(server: ServerInfo) -> Facts:
    """Collect the fields that ServerInfo shares with a deployment. An unknown GPU or precision keeps its spelling."""
    reported = {name: getattr(server, name, None) for name in FIELDS}
    reported |= {name: known_precision(reported[name]) or reported[name] for name in ("dtype", "kv_dtype")}
    reported |= {"gpu": GPUS.get(server.gpu or "", server.gpu), "engine_version": server.version}
    if server.prefill_workers:  # the other workers share the prefill pool, so they are not replicas
        reported |= {"replicas": 1, "decode_workers": server.replicas or 1}
    else:
        reported["prefill_workers"] = None
    return Facts.detected("the server says so", **reported)

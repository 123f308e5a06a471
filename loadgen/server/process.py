"""Evidence about a server that runs on this machine: its process, and what its command line says."""

import ipaddress
import os
import socket
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import pairwise

import psutil

from roofcal.calibration.specs.engines import ENGINES
from roofcal.loadgen.server.endpoint import Endpoint

_PROGRAMS = {program: engine for engine in ENGINES.values() for program in engine.command.programs}


@dataclass(frozen=True)
class LocalServer:
    """The process that listens, with its descendants."""

    pids: frozenset[int] = frozenset()
    facts: dict[str, str] = field(default_factory=dict)


def command_facts(words: Sequence[str]) -> dict[str, str]:
    """The settings in an engine's command line. Of any other command, only the port is believed."""
    programs = [os.path.basename(word).partition(":")[0] for word in words]  # an image's name has a tag
    start = next((at for at, program in enumerate(programs) if program in _PROGRAMS), None)
    if start is None:
        return _settings(words, {}, {})
    engine = _PROGRAMS[programs[start]]
    facts = _settings(words[start:], engine.command.flags, engine.command.switches)
    rest = [word for word in words[start + 1 : start + 3] if word != "serve"]
    positional = {"model": rest[0]} if rest and not rest[0].startswith("-") else {}
    # A container's port is published under the one before the colon.
    mapped = [after.split(":") for flag, after in pairwise(words[:start]) if flag in ("-p", "--publish")]
    inner = facts.get("port", str(engine.command.port))
    outer = next((ports[-2] for ports in mapped if ports[1:] and ports[-1] == inner), inner)
    return {"engine": engine.id} | positional | facts | {"port": outer}


def _settings(
    words: Sequence[str], flags: Mapping[str, tuple[str, ...]], switches: Mapping[str, Mapping[str, str]]
) -> dict[str, str]:
    names = {"--port": "port"} | {flag.replace("_", "-"): name for name, own in flags.items() for flag in own}
    switches = {flag.replace("_", "-"): sets for flag, sets in switches.items()}
    settings: dict[str, str] = {}
    for word, following in pairwise([*words, ""]):
        flag, equals, value = word.partition("=")
        if name := names.get(flag.replace("_", "-")):
            settings[name] = value if equals else following
        settings |= switches.get(word.replace("_", "-"), {})
    return settings


def _own_addresses(endpoint: Endpoint) -> set[str]:
    """Those of the endpoint's addresses that are this machine's."""
    try:
        found = {str(info[4][0]) for info in socket.getaddrinfo(endpoint.host, endpoint.port)}
    except OSError:
        return set()
    own = {address.address for addresses in psutil.net_if_addrs().values() for address in addresses}
    return {address for address in found if address in own or ipaddress.ip_address(address).is_loopback}


def is_this_machine(endpoint: Endpoint) -> bool:
    """By its address, which may yet be a tunnel's."""
    return bool(_own_addresses(endpoint))


def local_server(endpoint: Endpoint) -> LocalServer:
    """Empty where the listener is on another machine, or is a process that we may not see."""
    if not (addresses := _own_addresses(endpoint)):
        return LocalServer()
    with suppress(psutil.Error, OSError):
        for link in psutil.net_connections("tcp"):
            listens = link.status == psutil.CONN_LISTEN and link.laddr and link.laddr.port == endpoint.port
            if listens and link.pid and link.laddr and link.laddr.ip in {*addresses, "0.0.0.0", "::"}:
                process = psutil.Process(link.pid)
                pids = frozenset([link.pid, *(child.pid for child in process.children(recursive=True))])
                return LocalServer(pids, command_facts(process.cmdline()))
    return LocalServer()

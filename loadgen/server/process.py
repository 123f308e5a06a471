"""Evidence about a server that runs on this machine: its process, and what its command line says."""

import ipaddress
import socket
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

import psutil

from roofcal.loadgen.endpoint import Endpoint
from roofcal.loadgen.server.command import command_facts


@dataclass(frozen=True)
class LocalServer:
    """The process that listens, with its descendants."""

    pids: frozenset[int] = frozenset()
    facts: dict[str, str] = field(default_factory=dict)


def _own_addresses(endpoint: Endpoint) -> set[str]:
    """Resolve the endpoint's host, and keep the addresses that are this machine's."""
    try:
        found = {str(info[4][0]) for info in socket.getaddrinfo(endpoint.host, endpoint.port)}
    except OSError:
        return set()
    own = {address.address for addresses in psutil.net_if_addrs().values() for address in addresses}
    return {address for address in found if address in own or ipaddress.ip_address(address).is_loopback}


def is_this_machine(endpoint: Endpoint) -> bool:
    """Whether the endpoint's address is one of this machine's. It may still be a tunnel to another."""
    return bool(_own_addresses(endpoint))


def local_server(endpoint: Endpoint) -> LocalServer:
    """Find the process that listens. Empty where it is on another machine, or we may not see it."""
    if not (addresses := _own_addresses(endpoint)):
        return LocalServer()
    with suppress(psutil.Error, OSError):
        for link in psutil.net_connections("tcp"):
            listens = link.status == psutil.CONN_LISTEN and link.laddr and link.laddr.port == endpoint.port
            if listens and link.pid and link.laddr and link.laddr.ip in {*addresses, "0.0.0.0", "::"}:
                process = psutil.Process(link.pid)
                pids = frozenset([link.pid, *(child.pid for child in process.children(recursive=True))])
                return LocalServer(pids, command_facts(process.cmdline(), Path(process.cwd())))
    return LocalServer()

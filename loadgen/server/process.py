"""Evidence about a server that runs on this machine: its process, and what its command line says."""

import ipaddress
import os
import socket
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import pairwise

import psutil

from roofcal.loadgen.server.endpoint import Endpoint

# Words that mark an engine's command, and its default port.
_PROGRAMS = {
    "vllm": ("vllm", 8000),
    "vllm.entrypoints.openai.api_server": ("vllm", 8000),
    "vllm-openai": ("vllm", 8000),
    "trtllm-serve": ("trtllm", 8000),
    "sglang": ("sglang", 30000),
    "sglang.launch_server": ("sglang", 30000),
    "llama-server": ("llamacpp", 8080),
}
_FLAGS = {
    "port": ("--port",),
    "model": ("--model", "--model-path"),
    "dtype": ("--dtype",),
    "quantization": ("--quantization", "-q"),
    "kv_dtype": ("--kv-cache-dtype",),
    "tp": ("--tensor-parallel-size", "-tp", "--tp-size", "--tp"),
    "pipeline": ("--pipeline-parallel-size", "-pp", "--pp-size"),
    "replicas": ("--data-parallel-size", "-dp", "--dp-size"),
    "max_batch": ("--max-num-seqs", "--max-batch-size", "--max-running-requests"),
    "max_step_tokens": ("--max-num-batched-tokens", "--max-num-tokens", "--chunked-prefill-size"),
    "config": ("--config", "--extra-llm-api-options"),
}
_SWITCHES = {
    "--enable-chunked-prefill": {"chunked_prefill": "yes"},
    "--no-enable-chunked-prefill": {"chunked_prefill": "no"},
    "--enable-expert-parallel": {"expert_parallel": "yes"},
}


@dataclass(frozen=True)
class LocalServer:
    """The process that listens, with its descendants."""

    pids: frozenset[int] = frozenset()
    facts: dict[str, str] = field(default_factory=dict)


def command_facts(words: Sequence[str]) -> dict[str, str]:
    """The settings in an engine's command line. Of any other command, only the port is believed."""
    names = {flag: name for name, flags in _FLAGS.items() for flag in flags}
    programs = [os.path.basename(word).partition(":")[0] for word in words]  # an image's name has a tag
    start = next((at for at, program in enumerate(programs) if program in _PROGRAMS), None)
    facts = {}
    for word, following in zip(words[start:], [*words[start:][1:], ""], strict=False):
        flag, equals, value = word.partition("=")
        if name := names.get(flag.replace("_", "-")):
            facts[name] = value if equals else following
        facts |= _SWITCHES.get(word.replace("_", "-"), {})
    if start is None:
        return {name: value for name, value in facts.items() if name == "port"}
    engine, port = _PROGRAMS[programs[start]]
    rest = [word for word in words[start + 1 : start + 3] if word != "serve"]
    positional = {"model": rest[0]} if rest and not rest[0].startswith("-") else {}
    # A container's port is published under the one before the colon.
    mapped = [after.split(":") for flag, after in pairwise(words[:start]) if flag in ("-p", "--publish")]
    inner = facts.get("port", str(port))
    outer = next((ports[-2] for ports in mapped if ports[1:] and ports[-1] == inner), inner)
    return {"engine": engine} | positional | facts | {"port": outer}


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

"""The load generator's own cost and error, against a server with known timing and beside vLLM's Rust client.

    python benchmarks/load_client.py [cpu] [rate] [streams] [memory] [sessions] [start]

Client and server get a core each. Needs Linux, gcc and the rigs in ../shared. Exits with 1 if a target is missed.
"""

import argparse
import csv
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from roofcal.kernels.cpu_info import cpu_name
from roofcal.results.store.samples import read_samples

RIG = Path(__file__).resolve().parents[2] / "shared" / "rigs" / "refserver"
RATE, HIGH_RATE, TOKENS = 200, 300, 128
CPU_RATIO, MEDIAN_ERROR_MS, P99_ERROR_MS = 0.7, 0.15, 0.6
# A run is left out of the timing figures if it found its host paused for more than this share of it, unless all did.
PAUSED_SHARE = 0.002

Row = tuple[str, str, str, str, bool]  # figure, ours, the Rust client's, target, whether it holds


@dataclass
class Process:
    output: str
    cpu_s: float
    peak_mb: float
    start_ns: int


@dataclass
class Server:
    url: str
    log: Path

    def truth(self) -> list[dict[str, str]]:
        """The scheduled requests in the server's log, which is whole once it has stopped."""
        with self.log.open() as file:
            return list(csv.DictReader(file))


class Bench:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        *_, self.server_core, self.client_core = sorted(os.sched_getaffinity(0))
        subprocess.run(["gcc", "-O2", "-o", folder / "refserver", RIG / "refserver.c"], check=True)
        # An installed package has its bytecode compiled. A checkout may not, so a first run compiles it.
        self.env = os.environ | {"PYTHONDONTWRITEBYTECODE": "", "PYTHONPYCACHEPREFIX": str(folder / "bytecode")}
        with self.server() as server:
            self.roofcal(server, "--requests 1 --output-tokens 2")

    @contextmanager
    def server(self, ttft_ms: float = 50, itl_ms: float = 10, log: bool = True) -> Iterator[Server]:
        path = self.folder / "truth.csv"
        flags = ["--port", 0, "--ttft-ms", ttft_ms, "--itl-ms", itl_ms, *(["--log", path] if log else [])]
        with self._spawn(self.server_core, [self.folder / "refserver", *flags]) as process:
            try:
                yield Server(f"http://{process.stdout.readline().split()[-1]}", path)
            finally:
                process.terminate()

    def _spawn(self, core: int, command: list[object]) -> subprocess.Popen[str]:
        with (self.folder / "errors.txt").open("w") as errors:
            pinned = ["taskset", "-c", str(core), *map(str, command)]
            return subprocess.Popen(
                pinned, stdout=subprocess.PIPE, stderr=errors, text=True, cwd=self.folder, env=self.env
            )

    def client(self, *command: object) -> Process:
        """The whole process is counted: its start, and what it does with the results."""
        start_ns = time.monotonic_ns()
        with self._spawn(self.client_core, list(command)) as process:
            output = process.stdout.read()
            _, status, usage = os.wait4(process.pid, 0)
        if status:
            sys.exit(f"{command[0]} failed: {(self.folder / 'errors.txt').read_text()[-2000:]}")
        return Process(output, usage.ru_utime + usage.ru_stime, usage.ru_maxrss * 1024 / 1e6, start_ns)

    def roofcal(self, server: Server, flags: str) -> tuple[Process, dict, Path]:
        process = self.client(
            sys.executable, "-m", "roofcal.harness", "load", "--url", server.url, "--json", *flags.split()
        )
        result = json.loads(process.output)
        return process, result["runs"][0], self.folder / result["record"]


def _true_ttft_ms(row: dict[str, str]) -> float:
    return (int(row["first_ns"]) - int(row["arrival_ns"])) / 1e6


def _ours(bench: Bench, requests: int, seed: int, rate: int = RATE) -> dict[str, float]:
    flags = f"--api chat --rate {rate} --requests {requests} --prompt-tokens 128 --output-tokens {TOKENS} --seed {seed}"
    with bench.server() as server:
        process, run, record = bench.roofcal(server, flags)
    truth = {int(row["id"].rpartition("-")[2]): _true_ttft_ms(row) for row in server.truth() if row["id"]}
    rows = read_samples(record, run["setup"]["name"]).requests
    error_ms = abs((rows["first_s"] - rows["scheduled_s"]) * 1e3 - [truth[index] for index in rows["index"]])
    return {
        "cpu_us": process.cpu_s / run["output_tokens"] * 1e6,
        "p50": np.median(error_ms),
        "p99": np.percentile(error_ms, 99),
        "lag": run["send_lag_ms"]["p99"],
        "paused": run["client"]["paused_s"] / (requests / rate),
        "core": run["client"]["cpu_s"] / (requests / rate),
        "shared": run["client"]["shared_chunks"] / run["output_tokens"],
        "valid": run["valid"],
    }


def _peer(bench: Bench, requests: int) -> dict[str, float]:
    out = bench.folder / "peer.json"
    with bench.server() as server:
        process = bench.client(RIG / "peer-client", server.url, RATE, requests, out)
    result = json.loads(out.read_text())
    # Its requests are matched to the log by order. Its TTFT counts from the real send, so its lag is not in it.
    truth = sorted(server.truth(), key=lambda row: int(row["arrival_ns"]))[-requests:]
    ttft_ms = np.array(result["ttfts"])[np.argsort(result["start_times"])] * 1e3
    error_ms = abs(ttft_ms - [_true_ttft_ms(row) for row in truth])
    cpu_us = process.cpu_s / sum(result["output_lens"]) * 1e6
    return {"cpu_us": cpu_us, "p50": np.median(error_ms), "p99": np.percentile(error_ms, 99)}


def _shown(run: dict[str, float]) -> str:
    return ", ".join(f"{key} {value:.3g}" for key, value in run.items())


def _median(runs: list[dict[str, float]], key: str) -> float:
    return statistics.median(run[key] for run in runs) if runs else float("nan")


def _timing(ours: list[dict[str, float]], peers: list[dict[str, float]], at: str) -> Iterator[Row]:
    paused = [run for run in ours if run["paused"] > PAUSED_SHARE]
    quiet = [run for run in ours if run not in paused] or ours
    for name, key, target in (("median", "p50", MEDIAN_ERROR_MS), ("p99", "p99", P99_ERROR_MS)):
        error_ms, theirs = _median(quiet, key), f"{_median(peers, key):.2f}" if peers else "-"
        yield f"TTFT error{at}, {name}, ms", f"{error_ms:.2f}", theirs, f"at most {target}", error_ms <= target
    yield f"Send lag{at}, p99, ms", f"{_median(quiet, 'lag'):.2f}", "-", "", True
    yield f"Share of the core used{at}", f"{_median(ours, 'core'):.0%}", "-", "", True
    yield f"Runs with host pauses{at}", f"{len(paused)} of {len(ours)}", "-", "", True


def cpu(bench: Bench, args: argparse.Namespace) -> Iterator[Row]:
    _peer(bench, 10)  # installs it on first use
    ours, peers = [], []
    for pair in range(args.pairs):
        ours.append(_ours(bench, args.requests, pair))
        peers.append(_peer(bench, args.requests))
        print(f"pair {pair + 1}: roofcal {_shown(ours[-1])}; Rust {_shown(peers[-1])}", file=sys.stderr)
    ratio = statistics.median(one["cpu_us"] / other["cpu_us"] for one, other in zip(ours, peers, strict=True))
    yield "CPU per token, µs", f"{_median(ours, 'cpu_us'):.1f}", f"{_median(peers, 'cpu_us'):.1f}", "", True
    name = f"The same as a ratio, median of {args.pairs} pairs"
    yield name, f"{ratio:.2f}", "1", f"at most {CPU_RATIO}", ratio <= CPU_RATIO
    yield from _timing(ours, peers, "")


def rate(bench: Bench, args: argparse.Namespace) -> Iterator[Row]:
    """One core must hold the same errors at a higher rate."""
    ours = []
    for seed in range(args.pairs):
        ours.append(_ours(bench, args.requests, seed, HIGH_RATE))
        print(f"at {HIGH_RATE} req/s: roofcal {_shown(ours[-1])}", file=sys.stderr)
    yield from _timing(ours, [], f" at {HIGH_RATE} req/s")


def streams(bench: Bench, args: argparse.Namespace) -> Iterator[Row]:
    with bench.server(itl_ms=1000) as server:
        _, run, _ = bench.roofcal(server, "--rate 1500 --requests 15000 --prompt-tokens 32 --output-tokens 8")
    edges = sorted((int(row[key]), step) for row in server.truth() for key, step in (("read_ns", 1), ("last_ns", -1)))
    peak = int(np.cumsum([step for _, step in edges]).max())
    yield "Streams open at once, by the server's log", f"{peak:,}", "-", "10,000", peak >= 10_000
    yield "Requests failed among them", str(run["requests"]["failed"]), "-", "0", not run["requests"]["failed"]


def memory(bench: Bench, args: argparse.Namespace, turns: int = 1) -> Iterator[Row]:
    peaks, kind = [], f" in sessions of {turns}" * (turns > 1)
    for requests in (args.many // 10, args.many):
        flags = (
            f"--rate {2000 if turns > 1 else 5000} --requests {requests // turns} --prompt-tokens 32 --output-tokens 4"
        )
        with bench.server(ttft_ms=1, itl_ms=1, log=False) as server:
            process, run, _ = bench.roofcal(server, flags + f" --turns {turns} --turn-tokens 16" * (turns > 1))
        peaks.append(process.peak_mb)
        holds = peaks[-1] < 500 and run["requests"]["ok"] == requests
        name = f"Peak memory for {run['requests']['ok']:,} requests{kind}, MB"
        yield name, f"{peaks[-1]:.0f}", "-", "under 500", holds
    yield "Its growth", f"{peaks[1] / peaks[0]:.2f} x", "-", "at most 1.2 x", peaks[1] / peaks[0] <= 1.2


def sessions(bench: Bench, args: argparse.Namespace) -> Iterator[Row]:
    """A session is open from its first request until its last reply."""
    flags = "--rate 1000 --requests 12000 --turns 2 --think-time 12s --prompt-tokens 1000 --output-tokens 8"
    with bench.server() as server:
        process, run, _ = bench.roofcal(server, flags)
    rows = [(int(row["id"].rpartition("-")[2]) % 2, row) for row in server.truth() if row["id"]]
    edges = sorted((int(row["last_ns"]), -1) if turn else (int(row["read_ns"]), 1) for turn, row in rows)
    peak = int(np.cumsum([step for _, step in edges]).max())
    holds = peak >= 10_000 and not run["requests"]["failed"]
    yield "Sessions open at once, by the server's log", f"{peak:,}", "-", "10,000, and none failed", holds
    yield "Peak memory with them, MB", f"{process.peak_mb:.0f}", "-", "under 500", process.peak_mb < 500
    yield from memory(bench, args, turns=5)


def start(bench: Bench, args: argparse.Namespace) -> Iterator[Row]:
    waits_s = []
    for _ in range(5):
        with bench.server() as server:
            # At a low rate, `load` pauses on purpose after its handshake with a server that has no metrics.
            process, _, _ = bench.roofcal(server, "--rate 100 --requests 1 --output-tokens 2")
        waits_s += [(int(row["arrival_ns"]) - process.start_ns) / 1e9 for row in server.truth() if row["id"]]
    wait_s = statistics.median(waits_s)
    yield "From the command to its first timed request, s", f"{wait_s:.2f}", "-", "at most 1", wait_s <= 1


def main() -> None:
    parts = {part.__name__: part for part in (cpu, rate, streams, memory, sessions, start)}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("parts", nargs="*", help=f"any of {', '.join(parts)}; default: all")
    parser.add_argument("--pairs", type=int, default=5)
    parser.add_argument("--requests", type=int, default=4000, help="in each run of a pair")
    parser.add_argument("--many", type=int, default=1_000_000, help="requests in the larger memory run")
    args = parser.parse_args()
    if unknown := set(args.parts) - set(parts):
        parser.error(f"unknown part {unknown.pop()}")
    if sys.platform != "linux" or not RIG.is_dir() or len(os.sched_getaffinity(0)) < 2:
        sys.exit(f"This benchmark needs Linux, two cores and {RIG}.")
    with tempfile.TemporaryDirectory() as folder:
        bench = Bench(Path(folder))
        rows = [row for name in args.parts or parts for row in parts[name](bench, args)]
    print(f"{cpu_name()}, one core for the client and one for the server\n")
    print("| Figure | roofcal | Rust client | Target |\n|---|---:|---:|---|")
    for figure, ours, theirs, target, holds in rows:
        print(f"| {figure} | {ours} | {theirs} | {target}{'' if holds else ' (MISSED)'} |")
    sys.exit(not all(row[-1] for row in rows))


if __name__ == "__main__":
    main()

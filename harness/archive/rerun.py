"""`roofcal rerun`: the same run again from its record, held against it."""

import shlex
from collections.abc import Sequence
from pathlib import Path
from urllib.parse import urlsplit

from msgspec import Struct

from roofcal.harness.host import host_conditions
from roofcal.harness.options import DEFAULT_API_KEY_ENV
from roofcal.harness.terminal import Progress
from roofcal.results.compare.differences import Difference
from roofcal.results.compare.verdict import Comparison
from roofcal.results.errors import InputError
from roofcal.results.labels import told
from roofcal.results.schema.record import Record
from roofcal.results.store.archive import Stored
from roofcal.results.store.redact import REDACTED

_LOOPBACK = ("localhost", "127.0.0.1", "::1")


class RerunOptions(Struct, kw_only=True):
    """What a record does not hold, or may not decide: secrets, and what to start or connect to."""

    url: str | None = None
    launch: bool = False
    headers: list[str] = []
    api_key_env: str = DEFAULT_API_KEY_ENV
    ray: str | None = None


class RerunOutput(Struct, kw_only=True):
    """`record` is the new record's folder. `machine` lists how this one differs from the one that made the old."""

    record: str
    machine: list[Difference]
    launch: str | None
    comparison: Comparison


def machine_differences(record: Record) -> list[Difference]:
    """Those that are known before anything runs. The comparison adds the device's and the server's."""
    here = {key: condition.value for key, condition in host_conditions().items() if key != "host.load"}
    recorded = {key: told(record, key) for key in here if key in record.conditions}
    return [Difference(key, value, here[key]) for key, value in recorded.items() if value != here[key]]


def launch_command(record: Record) -> str | None:
    command = record.options.get("launch")
    return str(command) if command else None


def endpoint_url(record: Record, options: RerunOptions) -> str | None:
    url = options.url or record.options.get("url")
    return str(url) if url else None


def check_rerun(record: Record, options: RerunOptions) -> None:
    """A record may be anyone's, so it alone never starts a program or picks a remote host to load."""
    if record.kind == "import":
        raise InputError(f"{record.id} was made by {told(record, 'source.tool')}. For a like load: {_like(record)}")
    command, url = launch_command(record), endpoint_url(record, options)
    if options.launch and command is None:
        raise InputError(f"{record.id} holds no launch command. Leave out --launch.")
    if command and options.launch and REDACTED in command:
        raise InputError("the launch command held a secret, which is not stored. Start the server, and give --url.")
    if command and not (options.launch or options.url):
        raise InputError("the launch command was not run. Add --launch to run it, or start the server and give --url.")
    if options.url and not (record.options.get("url") or command):
        raise InputError(f"{record.id} used no server. Leave out --url.")
    elsewhere = told(record, "host.name") != host_conditions()["host.name"].value
    if url and not options.url and elsewhere and not _is_loopback(url):
        raise InputError(f"{record.id} was made on another machine, against {url}. Name the server to load with --url.")


def _is_loopback(url: str) -> bool:
    try:
        return urlsplit(url if "://" in url else f"//{url}").hostname in _LOOPBACK
    except ValueError:
        return False


def _like(record: Record) -> str:
    rates, clients = ([f"{n:g}" for run in record.runs if (n := getattr(run, key))] for key in ("rate", "concurrency"))
    load = ["--rate", ",".join(rates)] if rates else ["--concurrency", ",".join(clients)] if clients else []
    words = ["roofcal", "load", "--url", "URL", *(load or ["--scenario", "offline"])]
    for key in ("prompt_tokens", "output_tokens"):
        words += [f"--{key.replace('_', '-')}", str(told(record, key))] if told(record, key) else []
    return shlex.join(words)


def rerun(
    stored: Stored, options: RerunOptions, archive: Path, progress: Progress, command: Sequence[str] = ()
) -> Stored:
    check_rerun(stored.record, options)
    if stored.record.kind == "load":
        from roofcal.harness.measure.load import rerun_load

        record = rerun_load(
            stored,
            archive,
            progress,
            url=options.url,
            headers=options.headers,
            api_key_env=options.api_key_env,
            ray=options.ray,
            command=command,
        )
    elif stored.record.kind == "calibrate":
        from roofcal.harness.measure.calibrate import rerun_calibrate

        record = rerun_calibrate(
            stored,
            archive,
            progress,
            url=options.url,
            launch=options.launch,
            headers=options.headers,
            api_key_env=options.api_key_env,
            command=command,
        )
    else:
        from roofcal.harness.answer.fit import rerun_fit

        record = rerun_fit(stored, archive, progress, command)
    return Stored(record, archive / record.id)

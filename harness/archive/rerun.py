"""`roofcal rerun`: repeat a run from its record, and compare the two."""

import shlex
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING

from roofcal.harness.archive.verify import read_stored
from roofcal.harness.flags.measure import RerunOptions
from roofcal.harness.host import host_conditions
from roofcal.harness.terminal import Progress, silent
from roofcal.results.compare.verdict import compare
from roofcal.results.errors import InputError
from roofcal.results.frames import Brief
from roofcal.results.labels import condition_text, condition_value
from roofcal.results.schema.comparison import Comparison, Difference
from roofcal.results.schema.record import Record
from roofcal.results.store.archive import Stored
from roofcal.results.store.redact import REDACTED

if TYPE_CHECKING:
    import pandas as pd


class RerunOutput(Brief, kw_only=True):
    """`record` is the new record's folder. `machine` lists how this one differs from the one that made the old."""

    record: str
    machine: list[Difference]
    launch: str | None
    comparison: Comparison

    def to_frame(self) -> "pd.DataFrame":
        """The compared figures as a pandas DataFrame."""
        return self.comparison.to_frame()


def machine_differences(record: Record) -> list[Difference]:
    """List how this host differs from the record's. The comparison adds the device and the server."""
    here = {key: condition.value for key, condition in host_conditions().items() if key != "host.load"}
    recorded = {key: condition_value(record, key) for key in here if key in record.conditions}
    return [Difference(key, value, here[key]) for key, value in recorded.items() if value != here[key]]


def check_rerun(record: Record, options: RerunOptions) -> None:
    """Refuse a rerun in which the record alone would start a program, or pick where a load or a key goes."""
    if record.kind == "import":
        tool = condition_value(record, "source.tool")
        raise InputError(f"{record.id} was made by {tool}. For a similar load: {_similar_load(record)}")
    if record.kind == "watch":
        raise InputError(f"{record.id} watched traffic that it did not send. Watch again, and compare the two records.")
    command, url = (str(record.options.get(key) or "") for key in ("launch", "url"))
    if options.launch and not command:
        raise InputError(f"{record.id} holds no launch command. Leave out --launch.")
    if options.launch and REDACTED in command:
        raise InputError(
            "the launch command may have held a secret, so the parts marked REDACTED were not stored. "
            "Start the server yourself, and give --url."
        )
    if command and not (options.launch or options.url):
        raise InputError("the launch command was not run. Add --launch to run it, or start the server and give --url.")
    if options.url and not (url or command):
        raise InputError(f"{record.id} used no server. Leave out --url.")
    if url and not options.url:
        _require_trust(record, url, options)


def _require_trust(record: Record, url: str, options: RerunOptions) -> None:
    from roofcal.loadgen.endpoint import make_endpoint
    from roofcal.loadgen.server.trust import is_trusted

    endpoint = make_endpoint(url, api_key_env=options.api_key_env, headers=options.headers)
    if not is_trusted(endpoint):
        what = "your key or headers" if endpoint.headers else "load"
        raise InputError(
            f"{record.id} names {endpoint.url}, to which you have not sent {what} from this account before. "
            "Confirm the server with --url."
        )


def _similar_load(record: Record) -> str:
    rates, clients = ([f"{n:g}" for run in record.runs if (n := getattr(run, key))] for key in ("rate", "concurrency"))
    load = ["--rate", ",".join(rates)] if rates else ["--concurrency", ",".join(clients)] if clients else []
    words = ["roofcal", "load", "--url", "URL", *(load or ["--scenario", "offline"])]
    for key in ("prompt_tokens", "output_tokens"):
        if length := condition_value(record, key):
            words += [f"--{key.replace('_', '-')}", str(length)]
    return shlex.join(words)


def _repeat(old: Stored, options: RerunOptions, progress: Progress, command: Sequence[str]) -> Record:
    if old.record.kind == "load":
        from roofcal.harness.measure.load import rerun_load

        return rerun_load(old, options, progress, command)
    if old.record.kind == "calibrate":
        from roofcal.harness.measure.calibrate import rerun_calibrate

        return rerun_calibrate(old, options, progress, command)
    from roofcal.harness.answer.fit import rerun_fit

    return rerun_fit(old, options.archive, progress, command)


def run_rerun(
    options: RerunOptions, progress: Progress, command: Sequence[str] = (), announce: Callable[[str], None] = silent
) -> tuple[Record, RerunOutput]:
    """Repeat a run, and return the new record and its comparison. `announce` gets a line on what is about to run."""
    old = read_stored(options.record, options.archive)
    launch, machine = str(old.record.options.get("launch") or "") or None, machine_differences(old.record)
    if launch:
        announce(f"The record's launch command: {launch}")
    check_rerun(old.record, options)
    url = options.url or old.record.options.get("url")
    announce(f"Repeating {old.record.id}" + f" against {url}" * bool(url) + ".")
    for key, then, now in ((d.key, condition_text(d.baseline), condition_text(d.candidate)) for d in machine):
        announce(f"This machine differs: {key} was {then}, and is {now}.")
    old.record.options["label"] = options.label  # the old label names the old run
    record = _repeat(old, options, progress, command)
    new = Stored(record, options.archive / record.id)
    comparison = compare([old], [new], gate=options.gate)
    return record, RerunOutput(record=str(new.folder), machine=machine, launch=launch, comparison=comparison)

"""`roofcal rerun`."""

import sys
from typing import Annotated

from typer import Argument, Exit, Option

from roofcal.harness import options as flags

Launch = Annotated[bool, Option("--launch", help="Run the launch command that the record holds.")]
Url = Annotated[str | None, Option("--url", metavar="URL", help="The endpoint. Default: the record's.")]
Ray = Annotated[str | None, Option("--ray", metavar="ADDRESS", help="Send a load from this Ray cluster.")]


def rerun(
    record: Annotated[str, Argument(metavar="RECORD", help="An id, a unique start or end of one, a path or latest.")],
    url: Url = None,
    launch: Launch = False,
    api_key_env: flags.ApiKeyEnv = flags.DEFAULT_API_KEY_ENV,
    headers: flags.Header = None,
    ray: Ray = None,
    strict: flags.Strict = False,
    archive: flags.Archive = flags.DEFAULT_ARCHIVE,
    json: flags.Json = False,
) -> None:
    """Repeat a run from its record, and compare the two."""
    from roofcal.harness import terminal
    from roofcal.harness.archive import rerun as work
    from roofcal.harness.archive.compare import gate
    from roofcal.harness.archive.verify import read_stored
    from roofcal.harness.views import results as results_view
    from roofcal.results.compare.verdict import compare
    from roofcal.results.labels import condition_text

    options = work.RerunOptions(url=url, launch=launch, headers=headers or [], api_key_env=api_key_env, ray=ray)
    old = read_stored(record, archive)
    launch_command, machine = work.launch_command(old.record), work.machine_differences(old.record)
    if launch_command:
        terminal.tell(f"The record's launch command: {launch_command}")
    work.check_rerun(old.record, options)
    endpoint = work.endpoint_url(old.record, options)
    terminal.tell(f"Repeating {old.record.id}" + f" against {endpoint}" * bool(endpoint) + ".")
    for key, then, now in ((d.key, condition_text(d.baseline), condition_text(d.candidate)) for d in machine):
        terminal.tell(f"This machine differs: {key} was {then}, and is {now}.")
    try:
        with terminal.progress() as progress:
            new = work.rerun(old, options, archive, progress, ["roofcal", *sys.argv[1:]])
    except KeyboardInterrupt:
        terminal.tell("Interrupted. `roofcal results show latest` has what was measured.")
        raise Exit(130) from None
    comparison = compare([old], [new])
    if json:
        output = work.RerunOutput(record=str(new.folder), machine=machine, launch=launch_command, comparison=comparison)
        terminal.show_json(output)
    else:
        results_view.show_comparison(comparison)
        terminal.say(f"\nRecord: {new.folder}")
    if new.record.status == "interrupted":
        raise Exit(130)
    if new.record.runs and not any(run.requests.ok for run in new.record.runs):
        terminal.tell("error: no request succeeded. See the server's log.")
        raise Exit(1)
    if strict:
        gate(comparison)

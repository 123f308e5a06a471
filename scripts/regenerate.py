"""Write the files that follow from the code: docs/schemas, docs/warnings.md and the stored records of the tests.

usage: python scripts/regenerate.py [--records NAME]

--records stores new records, made by roofcal's own commands, in tests/fixtures/later_records/vVERSION-NAME.
Do that for each release that adds to the format. Stored records are never replaced.
"""

import argparse
import json
import shutil
import subprocess
import sys
import tempfile
from importlib import import_module
from pathlib import Path

import msgspec

import roofcal
from roofcal.results.schema.codes import CAUSES, WARNINGS
from roofcal.results.schema.conditions import Condition
from roofcal.results.schema.record import FORMAT_VERSION
from roofcal.results.store.manifest import MANIFEST, REPORT, encode, read_record

ROOT = Path(__file__).resolve().parent.parent
SCHEMAS = ROOT / "docs" / "schemas"
CODES_PAGE = ROOT / "docs" / "warnings.md"
FIXTURES = ROOT / "tests" / "fixtures" / "later_records"
ATTEMPTS = 3
ROOFCAL = [sys.executable, "-m", "roofcal.harness"]

# What each command prints with --json. `results show` prints the record.
OUTPUTS = {
    "record": "results.schema.record.Record",
    "calibrate": "harness.measure.outputs.CalibrateOutput",
    "watch": "harness.measure.watch_output.WatchOutput",
    "load": "harness.measure.outputs.LoadOutput",
    "fit": "harness.answer.fit.FitOutput",
    "predict": "harness.answer.predict_output.PredictOutput",
    "plan": "harness.answer.plan_output.PlanOutput",
    "check": "calibration.decide.verdict.CheckOutput",
    "rerun": "harness.archive.rerun.RerunOutput",
    "gpus": "harness.answer.specs.KnownGpus",
    "models": "harness.answer.specs.KnownModels",
    "results-list": "harness.archive.select.ResultsListOutput",
    "results-compare": "results.compare.verdict.Comparison",
    "results-trend": "results.schema.trend.Trend",
    "results-export": "harness.archive.exporting.ResultsExportOutput",
    "results-import": "harness.archive.importing.ResultsImportOutput",
    "results-verify": "harness.archive.select.ResultsVerifyOutput",
    "results-report": "harness.archive.exporting.ResultsReportOutput",
}


def schema_text(name):
    module, _, struct = OUTPUTS[name].rpartition(".")
    schema = msgspec.json.schema(getattr(import_module(f"roofcal.{module}"), struct))
    head = {"$schema": "https://json-schema.org/draft/2020-12/schema", "title": f"roofcal {name.replace('-', ' ')}"}
    definitions = {key: json.dumps(value) for key, value in schema.pop("$defs").items()}
    # One definition a line keeps the files short and their diffs local.
    lines = ",\n".join(f"  {json.dumps(key)}: {text}" for key, text in definitions.items())
    return json.dumps(head | schema, indent=1)[:-2] + f',\n "$defs": {{\n{lines}\n }}\n}}\n'


def write_schemas():
    SCHEMAS.mkdir(parents=True, exist_ok=True)
    for name in OUTPUTS:
        (SCHEMAS / f"{name}.schema.json").write_text(schema_text(name))


def codes_text():
    def tables(topics):
        for topic, codes in topics.items():
            rows = "\n".join(f"| `{code}` | {meaning} |" for code, meaning in codes.items())
            yield f"### {topic}\n\n| Code | Meaning |\n|---|---|\n{rows}"

    parts = [
        "<!-- Written by scripts/regenerate.py from results/schema/codes.py. -->\n# Warning and cause codes",
        "Scripts can rely on a code. The message beside it may change between releases.",
        "## Warnings",
        "In JSON a warning is `{code, message, invalidates}`. Those marked Invalid below make the result invalid.",
        *tables(WARNINGS),
        "## Causes",
        "A flagged gap lists its causes as `{code, message, share}`. `share` is the fraction of the gap explained.",
        *tables(CAUSES),
    ]
    return "\n\n".join(parts) + "\n"


def make_records(scratch):
    """Each in an archive of its own name. Paths are relative, so that no record holds one of this machine."""

    def run(name, arguments):
        print(f"roofcal {arguments}", flush=True)
        command = [*ROOFCAL, *arguments.split(), "--archive", name]
        done = subprocess.run(command, cwd=scratch, capture_output=True, text=True)
        if done.returncode:
            sys.exit(done.stderr)

    def measure(name, arguments):
        """The tests need every part of a record, and a busy host costs some."""
        for _ in range(ATTEMPTS):
            shutil.rmtree(scratch / name, ignore_errors=True)
            run(name, arguments)
            record = read_record(next((scratch / name).iterdir()))
            if record.gaps if record.kind == "calibrate" else any(one.valid for one in record.runs):
                return
        sys.exit(f"{name} came out unusable {ATTEMPTS} times. Run this on a quiet machine.")

    measure("calibrate-device", "calibrate --quick --device cpu")
    with roofcal.serve(port=0, bandwidth_efficiency=0.4, mfu=0.3, max_batch=16) as url:
        load = f"--url {url} --prompt-tokens 256 --output-tokens 24 --price 2.5"
        measure("load", f"load {load} --rate 4,12,24 --duration 4 --slo ttft.p99=250ms,tpot.p99=20ms --dtype bf16")
        measure("sessions", f"load {load} --ramp 1..4 --duration 4 --turns 3 --prefix-tokens 64 --label chat")
        measure("calibrate-server", f"calibrate --quick {load}")
    code = "import sys, pathlib; from tests.harness.watched import arrivals, pages, save;"
    code += "save(pathlib.Path(sys.argv[1]), pages(arrivals()))"
    subprocess.run([sys.executable, "-c", code, scratch / "scrapes"], cwd=ROOT, check=True)
    run("watch", "watch --scrapes scrapes --gpu h100 --model llama-3.1-8b --dtype bf16 --tp 1 --price 2.5")
    run("load", "results export --out runs.csv")
    run("fit", "fit runs.csv --out predicted.csv")
    (scratch / "vllm.json").write_text(json.dumps(vllm_result(next((scratch / "load").iterdir()))))
    run("import", "results import vllm.json --tp 1 --dtype bf16 --engine vllm")


def vllm_result(folder):
    """The simulated load's last run, in the layout of `vllm bench serve --save-result`."""
    run = read_record(folder).runs[-1]
    result = {"model_id": "simulated", "request_rate": run.rate, "completed": run.requests.ok}
    result |= {"total_input_tokens": run.prompt_tokens, "total_output_tokens": run.output_tokens}
    result |= {"request_throughput": run.req_s, "output_throughput": run.output_tok_s}
    for name in ("ttft", "tpot", "itl"):
        latency = getattr(run, f"{name}_ms")
        result |= {f"mean_{name}_ms": latency.mean, f"median_{name}_ms": latency.p50, f"p99_{name}_ms": latency.p99}
    return result


def anonymise(folder, scratch):
    record = read_record(folder)
    if host := record.conditions.get("host.name"):
        record.conditions["host.name"] = Condition("example", host.source, host.note)
    data = encode(record).replace(f"{scratch}/".encode(), b"")
    (folder / MANIFEST).write_bytes(data)
    (folder / MANIFEST).write_bytes(encode(read_record(folder)))
    (folder / REPORT).unlink()
    private = [str(path) for path in (scratch, ROOT, Path.home(), sys.prefix)] + ([f'"{host.value}"'] if host else [])
    for path in folder.iterdir():
        if found := [text for text in private if text.encode() in path.read_bytes()]:
            sys.exit(f"{path.name} holds {found[0]}, which must not be stored")


def write_fixtures(target):
    if target.exists():
        sys.exit(f"{target} exists, and stored records are never replaced. Choose another name.")
    with tempfile.TemporaryDirectory() as name:
        scratch = Path(name).resolve()
        make_records(scratch)
        folders = [path.parent for path in scratch.glob(f"*/*/{MANIFEST}")]
        for folder in folders:
            anonymise(folder, scratch)
        for folder in folders:
            shutil.copytree(folder, target / folder.parent.name)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--records", metavar="NAME")
    release = parser.parse_args().records
    write_schemas()
    CODES_PAGE.write_text(codes_text())
    if release:
        write_fixtures(FIXTURES / f"v{FORMAT_VERSION}-{release}")

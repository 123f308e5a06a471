"""What the tests of predict, plan and check share. Their figures rest on stated factors, never on the built-in ones."""

import json
import shlex

from roofcal.calibration.model.step import Factors, stated
from roofcal.results.schema.conditions import declared
from roofcal.results.store.archive import new_record

ROOFLINE = Factors(bandwidth_efficiency=0.7, kv_efficiency=0.7, mfu=0.5)
MEASURED_ON = {"gpu": "h100-sxm", "model": "llama-3.1-8b", "dtype": "bf16", "tp": 1, "engine": "vllm"}


def ask(cli, line):
    done = cli(*shlex.split(line), "--json")
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)


def text(cli, line):
    done = cli(*shlex.split(line))
    assert done.returncode == 0, done.stderr
    return done.stdout


def refusal(cli, line):
    done = cli(*shlex.split(line))
    assert (done.returncode, done.stdout, done.stderr.count("\n")) == (2, "", 1), done
    return done.stderr


def store(folder, kind="calibrate", engine=None, kernel=None, conditions=None, **fields):
    """A record in the default archive of `folder`, which is where the `cli` fixture runs."""
    told = {name: declared(value) for name, value in (MEASURED_ON | (conditions or {})).items()}
    with new_record(folder / "records", kind, conditions=told if kind == "calibrate" else {}) as writer:
        writer.record.factors.engine = stated(engine) if isinstance(engine, Factors) else engine
        writer.record.factors.kernel = kernel
        for name, value in fields.items():
            setattr(writer.record, name, value)
    return writer.record.id

"""What later releases must keep: the stored records of every format version, and the published schemas."""

import json
import shutil
from pathlib import Path
from typing import get_args

import msgspec
import pytest
from jsonschema import Draft202012Validator
from typer.main import get_command

from roofcal.harness.cli import app
from roofcal.results.schema.record import FORMAT_VERSION, Kind
from roofcal.results.store.manifest import encode, read_record
from scripts.regenerate import OUTPUTS, schema_text
from tests.schemas import SCHEMAS, checked, validator

FIXTURES = Path(__file__).resolve().parent.parent / "fixtures" / "records"
# What later releases added to a format is in a folder of its own, beside the first records.
STORED = sorted([*FIXTURES.glob("v*/*"), *FIXTURES.with_name("later_records").glob("v*/*")])
every_fixture = pytest.mark.parametrize("folder", STORED, ids=lambda f: f"{f.parent.name}/{f.name}")


def test_each_version_has_a_record_of_each_kind():
    for version in range(1, FORMAT_VERSION + 1):
        assert {read_record(folder).kind for folder in STORED if folder.parent.name == f"v{version}"} == set(
            get_args(Kind)
        )


def leaves(value, path=""):
    if isinstance(value, dict | list):
        for key, item in value.items() if isinstance(value, dict) else enumerate(value):
            yield from leaves(item, f"{path}/{key}")
    else:
        yield path, value


@every_fixture
def test_a_stored_record_opens_with_nothing_lost(folder):
    stored = json.loads((folder / "record.json").read_text())
    validator("record").validate(stored)
    opened = json.loads(msgspec.json.encode(read_record(folder)))
    assert set(leaves(stored)) <= set(leaves(opened))


@every_fixture
def test_a_stored_record_serves_every_command(cli, folder, tmp_path):
    (result,) = checked("results-verify", cli("results", "verify", folder, "--json"))["records"]
    assert result["problems"] == []
    assert (result["summaries"] > 0) == (folder.name != "import")
    assert read_record(folder).id in cli("results", "show", folder).stdout
    assert len(cli("results", "export", folder).stdout.splitlines()) > 1
    figures = checked("results-compare", cli("results", "compare", folder, folder, "--json", "--out", "c.html"))[
        "figures"
    ]
    assert {figure["ratio"] for figure in figures} == {1}
    assert checked("results-report", cli("results", "report", folder, "--out", "r.html", "--json")) == {
        "path": "r.html"
    }


def nudge(holder, name):
    msgspec.structs.force_setattr(holder, name, getattr(holder, name) * 1.05)


@pytest.mark.parametrize(
    ("name", "tamper"),
    [
        ("calibrate-device", lambda record: nudge(record.factors.kernel.mfu, "value")),
        ("calibrate-device", lambda record: nudge(record.device.passes[0], "tok_s")),
        ("calibrate-server", lambda record: nudge(record.server.probes[0].time_s, "value")),
        ("calibrate-server", lambda record: nudge(record.gaps[-1], "measured")),
        ("fit", lambda record: nudge(record.fits[0].values[0].predicted, "value")),
    ],
)
def test_verify_derives_each_kind_of_summary_again(cli, tmp_path, name, tamper):
    folder = shutil.copytree(FIXTURES / f"v{FORMAT_VERSION}" / name, tmp_path / "copy")
    record = read_record(folder)
    tamper(record)
    (folder / "record.json").write_bytes(encode(record))
    done = cli("results", "verify", folder)
    assert done.returncode == 1
    assert "checksum" not in done.stdout


@pytest.mark.parametrize(("table", "column"), [("factors", "low"), ("gaps", "gap"), ("kernels", "bytes_per_s")])
def test_a_calibration_exports_its_other_tables(cli, table, column):
    folder = FIXTURES / "v1" / "calibrate-device"
    header, *rows = cli("results", "export", folder, "--table", table).stdout.splitlines()
    assert {column, "host.cpu"} <= set(header.split(","))
    assert rows
    assert all("smollm2-135m" in row for row in rows)


@pytest.mark.parametrize("name", OUTPUTS)
def test_the_published_schema_is_that_of_the_code(name):
    published = json.loads((SCHEMAS / f"{name}.schema.json").read_text())
    assert published == json.loads(schema_text(name)), "run python scripts/regenerate.py"
    assert Draft202012Validator(published).is_valid({}) is False


def test_every_command_that_prints_json_has_a_schema():
    commands = dict(get_command(app).commands)
    commands |= {f"results-{name}": command for name, command in commands.pop("results").commands.items()}
    printing = {name for name, command in commands.items() if any("--json" in flag.opts for flag in command.params)}
    assert printing - {"results-show"} == OUTPUTS.keys() - {"record"}

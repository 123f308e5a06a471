import errno
import json
import math
import os
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from roofcal.results.errors import InputError, RoofcalError
from roofcal.results.schema.conditions import IDENTITY, declared
from roofcal.results.schema.findings import Notice
from roofcal.results.schema.record import Rung
from roofcal.results.schema.runs import MaxRate, Ramp
from roofcal.results.store.archive import new_record, open_record
from roofcal.results.store.catalog import list_records
from tests.results.made import add_run, load_record, steady


def make(archive, **arguments):
    with new_record(archive, "load", **arguments) as writer:
        writer.append("samples.bin", b"abc")
    return writer


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def test_a_sealed_record_has_its_conditions_checksums_and_report(tmp_path):
    writer = make(tmp_path, command=["roofcal", "--header", "Key: s3cr3t"], conditions={"gpu": declared("b200")})
    record = open_record("latest", tmp_path).record
    assert (record.status, record.valid, record.warnings) == ("complete", True, [])
    assert [key for key in IDENTITY if record.conditions[key].source != "unknown"] == ["gpu"]
    assert record.checksums["samples.bin"].startswith("ba7816bf8f01cfea")  # FIPS 180-2's example
    files = contents(writer.folder)
    assert files.keys() == {"record.json", "report.html", "samples.bin"}
    assert b"s3cr3t" not in b"".join(files.values())


def test_validity_follows_the_warnings(tmp_path):
    with new_record(tmp_path, "load") as writer:
        writer.record.warnings.append(Notice("client_lag", "late", invalidates=True))
    assert not open_record("latest", tmp_path).record.valid


def test_records_go_by_id_prefix_ending_path_and_latest(tmp_path):
    first, second = make(tmp_path), make(tmp_path)
    name = first.record.id
    for text in (name, name[-4:], first.folder, first.folder / "record.json", "latest~1"):
        assert open_record(text, tmp_path).record.id == name
    assert open_record("latest", tmp_path).record.id == second.record.id
    for text, message in (("2", "matches 2 records"), ("zz", "no record"), ("", "no record"), ("latest~2", "only 2")):
        with pytest.raises(InputError, match=message):
            open_record(text, tmp_path)
    second.folder.rename(tmp_path / "other")
    assert open_record(name[:8], tmp_path).record.id == name


def test_an_unwritable_archive_is_refused_at_once(tmp_path):
    (tmp_path / "file").touch()
    for archive in (tmp_path / "file", tmp_path / "file" / "below"):
        with pytest.raises(InputError, match="--archive"):
            make(archive)


@pytest.mark.parametrize(("error", "valid"), [(KeyboardInterrupt(), True), (RoofcalError("gone"), False)])
def test_a_run_that_ends_early_keeps_its_samples(tmp_path, error, valid):
    def run():
        with new_record(tmp_path, "load") as writer:
            writer.append("samples.bin", b"abc")
            raise error

    with pytest.raises(type(error)):
        run()
    record = open_record("latest", tmp_path).record
    assert (record.status, record.valid, "samples.bin" in record.checksums) == ("interrupted", valid, True)


def test_a_run_that_fails_before_it_measures_leaves_nothing(tmp_path):
    with pytest.raises(InputError), new_record(tmp_path, "load"):
        raise InputError("dead URL")
    assert list(tmp_path.iterdir()) == []


def test_a_kill_leaves_an_interrupted_record_and_harms_no_other(tmp_path):
    earlier = make(tmp_path)
    before = contents(earlier.folder)
    program = (
        "import os, pathlib, sys; from roofcal.results.store.archive import new_record\n"
        "with new_record(pathlib.Path(sys.argv[1]), 'load') as w: w.append('s', b'kept'); os.kill(os.getpid(), 9)"
    )
    assert subprocess.run([sys.executable, "-c", program, tmp_path]).returncode == -signal.SIGKILL
    assert [entry.status for entry in list_records(tmp_path)] == ["complete", "interrupted"]
    assert (open_record("latest", tmp_path).folder / "s").read_bytes() == b"kept"
    assert contents(earlier.folder) == before


def test_a_full_disk_leaves_the_last_checkpoint(tmp_path, monkeypatch):
    def full(_):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    def run():
        with new_record(tmp_path, "load", conditions={"gpu": declared("b200")}) as writer:
            writer.append("samples.bin", b"abc")
            monkeypatch.setattr(os, "fsync", full)

    with pytest.raises(RoofcalError, match="no space left"):
        run()
    (entry,) = list_records(tmp_path)
    assert (entry.status, entry.gpu) == ("interrupted", "b200")
    assert contents(tmp_path / entry.id).keys() == {"record.json", "samples.bin"}


def test_runs_at_once_never_share_a_folder(tmp_path, monkeypatch):
    tags = iter(["aaaa"] * 6 + [f"{number:04x}" for number in range(20)])
    monkeypatch.setattr("secrets.token_hex", lambda _: next(tags))
    with ThreadPoolExecutor(6) as pool:
        writers = list(pool.map(make, [tmp_path] * 6))
    assert len({writer.folder for writer in writers}) == 6
    assert [(writer.folder / "samples.bin").read_bytes() for writer in writers] == [b"abc"] * 6


def test_a_failed_report_loses_nothing(tmp_path, monkeypatch):
    monkeypatch.setattr("roofcal.results.report.pages.record_report", lambda _: 1 / 0)
    make(tmp_path)
    record = open_record("latest", tmp_path).record
    assert (record.status, [warning.code for warning in record.warnings]) == ("complete", ["no_report"])


def test_odd_values_do_not_cost_the_record(tmp_path):
    with new_record(tmp_path, "load", command=["caf\udce9"], options={"path": tmp_path}) as writer:
        writer.record.ladder = [
            Rung(name="a", output_tok_s=x, basis="measured", note="") for x in (np.float32(2), math.inf)
        ]
    record = open_record("latest", tmp_path).record
    assert record.command == ["caf?"]
    assert record.ladder[0].output_tok_s == 2
    assert math.isnan(record.ladder[1].output_tok_s)


@pytest.mark.parametrize(
    "data", [b"", b"{", b"[]", b'{"format_version": 1}', b"\xff" * 9, b'{"a":' * 10**5, None], ids=range(7)
)
def test_a_damaged_record_is_listed_and_breaks_nothing(tmp_path, data):
    good, bad = make(tmp_path), make(tmp_path)
    manifest = bad.folder / "record.json"
    manifest.unlink() if data is None else manifest.write_bytes(data)
    (tmp_path / "notes").mkdir()
    assert {e.id: e.status for e in list_records(tmp_path)} == {good.record.id: "complete", bad.record.id: "damaged"}
    with pytest.raises(InputError, match=r"record\.json"):
        open_record(bad.record.id, tmp_path)


def test_a_newer_format_is_refused_by_name(tmp_path):
    writer = make(tmp_path)
    (writer.folder / "record.json").write_text(json.dumps({"format_version": 99, "all": "new"}))
    with pytest.raises(InputError, match=r"format version 99.*Upgrade roofcal"):
        open_record(writer.record.id, tmp_path)
    assert "Upgrade roofcal" in list_records(tmp_path)[0].problem


@pytest.mark.parametrize(
    ("setup", "load"),
    [
        ({}, "10 req/s"),
        ({"mean_turns": 3.0}, "10 sessions/s"),
        ({"ramp": Ramp(5, 15, 0, 20)}, "5 to 15 req/s"),
        ({"rate": None, "concurrency": 8, "lockstep": True}, "queries of 8"),
    ],
)
def test_a_listing_names_a_load_as_its_report_does(tmp_path, setup, load):
    load_record(tmp_path, **setup)
    assert list_records(tmp_path)[0].load == load


def test_a_search_is_listed_at_the_rate_that_it_found(tmp_path):
    """20 req/s met the SLO in its short trial, and missed it in the long one."""
    with new_record(tmp_path, "load") as writer:
        for rate, slowdown in ((20.0, 1), (20.0, 3), (10.0, 1)):
            add_run(writer, steady(slowdown, rate=rate), rate=rate, slo="ttft.p50=100ms")
        writer.record.max_rate = MaxRate(rate=10.0, failing_rate=20.0, proven=True, limited_by="server")
    (entry,) = list_records(tmp_path)
    assert (entry.load, entry.output_tok_s) == ("10 req/s", pytest.approx(30, rel=0.02))

import shutil
import zipfile
from pathlib import Path

import pytest

import roofcal
from roofcal.results.store.manifest import encode
from tests.results.made import load_record
from tests.schemas import checked


@pytest.fixture
def made(tmp_path):
    return load_record(tmp_path / "elsewhere")


@pytest.mark.parametrize("form", ["folder", "archive", "manifest", "zip", "gztar"])
def test_a_record_imports_whole_and_only_once(cli, tmp_path, made, form):
    paths = {"folder": made.folder, "archive": made.folder.parent, "manifest": made.folder / "record.json"}
    source = paths.get(form) or shutil.make_archive(tmp_path / "artifact", form, tmp_path, "elsewhere")
    (first,) = checked("results-import", cli("results", "import", source, "--json"))["records"]
    assert first["id"] == made.record.id
    for file in made.folder.iterdir():
        assert (tmp_path / first["path"] / file.name).read_bytes() == file.read_bytes()
    assert "already in the archive" in cli("results", "import", source).stderr
    assert [path.name for path in (tmp_path / "records").iterdir()] == [made.record.id]


def test_a_record_of_the_first_release_imports(tmp_path):
    records = roofcal.import_results([Path(__file__).parents[1] / "fixtures/records/v1/load"], archive=tmp_path)
    assert len(records[0].to_frame("requests")) == sum(run.requests.scheduled for run in records[0].runs)


def test_one_damaged_record_stops_the_whole_import(cli, tmp_path, made):
    (load_record(tmp_path / "elsewhere").folder / "run-00.samples").unlink()
    done = cli("results", "import", "elsewhere")
    assert (done.returncode, list((tmp_path / "records").iterdir())) == (2, [])
    assert "run-00.samples is missing" in done.stderr


def test_nothing_is_overwritten_or_written_outside_the_archive(cli, tmp_path, made):
    with zipfile.ZipFile(tmp_path / "odd.zip", "w") as zipped:
        for file in made.folder.iterdir():
            zipped.writestr(f"../../up/{file.name}", file.read_bytes())
    assert cli("results", "import", "odd.zip").returncode == 0
    assert not list(tmp_path.rglob("up"))
    for field, value, cause in (("label", "edited", "share the id"), ("id", "../up", "never gives")):
        setattr(made.record, field, value)
        (made.folder / "record.json").write_bytes(encode(made.record))
        assert cause in cli("results", "import", made.folder).stderr
    assert roofcal.read_record(archive=tmp_path / "records").label is None


def test_flags_and_broken_files_are_refused(cli, tmp_path, made):
    (tmp_path / "cut.zip").write_bytes(b"PK")
    assert "cannot unpack" in cli("results", "import", "cut.zip").stderr
    assert "--gpu" in cli("results", "import", made.folder, "--gpu", "b200").stderr
    assert cli("results", "import", "absent/record.json").returncode == 2

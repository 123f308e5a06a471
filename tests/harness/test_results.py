import csv
import io
import json

import pandas as pd
import pytest

from roofcal.harness.archive.verify import read_stored
from roofcal.results.store.archive import new_record
from roofcal.results.store.export import to_frame
from roofcal.results.store.manifest import encode
from tests.results.made import add_run, load_record, steady
from tests.schemas import checked


@pytest.fixture
def archive(tmp_path):
    return tmp_path / "records"


def reseal(stored):
    (stored.folder / "record.json").write_bytes(encode(stored.record))


def test_list_filters(cli, archive):
    conditions = [{}, {"gpu": "h100-pcie", "engine": "trtllm"}, {"gpu": "b200", "model": "llama-3.1-70b"}]
    records = [load_record(archive, conditions=facts) for facts in conditions]
    records[0].record.created = "2024-03-01T23:59:59.000000Z"
    reseal(records[0])
    ids = [stored.record.id for stored in records]

    def listed(*flags):
        return [
            ids.index(entry["id"])
            for entry in checked("results-list", cli("results", "list", "--json", *flags))["records"]
        ]

    assert listed() == [0, 1, 2]
    assert listed("--gpu", "H100") == [0]
    assert listed("--model", "70B") == [2]
    assert listed("--model", "meta-llama/Llama-3.1-8B-Instruct", "--engine", "TensorRT-LLM") == [1]
    assert listed("--until", "2024-03-01") == listed("--since", "2024-03-01", "--until", "2024-03-02") == [0]
    assert listed("--since", "2024-03-02") == listed("--since", "7d") == [1, 2]
    assert listed("--kind", "fit") == []
    assert cli("results", "list", "--since", "soon").returncode == 2


def test_text_from_a_server_cannot_drive_the_terminal(cli, archive):
    load_record(archive, conditions={"model": "\x1b[2J[red]m\nfake line"})
    load_record(archive)
    for command in (["list"], ["show", "latest~1"], ["compare", "latest~1"], ["export"], ["export", "--format", "md"]):
        output = cli("results", *command).stdout
        assert "\x1b" not in output
        assert "x1b" in output
        assert "\nfake line" not in output


def test_a_killed_run_is_shown_from_its_samples(cli, archive):
    opened = new_record(archive, "load")
    add_run(opened.__enter__(), steady(), summarise=False)
    record = checked("record", cli("results", "show", "--json"))
    assert (record["status"], record["valid"], record["runs"][0]["requests"]["ok"]) == ("interrupted", False, 200)
    assert record["runs"][0]["tpot_ms"]["mean"] == pytest.approx(10, rel=0.01)
    assert "interrupted" in cli("results", "show").stdout
    assert "killed" in cli("results", "verify").stdout
    assert cli("results", "report").returncode == 0


@pytest.mark.parametrize("was_killed", [False, True])
@pytest.mark.parametrize("kept", [0, 0.5])
def test_samples_that_were_cut_short_are_refused(cli, archive, was_killed, kept):
    load_record(archive)
    opened = new_record(archive, "load")
    add_run(writer := opened.__enter__(), steady())
    writer.checkpoint() if was_killed else opened.__exit__(None, None, None)
    assert len(cli("results", "export", "latest", "--table", "requests").stdout.splitlines()) == 201
    data = (samples := writer.folder / "run-00.samples").read_bytes()
    samples.write_bytes(data[: int(len(data) * kept)])
    for command in (["export", "latest", "--table", "requests"], ["compare", "latest~1", "latest"]):
        done = cli("results", *command)
        assert (done.returncode, done.stdout, "run-00.samples is damaged" in done.stderr) == (2, "", True)


def problems(cli):
    done = cli("results", "verify", "--json")
    (result,) = checked("results-verify", done)["records"]
    assert done.returncode == (1 if result["problems"] else 0)
    return " ".join(result["problems"])


def test_verify_finds_each_kind_of_damage(cli, archive):
    stored = load_record(archive)
    manifest, samples = stored.folder / "record.json", stored.folder / "run-00.samples"
    manifest.write_text(json.dumps(json.loads(manifest.read_text()), indent=4))
    assert problems(cli) == ""
    manifest.write_text(manifest.read_text().replace("h100-sxm", "b200"))
    assert "record.json does not match its checksum" in problems(cli)
    stored.record.runs[0].output_tok_s = 60.0
    reseal(stored)
    said, _, derived = problems(cli).rpartition(" ")
    assert (said, float(derived)) == ("runs[0].output_tok_s is 60, but the samples give", pytest.approx(30, rel=0.01))
    samples.write_bytes(samples.read_bytes()[:-1])
    assert "run-00.samples does not match its checksum" in problems(cli)
    samples.unlink()
    assert "run-00.samples is missing" in problems(cli)


@pytest.mark.parametrize(
    ("slowdown", "conditions", "status"), [(1, {}, 0), (0.8, {}, 0), (1.1, {}, 3), (1, {"model": "other"}, 2)]
)
def test_strict_gates_on_the_verdict(cli, archive, slowdown, conditions, status):
    load_record(archive)
    load_record(archive, steady(slowdown, noise=1), conditions)
    assert cli("results", "compare", "latest~1", "latest").returncode == 0
    done = cli("results", "compare", "latest~1", "latest", "--strict", "--json")
    assert done.returncode == status
    assert checked("results-compare", done)["figures"]


def test_compare_takes_folders_of_repeats_and_lists_conditions_first(cli, tmp_path):
    for noise in range(3):
        load_record(tmp_path / "before", steady(1, noise))
        load_record(tmp_path / "after", steady(1.1, noise), {"engine_version": "2"})
    output = cli("results", "compare", "before", "after", "--out", "c.html").stdout
    assert output.index("engine_version") < output.index("1.100") < output.index("verdict: slower")
    assert "3 repeats" in (tmp_path / "c.html").read_text()
    assert "Did you mean model" in cli("results", "compare", "before", "after", "--ignore", "modle").stderr


def test_export_is_the_same_table_in_every_form(cli, archive, tmp_path):
    load_record(archive, conditions={"prompt_tokens": 100, "host.cpu": "Xeon"})
    load_record(archive, steady(2), {"prompt_tokens": "uniform:50:150"})
    load_record(archive).folder.joinpath("record.json").write_text("{")
    done = cli("results", "export", "--out", "t.parquet", "--json")
    assert checked("results-export", done)["rows"] == 2
    assert "damaged" in done.stderr
    text = pd.read_csv(io.StringIO(cli("results", "export").stdout))
    frame = to_frame([read_stored(name, archive) for name in ("latest~1", "latest")])
    for table in (text, pd.read_parquet(tmp_path / "t.parquet"), frame):
        assert list(table.columns) == list(text.columns)
        assert list(table.tpot_ms) == pytest.approx([10, 20], rel=0.01)
        assert list(table.gpu + " " + table.load) == ["h100-sxm open"] * 2
        assert list(table["host.cpu"].isna()) == [False, True]
    assert len(cli("results", "export", "--format", "markdown").stdout.splitlines()) == 4
    requests = pd.read_csv(io.StringIO(cli("results", "export", "latest", "--table", "requests").stdout))
    assert (len(requests), requests.ttft_ms.mean()) == (200, pytest.approx(100, rel=0.01))


@pytest.mark.parametrize("text", ["=1+1", "+1", "-2+3", "@SUM(A1)", " =1"])
def test_text_stays_text_in_a_spreadsheet(cli, archive, text):
    load_record(archive, conditions={"model": text, "seed": -1, "engine": "a;=1|<b>"})
    (row,) = csv.DictReader(io.StringIO(cli("results", "export").stdout))
    assert (row["model"], row["seed"], row["engine"]) == (f"'{text}", "-1", "a;'=1|<b>")
    assert r"| a;=1\|&lt;b&gt; |" in cli("results", "export", "--format", "md").stdout


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("export --format xlsx", "csv, parquet or markdown"),
        ("export --format parquet", "--out"),
        ("export --table run", "Did you mean runs"),
        ("export --gpu b200", "no records"),
        ("export --format csv --out {folder}/record.json", "written once"),
        ("report --out {folder}/record.json/x.html", "cannot write"),
        ("show nothing", "no record 'nothing'"),
        ("compare latest latest --tolerance 5", "Did you mean 5%"),
    ],
)
def test_bad_input(cli, archive, arguments, message):
    done = cli("results", *arguments.format(folder=load_record(archive).folder).split())
    assert (done.returncode, done.stderr.count("\n")) == (2, 1)
    assert message in done.stderr

import inspect
import json
from pathlib import Path

import numpy as np
import pytest

import roofcal
from roofcal.harness import api
from tests import surface
from tests.fake_server import fake_server


def test_every_command_has_a_function_that_takes_its_flags():
    names = {"list": "list_records", "import": "import_results"}
    for command, declared in surface.commands():
        name = command.removeprefix("results ")
        if name != "show":  # which is read_record
            flags = {parameter.name for parameter in declared.params} - {"json", "strict"}
            function = getattr(roofcal, names.get(name, name))
            assert set(inspect.signature(function).parameters) - {"progress"} == flags
            assert all(f"    {flag}: " in function.__doc__ for flag in flags)


def test_answers_have_short_reprs_and_give_a_frame():
    subject = {"gpu": "h100", "model": "llama-3.1-8b", "dtype": "bf16"}
    predicted = roofcal.predict(**subject, concurrency=[1, 8])
    checked = roofcal.check(**subject, tok_s=500, concurrency=1)
    planned = roofcal.plan(**subject, tp=1, rate=1, price={"h100": 2})
    assert predicted.to_frame()["concurrency"].tolist() == [1, 8]
    assert checked.to_frame()["verdict"].tolist() == ["impossible"]  # 16 GB a token at 3,350 GB/s is 209 tok/s
    assert planned.to_frame()[["gpus", "usd_per_hour"]].to_numpy().tolist() == [[1, 2]]
    assert roofcal.gpus().to_frame().set_index("id").loc["h100-sxm", "bandwidth_bytes_per_s"] == 3.35e12
    sizes = roofcal.models().to_frame().set_index("name")["parameters"]
    assert sizes["llama-3.1-8b"] == pytest.approx(8.03e9, rel=0.001)
    assert all(len(repr(answer)) < 200 for answer in (predicted, checked, planned))


def test_stored_records_are_compared_exported_verified_and_reported(tmp_path):
    folder = Path(__file__).parents[1] / "fixtures/records/v1/load"
    record = roofcal.read_record(folder)
    assert len(repr(record)) < 200
    assert len(record.to_frame("requests")) == sum(run.requests.scheduled for run in record.runs)
    assert set(roofcal.compare(folder, folder).to_frame()["ratio"]) == {1}
    assert len(roofcal.export([folder], out=tmp_path / "runs.csv").read_text().splitlines()) == 1 + len(record.runs)
    assert roofcal.verify(folder).ok
    assert record.id in roofcal.report(folder, out=tmp_path / "report.html").read_text()


def test_a_server_that_cannot_start_says_why():
    with pytest.raises(api.InputError, match="TP 3 does not divide"), roofcal.serve(port=0, tp=3):
        pass


@pytest.mark.parametrize("concurrency", [[16, 128], (16, 128), np.array([16, 128]), "16,128"], ids=repr)
def test_predict_gives_the_textbook_figures(concurrency):
    lengths = {"prompt_tokens": "1k", "output_tokens": np.int64(250)}
    answer = api.predict(
        gpu="H100", model="llama-3.1-8b", first_order=True, price=3, concurrency=concurrency, **lengths
    )
    assert [row.output_tok_s for row in answer.rows] == pytest.approx([1605, 4026], rel=0.005)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ({"gpus_": 1}, "Did you mean gpus"),
        ({"tp": "two"}, "tp cannot be 'two'"),
        ({"prompt_tokens": -1}, "prompt-tokens"),
    ],
)
def test_bad_options_are_input_errors(flags, message):
    with pytest.raises(api.InputError, match=message):
        api.predict(gpu="h100", model="llama-3.1-8b", **flags)


def test_a_load_is_archived_and_read_back(tmp_path, capsys):
    with fake_server() as server:
        flags = {"rate": [50, 100], "requests": 5, "output_tokens": 3, "extra_body": {"temperature": 0}}
        record = api.load(server.url, archive=tmp_path, gpu="h200", **flags)
    assert [(run.rate, run.output_tokens) for run in record.runs] == [(50, 15), (100, 15)]
    assert json.loads(record.options["extra_body"]) == {"temperature": 0}
    assert api.read_record(archive=tmp_path).runs == record.runs
    assert api.read_records(archive=tmp_path, gpu="h100") == []
    frame = api.dataframe(archive=tmp_path, gpu="h200")
    assert frame["gpu"].tolist() == ["h200-sxm"] * 2
    assert capsys.readouterr() == ("", "")


def test_a_fit_feeds_predict(tmp_path):
    table = tmp_path / "measured.csv"
    table.write_text(
        "gpu,model,load,concurrency,prompt_tokens,output_tokens,tpot_ms\nh100,llama-3.1-8b,closed,1,100,100,12\n"
    )
    record = api.fit(table, out=tmp_path / "out.csv", archive=tmp_path)
    answer = api.predict(calibration=record.id, archive=tmp_path, concurrency=1, prompt_tokens=100, output_tokens=100)
    assert answer.rows[0].tpot_ms == pytest.approx(12, rel=0.1)


def test_a_damaged_record_is_left_out_with_a_warning(tmp_path):
    (tmp_path / "20260101-000000-load-0000").mkdir()
    (tmp_path / "20260101-000000-load-0000/record.json").write_text("{")
    with pytest.warns(UserWarning, match="record.json"):
        assert api.read_records(archive=tmp_path) == []

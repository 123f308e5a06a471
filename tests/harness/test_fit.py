import csv
import json
import random
from pathlib import Path

import numpy as np
import pytest

from roofcal.harness.answer.fit import recheck_fit, rerun_fit
from roofcal.harness.terminal import silent
from roofcal.results.store.archive import open_record

HEADER = "gpu,model,concurrency,prompt_tokens,output_tokens,ttft_ms,tpot_ms"
SMALL = f"""{HEADER}
h100,llama-3.1-8b,1,1000,200,40.5,7.1
h100,llama-3.1-8b,32,1000,200,110,12.5
h100,llama-3.1-8b,16,1000,200,,
"""
STATIC = [(1, 256), (1, 8000), (8, 2000), (32, 512), (32, 8000), (64, 4000), (16, 1000), (48, 6000)]


def roofline_row(batch, prompt, efficiency, mfu):
    """A static batch of the 8B model on an H100, with 100 tokens out and no overhead of any kind."""
    step_s = (15.01e9 + batch * (prompt + 50) * 131072) / (3.35e12 * efficiency)
    prefill_s = batch * prompt * (13.96e9 + 2 * 32 * 4096 * prompt) / (989.4e12 * mfu)
    return {"gpu": "h100", "model": "llama-3.1-8b", "load": "static", "concurrency": batch} | {
        "prompt_tokens": prompt,
        "output_tokens": 100,
        "ttft_ms": 1e3 * max(prefill_s, step_s),
        "tpot_ms": 1e3 * step_s,
    }


@pytest.fixture
def fit(cli, tmp_path):
    def run(table, *flags):
        path = tmp_path / "table.csv"
        if isinstance(table, list):
            with path.open("w", newline="") as file:
                writer = csv.DictWriter(file, list(dict.fromkeys(key for row in table for key in row)))
                writer.writeheader()
                writer.writerows(table)
        else:
            path.write_text(table)
        done = cli("fit", path, "--out", "out.csv", "--json", *flags)
        assert done.returncode == 0, done.stderr
        with (tmp_path / "out.csv").open(newline="") as file:
            return json.loads(done.stdout), list(csv.DictReader(file))

    return run


def codes(result):
    return {warning["code"] for warning in result["warnings"]}


@pytest.mark.parametrize(("efficiency", "mfu"), [(0.7, 0.5), (0.4, 0.25), (0.9, 0.7), (0.1, 0.05)])
def test_a_plain_roofline_gives_its_factors_back(fit, efficiency, mfu):
    rows = [roofline_row(*case, efficiency, mfu) for case in STATIC]
    result, out = fit([*rows[:6], *(row | {"ttft_ms": "", "tpot_ms": ""} for row in rows[6:])])
    factors = result["series"][0]["factors"]
    for name, truth in (("bandwidth_efficiency", efficiency), ("mfu", mfu)):
        assert factors[name]["value"] == pytest.approx(truth, rel=0.1)
        assert factors[name]["low"] < truth < factors[name]["high"]
    for row, predicted in zip(rows[6:], out[6:], strict=True):
        assert float(predicted["predicted_tpot_ms"]) == pytest.approx(row["tpot_ms"], rel=0.03)
        assert float(predicted["predicted_ttft_ms"]) == pytest.approx(row["ttft_ms"], rel=0.05)


def test_one_wild_row_is_named_and_moves_nothing(fit):
    rows = [roofline_row(*case, 0.7, 0.5) for case in STATIC]
    result, out = fit([*rows[:7], rows[7] | {"tpot_ms": rows[7]["tpot_ms"] * 5}])
    assert float(out[7]["predicted_tpot_ms"]) == pytest.approx(rows[7]["tpot_ms"], rel=0.03)
    assert "(lines 9)" in next(w["message"] for w in result["warnings"] if w["code"] == "outliers")


def test_a_factor_above_one_is_kept_and_invalidates(fit, cli):
    result, _ = fit([roofline_row(*case, 1.6, 0.5) for case in STATIC])
    assert result["series"][0]["factors"]["bandwidth_efficiency"]["value"] == pytest.approx(1.6, rel=0.1)
    assert not result["valid"]
    assert "above_peak" in codes(result)
    assert cli("fit", "table.csv", "--strict").returncode == 3


def test_intervals_hold_noisy_rows_that_the_fit_did_not_see(fit):
    rng = random.Random(1)
    truths = [roofline_row(rng.choice([1, 4, 16, 40]), rng.choice([500, 2000, 6000]), 0.6, 0.4) for _ in range(70)]
    rows = [
        row | {"tpot_ms": row["tpot_ms"] * rng.lognormvariate(0, 0.08), "valid": n < 10} for n, row in enumerate(truths)
    ]
    values = [value for value in fit(rows)[0]["series"][0]["values"] if value["metric"] == "tpot_ms"]
    unseen = [value for value in values if not value["fitted"]]
    assert len(unseen) == 60
    assert sum(v["predicted"]["low"] < v["measured"] < v["predicted"]["high"] for v in unseen) >= 54
    assert max(v["predicted"]["high"] / v["predicted"]["value"] for v in unseen) < 1.5


def test_rows_keep_their_order_and_cells_and_gain_three_columns(fit):
    row = {"note": "a, b", "gpu": "H100", "model": "Qwen/Qwen3-8B", "prompt_tokens": "1000", "output_tokens": "200"}
    rows = [
        row | {"series": name, "concurrency": str(clients)} for name, clients in zip("abab", (4, 3, 2, 1), strict=True)
    ]
    result, out = fit(rows)
    assert list(out[0])[-3:] == ["predicted_ttft_ms", "predicted_tpot_ms", "predicted_output_tok_s"]
    assert [{key: row[key] for key in rows[0]} for row in out] == rows
    speeds = [float(row["predicted_output_tok_s"]) for row in out]
    assert speeds == sorted(speeds, reverse=True)
    assert "a, b" not in Path(result["record"], "table.csv").read_text()
    assert fit(out)[1] == out


def test_a_series_with_no_measurement_agrees_with_predict(fit, cli):
    _, out = fit("gpu,model,request_rate,prompt_tokens,output_tokens\nh200,qwen3-32b,2,1000,200\n")
    flags = ("--gpu", "h200", "--model", "qwen3-32b", "--rate", 2, "--prompt-tokens", 1000, "--output-tokens", 200)
    row = json.loads(cli("predict", *flags, "--json").stdout)["rows"][0]
    assert float(out[0]["predicted_tpot_ms"]) == pytest.approx(row["tpot_ms"], rel=0.005)


def test_one_measured_row_sets_the_level(fit):
    result, out = fit(f"{HEADER}\nh100,llama-3.1-8b,8,1000,200,,12\nh100,llama-3.1-8b,9,1000,200,,\n")
    assert 12 * 0.95 < float(out[1]["predicted_tpot_ms"]) < 12 * 9 / 8
    assert "few_rows" in codes(result)


def test_a_queue_in_the_rows_shows_the_size_of_the_cache(fit):
    # 100 requests of 2,000 tokens fit, so with 200 clients each waits as long as it runs.
    lines = [
        "h100,llama-3.1-8b,1,1500,1000,50,7",
        "h100,llama-3.1-8b,100,1500,1000,350,22",
        "h100,llama-3.1-8b,200,1500,1000,21000,22",
    ]
    assert fit("\n".join([HEADER, *lines]))[0]["series"][0]["kv_tokens"] == pytest.approx(200_000, rel=0.12)


@pytest.mark.parametrize(
    ("change", "code"),
    [
        ({"model": "llama-3.1-405b"}, "does_not_fit"),
        ({"model": "llama-3.1-70b", "weight_dtype": "fp8", "prompt_tokens": 60_000}, "does_not_fit"),
        ({"engine": "TGI"}, "unknown_engine"),
        ({"gpu": "a100-sxm-80", "weight_dtype": "fp8"}, "weight_only"),
        ({"gpu": "l4", "model": "qwen3-0.6b"}, "extrapolation"),
        ({"concurrency": "", "request_rate": 5000}, "saturated"),
        ({"tpot_ms": 9, "valid": "false"}, "invalid_rows"),
    ],
)
def test_awkward_rows_are_predicted_with_a_warning(fit, change, code):
    row = {"gpu": "h100", "model": "llama-3.1-8b", "concurrency": 4, "prompt_tokens": 1000, "output_tokens": 100}
    result, out = fit([row | change])
    assert code in codes(result)
    assert all(0 < float(out[0][f"predicted_{name}"]) < 1e9 for name in ("ttft_ms", "tpot_ms", "output_tok_s"))


def test_a_spreadsheets_spelling_gives_the_same_fit(fit):
    european = "Runs of May\n\n" + SMALL.upper().replace(",", ";").replace("40.5", "40,5").replace(";7.1", ";7,1")
    plain, other = fit(SMALL)[1], fit(european.replace("12.5", "12,5"))[1]
    assert [row["predicted_tpot_ms"] for row in other] == [row["predicted_tpot_ms"] for row in plain]
    assert other[0]["TTFT_MS"] == "40.5"


@pytest.mark.parametrize(
    ("table", "message"),
    [
        (SMALL.replace("h100", "h1000", 1), "line 2: unknown GPU"),
        (SMALL.replace("llama-3.1-8b,32", "lama-8b,32"), "line 3: unknown model"),
        (SMALL.replace("7.1", "-7.1"), "line 2: tpot_ms cannot be -7.1"),
        (SMALL.replace("7.1", "fast"), "line 2: tpot_ms 'fast'"),
        (SMALL.replace(",16,", ",,"), "line 4: the load is unclear"),
        (SMALL.replace(",16,1000", ",16,"), "line 4: prompt_tokens is empty"),
        (SMALL.replace("model", "name"), "no column named model"),
        (SMALL.replace("concurrency", "users"), "no column named load"),
        (f"tp,{HEADER}\n3,h100,llama-3.1-8b,1,1,1,,", "line 2: TP 3 does not divide"),
        (f"load,{HEADER}\nopen,h100,llama-3.1-8b,1,1,1,,", "line 2: request_rate is empty"),
        (HEADER, "no rows"),
    ],
)
def test_a_bad_table_is_refused_in_one_line(cli, tmp_path, table, message):
    (tmp_path / "table.csv").write_text(table)
    done = cli("fit", "table.csv", "--out", "out.csv")
    assert done.returncode == 2
    assert message in done.stderr
    assert done.stderr.count("\n") == 1
    assert [path.name for path in tmp_path.iterdir()] == ["table.csv"]


@pytest.mark.parametrize("out", ["table.csv", ".", "missing/out.csv"])
def test_an_output_that_cannot_be_written_is_refused_first(cli, tmp_path, out):
    (tmp_path / "table.csv").write_text(SMALL)
    assert cli("fit", "table.csv", "--out", out).returncode == 2
    assert (tmp_path / "table.csv").read_text() == SMALL
    assert not (tmp_path / "records").exists()


def test_the_record_serves_show_predict_verify_and_rerun(fit, cli, tmp_path):
    card = tmp_path / "card.json"
    card.write_text('{"tflops": {"bf16": 989}, "bandwidth_gb_s": 3350, "memory_gb": 85}')
    _, out = fit(SMALL.replace("h100", "card.json"))
    assert "fitted to 2 measured rows" in cli("results", "show", "latest").stdout
    flags = (
        "--calibration",
        "latest",
        "--gpu",
        card,
        "--concurrency",
        16,
        "--prompt-tokens",
        1000,
        "--output-tokens",
        200,
    )
    row = json.loads(cli("predict", *flags, "--json").stdout)["rows"][0]
    assert row["tpot_ms"] == pytest.approx(float(out[2]["predicted_tpot_ms"]), rel=0.05)

    card.unlink()
    (tmp_path / "table.csv").unlink()
    stored = open_record("latest", tmp_path / "records")
    assert recheck_fit(stored) == []
    assert rerun_fit(stored, tmp_path / "records", silent).fits == stored.record.fits
    table = stored.folder / "table.csv"
    table.chmod(0o644)
    table.write_text(table.read_text().replace(",16,", ",17,"))
    assert "do not follow" in recheck_fit(stored)[0]


@pytest.mark.slow
def test_the_backtest_targets_hold(shared):
    from benchmarks.backtest import run_scorers

    assert run_scorers(["backtest", "backtest --unfitted"])


@pytest.mark.slow
def test_the_builtin_factors_still_predict_todays_published_runs(shared):
    from benchmarks.backtest import outcome
    from benchmarks.builtin_factors import read_series
    from roofcal.calibration.factors.builtin import builtins

    data = read_series([shared / "data/today/serving.csv"])
    tpot = np.concatenate([outcome(series, builtins(), 0)[:, 1] for series in data])
    errors, inside = tpot[~np.isnan(tpot[:, 0])].T
    assert np.median(errors) < 0.14
    assert np.mean(errors < 0.2) > 0.65
    assert np.mean(inside) > 0.9


def test_a_layout_and_a_runs_length_are_read_and_a_wrong_gpu_count_is_named(fit):
    header = "gpu,model,tp,ep,attention_dp,gpus,requests,concurrency,prompt_tokens,output_tokens"
    cells = ("8,8,8,8,64", "8,8,8,8,6400", "8,1,1,16,64")
    answer, out = fit(header + "".join(f"\nh200,deepseek-v3,{sizes},64,4000,500" for sizes in cells))
    assert [series["settings"]["attention_dp"] for series in answer["series"]] == [8, 1]
    assert float(out[0]["predicted_ttft_ms"]) > 2 * float(out[1]["predicted_ttft_ms"])  # one burst, against a hundred
    assert ["lines 4" in one["message"] for one in answer["warnings"] if one["code"] == "declared_differs"] == [True]


def test_a_formula_stays_text_and_reads_back(cli, fit):
    _, (row,) = fit(f'series,{HEADER},=A1,delta\n=a;+b,h100,llama-3.1-8b,1,1000,200,40.5,7.1,"@SUM(1,2)",-1.5\n')
    assert (row["series"], row["'=A1"], row["delta"]) == ("'=a;'+b", "'@SUM(1,2)", "-1.5")
    assert cli("results", "verify").returncode == 0


def test_the_fields_own_column_names_are_read_and_the_rest_are_named(fit):
    header = (
        "gpu,model,quantization,concurrency,prompt_tokens,output_tokens,mean_ttft_ms,mean_tpot_ms,p99_ttft_ms,cp_size"
    )
    answer, _ = fit(f"{header}\nh100,llama-3.1-8b,fp8,8,1000,200,60,6,90,1\n")
    assert (answer["series"][0]["dtype"], answer["series"][0]["measured_rows"]) == ("fp8", 1)
    (named,) = (warning["message"] for warning in answer["warnings"] if warning["code"] == "unused_columns")
    assert named == "These columns of table.csv are not used: p99_ttft_ms, cp_size."


def test_a_fit_of_nothing_is_no_calibration(cli, fit):
    answer, _ = fit("gpu,model,concurrency,prompt_tokens,output_tokens,latency\nh100,llama-3.1-8b,8,1000,200,60\n")
    assert any("latency. Nothing is fitted" in warning["message"] for warning in answer["warnings"])
    done = cli("predict", "--calibration", "latest")
    assert (done.returncode, "holds no fitted factors" in done.stderr) == (2, True)


def test_a_table_of_series_marks_the_factors_that_rows_did_not_determine(cli, tmp_path):
    """Batch-1 rows of one short length cannot show the cache's bandwidth."""
    rows = [f"{gpu},llama-3.1-8b,1,128,128,20,{tpot_ms}" for gpu, tpot_ms in (("h100", 7), ("h200", 5))]
    (tmp_path / "two.csv").write_text("\n".join([HEADER, *rows]))
    printed = cli("fit", "two.csv").stdout
    assert all("*" in line for line in printed.splitlines() if line.startswith(("h100", "h200")))
    assert "* This factor is not determined by the rows." in printed

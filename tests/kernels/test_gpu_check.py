"""`make gpu-check`: starting on a machine without our install, and failing on whatever a GPU should not do."""

import os
import subprocess
import sys
import zipfile
from pathlib import Path
from types import SimpleNamespace

import pytest
from msgspec.structs import replace

from benchmarks import gpu_check
from roofcal.calibration.device.plan import planned_cases
from roofcal.calibration.device.summary import summarise
from roofcal.calibration.device.trials import WRONG_VALUES
from roofcal.results.schema.conditions import detected
from roofcal.results.schema.device import CaseSamples
from scripts import gpu_wheels
from tests.kernels.setups import h100_samples, h100_setup

ROOT = Path(__file__).resolve().parents[2]
SETUP = h100_setup(quick=True)
TRIAL = replace(next(c for c in planned_cases(SETUP) if c.op == "decode_attention"), suite="backend", backend="cudnn")


def record_of(samples):
    found = summarise(SETUP, samples, 0.2)
    return SimpleNamespace(
        device=found.report,
        factors=SimpleNamespace(kernel=found.factors),
        gaps=found.gaps,
        warnings=found.warnings,
        conditions={"device.pin_rate_bytes_per_s": detected(3352e9)},
        threshold=0.2,
    )


def changed(suite, **fields):
    return [replace(sample, **fields) if sample.case.suite == suite else sample for sample in h100_samples(SETUP)]


@pytest.mark.parametrize(
    ("samples", "problems"),
    [
        (h100_samples(SETUP), []),  # which skips nvfp4
        ([*h100_samples(SETUP), CaseSamples(case=TRIAL, skipped="No available kernel")], []),
        ([*h100_samples(SETUP), CaseSamples(case=TRIAL, skipped=WRONG_VALUES)], ["kernel_failed"]),
        ([*h100_samples(SETUP), CaseSamples(case=TRIAL, skipped="its process failed")], ["a kernel crashed"]),
        (changed("pass", times_s=[], skipped="out of memory"), ["cases_skipped"]),
        (changed("pass", fallback="small operations are unfused"), ["fallback"]),
        (changed("decode_gemm", timing="eager"), ["eager_timing"]),
    ],
)
def test_every_warning_and_skip_is_printed_and_the_unexpected_fail(capsys, samples, problems):
    record = record_of(samples)
    assert gpu_check.unexpected(record) == problems
    gpu_check.show_run(record)
    screen = capsys.readouterr().out
    assert all(warning.message in screen for warning in record.warnings)
    assert all(skip.case in screen and skip.reason in screen for skip in record.device.skips)


@pytest.mark.parametrize(("slowdown", "verdict"), [(1.1, "met"), (1.2, "MISSED")])
def test_decode_attention_must_read_at_85_percent_of_the_ceiling(slowdown, verdict):
    record = record_of(h100_samples(SETUP, lambda case: slowdown if case.op == "decode_attention" else 1))
    rows = {row[0]: gpu_check.judged(*row)[-1] for row in gpu_check.target_rows(record, None)}
    assert (rows["decode attention, of the read ceiling"], rows["difference between two runs"]) == (verdict, "MISSED")


@pytest.mark.parametrize(
    ("outcomes", "problems"),
    [
        (["", '<skipped message="this GPU has no nvfp4"/>'], []),
        (["", '<skipped message="could not import triton"/>'], ["1 skipped"]),
        (["", "<failure/>", "<error/>"], ["2 failed"]),
        (['<skipped message="this GPU has no fp8"/>'], ["none passed"]),
    ],
)
def test_a_skipped_gpu_test_needs_a_reason(tmp_path, outcomes, problems):
    report = tmp_path / "tests.xml"
    report.write_text(f"<testsuite>{''.join(f'<testcase>{outcome}</testcase>' for outcome in outcomes)}</testsuite>")
    assert gpu_check.junit_problems(report, has_targets=True) == problems


def test_the_wheels_to_carry_come_from_the_projects_own_list():
    names = {gpu_wheels.package_name(requirement) for requirement in gpu_wheels.requirements(["SciPy", "nvidia_ml_py"])}
    assert {"msgspec", "httptools", "numpy", "pytest-timeout"} <= names
    assert not names & {"torch", "scipy", "nvidia-ml-py", "mypy"}


def write_wheel(folder, name, version, needs=""):
    with zipfile.ZipFile(folder / f"{name}-{version}-py3-none-any.whl", "w") as wheel:
        info = f"{name}-{version}.dist-info"
        wheel.writestr(f"{name}.py", "")
        wheel.writestr(f"{info}/METADATA", f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}\n{needs}")
        wheel.writestr(f"{info}/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n")
        wheel.writestr(f"{info}/RECORD", "")


@pytest.mark.slow
def test_only_what_is_missing_or_too_old_is_unpacked(tmp_path):
    write_wheel(tmp_path, "roofcal_carried", "1", "Requires-Dist: roofcal_indirect\n")
    for name in ("roofcal_indirect", "msgspec", "psutil"):
        write_wheel(tmp_path, name, "9999")
    gpu_wheels.unpack(tmp_path, tmp_path / "site", ["roofcal_carried", "msgspec>=0.19", "psutil>=9999"])
    assert {path.stem for path in (tmp_path / "site").glob("*.py")} == {"roofcal_carried", "roofcal_indirect", "psutil"}
    with pytest.raises(SystemExit, match="make gpu-wheels GPU_PYTHON=3"):
        gpu_wheels.unpack(tmp_path, tmp_path / "site", ["roofcal_absent"])


def test_a_broken_environment_is_passed_over_and_each_refusal_is_told(tmp_path):
    (tmp_path / "benchmarks").mkdir()
    (tmp_path / "benchmarks" / "gpu_check.sh").symlink_to(ROOT / "benchmarks" / "gpu_check.sh")
    (tmp_path / ".venv" / "bin").mkdir(parents=True)
    (tmp_path / ".venv" / "bin" / "python").symlink_to("/no/such/python")
    (tmp_path / "python3").symlink_to(sys.executable)
    (tmp_path / "torch.py").write_text("raise ImportError('libcudnn is missing')")
    env = {"PATH": f"{tmp_path}:{os.defpath}"}
    done = subprocess.run(["bash", "benchmarks/gpu_check.sh"], cwd=tmp_path, env=env, capture_output=True, text=True)
    assert done.returncode == 2
    assert ".venv/bin/python: " in done.stderr
    assert "python3: ImportError: libcudnn is missing" in done.stderr

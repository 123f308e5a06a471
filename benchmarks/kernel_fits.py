"""Score the kernel fit on NVIDIA's published H100, H200 and B200 kernel times (aiconfigurator 0.12, vLLM 0.24).

Each group is fitted on 12 rows drawn at random and scored on the rest. The draw is repeated, so no lucky one counts.
The form of the fit and its priors were chosen with these tables in view, so the figures flatter it a little.
usage: python benchmarks/kernel_fits.py [FOLDER with gemm.csv, attention.csv and allreduce.csv]
"""

import csv
import sys
from collections import defaultdict
from pathlib import Path

import numpy as np

from roofcal.calibration.device.cases import Matrix, all_reduce_case, attention_case, gemm_case
from roofcal.calibration.device.fit import fit_roofline
from roofcal.calibration.specs.deployment import ModelShape

FITTED_ROWS = 12
DRAWS = 20
TARGETS = {"GEMM": 0.06, "decode attention": 0.07, "prefill attention": 0.09, "all-reduce": 0.09}


def rows(path):
    with path.open(newline="") as file:
        yield from csv.DictReader(file)


def read_groups(folder):
    """{family: {group: [(case, seconds)]}}"""
    families = {family: defaultdict(list) for family in TARGETS}

    def add(family, row, key, case):
        families[family][row["gpu"], row[key]].append((case, float(row["latency_us"]) * 1e-6))

    for row in rows(folder / "gemm.csv"):
        case = gemm_case("decode_gemm", Matrix("", int(row["n"]), int(row["k"])), int(row["m"]), row["dtype"])
        add("GEMM", row, "dtype", case)
    for row in rows(folder / "attention.csv"):
        heads = {name: int(row[name]) for name in ("heads", "kv_heads", "head_dim")}
        shape = ModelShape(name="", layers=1, hidden=1, intermediate=1, vocab=1, **heads)
        case = attention_case(row["phase"], shape, int(row["batch"]), int(row["context"]), row["kv_dtype"])
        add(f"{row['phase']} attention", row, "kv_dtype", case)
    for row in rows(folder / "allreduce.csv"):
        add("all-reduce", row, "num_gpus", all_reduce_case(int(row["num_gpus"]), int(row["elements"]), row["dtype"]))
    return families


def held_out_errors(groups, draws=DRAWS):
    random = np.random.default_rng(0)
    errors = []
    for group in groups.values():
        for _ in range(draws):
            cases, times_s = zip(*(group[index] for index in random.permutation(len(group))), strict=True)
            fit = fit_roofline(cases[:FITTED_ROWS], times_s[:FITTED_ROWS])
            errors.extend(abs(fit.times_s(cases[FITTED_ROWS:]) / times_s[FITTED_ROWS:] - 1))
    return np.array(errors)


def data_folder():
    folder = Path(sys.argv[1]) if sys.argv[1:] else Path(__file__).resolve().parents[2] / "shared" / "data"
    if not (folder / "gemm.csv").is_file():
        sys.exit(f"no gemm.csv in {folder}. Name the folder that holds the published kernel times.")
    return folder


def main():
    folder = data_folder()
    print(f"{'family':18} groups  median error  target  within 20%")
    missed = False
    for family, groups in read_groups(folder).items():
        errors = held_out_errors(groups)
        median, target = np.median(errors), TARGETS[family]
        missed |= median > target
        verdict = "met" if median <= target else "MISSED"
        print(f"{family:18} {len(groups):6}  {median:12.1%}  {target:6.0%}  {np.mean(errors <= 0.2):10.0%}  {verdict}")
    sys.exit(int(missed))


if __name__ == "__main__":
    main()

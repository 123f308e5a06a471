"""Score default CPU calibrations against their targets. Run it on a quiet host.

usage: python benchmarks/cpu_calibration.py [RECORD_FOLDER...]      (with none, it makes five: about 5 minutes)
"""

import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

from roofcal.results.store.manifest import read_record

RUNS = 5


def streaming_shares(report):
    """For each batch up to 8: the bytes of all weight matrices over their time, as a share of the read ceiling."""
    streams = [s for s in report.cases if s.case.suite == "decode_gemm" and s.case.batch <= 8]
    for batch in {s.case.batch for s in streams}:
        group = [(s, 1 if s.case.name == "head" else report.layers) for s in streams if s.case.batch == batch]
        rate = sum(n * s.case.traffic_bytes for s, n in group) / sum(n * s.time_s.value for s, n in group)
        yield rate / report.read_bytes_per_s.value


def score(folders):
    records = [read_record(folder) for folder in folders]
    gaps = [abs(1 - gap.predicted / gap.measured) for record in records for gap in record.gaps]
    figures = [
        ("weight streaming, worst batch and run", min(min(streaming_shares(r.device)) for r in records), 0.4, 1),
        ("batch-1 MBU, worst run", min(record.factors.kernel.plain_mbu for record in records), 0.35, 1),
        ("median absolute gap", statistics.median(gaps), 0.12, -1),
        ("passes within 20%", statistics.fmean(gap <= 0.2 for gap in gaps), 0.8, 1),
    ]
    noisy = sum(any(warning.code == "noisy_host" for warning in record.warnings) for record in records)
    print(f"{records[0].device.name}: {len(records)} runs ({noisy} on a noisy host), {len(gaps)} passes")
    met = [sign * (value - target) >= 0 for _, value, target, sign in figures]
    for (name, value, target, _), ok in zip(figures, met, strict=True):
        print(f"{name}: {value:.1%}, target {target:.0%}: {'met' if ok else 'MISSED'}")
    return all(met)


def main():
    with tempfile.TemporaryDirectory() as archive:
        for _ in range(0 if sys.argv[1:] else RUNS):
            command = [sys.executable, "-m", "roofcal.harness", "calibrate", "--device", "cpu", "--archive", archive]
            subprocess.run(command, check=True, stdout=subprocess.DEVNULL)
        sys.exit(not score(list(map(Path, sys.argv[1:])) or sorted(Path(archive).glob("*-calibrate-*"))))


if __name__ == "__main__":
    main()

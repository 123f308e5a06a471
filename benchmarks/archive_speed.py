"""`results list` on 1,000 records, and what the report adds to a run.

usage: python benchmarks/archive_speed.py
"""

import resource
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from roofcal.results.store.manifest import MANIFEST

FIXTURES = Path(__file__).resolve().parent.parent / "tests" / "fixtures" / "records" / "v1"
LARGEST = FIXTURES / "calibrate-server"
RECORDS = 1000
REPEATS = 5


def best(*arguments):
    """The least wall time and the least CPU time of the whole command."""
    times = []
    for _ in range(REPEATS):
        start, used = time.perf_counter(), sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])
        subprocess.run(
            [sys.executable, "-m", "roofcal.harness", "results", *arguments], check=True, capture_output=True
        )
        times.append((time.perf_counter() - start, sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2]) - used))
    return "{:.2f} s, {:.2f} s of CPU".format(*map(min, zip(*times, strict=True)))


with tempfile.TemporaryDirectory() as scratch:
    manifest = (LARGEST / MANIFEST).read_bytes()
    for number in range(RECORDS):
        (Path(scratch) / str(number)).mkdir()
        (Path(scratch) / str(number) / MANIFEST).write_bytes(manifest)
    print(f"list, no records:        {best('list', '--archive', f'{scratch}/none')}")
    print(f"list, {RECORDS:,} of {len(manifest) // 1000} kB:   {best('list', '--archive', scratch)}")
    print(f"report of a calibration: {best('report', LARGEST, '--out', f'{scratch}/report.html')}")

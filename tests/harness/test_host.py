import platform

import numpy
import pytest

from roofcal.harness import host
from roofcal.kernels import cpu_info


def test_conditions_name_the_software_in_use():
    conditions = host.host_conditions()
    assert conditions["software.python"].value == platform.python_version()
    assert conditions["software.numpy"].value == numpy.__version__
    assert all(condition.note for condition in conditions.values() if condition.value is None)


@pytest.mark.parametrize(
    ("files", "cores"),
    [
        ({}, 64),
        ({"cpu.max": "max 100000"}, 64),
        ({"cpu.max": "250000 100000"}, 2),
        ({"cpu.max": "50000 100000"}, 1),
        ({"cpu.cfs_quota_us": "400000", "cpu.cfs_period_us": "100000"}, 4),
        ({"cpu.cfs_quota_us": "-1", "cpu.cfs_period_us": "100000"}, 64),
    ],
)
def test_a_container_quota_limits_the_cores(monkeypatch, files, cores):
    monkeypatch.setattr(cpu_info, "read_or_empty", lambda path: files.get(path.rpartition("/")[2], ""))
    monkeypatch.setattr("os.sched_getaffinity", lambda _: range(64), raising=False)
    assert cpu_info.usable_cores() == cores

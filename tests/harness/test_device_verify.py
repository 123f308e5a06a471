import msgspec
import pytest
from msgspec.structs import replace

from roofcal.calibration.device.summary import summarise
from roofcal.harness.archive.verify import verify
from roofcal.results.schema.device import DEVICE_METHODS, SAMPLES_FILE, SETUP_FILE
from roofcal.results.store.archive import new_record
from tests.kernels.setups import h100_samples, h100_setup


@pytest.mark.parametrize(("methods", "ok"), [(DEVICE_METHODS | {"kernel_timing": 1}, True), (DEVICE_METHODS, False)])
def test_only_an_older_gpu_record_may_lack_todays_health_checks(tmp_path, methods, ok):
    setup = h100_setup(quick=True)
    samples = h100_samples(setup)
    found = summarise(setup, samples, 0.2)
    with new_record(tmp_path, "calibrate") as writer:
        writer.append(SETUP_FILE, msgspec.json.encode(setup))
        writer.append(SAMPLES_FILE, msgspec.json.Encoder().encode_lines(samples))
        record, health = writer.record, replace(found.report.health, checks=found.report.health.checks[:8])
        record.device, record.factors.kernel = replace(found.report, health=health), found.factors
        record.gaps, record.methods = found.gaps, methods
    assert verify(tmp_path / record.id).ok == ok

import pytest

from roofcal.kernels.survey import is_stand_in
from roofcal.results.schema.conditions import detected, unknown


@pytest.mark.parametrize(
    ("vbios", "virtualisation", "stand_in"),
    [
        ("00.00.00.00.00", unknown("NVML: Function Not Found"), True),
        ("00.00.00.00.00", detected("vGPU"), False),
        ("96.00.30.00.01", detected("none"), False),
    ],
)
def test_a_real_card_is_not_taken_for_the_stand_in(monkeypatch, vbios, virtualisation, stand_in):
    monkeypatch.delenv("NULL_GPU", raising=False)
    assert is_stand_in({"device.vbios": detected(vbios), "device.virtualisation": virtualisation}) == stand_in

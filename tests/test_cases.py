"""One tiny model for each way that calibrators fail their users, through a saved and reloaded dump."""

import pytest
from cases import CASES
from oracle import assert_holds

import calib


@pytest.mark.parametrize("options", [{}, {"minmax_only": True}, {"memory": 1}], ids=["full", "minmax", "cut"])
@pytest.mark.parametrize("name", CASES)
def test_case(name, options, save, tmp_path):
    case = CASES[name]()
    path = save(case.model, external=case.external)
    if case.refusal is not None:
        with pytest.raises(calib.CalibError) as refusal:
            calib.record(path, case.samples, **case.options, **options)
        assert all(word in str(refusal.value) for word in case.refusal)
        return
    calib.record(path, case.samples, **case.options, **options).save(tmp_path / "stats.h5")
    stats = calib.load(tmp_path / "stats.h5")
    assert stats.samples == len(case.samples)
    for tensor, values in case.truth.items():
        assert_holds([t for t in stats if t.name == tensor], values)

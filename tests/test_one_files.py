"""Reading ONE's min/max files. data/onert-minmax.bin was written by onert 0.1.0."""

from pathlib import Path

import h5py
import numpy as np
import pytest

import calib

BINARY = Path(__file__).parent / "data" / "onert-minmax.bin"


@pytest.fixture
def hdf5(tmp_path):
    """Twelve runs, so that their order by number is not that by name."""
    with h5py.File(tmp_path / "one.h5", "w") as file:
        for run in range(12):
            file[f"value/run_{run}/model_0/subg_0/input_0"] = np.array([-run, run], "<f4")
            file[f"value/run_{run}/model_1/subg_2/op_10"] = np.array([run, 2 * run], ">f4")
        file.create_group("name/model_1/subg_2").attrs["op_10"] = "conv"
    return tmp_path / "one.h5"


def test_the_runtimes_own_file():
    stats = calib.load(BINARY)
    assert [stats.inputs[0, 0, io].per_sample.tolist() for io in range(2)] == [[[-3, 4], [-20, 30]], [[-2, 1], [1, 4]]]
    assert [stats.ops[0, 0, op].range() for op in range(3)] == [(-18, 33), (0, 33), (-4, 99)]
    assert stats.ops[0, 0, 2].range("mean") == (-2, 50.125)
    with pytest.raises(calib.CalibError, match="needs histograms"):
        stats.ranges("mse")


def test_hdf5_in_either_byte_order(hdf5):
    stats = calib.load(hdf5)
    assert stats["conv"] is stats.ops[1, 2, 10]
    assert stats["conv"].per_sample.tolist() == [[run, 2 * run] for run in range(12)]
    assert stats.inputs[0, 0, 0].range("sample-percentile") == pytest.approx((-10.89, 10.89))


def test_export_and_load_agree(example_dump, tmp_path):
    stats = calib.load(example_dump)
    calib.export(stats, "one", tmp_path / "one.h5")
    again = calib.load(tmp_path / "one.h5")
    for tensor in stats:
        np.testing.assert_array_equal(again[tensor.name].per_sample, tensor.per_sample)
        assert again[tensor.name].key == tensor.key


def test_every_verb_reads_them(cli, hdf5, tmp_path, example_model):
    assert "op_2" in cli("show", BINARY).stdout
    cli("diff", BINARY, BINARY)
    cli("report", hdf5, "-o", "report.html")
    cli("export", BINARY, "--to", "one", "-o", "converted.h5")
    assert calib.load(tmp_path / "converted.h5").ranges() == calib.load(BINARY).ranges()
    with pytest.raises(calib.CalibError, match="cannot be checked"):
        calib.export(BINARY, "ort", tmp_path / "cache.json", for_model=example_model)


def test_one_saves_as_a_dump(tmp_path):
    calib.load(BINARY).save(tmp_path / "stats.h5")
    assert calib.load(tmp_path / "stats.h5").ranges("mean") == calib.load(BINARY).ranges("mean")


def test_a_damaged_binary_is_refused(tmp_path):
    whole = BINARY.read_bytes()
    endless = whole[:8] + b"\xff" * 4 + whole[12:]
    for content in (*(whole[:size] for size in range(0, len(whole), 7)), whole + b"\0", endless):
        (tmp_path / "minmax.bin").write_bytes(content)
        with pytest.raises(calib.CalibError, match=r"minmax\.bin"):
            calib.load(tmp_path / "minmax.bin")


@pytest.mark.parametrize(
    ("name", "value"),
    [("value/0/0", [1.0]), ("value/run_0/model_0/subg_0/op_1", [1.0]), ("value/run_0/model_0/subg_0/x", [1.0, 2.0])],
)
def test_other_hdf5_is_refused(hdf5, name, value):
    with h5py.File(hdf5, "a") as file:
        file[name] = value
    with pytest.raises(calib.CalibError, match=r"one\.h5"):
        calib.load(hdf5)

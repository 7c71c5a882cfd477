"""Dumps and data that h5py also has open, as in a notebook."""

import subprocess
import sys

import h5py
import numpy as np
import pytest
from cases import build
from runs import assert_same_dump, samples

import calib
from calib.io import dumpfile
from calib.io.readers.arrays import npy

X = np.arange(24, dtype=np.float32).reshape(3, 8)


@pytest.fixture
def model(save):
    return save(build("g (float[1,8] x) => (float[1,8] y) { y = Neg(x) }"))


@pytest.mark.parametrize("mode", ["r", "r+"])
def test_calib_reads_and_replaces_a_dump_that_h5py_holds(model, tmp_path, mode):
    stats = calib.record(model, samples(3), out=tmp_path / "stats.h5")
    calib.export(stats, "one", tmp_path / "one.h5")
    with h5py.File(stats.path, mode) as held, h5py.File(tmp_path / "one.h5", mode):
        assert_same_dump(calib.load(stats.path), stats)
        assert calib.load(tmp_path / "one.h5").samples == 3
        calib.record(model, samples(5), out=stats.path)
        assert (calib.load(stats.path).samples, len(held["samples/index"])) == (5, 3)


@pytest.mark.parametrize("libver", ["earliest", "latest"])
def test_calib_reads_data_that_h5py_is_still_writing(model, tmp_path, libver):
    with h5py.File(tmp_path / "x.h5", "w", libver=libver) as held:
        data = held.create_dataset("x", data=X, chunks=(2, 8))
        assert calib.record(model, tmp_path / "x.h5")["x"].max == 23
        data[1, 0] = 99
        assert calib.record(model, tmp_path / "x.h5")["x"].max == 99


@pytest.mark.parametrize("mode", ["r", "r+"])
def test_h5py_opens_a_dump_that_calib_holds(model, tmp_path, monkeypatch, mode):
    monkeypatch.setattr(dumpfile, "EAGER_BYTES", 0)
    expected = calib.record(model, samples(3))
    expected.save(tmp_path / "stats.h5")
    stats = calib.load(tmp_path / "stats.h5")
    assert not isinstance(stats.dump.samples.extremes, np.ndarray)
    with h5py.File(stats.path, mode) as file:
        assert len(file["samples/index"]) == 3
    assert_same_dump(stats, expected)


def test_h5py_opens_data_that_calib_is_reading(model, tmp_path):
    path = tmp_path / "x.h5"
    with h5py.File(path, "w") as file:
        for number, row in enumerate(X):
            file[f"value/{number}/0"] = row[None]
    seen = []

    def look(done, total):
        with h5py.File(path) as file:
            seen.append(len(file["value"]))

    assert calib.record(model, path, progress=look).samples == 3
    assert set(seen) == {3}


def write_data(path, values, layout):
    with h5py.File(path.with_name("part.h5"), "w") as part, h5py.File(path, "w") as file:
        part["x"] = values
        if layout == "virtual":
            whole = h5py.VirtualLayout(values.shape, values.dtype)
            whole[:] = h5py.VirtualSource("part.h5", "x", values.shape)
            file.create_virtual_dataset("x", whole)
        else:
            file["x"] = h5py.ExternalLink("part.h5", "x") if layout == "linked" else values


@pytest.mark.parametrize("layout", ["plain", "linked", "virtual"])
def test_data_is_rewritten_while_a_failed_run_is_remembered(model, tmp_path, monkeypatch, layout):
    """A notebook keeps the last exception, and with it all that the run had open."""
    monkeypatch.setattr(npy, "SMALL_BYTES", 0)
    write_data(tmp_path / "x.h5", X, layout)
    with pytest.raises(ZeroDivisionError) as remembered:
        calib.record(model, tmp_path / "x.h5", progress=lambda done, total: done / 0)
    write_data(tmp_path / "x.h5", X + 100, layout)
    with h5py.File(tmp_path / "x.h5"), h5py.File(tmp_path / "part.h5", "r+"):
        assert calib.record(model, tmp_path / "x.h5")["x"].max == 123
    assert remembered.tb


def test_another_process_reads_a_held_dump_and_ends_well_with_it_open(model, tmp_path):
    stats = calib.record(model, samples(3), out=tmp_path / "stats.h5")
    script = f"""import calib.io.dumpfile, gc
calib.io.dumpfile.EAGER_BYTES = 0
cycle = [calib.load({str(stats.path)!r})]
cycle.append(cycle)
gc.freeze()
print(cycle[0]["x"].per_sample.max())"""
    with h5py.File(stats.path, "r+"):
        result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, timeout=300)
    assert (result.returncode, result.stdout, result.stderr) == (0, f"{stats['x'].max}\n", "")

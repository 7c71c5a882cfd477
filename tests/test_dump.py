"""The dump as a file."""

import shutil
import subprocess
import sys

import h5py
import numpy as np
import pytest
from cases import feeds, rand
from oracle import assert_identical

import calib
from calib.io import dumpfile


def test_h5py_alone_reads_it_as_documented(example_dump, example_data):
    images = np.load(example_data)["image"]
    with h5py.File(example_dump) as file:
        assert (file.attrs["format"], file.attrs["version"]) == ("calib", 2)
        row = list(file["tensors/name"].asstr()).index("image")
        assert (file["tensors/max"][row], file["tensors/count"][row]) == (images.max(), images.size)
        np.testing.assert_array_equal(file["samples/extremes"][:, row, 1], images.max((1, 2, 3)))
        start, stop = file["histograms/offsets"][row : row + 2]
        stored = file["histograms/bins"][start:stop], file["histograms/counts"][start:stop]
        np.testing.assert_array_equal(stored, np.unique(images.view(np.uint32) >> 16, return_counts=True))


def test_columns_that_it_does_not_know_are_ignored(example_dump, tmp_path):
    with h5py.File(shutil.copy(example_dump, tmp_path / "later.h5"), "r+") as file:
        file["tensors/novelty"] = file["samples/novelty"] = file["novelty"] = [1]
    assert_identical(calib.load(tmp_path / "later.h5"), calib.load(example_dump))


def test_a_later_format_is_refused(example_dump, tmp_path):
    with h5py.File(shutil.copy(example_dump, tmp_path / "later.h5"), "r+") as file:
        file.attrs["version"] = 3
    with pytest.raises(calib.CalibError, match="upgrade calib"):
        calib.load(tmp_path / "later.h5")


def test_a_cut_off_dump_is_refused(example_dump, tmp_path):
    (tmp_path / "cut.h5").write_bytes(example_dump.read_bytes()[:-5000])
    with pytest.raises(calib.CalibError, match="cut off"):
        calib.load(tmp_path / "cut.h5")


def test_a_lazy_dump_outlives_its_file(example_dump, tmp_path, monkeypatch):
    eager, path = calib.load(example_dump), shutil.copy(example_dump, tmp_path / "stats.h5")
    monkeypatch.setattr(dumpfile, "EAGER_BYTES", 0)
    lazy = calib.load(path)
    lazy.save(path)
    assert_identical(calib.load(path), eager)
    path.unlink()
    assert_identical(lazy, eager)


def test_an_input_is_never_overwritten(example_model, example_data, tmp_path):
    model, data = (shutil.copy(path, tmp_path) for path in (example_model, example_data))
    (tmp_path / "link.h5").symlink_to(data)
    for out in (model, data, tmp_path / "link.h5"):
        with pytest.raises(calib.CalibError, match="overwrite the input"):
            calib.record(model, data, out=out)
        with pytest.raises(calib.CalibError, match="is not a dump"):
            calib.record(model, data, limit=1).save(out)
    assert (tmp_path / example_data.name).read_bytes() == example_data.read_bytes()


def test_reading_imports_no_runtime(example_dump):
    script = f"""import sys, calib
tensor = calib.load({str(example_dump)!r})["logits"]
tensor.quantile(0.5), tensor.range("mse")
print(sorted({{"onnx", "onnxruntime", "numba"}} & set(sys.modules)))"""
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "[]\n"


def test_an_unknown_provider_lists_the_others(example_model):
    with pytest.raises(calib.CalibError, match=r"available are .*CPUExecutionProvider"):
        calib.record(example_model, feeds(rand(1)), providers=["QuantumExecutionProvider"])


def test_a_later_recording_loads_its_kernels_without_the_compiler(example_model, example_data, example_dump):
    script = "import sys, calib; print(calib.record(*sys.argv[1:]).samples, 'numba.np.linalg' in sys.modules)"
    result = subprocess.run([sys.executable, "-c", script, example_model, example_data], capture_output=True, text=True)
    assert result.stdout.split() == ["256", "False"], result.stderr


def test_what_is_no_dump_is_named(tmp_path):
    (tmp_path / "pointer.h5").write_text("version https://git-lfs.github.com/spec/v1\n")
    for path, cause in ((tmp_path, "a folder"), (tmp_path / "pointer.h5", "Git LFS pointer")):
        with pytest.raises(calib.CalibError, match=cause):
            calib.load(path)


def test_an_output_that_links_to_itself_is_refused(tmp_path, cli, example_model, example_data):
    (tmp_path / "loop.h5").symlink_to("loop.h5")
    assert "not a regular file" in cli("record", example_model, example_data, "-o", "loop.h5", status=1).stderr

"""An output replaces only an empty file or an earlier output of its own kind."""

import errno
import os
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from itertools import count, product
from pathlib import Path

import h5py
import numpy as np
import pytest
from cases import build
from runs import left_in, samples
from stored import contents, fill, model_files

import calib
from calib.io import kinds, outputs
from calib.io.exports import FORMATS

WRITERS = ["record", "save", "merge", "report", *FORMATS]


@pytest.fixture
def model(save):
    return save(build("g (float[1,8] x) => (float[1,8] y) { y = Neg(x) }"))


@pytest.fixture
def stats(model, tmp_path):
    return calib.record(model, samples(4), out=tmp_path / "stats.h5")


@pytest.fixture
def write(model, stats):
    other = calib.record(model, samples(2, seed=1))
    verbs = {
        "record": lambda out, **options: calib.record(model, samples(2), out=out, **options),
        "save": stats.save,
        "merge": lambda out, **options: calib.merge([stats, other], out, **options),
        "report": lambda out, **options: calib.report(stats, out, **options),
    }

    def run(writer, out, **options):
        return verbs[writer](out, **options) if writer in verbs else calib.export(stats, writer, out, **options)

    return run


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "out").mkdir()
    return tmp_path / "out"


def kind_of(writer):
    return "export" if writer in FORMATS else "report" if writer == "report" else "dump"


@pytest.mark.parametrize("writer", WRITERS)
def test_other_files_are_replaced_only_by_force(write, folder, writer):
    fill(folder, model_files("float.onnx", apart=True, producer="pytorch") | model_files("int8.onnx"))
    fill(folder, {"page.html": b"<!doctype html><title>Mine</title>", "a.json": b'{"version": 1}', "a.csv": b"name\n"})
    np.save(folder / "data.npy", np.ones(8))
    with h5py.File(folder / "data.h5", "w") as data, h5py.File(folder / "inputs.h5", "w") as inputs:
        data["name"], inputs["value/0/0"] = np.ones(8), np.ones(8)
    for other in ("save", "report", "ort", "one"):
        if kind_of(other) != kind_of(writer):
            write(other, folder / other)
    before = contents(folder)
    for name in before:
        with pytest.raises(calib.CalibError, match=f"will not overwrite .*{name}.*--force"):
            write(writer, folder / name)
    assert contents(folder) == before
    write(writer, folder / "data.npy", force=True)
    assert [name for name, content in contents(folder).items() if content != before[name]] == ["data.npy"]


@pytest.mark.parametrize("writer", WRITERS)
def test_an_empty_file_and_an_earlier_output_are_replaced_with_their_permissions(write, folder, writer):
    (out := folder / "file").touch(0o600)
    for each in (writer, writer, next(other for other in WRITERS if kind_of(other) == kind_of(writer))):
        before = out.stat().st_ino
        write(each, out)
        assert (out.stat().st_ino != before, out.stat().st_mode & 0o777, left_in(folder)) == (True, 0o600, ["file"])


@pytest.mark.parametrize("version", ["0.6.1", "2.0.0"])
def test_each_version_of_an_export_is_known_again(write, folder, version):
    write("aimet", folder / "file", aimet_version=version)
    write("aimet", folder / "file")
    assert '"1.0.0"' in (folder / "file").read_text()


def test_a_report_of_the_first_release_is_known(write, folder):
    head = '\n<!doctype html>\n<html lang="en">\n<head>\n<title>m.onnx: calibration report</title>\n<style>'
    (folder / "file").write_text(head)
    write("report", folder / "file")
    assert "</html>" in (folder / "file").read_text()


def test_force_never_replaces_an_input(model, stats, write, tmp_path):
    np.save(data := tmp_path / "x.npy", np.ones((2, 8), np.float32))
    os.link(data, tmp_path / "hard")
    (tmp_path / "soft").symlink_to(stats.path)
    before = contents(tmp_path)
    for out in (model, data, tmp_path / "hard"):
        with pytest.raises(calib.CalibError, match="overwrite the input"):
            calib.record(model, data, out=out, force=True)
    for writer in ("merge", "report", "ort"):
        with pytest.raises(calib.CalibError, match="overwrite the input"):
            write(writer, tmp_path / "soft", force=True)
    with pytest.raises(calib.CalibError, match="overwrite the input"):
        write("ort", model, for_model=model, force=True)
    assert contents(tmp_path) == before


def test_random_data_does_not_replace_real_data(model, stats):
    noise = [calib.record(model, random=2), calib.record(model, samples(2, seed=1))]
    for attempt in (
        lambda **options: calib.record(model, random=2, out=stats.path, **options),
        lambda **options: noise[0].save(stats.path, **options),
        lambda **options: calib.merge(noise, stats.path, **options),
    ):
        stats.save(stats.path)
        with pytest.raises(calib.CalibError, match="real data"):
            attempt()
        assert not calib.load(stats.path).dump.random
        attempt(force=True)
        assert calib.load(stats.path).dump.random
        attempt()


def test_an_unfinished_run_is_kept_as_its_dump_would_be(model, save, folder):
    other = save(build("g (float[1,8] x) => (float[1,8] y) { y = Abs(x) }"), "other.onnx")
    with pytest.raises(calib.CalibError):
        calib.record(model, [*samples(5), {"x": np.ones((1, 5), np.float32)}], out=folder / "file")
    before = contents(folder)
    with pytest.raises(calib.CalibError, match="unfinished run on real data"):
        calib.record(model, random=2, out=folder / "file")
    with pytest.raises(calib.CalibError, match="unfinished run of another model"):
        calib.record(other, samples(2), out=folder / "file", same_model=True)
    assert contents(folder) == before
    calib.record(model, random=2, out=folder / "file", force=True)
    assert left_in(folder) == ["file"]


def test_a_merge_whose_output_was_forgotten(cli, model, stats, tmp_path):
    calib.record(model, samples(2, seed=1), out=tmp_path / "b.h5")
    assert "only one dump" in cli("merge", "-o", "stats.h5", "b.h5", status=1).stderr
    assert calib.load(stats.path).samples == 4
    cli("merge", "-o", "stats.h5", "b.h5", "--force")
    assert calib.load(stats.path).samples == 2


def test_another_models_dump_at_the_default_path(cli, model, stats, save, tmp_path):
    np.save(tmp_path / "x.npy", np.ones((3, 8), np.float32))
    cli("record", model, "x.npy")
    save(build("g (float[1,8] x) => (float[1,8] z) { z = Abs(x) }"), model.name)
    assert "another model" in cli("record", model, "x.npy", status=1).stderr
    assert calib.load(stats.path)["y"].count == 24
    calib.record(model, tmp_path / "x.npy", out=stats.path)
    assert "z" in calib.load(stats.path)


def test_the_file_that_a_loader_reads(cli, model, tmp_path):
    np.save(tmp_path / "x.npy", np.ones((3, 1, 8), np.float32))
    (tmp_path / "loader.py").write_text("import numpy\ndef f(): return [{'x': x} for x in numpy.load('x.npy')]")
    assert "not a dump" in cli("record", model, "loader.py:f", "-o", "x.npy", status=1).stderr
    assert np.load(tmp_path / "x.npy").shape == (3, 1, 8)
    cli("record", model, "loader.py:f", "-o", "x.npy", "--force")


@pytest.mark.parametrize(("verb", "out"), [(["report"], "-"), (["export", "--to", "quark"], "/dev/stdout")])
def test_text_goes_to_standard_output_and_the_summary_does_not(cli, stats, tmp_path, verb, out):
    (tmp_path / "file").write_text("notes")
    cli(*verb, "stats.h5", "-o", "file", "--force")
    with (tmp_path / "log").open("wb", buffering=0) as log:
        log.write(b"before\n")
        command = [Path(sys.executable).with_name("calib"), *verb, "stats.h5", "-o", out]
        result = subprocess.run(command, cwd=tmp_path, stdout=log, stderr=subprocess.PIPE, text=True, check=True)
        log.write(b"after\n")
    assert (tmp_path / "log").read_bytes() == b"before\n" + (tmp_path / "file").read_bytes() + b"after\n"
    assert out in result.stderr
    assert left_in(tmp_path) == ["file", "log", "model.onnx", "stats.h5"]


def test_text_goes_to_a_pipe_and_hdf5_does_not(write, folder, monkeypatch):
    monkeypatch.chdir(folder)
    write("csv", "file")
    reading, writing = os.pipe()
    with open(reading, "rb") as pipe, ThreadPoolExecutor() as pool:
        received = pool.submit(pipe.read)
        with open(writing, "wb"):
            write("csv", f"/dev/fd/{writing}")
        assert received.result() == Path("file").read_bytes()
    os.mkfifo("pipe")
    for writer in ("record", "save", "merge", "one"):
        for out in ("-", "pipe"):
            with pytest.raises(calib.CalibError, match="only text"):
                write(writer, out, force=True)
    assert left_in(folder) == ["file", "pipe"]


def stage(out, files, kind=kinds.QUANTIZED_MODEL, inputs=(), force=False):
    with outputs.staging(out, kind, inputs, force=force) as staged:
        fill(staged if kind.folder else staged.parent, files)


@pytest.mark.parametrize(
    ("marks", "ours"),
    [
        ({"producer": "calib"}, True),
        ({"producer": "pytorch", "author": "me", "calib.target": "cpu"}, True),
        ({"producer": "onnx.quantize", "calibration_method": "minmax", "tool": "calib"}, False),
        ({"producer": "calibrate", "calib_method": "minmax", "calib": "camera 2"}, False),
    ],
)
def test_a_quantized_model_is_known_by_its_producer_or_its_metadata(folder, marks, ours):
    old, new = model_files("m.onnx", apart=True, **marks), model_files("m.onnx", 2)
    fill(folder, old)
    if not ours:
        with pytest.raises(calib.CalibError, match="not a model that calib quantized"):
            stage(folder / "m.onnx", new)
        assert contents(folder) == old
    stage(folder / "m.onnx", new, force=not ours)
    assert contents(folder) == new


def test_weights_that_are_not_the_replaced_models_stay(folder):
    before = model_files("m.onnx") | {"m.onnx.data": b"of a model that was renamed"}
    fill(folder, before)
    with pytest.raises(calib.CalibError, match="does not hold the weights"):
        stage(folder / "m.onnx", model_files("m.onnx", 2, apart=True))
    assert contents(folder) == before
    stage(folder / "m.onnx", model_files("m.onnx", 2))
    assert contents(folder) == before | model_files("m.onnx", 2)


def test_weights_that_are_an_input_stay_even_with_force(folder):
    fill(folder, before := model_files("m.onnx", apart=True))
    options = {"inputs": [folder / "m.onnx.data"], "force": True}
    with pytest.raises(calib.CalibError, match="overwrite the input"):
        stage(folder / "m.onnx", model_files("m.onnx", 2, apart=True), **options)
    stage(folder / "m.onnx", model_files("m.onnx", 2), **options)
    assert contents(folder) == before | model_files("m.onnx", 2)


def test_a_folder_keeps_the_files_that_it_does_not_replace(folder):
    out, first = folder / "int8", model_files("m.onnx", apart=True) | {"texts/config.json": b"1"}
    stage(out, first, kinds.QUANTIZED_FOLDER)
    assert contents(out) == first
    fill(out, {"notes.txt": b"mine"})
    stage(out, second := model_files("m.onnx", 2) | {"texts/config.json": b"2"}, kinds.QUANTIZED_FOLDER)
    assert contents(out) == second | {"notes.txt": b"mine"}
    fill(out, model_files("float.onnx", producer="pytorch"))
    for other in (out, out / "texts"):
        with pytest.raises(calib.CalibError, match="not a folder of models"):
            stage(other, first, kinds.QUANTIZED_FOLDER)
    assert left_in(folder) == ["int8"]


def test_a_projects_settings_are_not_taken_for_an_earlier_outputs(folder):
    fill(folder, before := {"config.json": b"mine"} | model_files("other.onnx"))
    with pytest.raises(calib.CalibError, match=r"will not overwrite .*config\.json"):
        stage(folder, model_files("m.onnx") | {"config.json": b"2"}, kinds.QUANTIZED_FOLDER)
    assert contents(folder) == before


def test_an_empty_folder_may_be_a_volume_and_may_get_the_dump_too(folder, stats):
    fill(folder, hidden := {".DS_Store": b"1", ".staged.0.tmp/m.onnx": b"of a run that was killed"})
    for weight in (1, 2):
        with outputs.staging(folder, kinds.QUANTIZED_FOLDER) as staged:
            assert staged.is_relative_to(folder)
            stats.save(folder / "stats.h5")
            fill(staged, new := model_files("m.onnx", weight))
        assert contents(folder) == hidden | new | {"stats.h5": (folder / "stats.h5").read_bytes()}


@pytest.mark.parametrize("name", ["a" * 300, "a\0b"], ids=["long", "null"])
@pytest.mark.parametrize("writer", ["record", "save", "merge", "report", "ort"])
def test_a_name_that_the_system_refuses(write, folder, writer, name):
    with pytest.raises(calib.CalibError, match="cannot write"):
        write(writer, folder / name)


def test_each_output_of_quantize_follows_the_rule(example_model, example_data, folder):
    own = {"out": folder / "int8.onnx", "save_stats": folder / "stats.h5", "report": folder / "page.html"}
    for _ in range(2):
        calib.quantize(example_model, example_data, limit=8, **own)
    fill(folder, model_files("float.onnx", apart=True, producer="pytorch"))
    before = contents(folder)
    for keyword, name in product(own, before):
        if folder / name != own[keyword]:
            with pytest.raises(calib.CalibError, match="will not overwrite"):
                calib.quantize(example_model, example_data, **{"out": folder / "new.onnx", keyword: folder / name})
    with pytest.raises(calib.CalibError, match="real data"):
        calib.quantize(example_model, None, folder / "new.onnx", random=2, save_stats=own["save_stats"])
    assert contents(folder) == before


@pytest.mark.parametrize("earlier", [False, True])
def test_a_failed_rename_puts_everything_back(folder, monkeypatch, earlier):
    new, rename = model_files("m.onnx", 2, apart=True) | {"texts/config.json": b"2"}, Path.replace
    for failing in count():
        shutil.rmtree(folder)
        folder.mkdir()
        fill(folder / "int8", model_files("m.onnx", apart=True) if earlier else {})
        before, calls = contents(folder), count()

        def replace(source, target, calls=calls, failing=failing):
            if next(calls) == failing:
                raise OSError(errno.ENOSPC, "")
            return rename(source, target)

        monkeypatch.setattr(Path, "replace", replace)
        try:
            stage(folder / "int8", new, kinds.QUANTIZED_FOLDER)
            break
        except calib.CalibError:
            assert contents(folder) == before
    assert failing >= len(new) and contents(folder / "int8") == new

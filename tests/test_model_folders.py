"""A model's folder in and a folder out, and every model of a pipeline in one call."""

import shutil

import pytest
from language import language_model, model_folder, sqnr, windows

import calib


def contents(folder):
    return {file.relative_to(folder).as_posix(): file.read_bytes() for file in folder.rglob("*") if file.is_file()}


@pytest.fixture
def pipeline(tmp_path):
    """An Optimum folder with three models, and a recorder that has run two."""
    (tmp_path / "float/onnx").mkdir(parents=True)
    (tmp_path / "float/config.json").write_text("{}")
    heads = {"encoder": "own", "decoder": "transposed", "spare": "copy"}
    paths = [language_model(tmp_path / f"float/onnx/{name}.onnx", head) for name, head in heads.items()]
    with calib.Recorder(paths[:2], keep=8) as recorder:
        for feed in windows(8):
            recorder.session(0).run(None, feed)
            recorder.session(1).run(None, feed)
    return paths, recorder


@pytest.mark.parametrize("genai", [True, False])
def test_a_folder_gives_its_tokenizer_and_gets_a_folder_back(tmp_path, genai):
    folder, out = model_folder(tmp_path / "float", genai), tmp_path / "small"
    (folder / "model.safetensors").write_text("weights")
    before = contents(folder)
    for _ in range(2):  # The second run replaces the first.
        result = calib.quantize(folder, tmp_path / "text.txt", out, limit=16)
    assert result.files == [out / "model.onnx"]
    assert result.measured.held_back
    written, settings = contents(out), {"tokenizer.json", "genai_config.json" if genai else "config.json"}
    assert written.keys() == {"model.onnx", *settings}
    assert all(written[name] == before[name] for name in settings)
    assert contents(folder) == before
    assert sqnr(folder / "model.onnx", out / "model.onnx", windows(4)) > 25


def test_a_folder_is_recorded_in_windows_and_can_give_one_file(tmp_path):
    folder = model_folder(tmp_path / "float")
    stats = calib.record(folder, tmp_path / "text.txt", limit=4)
    assert stats["logits"].count == 4 * 64 * 200
    calib.quantize(folder, stats, tmp_path / "one.onnx")
    assert (tmp_path / "one.onnx").is_file()


def test_a_float_folder_is_never_overwritten(tmp_path):
    folder = model_folder(tmp_path / "float")
    other, before = shutil.copytree(folder, tmp_path / "other"), contents(folder)
    with pytest.raises(calib.CalibError, match="overwrite"):
        calib.quantize(folder, tmp_path / "text.txt", other)
    with pytest.raises(calib.CalibError, match="overwrite the input"):
        calib.quantize(folder, tmp_path / "text.txt", folder, force=True)
    assert contents(folder) == contents(other) == before


def test_a_folder_of_several_models_keeps_those_that_were_not_recorded(tmp_path, pipeline):
    paths, recorder = pipeline
    for _ in range(2):
        results = calib.quantize(tmp_path / "float", recorder.stats, tmp_path / "small")
    assert list(results) == ["onnx/decoder.onnx", "onnx/encoder.onnx"]
    assert "Copied without quantizing: onnx/spare.onnx." in results.lines()
    for path in paths:
        twin = tmp_path / "small/onnx" / path.name
        assert (twin.stat().st_size < 0.5 * path.stat().st_size) == (path.stem != "spare")
        if path.stem != "spare":
            assert sqnr(path, twin, windows(4, 1)) > 25
    assert calib.compare(paths[2], twin, windows(1), top=0).outputs["logits"].sqnr == float("inf")
    with pytest.raises(calib.CalibError, match="pick one with --model"):
        calib.quantize(tmp_path / "float", windows(4), tmp_path / "small")


def test_each_model_of_a_list_is_searched_on_its_own_inputs(tmp_path, pipeline):
    paths, recorder = pipeline
    (tmp_path / "inputs").mkdir()
    recorder.save_inputs(1, tmp_path / "inputs/decoder")
    results = calib.quantize(paths[:2], recorder.stats, tmp_path / "small", data=tmp_path / "inputs")
    assert {name: bool(each.measured) for name, each in results.items()} == {
        "encoder.onnx": False,
        "decoder.onnx": True,
    }
    assert contents(tmp_path / "small").keys() == results.keys()
    with pytest.raises(calib.CalibError, match="named encoder, decoder"):
        calib.quantize(paths[:2], recorder.stats, tmp_path / "small", data=windows(4))


def test_the_commands_take_a_folder_to_4_bits_and_compare_it(tmp_path, cli):
    folder, text, out = model_folder(tmp_path / "float"), tmp_path / "text.txt", tmp_path / "small"
    printed = cli("quantize", folder, text, "--limit", 16, "--weights", "int4", "--block-size", 16, "-o", out).stdout
    assert "4-bit weights in blocks of 16" in printed
    assert "held-back samples" in printed
    assert "KL divergence" in cli("compare", folder, out, text, "--limit", 4).stdout

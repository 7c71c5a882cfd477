"""The preprocessing is typed once: later commands take it from the recording."""

import json
import shutil

import numpy as np
import pytest
import soundfile
from feeds import F, same, samples, save_tokenizer, spec
from PIL import Image

from calib import CalibError
from calib.api.data import inherit_options, open_dataset

PIXELS = np.random.default_rng(0).integers(256, size=(2, 7, 9, 3), dtype=np.uint8)
IMAGE, IDS = [spec("x", F, "N", 3, "H", "W")], [spec("x", np.int64, "N", "T")]
TIMM = {"input_size": [3, 4, 4], "crop_pct": 0.55, "mean": [0.4, 0.5, 0.6], "std": [0.2] * 3}


@pytest.fixture(autouse=True)
def elsewhere(tmp_path, monkeypatch):
    (tmp_path / "far/away").mkdir(parents=True)
    monkeypatch.chdir(tmp_path / "far/away")
    monkeypatch.setenv("HF_HUB_CACHE", str(tmp_path / "hub"))


@pytest.fixture
def photos(tmp_path):
    (tmp_path / "photos").mkdir()
    for row, array in enumerate(PIXELS):
        Image.fromarray(array).save(tmp_path / f"photos/{row}.png")
    (tmp_path / "photos/val.txt").write_text("0.png 1\n1.png 0\n")
    return tmp_path / "photos"


def recorded(data, specs, **options):
    return open_dataset(data, specs, **options).info.options


@pytest.mark.parametrize(
    "config",
    [
        {"pretrained_cfg": TIMM},
        {"size": {"shortest_edge": 30, "longest_edge": 16}, "do_normalize": False, "do_flip_channel_order": True},
        {"feature_extractor_type": "WhisperFeatureExtractor", "chunk_length": 1, "feature_size": 3},
    ],
)
def test_a_preprocessor_is_not_needed_again(config, photos, tmp_path):
    data, specs = photos, IMAGE
    if "chunk_length" in config:
        data, specs = tmp_path / "a.wav", [spec("x", F, "N", 3, 100)]
        soundfile.write(data, PIXELS.ravel() / 256, 8000)
    (path := tmp_path / "settings.json").write_text(json.dumps(config))
    kept, expected = (
        recorded(data, specs, preprocessor=path, limit=1, shuffle=True),
        samples(data, specs, preprocessor=path),
    )
    assert inherit_options(kept, data, {"preprocessor": path}) == ({"preprocessor": path}, [], [])
    path.unlink()
    options, (note,), warnings = inherit_options(kept, data, {})
    same(samples(data, specs, **options), expected)
    assert "as the recording's" in note and not warnings and "settings.json" not in kept


def test_a_step_that_is_given_replaces_the_recordings_and_draws_a_warning(photos):
    kept = recorded(photos, IMAGE, letterbox=True, resize="8x8", scale="1/255", mean=0.5, std=0.5)
    options, (note,), (warning,) = inherit_options(kept, photos / "val.txt", {"crop": 4, "limit": 1})
    same(samples(photos, IMAGE, **options), samples(photos, IMAGE, crop=4, limit=1, scale="1/255", mean=0.5, std=0.5))
    assert "--scale 1/255" in note and "--crop 4x4" in warning and "--letterbox" in warning
    respelt = {"scale": 0.00392156862, "mean": "0.5,0.5,0.5", "std": [0.5], "interpolation": "bilinear"}
    assert not inherit_options(kept, photos, respelt).warnings
    assert "--mean 0.5" in inherit_options(kept, photos, {"scale": "1/255"}).warnings[0]


def test_data_of_another_kind_takes_nothing(photos, tmp_path):
    np.save(tmp_path / "x.npy", np.zeros((1, 3, 4, 4), F))
    (tmp_path / "list.txt").write_text("x.npy\n")
    images = recorded(photos, IMAGE, resize=4, scale="1/255")
    text = recorded(["open"], IDS, tokenizer=save_tokenizer(tmp_path))
    for kept in (images, text, '{"preprocessor": "preprocessor_config.json", "shards": ["0/2"]}', "{}"):
        for data in (tmp_path / "x.npy", tmp_path / "list.txt", [{"x": PIXELS, "id": "a"}], iter([]), "a.py:f"):
            assert inherit_options(kept, data, {}) == ({}, [], [])


def test_arrays_are_not_normalized_twice():
    kept = recorded(PIXELS, IMAGE, scale="1/255", layout="nhwc")
    ready = PIXELS.transpose(0, 3, 1, 2) * F(1 / 255)
    for data in (PIXELS, ready):
        same(samples(data, IMAGE, **inherit_options(kept, data, {}).options), samples(ready, IMAGE))


@pytest.mark.parametrize("place", ["out", "out/model", "data", "far/away", "hub/models--a--b/snapshots/c"])
def test_a_tokenizer_is_found_by_its_hash(place, tmp_path):
    tokenizer = save_tokenizer(tmp_path / "private/folder")
    tokenizer.with_name("config.json").write_text('{"max_position_embeddings": 4}')
    (tmp_path / "data").mkdir()
    (data := tmp_path / "data/a.csv").write_text("id,body\na,the café is open\n", "utf-8")
    kept, near = recorded(data, IDS, tokenizer=tokenizer.parent, field="body"), [tmp_path / "out/int8.onnx"]
    assert "private" not in kept and "folder" not in kept
    other = save_tokenizer(tmp_path / "out", post_processor=None)
    with pytest.raises(CalibError, match=r"tokenizer\.json.*--tokenizer"):
        inherit_options(kept, data, {}, near)
    assert "differs" in inherit_options(kept, data, {"tokenizer": other}, near).warnings[0]
    (tmp_path / place).mkdir(parents=True, exist_ok=True)
    shutil.copy(tokenizer, tmp_path / place)
    (tmp_path / "data/a.txt").write_text("the café is open", "utf-8")
    for each in (data, tmp_path / "data/a.txt"):
        (feed,) = samples(each, IDS, **inherit_options(kept, each, {}, near).options)
        assert feed["x"].tolist() == [[1, 4, 5, 2]]


def test_the_features_of_a_table_are_found_again_by_name(tmp_path):
    (tmp_path / "train.csv").write_text("a,b,y\n1,2,0\n")
    (tmp_path / "test.csv").write_text("y,B,id,a\n1,4,9,3\n")
    specs = [spec("x", F, "N", 2)]
    options = inherit_options(recorded(tmp_path / "train.csv", specs, labels="y"), tmp_path / "test.csv", {}).options
    assert samples(tmp_path / "test.csv", specs, **options)[0]["x"].tolist() == [[3, 4]]


def test_another_model_with_the_same_tokenizer_is_passed_over(tmp_path):
    for name in ("a", "b"):
        tokenizer = save_tokenizer(tmp_path / f"hub/models--{name}/snapshots/1")
        tokenizer.with_name("config.json").write_text(json.dumps({"id2label": {0: name}}))
    kept = recorded(["open"], IDS, tokenizer=tokenizer)
    assert inherit_options(kept, ["is"], {}).options["tokenizer"] == tokenizer
    tokenizer.unlink()
    with pytest.raises(CalibError, match="--tokenizer"):
        inherit_options(kept, ["is"], {})

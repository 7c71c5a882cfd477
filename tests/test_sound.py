"""Sound gives the samples that the same values give as .npy."""

import json
import wave

import numpy as np
import pytest
import soundfile
from cases import build
from feeds import F, refused, same, samples, spec

import calib
from calib.api.data import open_dataset

RATE = 16000
PCM = np.random.default_rng(0).integers(-20000, 20000, (3, 1000), np.int16)
X = (PCM / 32768).astype(F)
OPEN = [spec("x", F, "N", "T")]


def write(path, pcm, rate=RATE):
    path.parent.mkdir(exist_ok=True)
    with wave.open(str(path), "wb") as file:
        file.setparams((pcm.ndim, 2, rate, 0, "NONE", ""))
        file.writeframes(pcm.astype("<i2").tobytes())
    return path


def tone(hertz, rate, seconds=1):
    return 0.5 * np.sin(2 * np.pi * hertz * np.arange(int(rate * seconds)) / rate)


@pytest.fixture
def clips(tmp_path):
    for row, pcm in enumerate(PCM):
        write(tmp_path / f"clips/{row}.{'wav' if row else 'WAV'}", pcm)
    return tmp_path / "clips"


@pytest.mark.parametrize("shape", [("N", "T"), (2, 1000), ("N", 1, "T"), ("N", "T", 1)])
def test_gives_the_samples_of_npy(shape, clips):
    specs = [spec("x", F, *shape)]
    soundfile.write(clips / "2.flac", PCM[2], RATE)
    (clips / "2.wav").unlink()
    (clips / "list.txt").write_text("0.WAV some words\n1.wav more\n2.flac end\n")
    for data in (clips, clips / "list.txt"):
        same(samples(data, specs, sample_rate=RATE), samples(X, specs))


@pytest.mark.parametrize("suffix", ["wav", "flac", "ogg", "mp3"])
def test_stereo_at_another_rate(suffix, tmp_path):
    left, right = tone(440, 44100, 2), tone(1000, 44100, 2)
    # The last tone is too high for the new rate, and must not fold back into it.
    soundfile.write(tmp_path / f"a.{suffix}", np.c_[left, right + tone(12000, 44100, 2) / 2], 44100)
    (feed,) = samples(tmp_path / f"a.{suffix}", OPEN, sample_rate=RATE)
    expected = (tone(440, RATE, 2) + tone(1000, RATE, 2)) / 2
    assert feed["x"].shape == (1, 2 * RATE)
    np.testing.assert_allclose(feed["x"][0, 500:-500], expected[500:-500], atol=1e-4 if suffix in "wav flac" else 0.04)


def test_the_rate_is_never_guessed(clips):
    refused(clips, OPEN, "16,000 Hz", "--sample-rate")


def test_a_fixed_length_cuts_or_pads_and_the_mask_shows_it(clips):
    same(samples(clips, [spec("x", F, 1, 600)], sample_rate=RATE), samples(X[:, :600], OPEN))
    specs = [spec("x", F, 1, 1200), spec("attention_mask", np.int32, 1, 1200), spec("length", np.int64, 1)]
    feed = samples(clips, specs, sample_rate=RATE)[0]
    np.testing.assert_array_equal(feed["x"][0], np.r_[X[0], [0] * 200])
    assert (feed["attention_mask"][0].tolist(), feed["length"].tolist()) == ([1] * 1000 + [0] * 200, [1000])


def test_a_batch_is_padded_to_its_longest_clip(clips):
    write(clips / "1.wav", PCM[1, :10])
    (feed,) = samples(clips, [*OPEN, spec("mask", bool, "N", "T")], sample_rate=RATE, batch_size=3)
    assert feed["mask"].sum(1).tolist() == [1000, 10, 1000]
    np.testing.assert_array_equal(feed["x"], X * feed["mask"])


def test_windows(clips):
    options = {"sample_rate": RATE, "window": 400, "overlap": 100}
    padded = np.pad(X, [(0, 0), (100, 200)])
    expected = [{"x": clip[None, at : at + 400]} for clip in padded for at in (0, 300, 600, 900)]
    same(samples(clips, OPEN, **options), expected)
    dataset = open_dataset(clips, OPEN, **options)
    assert (dataset.count, list(dataset.samples)[5].name) == (12, "1.wav at 0.019 s")
    refused(clips, OPEN, "--overlap", sample_rate=RATE, overlap=9)
    refused(clips, [spec("x", F, 1, 512)], "--window is 400", "512", **options)


@pytest.mark.parametrize("shuffle", [False, True])
def test_state_is_carried_through_a_file_and_starts_afresh_with_the_next(shuffle, clips, save):
    model = save(build("g (float[1,250] x, float[1,250] h) => (float[1,250] y) { y = Add(x, h) }"))
    stats = calib.record(
        model, clips, sample_rate=RATE, carry={"y": "h"}, set={"h": 1}, shuffle=shuffle, seed=shuffle * 1
    )
    sums = 1 + X.reshape(3, 4, 250).cumsum(1)
    found = np.reshape(stats["y"].per_sample[:, 1], (3, 4))
    order = [int(name[0]) for name in stats.dump.samples.label[::4]]
    assert (order == [0, 1, 2]) != shuffle
    np.testing.assert_allclose(found, sums.max(2)[order], 1e-6)


def extractor(folder, nested=False, **settings):
    name, settings = ("processor", {"feature_extractor": settings}) if nested else ("preprocessor", settings)
    (folder / f"{name}_config.json").write_text(json.dumps(settings))
    return folder


@pytest.mark.parametrize("nested", [False, True])
def test_wav2vec2(nested, clips, tmp_path):
    folder = extractor(tmp_path, nested, feature_extractor_type="Wav2Vec2FeatureExtractor", sampling_rate=RATE)
    for feed, clip in zip(samples(clips, [spec("x", F, 1, 1100)], preprocessor=folder), X, strict=True):
        real, padding = np.split(feed["x"][0], [1000])
        np.testing.assert_allclose([real.mean(), real.std(), np.corrcoef(real, clip)[0, 1]], [0, 1, 1], atol=1e-5)
        assert not padding.any()


def test_whisper(tmp_path):
    chirp = np.sin(np.arange(RATE) ** 2 / 12000) * 9000
    folder = extractor(tmp_path, feature_extractor_type="WhisperFeatureExtractor")
    path, specs = write(tmp_path / "a.wav", chirp), [spec("x", F, "N", 80, 3000)]
    (feed,) = samples(path, specs, preprocessor=folder)
    # What transformers' WhisperFeatureExtractor gives for this sound.
    expected = {
        (1, 0): 1.09669,
        (5, 3): 1.24914,
        (34, 20): 1.26609,
        (57, 50): 1.11762,
        (75, 99): 1.09427,
        (78, 100): 0.47148,
        (5, 2999): -0.71311,
    }
    np.testing.assert_allclose(feed["x"][0, *zip(*expected, strict=True)], list(expected.values()), atol=1e-4)
    refused(path, specs, "--preprocessor", sample_rate=RATE)


def test_bad_sound(clips, tmp_path):
    refused(
        clips,
        OPEN,
        "ASTFeatureExtractor",
        preprocessor=extractor(tmp_path, feature_extractor_type="ASTFeatureExtractor"),
    )
    refused(clips, [*OPEN, spec("sr", np.int64)], "--set sr=", sample_rate=RATE)
    refused(clips, OPEN, "--resize does not apply to sound", sample_rate=RATE, resize=3)
    refused(write(tmp_path / "a.wav", PCM[0, :0]), OPEN, "a.wav", "no sound", sample_rate=RATE)
    for content, said in [((clips / "1.wav").read_bytes()[:-100], "1,900 of its 2,000"), (b"not sound", "damaged")]:
        (clips / "1.wav").write_bytes(content)
        refused(clips, OPEN, "1.wav", said, sample_rate=RATE)

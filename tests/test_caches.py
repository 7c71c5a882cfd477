"""Key/value caches, patterns in --set and --carry, and the inputs that a recorder keeps."""

import ml_dtypes
import numpy as np
import onnxruntime as ort
import pytest
from cases import build, feeds, rand
from oracle import assert_holds, assert_identical

import calib

F = np.float32
XS = rand(1, 2, 3, 4)
CONCATENATING = """g (float[B,2,T,4] x, float[B,2,{0},4] past.0.key, float[B,2,{0},4] past.0.value)
    => (float[B,2,U,4] present.0.key, float[B,2,U,4] present.0.value) {{
    negated = Neg(x)
    present.0.key = Concat<axis=2>(past.0.key, x) present.0.value = Concat<axis=2>(past.0.value, negated)
}}"""


def concatenating(axis="past_length"):
    text = CONCATENATING.format(axis)
    for name in ("past.0.key", "past.0.value", "present.0.key", "present.0.value"):
        text = text.replace(name, f'"{name}"')
    return build(text)


def grouped_attention(projection="MatMul(x, w)"):
    """As onnxruntime-genai exports it: four heads of queries and two of keys and values, packed, each of size 8."""
    text = f"""g (float[B,T,8] x, float[B,2,past_length,D] k, float[B,2,past_length,D] v)
        => (float[B,T,32] y, float[B,2,U,D] k2, float[B,2,U,D] v2) {{
        qkv = {projection}
        y, k2, v2 = com.microsoft.GroupQueryAttention<num_heads=4, kv_num_heads=2>(qkv, "", "", k, v, last, total)
    }}"""
    weights = {"w": rand(8, 64)[0], "last": np.array([2], np.int32), "total": np.int32(3), "times": np.array([1, 1, 8])}
    return build(text, domains=', "com.microsoft" : 1', **weights)


@pytest.mark.parametrize("axis", ["past_length", "s7"])
def test_a_cache_that_the_data_lacks_starts_empty(save, axis):
    stats = calib.record(save(concatenating(axis)), XS)
    assert_holds([stats["present.0.key"]], XS)
    assert stats["past.0.key"].count == 0


def test_a_cache_that_the_data_supplies_is_used(save):
    stats = calib.record(save(concatenating()), [{"x": XS[0], "past.0.key": XS[1], "past.0.value": XS[2]}])
    assert_holds([stats["present.0.key"]], XS[:2])


def test_the_graph_tells_the_size_of_a_head(save):
    path, xs, empty = save(grouped_attention()), rand(1, 3, 8), np.zeros((1, 2, 0, 8), F)
    session = ort.InferenceSession(path)
    assert_holds(
        [calib.record(path, feeds(xs))["y"]], [session.run(["y"], {"x": x, "k": empty, "v": empty})[0] for x in xs]
    )


def test_an_unknown_size_of_a_head_is_asked_for(save):
    path, xs = save(grouped_attention("Tile(x, times)")), feeds(rand(1, 3, 8))
    with pytest.raises(calib.CalibError, match=r"cache 'k' .* cannot start empty.*--set"):
        calib.record(path, xs)
    assert calib.record(path, xs, set=dict.fromkeys("kv", np.zeros((1, 2, 0, 8), F))).samples == 4


def test_the_past_of_a_forecast_is_data(save):
    text = """g (float[B,past_length,4] past_values, float[B,N,4] x) => (float[B,M,4] y) {
        y = Concat<axis=1>(past_values, x) }"""
    with pytest.raises(calib.CalibError, match="lacks the input 'past_values'"):
        calib.record(save(build(text)), feeds(rand(1, 3, 4)))


def test_patterns_in_carry_and_set(save, cli, tmp_path):
    np.save(tmp_path / "x.npy", np.concatenate(XS))
    np.save(tmp_path / "first.npy", XS[3] * 9)
    flags = ["--carry", "present.*=past.*", "--set", "past.0.value=7", "--set", "past.*=first.npy"]
    cli("record", save(concatenating()), "x.npy", *flags, "-o", "stats.h5")
    stats = calib.load(tmp_path / "stats.h5")
    assert_holds([stats["past.0.key"]], [array for step in range(4) for array in (XS[3] * 9, *XS[:step])])
    assert stats["past.0.value"].max == 7
    assert stats.dump.options["carry"] == {"present.0.key": "past.0.key", "present.0.value": "past.0.value"}


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"set": {"cache.*": 0}}, r"--set names the input 'cache\.\*'"),
        ({"carry": {"present.*": "past.0.*"}}, "pairs nothing"),
        ({"carry": {"present.*": "past.0.key"}}, "pairs nothing"),
    ],
)
def test_patterns_that_match_nothing_are_refused(save, options, message):
    with pytest.raises(calib.CalibError, match=message):
        calib.record(save(concatenating()), XS, **options)


def decode(session, steps):
    key = value = np.zeros((1, 2, 0, 4), F)
    for x in rand(1, 2, 1, 4, n=steps):
        key, value = session.run(None, {"x": x, "past.0.key": key, "past.0.value": value})


def kept_lengths(folder):
    return [np.load(file)["past.0.key"].shape[2] for file in sorted(folder.iterdir())]


def test_saved_inputs_are_read_back_as_they_ran(save, tmp_path):
    path = save(concatenating())
    with calib.Recorder([path], keep=8) as recorder:
        decode(recorder.session(), 6)
    assert_identical(calib.record(path, recorder.save_inputs(0, tmp_path / "inputs")), recorder.stats)


def test_saved_inputs_are_bounded_spread_and_repeatable(save, tmp_path):
    lengths = []
    for keep in (40, 16, 16):  # Each replaces the one before it.
        with calib.Recorder([save(concatenating())], keep=keep) as recorder:
            decode(recorder.session(), 200)
        lengths.append(kept_lengths(recorder.save_inputs(0, tmp_path / "inputs")))
    assert [len(each) for each in lengths] == [40, 16, 16]
    assert lengths[1] == lengths[2]
    assert {length // 50 for length in lengths[0]} == {0, 1, 2, 3}


def test_saved_inputs_of_other_types(save, tmp_path):
    text = """g (string[N] file, bfloat16[2] half, bool flag, uint8[1,2,2] bytes) => (float[2] y, string[N] copy) {
        copy = Identity(file) wide = Cast<to=1>(half) negated = Neg(wide) y = Where(flag, wide, negated) }"""
    path = save(build(text))
    feed = {"file": ["a", "é b"], "half": np.array([1.5, -2], ml_dtypes.bfloat16), "flag": False}
    with calib.Recorder(path, keep=1) as recorder:
        recorder.session().run(None, feed | {"bytes": np.full((1, 2, 2), 200, np.uint8)})
    stats = calib.record(path, recorder.save_inputs(0, tmp_path / "inputs"))
    assert_identical(stats, recorder.stats)
    assert stats.dump.samples.digest.tolist() == recorder.stats.dump.samples.digest.tolist()


def test_saving_inputs_replaces_no_other_data(save, tmp_path):
    with calib.Recorder([save(concatenating())], keep=2) as recorder:
        decode(recorder.session(), 2)
    with pytest.raises(calib.CalibError, match="will not overwrite"):
        recorder.save_inputs(0, tmp_path)
    with pytest.raises(calib.CalibError, match="keep="):
        calib.Recorder([save(concatenating())]).save_inputs(0, tmp_path / "inputs")

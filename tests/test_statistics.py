"""Every statistic against NumPy on the raw values, which are the model's inputs or exact functions of them."""

import ml_dtypes
import numpy as np
import pytest
from cases import W, build, feeds, rand
from hypothesis import given
from hypothesis import strategies as st
from oracle import assert_channels, assert_holds, assert_identical, bin_counts

import calib

F = np.float32
TYPES = {"float": F, "float16": np.float16, "double": np.float64, "bfloat16": ml_dtypes.bfloat16}


def extremes(values, axis=None):
    finite = np.where(np.isfinite(values), values, np.nan).astype(float)
    return [reduce(finite, axis=axis, initial=np.nan) for reduce in (np.fmin.reduce, np.fmax.reduce)]


def assert_exact(tensor, arrays):
    arrays = [np.asarray(array, np.float64) for array in arrays]
    assert_holds([tensor], arrays, rel=0)
    np.testing.assert_array_equal(tensor.per_sample, [extremes(array) for array in arrays])
    bins, counts = tensor.histogram
    assert dict(zip(bins.tolist(), counts.tolist(), strict=True)) == bin_counts(np.concatenate(arrays, None))
    assert (np.diff(tensor.histogram.centres()) > 0).all()
    if tensor.channel_axis is not None:
        rows = [np.moveaxis(array, tensor.channel_axis, -1).reshape(-1, len(tensor.channel_min)) for array in arrays]
        np.testing.assert_array_equal([tensor.channel_min, tensor.channel_max], extremes(np.concatenate(rows), 0))
        assert_channels(tensor, arrays)


SPECIALS = [(), (-np.inf,), (np.inf,), (np.nan, np.inf, -np.inf)]


def awkward(seed, shape, dtype=F, special=()):
    rng = np.random.default_rng(seed)
    with np.errstate(over="ignore"):
        values = (rng.normal(size=shape) * 10.0 ** rng.choice([0, 0, -3, 3, -42, 30, 300], size=shape)).astype(dtype)
    odd = (rng.random(shape) < 0.2) | ~np.isfinite(values)
    return np.where(odd, rng.choice([0.0, -0.0, *special], size=shape).astype(dtype), values)


@given(
    st.sampled_from(list(TYPES)),
    st.lists(
        st.tuples(st.sampled_from([0, 1, 7, 1023, 4099, 70001]), st.sampled_from(SPECIALS)), min_size=1, max_size=3
    ),
    st.integers(0, 1000),
)
def test_any_values_of_any_type(tmp_path_factory, name, samples, seed):
    path = tmp_path_factory.getbasetemp() / f"{name}.onnx"
    path.write_bytes(build(f"g ({name}[N] x) => ({name}[N] y) {{ y = Identity(x) }}").SerializeToString())
    xs = [awkward(seed + i, size, TYPES[name], special) for i, (size, special) in enumerate(samples)]
    stats = calib.record(path, feeds(xs))
    for tensor in stats:
        assert_exact(tensor, xs)


@pytest.mark.parametrize("special", SPECIALS)
def test_a_large_tensor_with_infinities_and_its_relu(save, special):
    xs = [awkward(0, 5003, special=special), np.full(2000, -np.inf, F), awkward(1, 5003)]
    stats = calib.record(save(build("g (float[N] x) => (float[N] y) { y = Relu(x) }")), feeds(xs))
    assert_exact(stats["x"], xs)
    assert_exact(stats["y"], [np.maximum(x, 0) for x in xs])
    assert stats.dump.samples.first_nonfinite.tolist() == [0 if special else -1, 0, -1]


SHORTCUTS = """g (float[2,8,3,8] x) => (float[2,8,3,8] same) {
    relu = Relu(x) clip = Clip(x, low, high) above = Clip(x, low) both = Clip(relu, "", high) same = Identity(clip)
    rows = Reshape(relu, by8) turned = Transpose<perm=[0,3,2,1]>(x) joined = Concat<axis=0>(x, relu, both)
    maps = Reshape(x, wide) turned2 = Transpose<perm=[0,3,2,1]>(relu) flat = Flatten(turned)
    a = Conv(clip, kernel) b = Gemm(rows, w) c = MatMul(turned2, w) d = Conv(maps, kernel) e = MatMul(above, w) }"""


@pytest.mark.parametrize("special", SPECIALS)
def test_shortcuts_give_what_taps_would(save, special):
    weights = {"w": W, "kernel": W.reshape(8, 8, 1, 1), "by8": [-1, 8], "wide": [3, 8, 2, 8]}
    path = save(build(SHORTCUTS, low=F(-0.7), high=F(1.3), **weights))
    xs = [awkward(seed, (2, 8, 3, 8), special=special) for seed in range(3)]
    stats, largest = calib.record(path, feeds(xs)), np.finfo(F).max
    truth = {
        "relu": lambda x: np.maximum(x, 0),
        "clip": lambda x: x.clip(F(-0.7), F(1.3)),
        "same": lambda x: x.clip(F(-0.7), F(1.3)),
        "above": lambda x: x.clip(F(-0.7), largest),
        "rows": lambda x: np.maximum(x, 0).reshape(-1, 8),
        "flat": lambda x: x.transpose(0, 3, 2, 1).reshape(2, -1),
        "joined": lambda x: np.concatenate([x, np.maximum(x, 0), x.clip(0, F(1.3))]),
        "maps": lambda x: x.reshape(3, 8, 2, 8),
        "turned2": lambda x: np.maximum(x, 0).transpose(0, 3, 2, 1),
    }
    for name, function in truth.items():
        assert_exact(stats[name], list(map(function, xs)))
    tapped = {choice.tensor.name for choice in calib.plan(path).choices if choice.how == "tap"}
    assert tapped == {"x", "maps", *"abcde"}
    assert [stats[name].channel_axis for name in ("clip", "rows", "turned2", "relu")] == [1, 1, -1, 3]


@pytest.mark.parametrize(
    ("shape", "node", "weight", "axis"),
    [
        ((2, 6, 5, 5), "Conv<group=3>(x, w)", (3, 2, 1, 1), 1),
        ((2, 6, 5), "ConvTranspose(x, w)", (6, 2, 1), 1),
        ((3, 2, 5000), "MatMul(x, w)", (5000, 2), -1),
        ((3, 6, 5), "MatMul(w, x)", (2, 6), -2),
        ((6,), "MatMul(x, w)", (6,), -1),
        ((6, 5), "Gemm<transA=1>(x, w)", (6, 2), 0),
        ((5, 6), "Gemm<transB=1>(w, x)", (2, 6), 1),
    ],
)
def test_channel_axis(save, shape, node, weight, axis):
    model = build(f"g (float{list(shape)} x) => (float[] y) {{ y = {node} }}", w=np.ones(weight, F))
    xs = rand(*shape)
    tensor = calib.record(save(model), feeds(xs))["x"]
    assert tensor.channel_axis == axis
    assert_exact(tensor, xs)


def test_a_tied_weight_counts_once_for_each_run(save):
    model = build("g (float[4,8] x) => (float[4,8] y) { t = Transpose(w) y = MatMul(x, t) }", w=W)
    stats = calib.record(save(model), feeds(rand(4, 8, n=3)))
    assert_exact(stats["t"], [W] * 3)
    assert stats["x"].channel_axis == -1


@pytest.mark.parametrize("q", [0, 0.0001, 0.01, 0.3, 0.6, 0.999, 1])
def test_quantiles_are_within_one_percent(save, q):
    xs = rand(256, 256)
    xs[2][0, 0] = 1e4
    tensor = calib.record(save(build("g (float[N,M] x) => (float[N,M] y) { y = Relu(x) }")), feeds(xs))["x"]
    assert tensor.quantile(q) == pytest.approx(np.quantile(xs, q), rel=0.01)


def test_counts_pass_32_bits(save):
    model = build("g (float[1] x) => (float[1] y) { c = ConstantOfShape(size) y = Neg(x) }", size=[1 << 22])
    tensor = calib.record(save(model), feeds([np.ones(1, F)] * 1025))["c"]
    assert tensor.count == tensor.histogram.counts[0] == 1025 << 22


def test_minmax_only_says_what_it_lacks(example_model, example_data):
    tensor = calib.record(example_model, example_data, minmax_only=True)["image"]
    assert (tensor.min, tensor.max, tensor.channel_axis, tensor.channel_min) == (0, 1, None, None)
    with pytest.raises(calib.CalibError, match="minmax-only"):
        tensor.quantile(0.5)


def test_workers_and_a_reused_buffer_change_nothing(example_model, example_data, example_dump):
    def reusing():
        buffer = np.empty((1, 1, 28, 28), F)
        for image in np.load(example_data)["image"]:
            buffer[:] = image
            yield {"image": buffer}

    for workers in (1, 5):
        assert_identical(calib.record(example_model, reusing(), workers=workers), calib.load(example_dump))

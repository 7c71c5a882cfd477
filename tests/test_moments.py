"""Each channel's count, mean and variance, and the shapes of inputs, against NumPy on ONNX Runtime's own tensors."""

import dataclasses
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest
from cases import build, feeds, rand
from hypothesis import given, settings
from hypothesis import strategies as st
from oracle import assert_channels, assert_identical

import calib
from calib.core.sensitivity import Sensitivity
from calib.io import dumpfile

F = np.float32
RELEASED = Path(__file__).parent / "data"


def weights(**shapes):
    return {name: rand(*shape, n=1, seed=len(name))[0] for name, shape in shapes.items()}


def assert_axes(path, data, axes):
    """The tensors have these axes, and every tensor that has one holds what a plain session computes."""
    stats, model = calib.record(path, data), onnx.load(path)
    assert {name: stats[name].channel_axis for name in axes} == axes
    names = [t.name for t in stats if t.channel_axis is not None and t.name not in data[0]]
    model.graph.output.extend(map(onnx.helper.make_empty_tensor_value_info, set(names) - {"y"}))
    session = onnxruntime.InferenceSession(model.SerializeToString())
    for name, arrays in zip(names, zip(*(session.run(names, feed) for feed in data), strict=True), strict=True):
        assert_channels(stats[name], arrays, rel=1e-4)


@pytest.mark.parametrize("shape", ["2,3,6,6", "N,3,H,W"])
def test_a_convolutions_axis_spreads_both_ways(save, shape):
    text = f"""g (float[{shape}] x) => (float[] y) {{
        scaled = Mul(x, half) padded = Pad(scaled, pads) conv = Conv(padded, k) relu = Relu(conv)
        normed = BatchNormalization(relu, b, b, b, ones) big = Resize(normed, "", twice)
        pooled = MaxPool<kernel_shape=[2,2], strides=[2,2]>(big) six = Clip(conv, "", half)
        joined = Concat<axis=1>(pooled, six, relu) stacked = Concat<axis=0>(conv, relu)
        left, right = Split<axis=1>(joined) gate = ReduceMean<axes=[2,3]>(left) gated = Mul(right, gate)
        across = ReduceMean<axes=[1]>(gated) dropped = ReduceMean<axes=[0,2], keepdims=0>(gated)
        nhwc = Transpose<perm=[0,2,3,1]>(joined) tokens = Reshape(joined, by12) mixed = Reshape(joined, by9)
        mean = GlobalAveragePool(gated) flat = Flatten(mean) y = Softmax(flat) }}"""
    constants = {"half": F(0.5), "pads": [0, 0, 1, 1] * 2, "twice": F([1, 1, 2, 2]), "ones": np.ones(4, F)}
    model = build(text, by12=[0, 12, -1], by9=[0, 9, -1], **constants, **weights(k=(4, 3, 3, 3), b=(4,)))
    axes = dict.fromkeys(
        [
            "x",
            "scaled",
            "padded",
            "conv",
            "relu",
            "normed",
            "big",
            "pooled",
            "six",
            "joined",
            "stacked",
            "left",
            "right",
        ],
        1,
    )
    axes |= dict.fromkeys(("gate", "gated", "tokens", "mean", "flat", "y"), 1)
    axes |= {"nhwc": -1, "dropped": 0, "across": None, "mixed": None}
    assert_axes(save(model), feeds(rand(2, 3, 6, 6)), axes)
    how = {choice.tensor.name: choice.how for choice in calib.plan(save(model)).choices}
    assert {how[name] for name in ("relu", "six", "joined", "stacked", "nhwc", "tokens")} == {"shortcut"}


def test_fused_layers_and_weights_that_are_expressions(save):
    text = """g (float[1,8,5,1] x) => (float[] y) {
        conv = com.microsoft.FusedConv<activation="Relu">(x, k) rows = Squeeze(conv, last)
        tokens = Transpose<perm=[0,2,1]>(rows) normed = SimplifiedLayerNormalization(tokens, b)
        attended = com.microsoft.Attention<num_heads=2>(normed, qkv, qkv_bias)
        skip, "", "", sum = com.microsoft.SkipLayerNormalization(attended, tokens, b, b)
        up = com.microsoft.FusedMatMul<transB=1>(skip, wide) gelu = com.microsoft.FastGelu(up)
        a, c = Split<axis=-1>(gelu) both = Concat<axis=-1>(a, c, sum)
        turned = Transpose(narrow) doubled = Add(turned, turned) y = MatMul(both, doubled) }"""
    constants = weights(k=(8, 8, 1, 1), b=(8,), qkv=(8, 24), qkv_bias=(24,), wide=(12, 8), narrow=(3, 20))
    model = build(text, domains=', "com.microsoft" : 1', last=[3], **constants)
    axes = dict.fromkeys(["tokens", "normed", "attended", "skip", "sum", "up", "gelu", "a", "c", "both", "y"], -1)
    assert_axes(save(model), feeds(rand(1, 8, 5, 1)), axes | {"x": 1, "conv": 1, "rows": 1, "doubled": None})


def rearranged(draw, name, source, earlier, arrays, constants):
    """The text of a random node that only moves or clamps values, and what it gives."""
    array = arrays[source]
    axis = draw(st.integers(-array.ndim, array.ndim - 1))
    kind = draw(st.sampled_from(["Relu", "Transpose", "Concat", "Reshape", "Flatten", "Unsqueeze"]))
    if kind == "Transpose":
        order = draw(st.permutations(range(array.ndim)))
        return f"Transpose<perm={list(order)}>({source})", array.transpose(order)
    if kind == "Concat":
        other = draw(st.sampled_from([each for each in earlier if arrays[each].shape == array.shape]))
        return f"Concat<axis={axis}>({other}, {source})", np.concatenate([arrays[other], array], axis)
    if kind == "Reshape":
        constants[f"{name}_shape"] = shape = [*draw(st.permutations(array.shape))][1:]
        shape.insert(draw(st.integers(0, len(shape))), -1)
        return f"Reshape({source}, {name}_shape)", array.reshape(shape)
    if kind == "Flatten":
        return f"Flatten<axis={axis}>({source})", array.reshape(int(np.prod(array.shape[:axis])), -1)
    if kind == "Unsqueeze":
        constants[f"{name}_axes"] = [axis]
        return f"Unsqueeze({source}, {name}_axes)", np.expand_dims(array, axis)
    return f"Relu({source})", np.maximum(array, 0)


@settings(max_examples=60)
@given(st.data())
def test_channels_follow_any_rearrangement(tmp_path_factory, data):
    """Sizes repeat, so that an axis cannot be told by its size."""
    shape = data.draw(st.lists(st.integers(1, 3), min_size=2, max_size=4))
    declared = ",".join(data.draw(st.sampled_from([str(size), f"D{axis}"])) for axis, size in enumerate(shape))
    arrays, constants, lines = {"x": rand(*shape, n=1)[0]}, {}, []
    for name in "abcde":
        source = data.draw(st.sampled_from(list(arrays)[-2:]))
        text, arrays[name] = rearranged(data.draw, name, source, list(arrays), arrays, constants)
        lines.append(f"{name} = {text}")
    for name in data.draw(st.sets(st.sampled_from(list(arrays)), min_size=1, max_size=2)):
        shape = arrays[name].shape
        convolves = len(shape) in (3, 4) and data.draw(st.booleans())
        constants[f"{name}_w"] = np.ones((1, shape[1], *[1] * (len(shape) - 2)) if convolves else (shape[-1], 1), F)
        lines.append(f"{name}_out = {'Conv' if convolves else 'MatMul'}({name}, {name}_w)")
    path = tmp_path_factory.mktemp("moved") / "model.onnx"
    onnx.save(build(f"g (float[{declared}] x) => (float[] e) {{ {' '.join(lines)} }}", **constants), path)
    stats = calib.record(path, [{"x": arrays["x"]}])
    for name, array in arrays.items():
        assert stats[name].channel_axis is not None or f"{name}_w" not in constants
        if stats[name].channel_axis is not None:
            assert_channels(stats[name], [array])


def test_a_layers_input_axis_wins(save):
    text = "g (float[1,4,6] x) => (float[] y) { conv = Conv(x, k) relu = Relu(conv) y = MatMul(relu, w) }"
    path = save(build(text, **weights(k=(6, 4, 1), w=(6, 2))))
    assert_axes(path, feeds(rand(1, 4, 6)), {"conv": 1, "relu": -1})
    assert [t.name for t in calib.record(path, feeds(rand(1, 4, 6))) if t.info.layer_input] == ["x", "relu"]


def test_a_tensor_that_only_broadcasts_over_the_channels_has_none(save):
    text = "g (float[2,4] x, float[A,B] gain) => (float[] y) { scaled = Mul(x, gain) y = MatMul(scaled, w) }"
    stats = calib.record(save(build(text, **weights(w=(4, 2)))), [{"x": rand(2, 4)[0], "gain": np.ones((2, 1), F)}])
    assert (stats["gain"].channel_axis, stats["gain"].channel_min, stats["gain"].channel_mean) == (None, None, None)
    assert stats.to_pandas().set_index("name")["channels"].to_dict() == {"x": 4, "gain": 0, "scaled": 4, "y": 2}


@pytest.mark.parametrize(("node", "weight", "shape"), [("Conv", (2, 4, 1), (3, 4, 777)), ("MatMul", (4, 2), (999, 4))])
@pytest.mark.parametrize(("name", "dtype", "mean"), [("float", F, 3e6), ("double", np.float64, 1e10)])
def test_the_spread_survives_a_large_mean(save, node, weight, shape, name, dtype, mean):
    if (node, name) == ("Conv", "double"):
        node, weight = "MatMul", (777, 1)
    model = build(f"g ({name}{list(shape)} x) => ({name}[] y) {{ y = {node}(x, w) }}", w=np.ones(weight, dtype))
    xs = [(x.astype(dtype) + dtype(mean)) for x in rand(*shape, n=5)]
    tensor = calib.record(save(model), feeds(xs))["x"]
    rows = np.moveaxis(np.concatenate(xs), tensor.channel_axis, -1).astype(float) - mean
    np.testing.assert_allclose(tensor.channel_std, rows.reshape(-1, rows.shape[-1]).std(axis=0), rtol=1e-5)


def test_input_shapes_are_kept_and_merge(save, tmp_path):
    path = save(build("g (float[N,T] x, int64[T] ids) => (float[N,T] y) { y = Relu(x) }"))
    data = [{"x": np.ones((n, t), F), "ids": np.arange(t)} for n, t in [(1, 9), (3, 4), (2, 5)]]
    shards = [calib.record(path, data, shard=(i, 2), out=tmp_path / f"{i}.h5", minmax_only=True) for i in range(2)]
    assert calib.load(tmp_path / "0.h5").dump.shapes == {"x": ((1, 5), (2, 9)), "ids": ((5,), (9,))}
    assert calib.merge(shards).dump.shapes == {"x": ((1, 4), (3, 9)), "ids": ((4,), (9,))}
    assert shards[0]["x"].channel_count is shards[0]["x"].channel_mean is shards[0]["x"].channel_std is None


def test_a_released_dump_merges_with_a_new_one_and_lacks_moments(example_model, tmp_path):
    old, new = calib.load(RELEASED / "v1-fashion.h5"), calib.record(example_model, random=3)
    for order in ([old, new], [new, old]):
        merged = calib.merge(order, tmp_path / f"{order[0].samples}.h5")
        assert merged.dump.shapes == {}
        for a, b, both in zip(old, new, merged, strict=True):
            assert (both.count, both.channel_axis, both.channel_mean) == (a.count + b.count, a.channel_axis, None)
            assert both.info.layer_input == b.info.layer_input
            if a.channel_axis is not None:
                np.testing.assert_array_equal(both.channel_max, np.maximum(a.channel_max, b.channel_max))


def test_sensitivity_is_stored_and_merges_by_samples(save, tmp_path):
    path = save(build("g (float[2] x) => (float[2] y) { a = Neg(x) y = Relu(a) }"))
    for number, (samples, gain) in enumerate([(1, [1, 2, np.nan]), (3, [5, np.nan, np.nan]), (2, None)]):
        stats = calib.record(path, feeds(rand(2, n=samples, seed=number)))
        known = gain and Sensitivity(np.array(gain), np.array([True, False, True]))
        dumpfile.write(tmp_path / f"{number}.h5", dataclasses.replace(stats.dump, sensitivity=known))
        assert_identical(calib.load(tmp_path / f"{number}.h5"), stats)
    merged = calib.merge([tmp_path / "0.h5", tmp_path / "1.h5"]).dump.sensitivity
    np.testing.assert_array_equal(merged.gain, [4, 2, np.nan])
    assert merged.rounded.tolist() == [True, False, True]
    assert calib.merge([tmp_path / "0.h5", tmp_path / "2.h5"]).dump.sensitivity is None

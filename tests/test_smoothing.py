import numpy as np
import onnx
import pytest
from cases import F, build
from hypothesis import given, settings
from hypothesis import strategies as st
from quantized import kernels, layers, normal, outputs, sqnr

import calib
from calib.quant.emit import save as saving
from calib.quant.job import Job

C = 8
PLAIN = {"target": "x86", "activations": "uint8", "skip": "precision"}
"""The same on every processor, and with every layer in integers."""
SPREAD = np.geomspace(0.05, 20, C, dtype=F)

# Each step turns {x} into {y}. {w}, {v} and the like are fresh weights, and {t} a fresh name; {s} is an earlier tensor.
IMAGE_STEPS = [
    "{y} = Conv<pads=[1,1,1,1]>({x}, {k3}, {b})",
    "{y} = Conv({x}, {k1})",
    "{y} = Conv({x}, shared, {b})",
    "{y} = Conv<group=8, pads=[1,1,1,1]>({x}, {depthwise}, {b})",
    "{y} = Conv<group=2>({x}, {grouped})",
    "{y} = ConvTranspose<pads=[1,1,1,1]>({x}, {k3}, {b})",
    "{t} = Conv({x}, {k1}, {b}) {y} = Relu({t})",
    "{t} = Conv({x}, {k1}, {b}) {y} = HardSwish({t})",
    "{t} = Conv({x}, {k1}) {y} = BatchNormalization({t}, {g}, {b}, {b}, {g})",
    "{y} = MaxPool<kernel_shape=[3,3], pads=[1,1,1,1]>({x})",
    "{y} = Add({x}, {s})",
    "{y} = Sub({planes}, {x})",
    "{y} = Mul({x}, {planes})",
    "{y} = Clip({x}, zero, six)",
    "{t} = GlobalAveragePool({x}) {t}c = Conv({t}, {k1}, {b}) {t}g = Sigmoid({t}c) {y} = Mul({x}, {t}g)",
    "{t} = Concat<axis=1>({x}, {s}) {y} = Conv({t}, {wide})",
]
TOKEN_STEPS = [
    "{y} = MatMul({x}, {m})",
    "{y} = MatMul({x}, tied)",
    "{t} = MatMul({x}, {m}) {y} = Add({b}, {t})",
    "{t} = MatMul({x}, {m}) {t}u = MatMul({x}, {m}) {y} = Sub({t}, {t}u)",
    "{y} = LayerNormalization({x}, {g}, {b})",
    "{y} = LayerNormalization({x}, {g})",
    "{t} = Mul({x}, {g}) {y} = Add({t}, {offset})",
    "{t} = Reshape({x}, rows) {t}g = Gemm<transB=1, alpha=0.5, beta=2.0>({t}, {m}, {b}) {y} = Reshape({t}g, tokens)",
    "{y} = Relu({x})",
    "{y} = Add({x}, {s})",
    "{y} = MatMul(mixer, {x})",
]


def random_model(steps, shape, picks):
    constants = {"zero": F(0), "six": F(6), "rows": np.array([-1, C]), "tokens": np.array([1, -1, C])}
    constants |= {"shared": normal(C, C, 1, 1), "tied": normal(C, C), "mixer": normal(64, 64, scale=0.1)}
    lines, names = [], ["x"]
    for at, (pick, skip) in enumerate(picks):
        wide = np.random.default_rng(at).permutation(SPREAD)
        outward = wide[:, None, None, None] / 20
        own = {
            "k3": normal(C, C, 3, 3, seed=at) * outward,
            "k1": normal(C, C, 1, 1, seed=at) * outward,
            "wide": normal(C, 2 * C, 1, 1, seed=at) * outward,
            "grouped": normal(C, C // 2, 1, 1, seed=at) * outward,
            "depthwise": normal(C, 1, 3, 3, seed=at) / outward / 100,
            "m": normal(C, C, seed=at) * wide / 20,
            "b": normal(C, seed=at) * wide / 20,
            "g": wide,
            "offset": normal(C, seed=at) * 50,
            "planes": wide[:, None, None],
        }
        constants |= {f"{name}_{at}": array for name, array in own.items()}
        slots = {"x": names[-1], "y": f"y{at}", "t": f"t{at}", "s": names[skip % len(names)]}
        lines.append(steps[pick % len(steps)].format(**slots, **{name: f"{name}_{at}" for name in own}))
        names.append(f"y{at}")
    text = " ".join([*lines, steps[0].format(x=names[-1], y="y", k3="k3_0", b="b_0", m="m_0")])
    used = {name: array for name, array in constants.items() if name in text}
    return build(f"g (float[{shape}] x) => (float[{shape}] y, float[{shape}] y0) {{ {text} }}", **used)


@pytest.fixture
def plans(monkeypatch):
    """The plan of each model that gets quantized. Its graph is the smoothed float model."""
    found, run = [], Job.run

    def spy(job, *arguments):
        found.append(job.plan)
        return run(job, *arguments)

    monkeypatch.setattr(Job, "run", spy)
    return found


def images(count, seed=0):
    return [{"x": normal(1, C, 8, 8, seed=seed + at) * SPREAD[:, None, None]} for at in range(count)]


def tokens(count, seed=0):
    return [{"x": normal(1, 64, C, seed=seed + at) * SPREAD + SPREAD[::-1]} for at in range(count)]


@pytest.mark.parametrize(
    ("steps", "shape", "draw"), [(IMAGE_STEPS, "1,8,8,8", images), (TOKEN_STEPS, "1,64,8", tokens)]
)
def test_the_float_function_does_not_change(tmp_path, plans, steps, shape, draw):
    path, smooth, out = (tmp_path / f"{name}.onnx" for name in ("model", "smooth", "int8"))
    smoothed = []

    @settings(max_examples=40)
    @given(st.lists(st.tuples(st.integers(0, len(steps) - 1), st.integers(0, 6)), min_size=2, max_size=7))
    def check(picks):
        onnx.save(random_model(steps, shape, picks), path)
        result = calib.quantize(path, calib.record(path, draw(4)), out, activations="uint8")
        saving.save(plans.pop().graph, smooth, {})
        smoothed.append(bool(result.smoothed))
        unseen = [{"x": 3 * feed["x"]} for feed in draw(2, 100)]
        for output in (0, 1):
            wanted, actual = (outputs(each, unseen, output) for each in (path, smooth))
            np.testing.assert_allclose(actual, wanted, atol=2e-4 * abs(wanted).max())
        assert sqnr(path, out, draw(4)) > 5

    check()
    assert np.mean(smoothed) > 0.5


def gain(path, samples, unseen):
    """The dB that smoothing adds. The smoothed model is left beside the float one."""
    stats, out, figures = calib.record(path, samples), path.with_name("int8.onnx"), []
    for smooth in (False, True):
        calib.quantize(path, stats, out, smooth=smooth, **PLAIN)
        figures.append(sqnr(path, out, unseen))
    assert all(map(all, layers(out)))
    return figures[1] - figures[0]


def test_outliers_after_a_normalization_move_into_it(save):
    wide = np.where(np.arange(C) == 3, 60, 1).astype(F)
    text = "g (float[1,T,8] x) => (float[1,T,8] y) { n = LayerNormalization(x, g, b) m = MatMul(n, w) y = Add(m, c) }"
    path = save(build(text, g=wide, b=wide * 2, w=normal(C, C) / wide[:, None], c=normal(C)))
    samples = [{"x": normal(1, 64, C, seed=seed)} for seed in range(12)]
    assert gain(path, samples[:8], samples[8:]) > 15
    assert "Mul" not in kernels(path.with_name("int8.onnx"))


@pytest.mark.parametrize(("activation", "seams"), [("Relu", 0), ("HardSwish", 2)])
def test_a_depthwise_convolution_is_equalized(save, activation, seams):
    wide = np.geomspace(1, 100, C, dtype=F)[:, None, None, None]
    text = f"""g (float[1,8,8,8] x) => (float[1,8,6,6] y) {{
        a = Conv(x, w) r = {activation}(a) y = Conv<group=8>(r, d) }}"""
    path = save(build(text, w=normal(C, C, 1, 1) * wide, d=normal(C, 1, 3, 3) / wide))
    samples = [{"x": normal(1, C, 8, 8, seed=seed)} for seed in range(24)]
    assert gain(path, samples[:16], samples[16:]) > 8
    graph = onnx.load(path.with_name("int8.onnx")).graph
    assert sum(node.op_type == "Mul" for node in graph.node) == seams


def test_a_channel_that_slept_has_room_to_wake(save):
    path = save(build("g (float[1,64,8] x) => (float[1,64,8] y) { y = MatMul(x, w) }", w=np.eye(C, dtype=F)))
    sizes = np.array([0, 1e-6, 1, 1, 1, 1, 1, 30], F)
    samples = [{"x": normal(1, 64, C, seed=seed) * sizes} for seed in range(8)]
    out = path.with_name("int8.onnx")
    assert calib.quantize(path, calib.record(path, samples), out, **PLAIN).smoothed
    woken = np.full((1, 64, C), 1.0, F)
    np.testing.assert_allclose(outputs(out, [{"x": woken}])[0, ..., :2], 1, atol=0.1)


def test_levels_are_not_spent_where_the_activation_is_flat(save):
    text = """g (float[1,8,8,8] x) => (float[1,8,8,8] y) { a = Conv(x, w, b)
        t = Add(a, three) c = Clip(t, zero, six) m = Mul(a, c) y = Div(m, six) }"""
    shift = np.array([-200] + [0] * 7, F)
    path = save(build(text, w=normal(C, C, 1, 1, scale=0.4), b=shift, three=F(3), zero=F(0), six=F(6)))
    samples = [{"x": normal(1, C, 8, 8, seed=seed)} for seed in range(8)]
    calib.quantize(path, calib.record(path, samples), path.with_name("int8.onnx"), **PLAIN)
    assert sqnr(path, path.with_name("int8.onnx"), samples) > 30

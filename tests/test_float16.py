"""float16 models give what ONNX Runtime computes for the whole model, wherever they are cut and tapped."""

import numpy as np
import onnxruntime as ort
import pytest
from cases import build, feeds
from hypothesis import given, settings
from hypothesis import strategies as st

import calib

H = np.float16
WEIGHTS = {
    "two": H(2),
    "epsilon": H(1e-3),
    "gain": np.ones(8, H),
    "w": (np.eye(8) / 512).astype(H),
    "shape": np.array([2, 8]),
    "order": np.array([1, 0]),
}
X = np.random.default_rng(0).uniform(1, 2, (2, 8)).astype(H)
X[0, 0] = 300


def assert_as_in_onnx_runtime(model, memory):
    with np.errstate(all="ignore"):
        [expected] = ort.InferenceSession(model.SerializeToString()).run(None, {"x": X})
        [got] = calib.Recorder([model], memory=memory).session().run(None, {"x": X})
    assert got.dtype == H
    np.testing.assert_allclose(got, expected, rtol=4e-3, atol=4e-3)
    return expected


def rms_norm(x, y):
    return f"""{y}_square = Pow({x}, two) {y}_mean = ReduceMean<axes=[-1]>({y}_square) {y}_sum = Add({y}_mean, epsilon)
        {y}_root = Sqrt({y}_sum) {y} = Div({x}, {y}_root) """


@pytest.mark.parametrize("memory", [None, 1])
def test_a_square_that_overflows_does_not_spoil_what_follows(save, memory):
    model = build(f"g (float16[N,M] x) => (float16[N,M] z) {{ {rms_norm('x', 'y')} {rms_norm('y', 'z')} }}", **WEIGHTS)
    x = np.random.default_rng(0).normal(size=(16384, 256)).astype(H)
    x[0, 0] = 300
    stats = calib.record(save(model), feeds([x]), memory=memory)
    exact = 300 / np.sqrt(np.mean(np.square(x[0], dtype=float)))
    assert [stats["y"].max, stats["z"].max] == pytest.approx([exact, exact], rel=2e-3)
    assert stats["y_square"].inf_count == 1  # It would overflow on a float16 device.


@pytest.mark.parametrize("memory", [None, 1])
@pytest.mark.parametrize(
    ("nodes", "finite"),
    [
        ("a = Mul(x, x) b = Reshape(a, shape) y = Sqrt(b)", True),
        ("a = Mul(x, x) s = Shape(a) b = Sqrt(a) y = Reshape(b, s)", True),
        ("f = Cast<to=1>(x) a = Mul(f, f) b = Cast<to=10>(a) y = Sqrt(b)", True),
        ("a = Mul(x, x) f = Cast<to=1>(a) b = Sqrt(f) y = Cast<to=10>(b)", True),
        ("a = Mul(x, x) y = LayerNormalization(a, gain)", False),
        ("f = Cast<to=1>(x) a = Mul(f, f) b = Cast<to=10>(a) g = Cast<to=1>(b) c = Sqrt(g) y = Cast<to=10>(c)", None),
        (
            """d = ReduceMax<keepdims=0>(x) e = Greater(d, two) y = If(e) <
            then_branch = t () => (float16[2,8] r) { a = Mul(x, x) r = Sqrt(a) },
            else_branch = f () => (float16[2,8] q) { q = Neg(x) }>""",
            True,
        ),
    ],
)
def test_rounding_falls_where_onnx_runtime_has_it(nodes, finite, memory):
    expected = assert_as_in_onnx_runtime(
        build(f"g (float16[2,8] x) => (float16[2,8] y) {{ {nodes} }}", **WEIGHTS), memory
    )
    assert finite in (None, np.isfinite(expected).all())


OPERATIONS = [
    *("Mul({0}, {0})", "Mul({0}, {1})", "Add({0}, {1})", "Div({0}, {1})", "Sqrt({0})", "Relu({0})", "MatMul({0}, w)"),
    *("Reshape({0}, shape)", "Gather({0}, order)", "Identity({0})", "Max({0}, {1})"),
]


@settings(max_examples=30)
@given(st.lists(st.tuples(st.sampled_from(OPERATIONS), st.integers(0, 5)), min_size=2, max_size=6), st.booleans())
def test_random_graphs(steps, cut):
    nodes = ["v0 = Mul(x, x)"]
    nodes += [f"v{i + 1} = " + text.format(f"v{i}", f"v{other % (i + 1)}") for i, (text, other) in enumerate(steps)]
    text = f"g (float16[2,8] x) => (float16[2,8] y) {{ {' '.join(nodes)} y = Sqrt(v{len(steps)}) }}"
    assert_as_in_onnx_runtime(build(text, **WEIGHTS), 1 if cut else None)

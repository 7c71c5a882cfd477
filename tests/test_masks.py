"""A mask's fill sets no range, and the mask still works once quantized."""

import cases
import numpy as np
import pytest
import quantizer
from cases import F, W

import calib
from calib.core.ranges import METHODS

OPERATORS = ["MatMul", "Add", "Softmax", "Mul", "Sub", "Div", "Where"]
KEEP = np.array([[1] * 6 + [0] * 2])
WAYS = {
    "from ones and zeros": "f = Cast<to=1>(keep) n = Sub(one, f) m = Mul(n, fill) t = Add(s, m)",
    "from a comparison": "b = Equal(keep, none) f = Cast<to=1>(b) m = Mul(f, fill) t = Add(s, m)",
    "chosen, then added": "b = Equal(keep, none) m = Where(b, fill, zero) t = Add(s, m)",
    "written over": "b = Equal(keep, none) t = Where(b, fill, s)",
    "expanded": "b = Equal(keep, none) k = Where(b, fill, zero) d = Shape(s) m = Expand(k, d) t = Add(m, s)",
    "subtracted": "b = Equal(keep, none) f = Cast<to=1>(b) p = Neg(fill) m = Mul(f, p) t = Sub(s, m)",
    "by an unknown way": "f = Cast<to=1>(keep) n = Sub(one, f) g = Sign(n) m = Mul(g, fill) t = Add(s, m)",
    "scaled after": "b = Equal(keep, none) m = Where(b, fill, zero) e = Mul(s, big) u = Add(e, m) t = Div(u, big)",
}


def attention(way, fill=-1e9):
    text = f"g (float[4,8] x, int64[1,8] keep) => (float[4,8] y) {{ s = MatMul(x, w) {WAYS[way]} y = Softmax(t) }}"
    constants = {"w": W, "one": F(1), "zero": F(0), "none": np.array(0), "fill": F(fill), "big": F(16)}
    model = cases.build(text, **{name: value for name, value in constants.items() if f"{name}" in text})
    return model, [{"x": x, "keep": KEEP} for x in cases.rand(4, 8)]


def softmax_errors(path, stats, feeds, operators=OPERATORS, **options):
    cache = path.with_name("cache.json")
    calib.export(stats, "ort", cache, **options)
    quantized = quantizer.quantize(path, cache, op_types_to_quantize=operators)
    return np.abs(np.array(quantizer.run(quantized, feeds)) - quantizer.run(path, feeds))


@pytest.mark.parametrize("name", ["mask_lowest", "mask_minus_inf", "mask_minus_1e4"])
def test_softmax_error_through_onnx_runtime(save, name):
    case = cases.CASES[name]()
    path = save(case.model)
    errors = softmax_errors(path, calib.record(path, case.samples), case.samples, ["MatMul", "Add", "Softmax"])
    assert errors.max() < 0.08
    assert not errors[..., 6:].any()


@pytest.mark.parametrize("fill", [np.finfo(F).min, -np.inf, -1e9, -65504, -1e4])
@pytest.mark.parametrize("minmax_only", [False, True])
def test_no_method_lets_fill_set_a_range(save, fill, minmax_only):
    case = cases.masked(fill)
    stats = calib.record(save(case.model), case.samples, minmax_only=minmax_only)
    real = np.array(case.truth["t"])[..., :6]
    assert stats["t"].min <= fill or fill == -np.inf
    assert stats["t"].range()[1] == pytest.approx(real.max())
    for method in (name for name, each in METHODS.items() if not (minmax_only and each.needs_histogram)):
        ranges = stats.ranges(method)
        assert real.min() - 13 < ranges["t"][0] < real.min() - 7
        assert -60 < ranges["mask"][0] < -np.ptp(real) - 7
        assert ranges["mask"][1] == 0


@pytest.mark.parametrize("way", WAYS)
def test_every_way_of_masking(save, way):
    model, feeds = attention(way)
    path = save(model)
    stats = calib.record(path, feeds)
    assert max(abs(end) for ends in stats.ranges().values() for end in ends) < 1000
    # ONNX Runtime takes the range of an initializer from its values, so the steps that read the fill stay in float.
    errors = softmax_errors(path, stats, feeds, ["MatMul", "Add", "Softmax", "Sub", "Div"])
    assert errors.max() < 0.08
    assert not errors[..., 6:].any()


def test_a_mask_outweighs_masked_scores_that_dwarf_the_others(save):
    case = cases.masked(-1e9)
    weights = W * np.array([1] * 6 + [40] * 2, F)
    case.model.graph.initializer[0].raw_data = weights.tobytes()
    path = save(case.model)
    assert not softmax_errors(path, calib.record(path, case.samples), case.samples)[..., 6:].any()


@pytest.mark.parametrize("way", WAYS)
def test_a_mask_that_calibration_never_used_still_works(save, way):
    model, feeds = attention(way)
    # Real scores near the least of all, which a masked one that was clipped to that would rival.
    feeds = [{**feed, "x": feed["x"] / 10} for feed in feeds]
    path = save(model)
    stats = calib.record(path, [{**feed, "keep": np.ones_like(KEEP)} for feed in feeds])
    assert not softmax_errors(path, stats, feeds, ["MatMul", "Add", "Softmax", "Sub", "Div"])[..., 6:].any()


def test_a_mask_that_was_never_used_survives_its_multiplication(save):
    model, feeds = attention("from ones and zeros")
    path = save(model)
    stats = calib.record(path, [{**feed, "keep": np.ones_like(KEEP)} for feed in feeds])
    assert softmax_errors(path, stats, feeds)[..., 6:].max() < 0.08


def test_the_mask_of_a_fused_attention(save):
    text = "g (float[1,1,4,8] x, float[4,4] mask) => (float[1,1,4,8] y) { y = Attention(x, x, x, mask) }"
    feeds = [{"x": x, "mask": np.triu(np.full((4, 4), -1e9, F), 1)} for x in cases.rand(1, 1, 4, 8)]
    assert calib.record(save(cases.build(text, opset=23, ir=11)), feeds)["mask"].range() == (-256, 0)


def test_a_mask_that_comes_out_of_a_branch(save):
    text = """g (float[4,8] x, float[1,8] mask, bool c) => (float[4,8] y) { s = MatMul(x, w) m = If(c) <
        then_branch = a () => (float[1,8] p) { p = Identity(mask) },
        else_branch = b () => (float[1,8] q) { q = Min(mask, mask) }> t = Add(s, m) y = Softmax(t) }"""
    feeds = [{**feed, "c": np.array(True)} for feed in cases.masked(-1e9).samples]
    ranges = calib.record(save(cases.build(text, w=W)), feeds).ranges()
    assert all(-60 < ranges[name][0] < -20 for name in ("mask", "p", "m"))


CHOSEN = "m = Where(b, fill, zero) "
DETOURS = {
    "summed for a comparison": """c = Mul(causal, fill) f = Cast<to=1>(keep) p = Add(c, f) e = Equal(p, zero)
        m = Where(e, fill, c) t = Add(s, m) y = Softmax(t)""",
    "a logarithm": CHOSEN + "t = Add(s, m) l = LogSoftmax(t) y = Exp(l)",
    "spelt out": CHOSEN
    + "t = Add(s, m) r = ReduceMax<axes=[1]>(t) u = Sub(t, r) e = Exp(u) z = ReduceSum(e, axis) y = Div(e, z)",
    "copied aside": CHOSEN + "t = Add(s, m) y = Softmax(t) o = Transpose(t)",
    "as a bias": CHOSEN + "t = Gemm(x, w, m) y = Softmax(t)",
    "in a sequence": CHOSEN + "q = SequenceConstruct(m, m) k = SequenceAt(q, none) t = Add(s, k) y = Softmax(t)",
    "out of a loop": CHOSEN
    + """k = Loop(two, "", m) <body = l (int64 i, bool c, float[1,8] v) => (bool d, float[1,8] o) {
        d = Identity(c) o = Min(v, m) }> t = Add(s, k) y = Softmax(t)""",
    "scaled above the floor": CHOSEN + "u = Add(s, m) v = Div(u, eight) t = Identity(v) y = Softmax(t)",
}


@pytest.mark.parametrize("way", DETOURS)
@pytest.mark.parametrize("minmax_only", [False, True])
def test_fill_that_takes_a_detour(save, way, minmax_only):
    text = "g (float[4,8] x, int64[1,8] keep) => (float[4,8] y) { s = MatMul(x, w) b = Equal(keep, none) %s }"
    constants = {"zero": F(0), "none": 0, "two": 2, "axis": [1], "eight": F(8), "fill": F(-1e4)}
    path = save(cases.build(text % DETOURS[way], w=W, causal=np.triu(np.ones((4, 8), F), 5), **constants))
    feeds = [{"x": x, "keep": KEEP[:, ::-1].copy()} for x in cases.rand(4, 8)]
    stats = calib.record(path, feeds, minmax_only=minmax_only)
    for method in (name for name, each in METHODS.items() if not (minmax_only and each.needs_histogram)):
        assert min(low for low, _ in stats.ranges(method).values()) > -150, method
    assert softmax_errors(path, stats, feeds, ["MatMul", "Add", "Softmax"]).max() < 0.08


def test_a_mask_that_also_pools_gives_the_pooled_values_no_role(save):
    text = (
        """g (float[4,8] x, int64[1,8] keep) => (float[4,8] z) { s = MatMul(x, w) %s y = Softmax(t) z = Mul(y, f) }"""
    )
    model = cases.build(text % WAYS["from ones and zeros"], w=W, one=F(1), fill=F(-1e9))
    assert not calib.record(save(model), [{"x": W[:4], "keep": KEEP}])["z"].info.mask_role


def test_large_values_that_are_no_mask_keep_their_range(save):
    xs = [np.linspace(-3e4, 10, 512, dtype=F)[None]]
    unbroken = cases.build("g (float[1,512] x) => (float[1,512] y) { t = Add(x, x) y = Softmax(t) }")
    assert calib.record(save(unbroken), cases.feeds(xs))["t"].range() == (-6e4, 20)
    elsewhere = cases.doubler([np.array([[-1e9, 0, 1]], F)])
    assert calib.record(save(elsewhere.model), elsewhere.samples)["t"].range() == (-2e9, 2)

"""What real model files hold."""

import os
import subprocess
import sys
import tracemalloc

import numpy as np
import onnx
import onnxruntime
import pytest
from cases import CASES, W, build, chain, feeds, over_2gb, rand
from onnx import TensorProto, helper, numpy_helper
from oracle import assert_holds, assert_identical

import calib

F = np.float32
XS = rand(4, 8)
PRODUCT = "g (float[4,8] x) => (float[4,8] y) { t = MatMul(x, w) y = Neg(t) }"


def test_keys_follow_the_file_with_then_before_else(save):
    model = build(
        """g (bool c, float[4,8] x) => (float[4,8] y, float[4,8] x) { k = Shape(x) y = If(c) <
        else_branch = b () => (float[4,8] t) { t = local.Twice(x) },
        then_branch = a () => (float[4,8] t) { t = Neg(x) }> }
        <domain: "local", opset_import: ["" : 17]> Twice (p) => (q) { q = Add(p, p) }""",
        domains=', "local" : 1',
    )
    stats = calib.record(save(model), [{"c": np.array(False), "x": x} for x in XS])
    assert stats.ops[0, 1, 0].min is None
    for tensor in (stats.ops[0, 2, 0], stats.ops[0, 3, 0], stats.ops[0, 0, 1]):
        assert_holds([tensor], [x + x for x in XS])
    assert_holds([stats.inputs[0, 3, 0]], XS)
    assert stats.outputs[0, 3, 0] is stats["q"] and stats.outputs[0, 0, 1] is stats.inputs[0, 0, 1] is stats["x"]
    assert stats.dump.totals.executions.tolist() == [4, 0, 4, 4]
    with pytest.raises(calib.CalibError, match=r"ops\[0, 1, 0\], ops\[0, 2, 0\]"):
        stats["t"]
    with pytest.raises(KeyError, match="int64"):
        stats.ops[0, 0, 0]


def test_function_attributes_defaults_and_nesting(save):
    model = build(
        """g (float[4,8] x) => (float[4,8] y) { t = local.Outer<slope=0.5>(x) y = local.Outer(t) }
        <domain: "local", opset_import: ["" : 17, "local" : 1]>
        Outer <slope: float = 0.25> (a, limit) => (b) { m = local.Inner<k: float = @slope>(a) b = Clip(m, "", limit) }
        <domain: "local", opset_import: ["" : 16]> Inner <k> (x) => (y) { y = LeakyRelu<alpha: float = @k>(x) }""",
        domains=', "local" : 1',
    )
    stats = calib.record(save(model), feeds(XS))
    assert_holds([stats.ops[0, 2, 0]], [np.maximum(x, x / 2) for x in XS])
    assert_holds([stats.outputs[0, 0, 0]], [np.maximum(x, x / 8) for x in XS])


def test_functions_that_multiply_are_refused_at_once(save):
    header = '<domain: "f", opset_import: ["" : 17, "f" : 1]>'
    functions = [f"{header} F{i} (a) => (c) {{ b = f.F{i + 1}(a) c = f.F{i + 1}(b) }}" for i in range(40)]
    text = f"g (float[4,8] x) => (float[4,8] y) {{ y = f.F0(x) }} {' '.join(functions)}"
    with pytest.raises(calib.CalibError, match="1,000,000 operations"):
        calib.plan(save(build(f"{text} {header} F40 (a) => (c) {{ c = Neg(a) }}", domains=', "f" : 1')))
    with pytest.raises(calib.CalibError, match="recursive"):
        calib.plan(save(build(f"{text} {header} F40 (a) => (c) {{ c = f.F0(a) }}", domains=', "f" : 1')))


def test_a_loop_whose_shapes_grow_and_that_ends_itself(save):
    model = build(
        """g (float[1] x) => (float[N] y, float[M] sums) { y, sums = Loop("", yes, x) <
        body = b (int64 i, bool c, float[?] v) => (bool more, float[?] longer, float sum) {
            next = Add(v, v) longer = Concat<axis=0>(v, next) sum = ReduceSum<keepdims=0>(longer) more = Less(sum, end)
        }> }""",
        yes=True,
        end=F(20),
    )
    stats = calib.record(save(model), feeds([np.ones(1, F)]))
    assert_holds([stats["sums"]], [[3, 9, 27]])
    assert_holds([stats.inputs[0, 1, 2]], [[1], [1, 2], [1, 2, 2, 4]])


@pytest.mark.parametrize("trips", [0, 3])
def test_control_flow_gives_what_onnx_runtime_gives(save, trips):
    model = build(
        """g (int64 n, float[4,8] x) => (float[] last, float[] stack, float[] total, float[] sums,
                                          seq(float[]) mapped) {
        last, stack = Loop(n, "", x) <body = b (int64 i, bool c, float[4,8] v) => (bool d, float[4,8] o, float[4,8] s) {
            d = Identity(c) k = Cast<to=1>(i) o = Add(v, k) s = Neg(o) }>
        total, sums = Scan(z, last) <num_scan_inputs=1, scan_input_axes=[-1], scan_input_directions=[1],
            scan_output_axes=[1], scan_output_directions=[1],
            body = b (float[4] a, float[4] e) => (float[4] t, float[4] u) { t = Add(a, e) u = Mul(t, e) }>
        rows = SplitToSequence(sums)
        mapped = SequenceMap(rows, x) <body = b (float[1,8] r, float[4,8] all) => (float[4,8] m) {
            m = Sub(all, r) }> }""",
        z=np.zeros(4, F),
    )
    path, feed = save(model), {"n": np.array(trips), "x": XS[0]}
    recorder = calib.Recorder([path])
    results = recorder.session(0).run(None, feed)
    for actual, wanted in zip(results, onnxruntime.InferenceSession(path).run(None, feed), strict=True):
        np.testing.assert_array_equal(actual, wanted, strict=True)
    assert_holds([recorder.stats["m"]], results[-1])
    assert_holds([recorder.stats["mapped"]], results[-1])


def test_a_body_that_cannot_be_entered_is_listed(save):
    model = build(
        """g (float[1,4,8] x) => (float[1,8] y) { y = Scan("", z, x) <num_scan_inputs=1,
        body = b (float[8] v, float[8] e) => (float[8] o) { t = Add(v, e) o = Mul(t, k) }> }""",
        opset=8,
        z=np.zeros((1, 8), F),
        k=F(1),
    )
    stats = calib.record(save(model), feeds(XS))
    assert_holds([stats["y"]], [x.sum(0) for x in XS])
    with pytest.raises(KeyError, match="inside Scan before opset 9"):
        stats["t"]


def unsorted(model):
    model.graph.node.reverse()


def stale(model):
    model.graph.value_info.append(helper.make_tensor_value_info("t", TensorProto.FLOAT, [99, 99]))


def untyped_output(model):
    model.graph.output[0].ClearField("type")


def sparse(model):
    values, indices = numpy_helper.from_array(W.ravel(), "w"), numpy_helper.from_array(np.arange(64))
    model.graph.sparse_initializer.append(helper.make_sparse_tensor(values, indices, [8, 8]))
    del model.graph.initializer[:]


def listed_numbers(model):
    model.graph.initializer[0].CopyFrom(helper.make_tensor("w", TensorProto.FLOAT, [8, 8], W.ravel().tolist()))


def constant_node(model):
    model.graph.node.insert(0, helper.make_node("Constant", [], ["w"], value=model.graph.initializer.pop()))


def unused(model):
    model.graph.node.append(helper.make_node("Abs", ["t"], ["dead"]))


@pytest.mark.parametrize("change", [unsorted, stale, untyped_output, sparse, listed_numbers, constant_node, unused])
def test_other_spellings_of_one_model(save, change):
    model = build(PRODUCT, w=W)
    clean = calib.record(save(model, "clean.onnx"), feeds(XS))
    change(model)
    stats = calib.record(save(model), feeds(XS))
    assert_holds([stats["y"]], [-(x @ W) for x in XS])
    assert stats["y"].info.fingerprint == clean["y"].info.fingerprint
    np.testing.assert_array_equal(stats["x"].channel_max, np.max(XS, (0, 1)))
    if change is unused:
        assert_holds([stats["dead"]], [abs(x @ W) for x in XS])


def test_a_sample_may_override_an_initializer(save):
    model = build("g (float[4,8] x, float[8,8] w) => (float[4,8] y) { k = Neg(w) y = MatMul(x, k) }", w=W)
    stats = calib.record(save(model), [{"x": XS[0]}, {"x": XS[1], "w": W * 9}, {"x": XS[2]}])
    assert_holds([stats["k"]], [-W, -W * 9, -W])
    assert_holds([stats["y"]], [XS[0] @ -W, XS[1] @ (-W * 9), XS[2] @ -W])


def test_classical_operators_and_maps(save):
    model = build(
        """g (float[N,2] x) => (seq(map(int64, float)) z) { s = ai.onnx.ml.Scaler<offset=[1.0], scale=[2.0]>(x)
        z = ai.onnx.ml.ZipMap<classlabels_int64s=[0, 1]>(s) }""",
        domains=', "ai.onnx.ml" : 1',
    )
    xs = rand(3, 2)
    stats = calib.record(save(model), feeds(xs))
    assert_holds([stats["s"]], [(x - 1) * 2 for x in xs])
    assert [(t.name, t.skipped) for t in stats.skipped] == [("z", "it holds a map, not a tensor")]


def test_two_random_operators_differ(save):
    model = build(
        "g (float[4,8] x) => (float[4,8] y) { a = RandomNormalLike(w) b = RandomNormalLike(w) y = Neg(x) }", w=W
    )
    stats = calib.record(save(model), feeds(XS))
    assert stats["a"].info.fingerprint != stats["b"].info.fingerprint
    assert len(set(stats["a"].per_sample[:, 0])) == 4


def test_custom_operators(save):
    from onnxruntime_extensions import get_library_path

    text = "g (float[4,8] x) => (float[4,8] y) { n, p = ai.onnx.contrib.NegPos(x) y = Sub(p, n) }"
    path = save(build(text, domains=', "ai.onnx.contrib" : 1'))
    with pytest.raises(calib.CalibError, match="--custom-ops"):
        calib.record(path, feeds(XS))
    stats = calib.record(path, feeds(XS), custom_ops=[get_library_path()])
    assert_holds([stats.ops[0, 0, 0, 1]], [np.maximum(x, 0) for x in XS])


def test_weights_linked_as_in_a_hub_cache(save, tmp_path):
    case = CASES["external_data"]()
    path = save(case.model, external=True)
    plain = calib.record(path, case.samples)
    for folder in ("blobs", "snapshot"):
        (tmp_path / folder).mkdir()
    for number, name in enumerate(("model.onnx", "model.onnx.data")):
        (tmp_path / name).rename(tmp_path / "blobs" / str(number))
        (tmp_path / "snapshot" / name).symlink_to(f"../blobs/{number}")
    assert_identical(calib.record(tmp_path / "snapshot" / "model.onnx", case.samples), plain)
    assert sorted(os.listdir(tmp_path / "snapshot")) == ["model.onnx", "model.onnx.data"]


def test_large_weights_are_read_where_they_lie(save):
    [w], xs = rand(2048, 2049, n=1), rand(1, 2048)
    model = build("g (float[1,2048] x) => (float[1,2049] y) { t = MatMul(x, w) y = Add(t, odd) }", odd=F(1), w=w)
    path = save(model)
    stats = calib.record(path, feeds(xs))
    assert_holds([stats["y"]], [x @ w + 1 for x in xs], rel=1e-4)
    outside = calib.record(save(model, "outside.onnx", external=True), feeds(xs))
    assert outside["y"].info.fingerprint == stats["y"].info.fingerprint
    recorder = calib.Recorder([path], minmax_only=True)
    path.write_bytes(path.read_bytes()[:-1_000_000])
    with pytest.raises(calib.CalibError, match="changed or removed"):
        recorder.session(0).run(None, {"x": xs[0]})
    with pytest.raises(calib.CalibError, match="cut off"):
        calib.record(path, feeds(xs))


def test_over_2gb(tmp_path):
    assert calib.record(*over_2gb(tmp_path))["y"].count == 2048


def test_recording_reads_no_whole_embedding_table(tmp_path):
    tracemalloc.start()
    try:
        calib.record(*over_2gb(tmp_path), out=tmp_path / "stats.h5")
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < (tmp_path / "big.bin").stat().st_size / 6  # half of one table


def test_a_long_chain(save):
    x = XS[0][:1]
    stats = calib.record(save(chain(1200)), [{"t0": x}])
    for _ in range(1200):
        x = np.sin(x)
    assert_holds([stats.outputs[0, 0, 0]], [x], rel=1e-3)


def test_a_changed_file_is_not_served_from_the_cache(save):
    for k in (1, 2):
        assert_holds([calib.record(save(build(PRODUCT, w=W * k)), feeds(XS))["t"]], [x @ W * k for x in XS])


@pytest.mark.parametrize(
    ("damage", "words"),
    [
        (lambda path: path.write_bytes(path.read_bytes()[:60]), "cut off"),
        (lambda path: path.write_bytes(b""), "not an ONNX model"),
        (lambda path: path.write_text("version https://git-lfs.github.com/spec/v1\n"), "git lfs pull"),
        (lambda path: path.unlink(), "no model at"),
        (lambda path: path.with_suffix(".onnx.data").unlink(), r"model\.onnx\.data is missing"),
        (lambda path: os.truncate(path.with_suffix(".onnx.data"), 100), "has 100 bytes"),
    ],
)
def test_damaged_files(save, damage, words):
    case = CASES["external_data"]()
    path = save(case.model, external=True)
    damage(path)
    with pytest.raises(calib.CalibError, match=words):
        calib.record(path, case.samples)


def test_weights_outside_the_folder_are_refused(save):
    case = CASES["external_data"]()
    path = save(case.model, external=True)
    model = onnx.load(path, load_external_data=False)
    model.graph.initializer[0].external_data[0].value = f"../{path.parent.name}/model.onnx.data"
    path.write_bytes(model.SerializeToString())
    with pytest.raises(calib.CalibError, match="outside its own folder"):
        calib.record(path, case.samples)


@pytest.mark.skipif(sys.platform != "linux", reason="it reads the peak memory from /proc")
def test_sizes_that_follow_from_the_numbers_in_a_sample_stay_within_the_budget(save):
    steps = " ".join(f"t{i + 1} = Neg(t{i})" for i in range(64))
    path = save(build(f"g (float[1] x, int64[1] n) => (float[] t64) {{ t0 = Expand(x, n) {steps} }}"))
    script = """
import sys, calib
def peak(size):
    assert calib.record(sys.argv[1], [{"x": [2.0], "n": [size]}])["t63"].count == size
    return int(open("/proc/self/status").read().partition("VmHWM:")[2].split()[0])
print(-peak(1) + peak(1 << 22))"""
    kilobytes = subprocess.run([sys.executable, "-c", script, path], capture_output=True, check=True).stdout
    assert int(kilobytes) < 24 * (16 << 10), "all 65 tensors of 16 MB were held at once"


@pytest.mark.skipif(sys.platform != "linux", reason="it reads the peak memory from /proc")
@pytest.mark.parametrize("rows", [4000, 12000])
def test_gaps_between_many_tensors_stay_within_the_budget(save, rows):
    """Tensors of 1 or 3 MB that come from malloc leave up to 45 times their size in each thread's heap."""
    steps = " ".join(f"m{i} = MatMul(t{i}, w) t{i + 1} = Tanh(m{i})" for i in range(30))
    texts = {size: f"g (float[{size},64] t0) => (float[] t30) {{ {steps} }}" for size in (1, rows)}
    paths = [save(build(text, w=rand(64, 64)[0] / 8), f"{size}.onnx") for size, text in texts.items()]
    script = """
import sys, calib
def peak(model):
    calib.record(model, random=24, memory="64M", workers=2)
    return int(open("/proc/self/status").read().partition("VmHWM:")[2].split()[0])
print(-peak(sys.argv[1]) + peak(sys.argv[2]))"""
    kilobytes = subprocess.run([sys.executable, "-c", script, *paths], capture_output=True, check=True).stdout
    assert int(kilobytes) < 64 << 10


def test_dequantized_weights_multiply_in_float(save):
    weights = (W * 9).astype(np.int8)
    text = "g (float[4,8] x) => (float[4,8] y) { d = DequantizeLinear(w, scale) y = MatMul(x, d) }"
    stats = calib.record(save(build(text, w=weights, scale=F(0.05))), feeds(XS))
    assert_holds([stats["y"]], [x @ (weights * F(0.05)) for x in XS])


@pytest.mark.parametrize(
    ("domain", "name"), [("", "Relu"), ("com.microsoft", "Gelu"), ("com.microsoft", "Mine"), ("custom", "Relu")]
)
def test_a_function_with_an_operators_name_means_what_it_does_to_onnx_runtime(save, domain, name):
    model = build("g (float[8] x) => (float[8] y) { y = Relu(x) }", domains=', "com.microsoft" : 1, "custom" : 1')
    model.graph.node[0].domain, model.graph.node[0].op_type = domain, name
    body = [onnx.helper.make_node("Neg", ["a"], ["b"])]
    model.functions.append(onnx.helper.make_function(domain, name, ["a"], ["b"], body, model.opset_import[:1]))
    session, samples = onnxruntime.InferenceSession(model.SerializeToString()), feeds(rand(8))
    assert_holds([calib.record(save(model), samples)["y"]], [session.run(None, feed)[0] for feed in samples])

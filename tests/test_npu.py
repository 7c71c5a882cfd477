"""Targets on which every operator runs in integers. The oracles are the file's structure and Qualcomm's simulator."""

import json
from collections import defaultdict
from importlib.util import find_spec

import numpy as np
import onnx
import onnxruntime as ort
import pytest
from npu_cases import ADDED_MASK, NPU_CASES, attention, on_pictures, on_tokens
from onnx import TensorProto, numpy_helper
from quantized import normal, outputs, sqnr, weights

import calib
from calib.exec.run import providers

Q, DQ = "QuantizeLinear", "DequantizeLinear"
MOVING = {"MaxPool", "Pad", "Resize", "Split", "Transpose", "Slice", "Reshape", "Gather", "Flatten"}
PARAMETERS = {"Resize", "Clip", "Pad"}
"""Their float inputs after the first are no operands."""


@pytest.fixture
def quantize(save, tmp_path):
    """Quantize a case from its dump, and give the float file, the quantized one and the account."""

    def run(case, target="qnn", **options):
        model, out = save(case.model), tmp_path / "out.onnx"
        return model, out, calib.quantize(model, calib.record(model, case.samples), out, target=target, **options)

    return run


def operations(path):
    """Check that each operation lies between Q/DQ pairs, on fixed shapes. Give each with the encodings around it."""
    onnx.checker.check_model(onnx.shape_inference.infer_shapes(onnx.load(path), strict_mode=True))
    graph, stored = onnx.shape_inference.infer_shapes(onnx.load(path)).graph, weights(path)
    types = {each.name: each.type.tensor_type for each in (*graph.input, *graph.value_info, *graph.output)}
    assert all(size.dim_value > 0 for each in types.values() for size in each.shape.dim)
    floats = {name for name, each in types.items() if each.elem_type == TensorProto.FLOAT}
    floats |= {name for name, values in stored.items() if values.dtype.kind == "f"}
    producers, readers, found = {name: node for node in graph.node for name in node.output}, defaultdict(list), []
    for node in graph.node:
        for name in node.input:
            readers[name].append(node)
    for node in (node for node in graph.node if node.op_type not in (Q, DQ)):
        operands = [name for name in node.input[: 1 if node.op_type in PARAMETERS else None] if name in floats]
        before = [producers.get(name) for name in operands]
        after = [reader for name in node.output if name in floats for reader in readers[name] or [None]]
        assert all(each and each.op_type == DQ for each in before), node
        assert all(each and each.op_type == Q for each in after), node
        found.append((node, *([(stored[n.input[1]], stored[n.input[2]]) for n in side] for side in (before, after))))
    return found


def check_rules(found):
    for node, before, after in found:
        if node.op_type in MOVING and before:
            assert all(each == before[0] for each in after), node
        if node.op_type in ("Softmax", "Sigmoid"):
            [(scale, zero_point)] = after
            assert (scale, zero_point) == (0.5 ** (8 * zero_point.itemsize), 0)
        if node.op_type in ("Conv", "Gemm", "LayerNormalization") and len(before) == 3:
            assert before[2][1].dtype == np.int32
            np.testing.assert_allclose(before[2][0], before[0][0] * before[1][0], 1e-6)
        if node.op_type == "LayerNormalization":
            assert before[1][1].dtype == np.uint8
        if node.op_type in ("Conv", "Add", "Mul") and after:
            assert before[0][1].dtype == after[0][1].dtype, node


def activation_types(path):
    stored = weights(path)
    return {stored[node.input[2]].dtype.name for node in onnx.load(path).graph.node if node.op_type == Q}


def simulated(path, samples):
    """The first output in Qualcomm's simulator, with nothing left to the CPU."""
    import onnxruntime_qnn as qnn

    providers.choose("qnn")  # Registers the plug-in, unless an earlier test has.
    options = ort.SessionOptions()
    options.add_session_config_entry("session.disable_cpu_ep_fallback", "1")
    chip = {"backend_path": qnn.get_qnn_htp_path(), "soc_model": "60", "htp_arch": "73"}
    devices = [device for device in ort.get_ep_devices() if device.ep_name == qnn.EP_NAME]
    options.add_provider_for_devices(devices, chip | {"offload_graph_io_quantization": "0"})
    session = ort.InferenceSession(path, options, enable_fallback=False)
    return np.array([session.run(None, feed)[0] for feed in samples], float)


def decibels(wanted, actual):
    return 10 * np.log10(wanted.var() / np.square(actual - wanted).mean())


@pytest.mark.parametrize("activations", [None, "uint8", "uint16"])
@pytest.mark.parametrize("name", NPU_CASES)
def test_every_operator_runs_in_integers(quantize, name, activations):
    case = NPU_CASES[name]()
    model, out, result = quantize(case, activations=activations)
    found = operations(out)
    check_rules(found)
    held = {node.op_type for node, _, _ in found}
    assert case.operators <= held
    assert held.isdisjoint({"Shape", "Erf", "IsNaN", "Relu"})
    assert "Every operation runs in integers." in result.notes
    if activations and "PRelu" not in held:
        assert activation_types(out) - {"int16"} == {activations}
    samples = case.samples[:6]
    wanted = outputs(model, samples)
    on_cpu = decibels(wanted, outputs(out, samples))
    assert on_cpu > (20 if activations == "uint8" else 27)
    if find_spec("onnxruntime_qnn"):
        assert "takes all of it" in result.notes[-1]
        assert decibels(wanted, simulated(out, samples)) > on_cpu - 3


@pytest.mark.parametrize("per_tensor", [False, True])
@pytest.mark.parametrize("name", NPU_CASES)
def test_an_8_bit_npu_gets_only_uint8_and_an_old_opset(quantize, name, per_tensor):
    case = NPU_CASES[name]()
    model, out, result = quantize(case, "npu", per_tensor=per_tensor)
    assert "uint8 weights" in str(result)
    found, written = operations(out), onnx.load(out)
    check_rules(found)
    assert [each.version for each in written.opset_import if not each.domain] == [19]
    encodings = [encoding for _, before, after in found for encoding in before + after]
    assert {zero_point.dtype.name for _, zero_point in encodings} <= {"uint8", "int32"}
    assert any(scale.size > 1 for scale, _ in encodings) != per_tensor
    assert decibels(outputs(model, case.samples), outputs(out, case.samples)) > 20


def test_an_operator_that_the_old_opset_lacks_is_named(quantize):
    case = on_tokens("y = RMSNormalization(h, b)", "", 23)
    with pytest.raises(calib.CalibError, match=r"opset 19.*RMSNormalization"):
        quantize(case, "npu")


@pytest.mark.parametrize("activations", [None, "uint8"])
def test_a_mask_works_although_no_sample_was_padded(quantize, activations):
    fill = np.finfo(np.float32).min
    model, out, _ = quantize(attention(ADDED_MASK, "", fill, shortest=12), activations=activations)
    operations(out)
    assert sqnr(model, out, attention(ADDED_MASK, "", fill).samples) > 20


def with_one_wide_channel():
    """One channel of the first layer is a thousand times the others, across a function that no scale passes."""
    weight, following = normal(8, 4, 3, 3, scale=0.2), normal(32, 8, 1, 1)
    weight[0], following[:, 0] = weight[0] * 1000, following[:, 0] / 1000
    body = "s = HardSwish(c)\n d = Conv(s, following)\n r = Relu(d)\n y = Conv<pads=[1,1,1,1]>(r, last)"
    return on_pictures(body, "", w=weight, following=following, last=normal(32, 32, 3, 3))


def test_16_bits_go_where_they_are_needed(quantize):
    case = with_one_wide_channel()
    model, out, _ = quantize(case, activations="uint8")
    assert sqnr(model, out, case.samples) < 10
    model, out, result = quantize(case)
    operations(out)
    assert sqnr(model, out, case.samples) > 20
    assert activation_types(out) == {"uint8", "uint16"}
    narrow = [before[0][1].dtype == np.uint8 for node, before, _ in operations(out) if node.op_type == "Conv"]
    work = np.array([8 * 4 * 9, 32 * 8, 32 * 32 * 9])
    assert 0.9 < result.share_in_8_bits == pytest.approx(work @ narrow / work.sum())


def test_a_goal_is_reached_by_widening_and_never_by_float(save, tmp_path):
    case = NPU_CASES["squeeze_and_excitation"]()
    model, out = save(case.model), tmp_path / "out.onnx"
    plain = calib.quantize(model, case.samples, out, target="qnn", activations="uint8").measured.scorecard.sqnr
    result = calib.quantize(model, case.samples, out, target="qnn", min_sqnr=plain + 4)
    assert result.measured.scorecard.sqnr >= plain + 4
    check_rules(operations(out))
    with pytest.raises(calib.CalibError, match="cannot be reached"):
        calib.quantize(model, case.samples, out, target="qnn", min_sqnr=90)


@pytest.mark.parametrize(("activations", "insisted"), [("uint8", "uint16"), ("uint16", "uint8"), (None, "uint8")])
def test_an_override_insists(quantize, activations, insisted):
    _, out, _ = quantize(with_one_wide_channel(), activations=activations, overrides={"s": insisted})
    [after] = (after for node, _, after in operations(out) if node.op_type == "HardSwish")
    assert after[0][1].dtype == insisted


@pytest.mark.parametrize("function", ["Sigmoid", "Tanh"])
def test_no_conversion_parts_a_layer_from_a_function_that_the_compiler_merges_into_it(quantize, function):
    case = on_pictures(f"y = {function}(c)", "")
    model, out, _ = quantize(case, activations="uint8", overrides={"y": "uint16"})
    assert activation_types(out) == {"uint16"}
    if find_spec("onnxruntime_qnn"):
        assert decibels(outputs(model, case.samples[:2]), simulated(out, case.samples[:2])) > 35


def test_operations_that_stay_in_float_are_named(quantize):
    case = on_pictures("odd = Erf(c)\n y = Conv(odd, last)", "", last=normal(4, 8, 1, 1))
    model, out, result = quantize(case)
    assert "These operations stay in float, since Erf has no integer kernel: Erf odd." in result.notes
    assert "Every operation runs in integers." not in result.notes
    assert sqnr(model, out, case.samples) > 25
    if find_spec("onnxruntime_qnn"):
        assert "will run on the CPU: Erf" in result.notes[-1]


def test_an_excluded_layer_has_float_weights(quantize):
    case = with_one_wide_channel()
    model, out, result = quantize(case, exclude="last")
    assert result.floats == {"as asked": ["y"]}
    assert weights(out)["last"].dtype == np.float32
    assert sqnr(model, out, case.samples) > 25


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"activations": "dynamic"}, "fixed scales"),
        ({"activations": "int8"}, "uint8 or uint16"),
        ({"target": "npu", "activations": "uint16"}, "only uint8"),
        ({"target": "openvino", "activations": "uint16"}, "only uint8"),
        ({"target": "cpu", "integer_io": True}, "--target qnn"),
        ({"shape": {"picture": "1,4,8,8"}}, "inputs are 'x'"),
        ({"shape": {"x": "1,3,8,8"}}, r"the model takes \['N', 4, 8, 8\]"),
        ({"shape": {"x": "1x4x8x8"}}, "positive sizes"),
        ({"aimet_version": "1.0.0"}, "without --save-plan"),
    ],
)
def test_what_cannot_be_had_is_refused(quantize, options, cause):
    with pytest.raises(calib.CalibError, match=cause):
        quantize(on_pictures("y = Relu(c)", ""), **options)


def test_samples_of_several_shapes_need_the_flag_that_the_error_gives(quantize, cli, tmp_path):
    case = NPU_CASES["added_mask"]()
    case.samples[0] = {name: values[:, :7] for name, values in case.samples[0].items()}
    with pytest.raises(calib.CalibError, match="--shape ids=1,12 --shape mask=1,12"):
        quantize(case)
    model = tmp_path / "model.onnx"
    calib.record(model, case.samples, out=tmp_path / "stats.h5")
    # The mask's axes have the same names, and so get the same sizes.
    cli("quantize", model, "stats.h5", "-o", "out.onnx", "--target", "npu", "--shape", "ids=2,9")
    operations(tmp_path / "out.onnx")
    batch = {name: np.concatenate([each[name][:, :9] for each in case.samples[1:3]]) for name in ("ids", "mask")}
    assert sqnr(model, tmp_path / "out.onnx", [batch]) > 20


def test_an_input_that_was_set_is_built_in(save, tmp_path):
    branches = "then_branch = a () => (float[] p) { p = Relu(c) }, else_branch = b () => (float[] n) { n = Neg(c) }"
    case = on_pictures(f"y = If<{branches}>(flag)", "")
    case.model.graph.input.append(onnx.helper.make_tensor_value_info("flag", TensorProto.BOOL, []))
    model, out = save(case.model), tmp_path / "out.onnx"
    result = calib.quantize(model, case.samples, out, target="qnn", set={"flag": False})
    assert [node.op_type for node, _, _ in operations(out)] == ["Conv", "Neg"]
    assert [each.name for each in onnx.load(out).graph.input] == ["x"]
    assert result.measured.scorecard.sqnr > 30


def test_integer_inputs_and_outputs(example_model, example_data, tmp_path):
    out = tmp_path / "out.onnx"
    result = calib.quantize(example_model, example_data, out, target="qnn", integer_io=True, limit=64)
    ports = json.loads({each.key: each.value for each in onnx.load(out).metadata_props}["calib.io"])
    session = ort.InferenceSession(out)
    for port in (*session.get_inputs(), *session.get_outputs()):
        assert port.type == f"tensor({ports[port.name]['type']})"
        assert f"{port.name} is {ports[port.name]['type']}, with scale {ports[port.name]['scale']:.9g}" in repr(result)
    pictures, source, logits = np.load(example_data)["image"][:8, None], ports["image"], ports["logits"]
    levels = (np.rint(pictures / source["scale"]) + source["zero_point"]).astype(source["type"])
    found = (outputs(out, [{"image": each} for each in levels]) - logits["zero_point"]) * logits["scale"]
    assert decibels(outputs(example_model, [{"image": each} for each in pictures]), found) > 28
    for provider in [None, *["qnn"] * bool(find_spec("onnxruntime_qnn"))]:
        assert calib.compare(example_model, out, example_data, limit=4, providers=provider).outputs["logits"].sqnr > 28


@pytest.mark.parametrize("name", ["squeeze_and_excitation", "added_mask"])
def test_the_whole_plan_gives_the_same_accuracy(quantize, tmp_path, name):
    case = NPU_CASES[name]()
    model, out, _ = quantize(case, save_plan=tmp_path / "plan.onnx", activations="uint8")
    plan, encodings = onnx.load(tmp_path / "plan.onnx"), json.loads((tmp_path / "plan.encodings").read_text())
    assert {Q, DQ}.isdisjoint(node.op_type for node in plan.graph.node)
    assert sqnr(model, tmp_path / "plan.onnx", case.samples) > sqnr(model, out, case.samples)
    stored = weights(tmp_path / "plan.onnx")
    for each in encodings["param_encodings"]:
        scales = np.reshape(each["scale"], (-1, 1, 1, 1) if stored[each["name"]].ndim == 4 else -1)
        steps = stored[each["name"]] / scales
        np.testing.assert_allclose(steps, np.rint(steps), atol=1e-3)
    # Apply the activations' encodings as AIMET defines them: real = scale * (integer + offset).
    by_name, rewritten = {each["name"]: each for each in encodings["activation_encodings"]}, []
    for node in plan.graph.node:
        rewritten.append(node)
        for position, tensor in enumerate(node.output):
            if each := by_name.get(tensor):
                node.output[position], parameters = f"{tensor}:exact", [f"{tensor}:scale", f"{tensor}:zero"]
                values = np.float32(each["scale"][0]), np.array(-each["offset"][0], f"uint{each['bw']}")
                plan.graph.initializer.extend(map(numpy_helper.from_array, map(np.array, values), parameters))
                rewritten.append(onnx.helper.make_node(Q, [f"{tensor}:exact", *parameters], [f"{tensor}:integers"]))
                rewritten.append(onnx.helper.make_node(DQ, [f"{tensor}:integers", *parameters], [tensor]))
    graph = onnx.helper.make_graph(rewritten, "g", plan.graph.input, plan.graph.output, plan.graph.initializer)
    plan.graph.CopyFrom(graph)
    onnx.save(plan, tmp_path / "applied.onnx")
    assert abs(sqnr(model, tmp_path / "applied.onnx", case.samples) - sqnr(model, out, case.samples)) < 1.5


RESIDUAL = """r = Relu(c)
m = MaxPool<kernel_shape=[2,2], strides=[2,2]>(r)
a = Conv<pads=[1,1,1,1]>(m, inner)
joined = Add(a, m)
first = Conv(joined, mix)
second = Conv<pads=[1,1,1,1]>(joined, outer)
again = Add(first, second)
y = Conv(again, last)"""


@pytest.mark.parametrize("target", ["tensorrt", "openvino"])
def test_a_residual_input_is_rounded_and_the_other_is_left_to_fuse(quantize, target):
    shapes = {"inner": (8, 8, 3, 3), "outer": (16, 8, 3, 3), "mix": (16, 8, 1, 1), "last": (4, 16, 1, 1)}
    case = on_pictures(RESIDUAL, "", **{name: normal(*shape, scale=0.2) for name, shape in shapes.items()})
    model, out, _ = quantize(case, target, skip="precision")
    nodes = onnx.load(out).graph.node
    made_by = {node.output[0]: node.op_type for node in nodes}
    assert [sorted(map(made_by.get, node.input)) for node in nodes if node.op_type == "Add"] == [["Conv", DQ]] * 2
    assert "Clip" not in made_by.values()
    assert sqnr(model, out, case.samples) > 22


def test_tensorrt_gets_int8_constants_only_through_dequantization(quantize):
    case = NPU_CASES["added_mask"]()
    model, out, _ = quantize(case, "tensorrt", skip="precision")
    signed = {name for name, values in weights(out).items() if values.dtype == np.int8}
    assert any(weights(out)[name].shape == (40, 16) for name in signed)
    assert {node.op_type for node in onnx.load(out).graph.node if signed.intersection(node.input)} == {Q, DQ}
    assert sqnr(model, out, case.samples) > 22

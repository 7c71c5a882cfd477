"""The table of operator facts, against ONNX Runtime."""

import numpy as np
import onnxruntime as ort
import pytest
from onnx import TensorProto, helper

from calib.exec.graph import operators
from calib.exec.graph.nodes import Node

LAYERS = [
    ("Conv", {}, (2, 3, 6, 7), (5, 3, 1, 1), 1),
    ("com.microsoft.FusedConv", {"activation": "Tanh"}, (2, 3, 6, 7), (5, 3, 1, 1), 1),
    ("ConvTranspose", {}, (2, 3, 6, 7), (3, 5, 1, 1), 1),
    *(
        (operator, {"transA": a, "transB": b, **more}, (3, 3), (3, 3), side)
        for operator, more in [
            ("Gemm", {}),
            ("com.microsoft.FusedGemm", {"activation": "Tanh"}),
            ("com.microsoft.FusedMatMul", {}),
        ]
        for a in (0, 1)
        for b in (0, 1)
        for side in (0, 1)
    ),
    *(
        ("MatMul", {}, left, right, side)
        for left in [(3,), (3, 3), (3, 3, 3)]
        for right in [(3,), (3, 3), (3, 3, 3)]
        for side in (0, 1)
    ),
]


@pytest.mark.parametrize(("operator", "attributes", "left", "right", "side"), LAYERS)
def test_layer_axes_are_where_onnx_runtime_multiplies(operator, attributes, left, right, side):
    domain, _, op_type = operator.rpartition(".")
    proto = helper.make_node(op_type, ["a", "b"], ["y"], domain=domain, **attributes)
    a, b, y = (helper.make_tensor_value_info(name, TensorProto.FLOAT, None) for name in "aby")
    opsets = [helper.make_opsetid("", 17), helper.make_opsetid("com.microsoft", 1)]
    model = helper.make_model(helper.make_graph([proto], "g", [a, b], [y]), opset_imports=opsets, ir_version=8)
    session = ort.InferenceSession(model.SerializeToString())
    weight_shape, activation_shape = (right, left) if side else (left, right)
    axes = operators.layer_axes(Node(proto, operator, [], []), side, len(weight_shape), len(activation_shape))

    # A weight that connects input channel 1 to output channel 2, and nothing else.
    weight = np.ones(weight_shape, np.float32)
    np.moveaxis(weight, axes.weight_input, 0)[[0, 2]] = 0
    if axes.weight_output is not None:
        others = np.arange(weight.shape[axes.weight_output]) != 2
        np.moveaxis(weight, axes.weight_output, 0)[others] = 0

    def response(channel):
        activation = np.zeros(activation_shape, np.float32)
        np.moveaxis(activation, axes.activation, 0)[channel] = 1
        return session.run(None, dict(zip("ab" if side else "ba", (activation, weight), strict=True)))[0]

    assert not response(0).any()
    assert response(1).any()
    assert (axes.output is None) == (len(weight_shape) == 1)
    if axes.output is not None:
        assert [i for i, channel in enumerate(np.moveaxis(response(1), axes.output, 0)) if channel.any()] == [2]


def test_every_name_is_an_operator_of_onnx_runtime():
    schemas = ort.capi._pybind_state.get_all_operator_schema()
    known = {operators.name(schema.domain, schema.name) for schema in schemas}
    tables = [table for name, table in vars(operators).items() if name.isupper()]
    assert set().union(*tables) - known == set()

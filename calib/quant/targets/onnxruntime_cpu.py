"""ONNX Runtime's CPU provider, on x86 and on Arm."""

import platform
from dataclasses import replace
from functools import cache
from typing import TypeGuard

import numpy as np
from onnx import numpy_helper, parser

from calib.exec.graph import operators
from calib.exec.graph.nodes import Node
from calib.exec.run.runtime import Runtime
from calib.exec.run.whole import WholeModel
from calib.quant.graph.model import OUTSIDE, ModelGraph
from calib.quant.graph.proto import Shapes
from calib.quant.targets.onnxruntime_attention import ATTENTION, fuse_attention, has_kernel
from calib.quant.targets.rewrites import rounds_within
from calib.quant.targets.target import OperatorRule, Speeds, Target

RULES = {
    # A convolution has an integer kernel only with an integer output. A matrix product has one with a float output.
    **dict.fromkeys(("Conv", "Add"), OperatorRule("own")),
    **dict.fromkeys(("ConvTranspose", "MatMul", "Gemm"), OperatorRule("float")),
    **dict.fromkeys((*operators.RESHAPING, "Transpose", "MaxPool"), OperatorRule("shared")),
    ATTENTION: OperatorRule("float", applies=has_kernel),
}
_PAIRS_CROSS = {"MaxPool", "Reshape", "Transpose", "Squeeze", "Unsqueeze", "Slice"}
"""The operators across which ONNX Runtime copies a Q/DQ pair."""


def _is_dequantized(graph: ModelGraph, name: str) -> bool:
    source = graph.producer(name)
    return source is not None and source.operator == "DequantizeLinear"


def keep_pools_in_float(graph: ModelGraph, shapes: Shapes) -> None:
    """ONNX Runtime would round ahead of a float MaxPool, and pool in integers with a kernel many times slower.

    A Clip that is too wide to change any number stands in its way.
    """
    for node in graph.nodes():
        if node.operator != "MaxPool" or _is_dequantized(graph, node.inputs[0]):
            continue
        if any(reader.operator == "QuantizeLinear" for reader in graph.readers(node.outputs[0])):
            graph.follow(node, "pooled", "Clip", _widest(graph))


def keep_layers_in_float(graph: ModelGraph, shapes: Shapes) -> None:
    """ONNX Runtime would round the float weights of a layer between two roundings, with one scale for all channels.

    The same wide Clip hides the first rounding from it.
    """
    for node in graph.nodes():
        if node.operator not in ("Conv", "ConvTranspose", "Gemm") or not _is_dequantized(graph, node.inputs[0]):
            continue
        reader = graph.only_reader(node.outputs[0])
        reader = graph.only_reader(reader.outputs[0]) if reader and reader.operator in ("Relu", "Clip") else reader
        if reader and reader.operator == "QuantizeLinear" and not _is_dequantized(graph, node.inputs[1]):
            name = node.inputs[0]
            graph.set_input(node, 0, graph.compute("Clip", [name, *_widest(graph)], f"{name}_float", graph.home(node)))


def _widest(graph: ModelGraph) -> list[str]:
    return [graph.add_constant("end", np.array(sign * np.finfo(np.float32).max, np.float32)) for sign in (-1, 1)]


def free_products_from_clips(graph: ModelGraph, shapes: Shapes) -> None:
    """ONNX Runtime runs a product in float if a Relu or a Clip follows it that no rounding makes redundant.

    It then dequantizes the weights on every call. Max and Min do the same work, and leave the product in integers.
    """
    for node in graph.nodes():
        product = graph.producer(node.inputs[0]) if node.operator in ("Relu", "Clip") else None
        if not product or product.operator not in ("Gemm", "MatMul") or not _is_dequantized(graph, product.inputs[1]):
            continue
        low, high = [*node.inputs, "", ""][1:3]
        if node.operator == "Relu":
            low = graph.add_constant("zero", np.zeros((), np.float32))
        reader = graph.only_reader(node.outputs[0])
        if reader and reader.operator == "QuantizeLinear" and rounds_within(graph, reader, node):
            continue
        steps = [(operator, bound) for operator, bound in (("Max", low), ("Min", high)) if bound]
        for operator, bound in steps[1:]:
            graph.follow(node, "floored", operator, [bound])
        for operator, bound in steps[:1]:
            node.operator = operator
            graph.set_inputs(node, [node.inputs[0], bound])


def subtract_biases(graph: ModelGraph, shapes: Shapes) -> None:
    """ONNX Runtime would merge a MatMul and its Add into a Gemm with a float bias, and then run that in float.

    It does so only where it can see the input as a matrix, which an open size among three axes prevents.
    """

    def is_open(name: str) -> bool:
        return not all(isinstance(size, int) for size in shapes.get(name, ()))

    varies = any(map(is_open, graph.main.inputs))
    for node in graph.nodes():
        if node.operator != "MatMul" or not _is_dequantized(graph, node.inputs[1]):
            continue
        product = node.outputs[0]
        adder = graph.only_reader(product)
        if not adder or adder.operator != "Add" or graph.computed(adder) != [product]:
            continue
        if not (varies and len(shapes.get(adder.outputs[0], ())) > 2 and is_open(adder.outputs[0])):
            [bias] = (name for name in adder.inputs if name != product)
            adder.operator = "Sub"
            graph.set_inputs(adder, [product, graph.add_constant(f"{bias}_negated", -graph.constants[bias].load())])


def spell_out_signed_pairs(graph: ModelGraph, shapes: Shapes) -> None:
    """ONNX Runtime copies a Q/DQ pair to the other side of an operator that only moves values.

    From opset 21, on x86, it then fails to load its own copy of an int8 pair. So each copy is written here already.
    """

    def is_signed(node: Node | None, operator: str) -> TypeGuard[Node]:
        zero_point = graph.constants.get(node.inputs[2]) if node and node.operator == operator else None
        return bool(node and zero_point and zero_point.dtype == np.int8 and node.inputs[0] not in graph.constants)

    def add_pair(name: str, like: Node, readers: list[Node]) -> None:
        home = graph.home(like)
        rounded = graph.round_trip(name, like.inputs[1:], name, home)
        graph.reroute(name, rounded, [each for each in readers if each is not OUTSIDE and graph.home(each) is home])

    movers = [node for node in graph.nodes() if node.operator in _PAIRS_CROSS] if graph.opsets[""] >= 21 else []
    for node in movers:
        source, readers = graph.producer(node.inputs[0]), graph.readers(node.outputs[0])
        if is_signed(source, "DequantizeLinear") and not any(each.operator == "QuantizeLinear" for each in readers):
            add_pair(node.outputs[0], source, readers)
    for node in reversed(movers):
        reader = graph.only_reader(node.outputs[0])
        if is_signed(reader, "QuantizeLinear") and not _is_dequantized(graph, node.inputs[0]):
            add_pair(node.inputs[0], reader, [node])


_VNNI = Speeds(
    float_product=0.0083,
    integer_product=0.0021,
    float_depthwise=0.02,
    integer_depthwise=0.023,
    weight_byte=0.011,
    requantization=0.06,
    gathering=0.8,
    convolution=3500,
    conversion=0.12,
    operation=1000,
)
"""Fitted to nine networks and thirty stacks of single layers, on one core of an AMD Zen 5."""
_X86 = Target(
    "x86-vnni",
    "x86 with VNNI",
    RULES,
    folds_casts=True,
    dynamic=True,
    block_sizes=(16, 32, 64, 128, 256),
    speeds=_VNNI,
    workarounds=(
        fuse_attention,
        keep_pools_in_float,
        keep_layers_in_float,
        free_products_from_clips,
        subtract_biases,
        spell_out_signed_pairs,
    ),
)
TARGETS = (
    _X86,
    # Before VNNI, pairs of uint8 x int8 products are summed in 16 bits, which saturate. Four products then take three
    # instructions, where VNNI takes one.
    replace(
        _X86,
        name="x86",
        title="x86 without VNNI",
        weight_limit=64,
        speeds=_VNNI._replace(float_product=0.0166, integer_product=0.0125),
    ),
    # Arm's dot product instructions do four times the work of a float one, as VNNI does.
    replace(_X86, name="arm", title="Arm", activations="int8"),
)


@cache
def this_machine() -> Target:
    """Ask the kernel itself, since its choice of instructions is what matters and CPU flags are not portable."""
    vnni, plain, target = TARGETS
    if not platform.machine().lower().startswith(("arm", "aarch")):
        text = "g (uint8[4,64] x) => (int32[4,16] y) { y = MatMulInteger(x, w) }"
        model = parser.parse_model(f'<ir_version: 8, opset_import: ["": 13]> {text}')
        model.graph.initializer.append(numpy_helper.from_array(np.full((64, 16), 127, np.int8), "w"))
        sums = WholeModel(model, Runtime()).run({"x": np.full((4, 64), 255, np.uint8)})["y"]
        target = vnni if (sums == 64 * 255 * 127).all() else plain
    return replace(target, title=f"this CPU ({target.title})")

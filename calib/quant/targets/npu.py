"""Compilers that take only uint8 and older opsets, such as Rockchip's and Samsung ONE's."""

import math

import numpy as np
from onnx import defs

from calib.core.encoding import Array, Encoding
from calib.core.errors import CalibError
from calib.core.ranges import Range
from calib.exec.graph.nodes import Node
from calib.quant.graph.constant import Constant
from calib.quant.graph.model import ModelGraph, label, set_attributes
from calib.quant.graph.proto import Shapes
from calib.quant.targets import qnn
from calib.quant.targets.rewrites import drop_absorbed_functions
from calib.quant.targets.target import OperatorRule, Target

OPSET, IR_VERSION = 19, 9


def unsign_weights(graph: ModelGraph, shapes: Shapes) -> None:
    """ONE reads every 8-bit tensor as uint8. So weights and their zero points are both moved up by 128."""

    def moved(signed: Constant) -> Constant:
        return Constant(
            signed.shape, np.dtype(np.uint8), lambda: (signed.load().astype(np.int16) + 128).astype(np.uint8)
        )

    read = {name for node in graph.nodes() if node.operator == "DequantizeLinear" for name in node.inputs}
    for name in read.intersection(graph.constants):
        if graph.constants[name].dtype == np.int8:
            graph.constants[name] = moved(graph.constants[name])


def lower_opset(graph: ModelGraph, shapes: Shapes) -> None:
    """Rewrite the operators whose form changed after `OPSET`, and refuse those that it lacks."""
    for node in graph.nodes():
        if node.operator == "Gelu":
            _spell_out_gelu(graph, node)
        elif node.operator == "GridSample":
            modes = {b"linear": "bilinear", b"cubic": "bicubic"}
            set_attributes(node, mode=modes.get(mode := node.attribute("mode", b"linear"), mode))
        elif "." not in node.operator and not _is_same_at_opset(node, graph.opsets[""]):
            raise CalibError(
                f"--target npu writes opset {OPSET}, in which {node.operator} {label(node)!r} cannot be said: export "
                f"{graph.model.path} at that opset"
            )
    graph.opsets[""], graph.ir_version = OPSET, IR_VERSION


def _is_same_at_opset(node: Node, opset: int) -> bool:
    if not defs.has(node.operator, OPSET) or node.operator == "DFT":
        return False
    schema = defs.get_schema(node.operator, OPSET)
    known = all(each.name in schema.attributes for each in node.proto.attribute)
    return known and (node.operator != "GroupNormalization" or opset < 21)


def _spell_out_gelu(graph: ModelGraph, node: Node) -> None:
    """x * (1 + erf(x / sqrt(2))) / 2. If x is rounded, so is each step, to the range that follows from x's."""
    source, home = node.inputs[0], graph.home(node)
    rounding = graph.producer(source)
    low = high = 0.0
    if rounding and rounding.operator == "DequantizeLinear":
        scale, zero_point = (graph.constants[name].load() for name in rounding.inputs[1:])
        low, high = Encoding("uint8", scale, zero_point, (0, 255)).range

    def parameters(ends: Range) -> list[str]:
        encoding = Encoding.of_range(*ends, "uint8")
        return [graph.add_constant(f"{source}_gelu", each) for each in (encoding.scale, encoding.zero_point)]

    def constant(value: float) -> str:
        values: Array = np.array(255, np.uint8) if low < high else np.array(value, np.float32)
        name = graph.add_constant(f"{source}_gelu", values)
        return graph.compute("DequantizeLinear", [name, *parameters((0, value))], name, home) if low < high else name

    def step(operator: str, inputs: list[str], ends: Range) -> str:
        name = graph.compute(operator, inputs, f"{source}_{operator}", home)
        given = parameters(ends) if low < high else []
        for conversion in ("QuantizeLinear", "DequantizeLinear") if given else ():
            name = graph.compute(conversion, [name, *given], f"{name}_{conversion}", home)
        return name

    root = math.sqrt(2)
    erf = step("Erf", [step("Div", [source, constant(root)], (low / root, high / root))], (-1, 1))
    # Gelu never falls under -0.17.
    doubled = step("Mul", [source, step("Add", [erf, constant(1.0)], (0, 2))], (-0.34, 2 * high))
    node.operator = "Mul"
    set_attributes(node, approximate=None)
    graph.set_inputs(node, [doubled, constant(0.5)])


TARGET = Target(
    "npu",
    "an 8-bit NPU",
    {**qnn.RULES, "Erf": OperatorRule("own")},
    types=("uint8",),
    all_integer=True,
    opset=20,  # For a Gelu to be one operation while the plan is made.
    weight_type="uint8",
    workarounds=(drop_absorbed_functions, unsign_weights, lower_opset),
)

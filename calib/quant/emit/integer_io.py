"""Make a model's inputs and outputs the integers that its first and last operations use."""

from typing import Any

from onnx import TypeProto, helper

from calib.core.errors import CalibError
from calib.exec.graph import elements
from calib.exec.graph.nodes import Node
from calib.quant.graph.model import OUTSIDE, ModelGraph
from calib.quant.plan import QuantPlan


def strip(graph: ModelGraph, plan: QuantPlan) -> dict[str, dict[str, Any]]:
    """Remove the QuantizeLinear after each input and the DequantizeLinear before each output, which keep their names.

    Give each one's type, scale and zero point.
    """
    main, found = graph.main, {}
    for side, names, types in (("input", main.inputs, main.input_types), ("output", main.outputs, main.output_types)):
        for position, name in enumerate(names):
            if name not in plan.profiles or not graph.readers(name):
                continue
            if name not in plan.edges or not (_strip_input if side == "input" else _strip_output)(graph, name):
                raise CalibError(f"the {side} {name!r} belongs to an operation that stays in float: drop --integer-io")
            encoding = plan.encoding(name)
            types[position] = _retyped(types[position], helper.np_dtype_to_tensor_dtype(encoding.zero_point.dtype))
            found[name] = {key: encoding.as_json()[key] for key in ("type", "scale", "zero_point")}
    graph.prune()
    return found


def _strip_input(graph: ModelGraph, name: str) -> bool:
    quantizers = graph.readers(name)
    if name in graph.defaults or any(node.operator != "QuantizeLinear" for node in quantizers):
        return False
    for node in quantizers:
        graph.reroute(node.outputs[0], name, graph.readers(node.outputs[0]))
    return True


def _strip_output(graph: ModelGraph, name: str) -> bool:
    last: Node | None = graph.producer(name)
    quantizer = graph.producer(last.inputs[0]) if last and last.operator == "DequantizeLinear" else None
    if not last or not quantizer:
        return False
    readers, integers = [node for node in graph.readers(name) if node is not OUTSIDE], quantizer.outputs[0]
    graph.set_output(last, graph.fresh(f"{name}_real"))
    graph.reroute(name, last.outputs[0], readers)
    graph.set_output(quantizer, name)
    graph.reroute(integers, name, graph.readers(integers))
    return True


def _retyped(kind: TypeProto, element: int) -> TypeProto:
    return helper.make_tensor_type_proto(element, elements.shape(kind))

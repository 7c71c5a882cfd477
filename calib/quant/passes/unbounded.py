"""Give no fixed range to a tensor that is made from counts alone, such as positions. Longer inputs would pass it."""

from onnx import TensorProto

from calib.exec.graph import operators
from calib.quant.plan import Pin, Pins, QuantPlan

_CARRYING = {*operators.MOVED_INPUTS, "Add", "Sub", "Mul", "Div", "Neg", "Cast", "CumSum"}


def run(plan: QuantPlan) -> None:
    """Pin the layers' inputs that are such tensors."""
    graph, main = plan.graph, plan.graph.main
    inputs = zip(main.inputs, main.input_types, strict=True)
    # Narrower integers are pixels or sound, which their type bounds.
    counts = {name for name, kind in inputs if kind.tensor_type.elem_type in (TensorProto.INT32, TensorProto.INT64)}
    for node in graph.nodes():
        moved = node.inputs[operators.MOVED_INPUTS.get(node.operator, slice(None))]
        sources = [name for name in moved if name and name not in graph.constants]
        if node.operator in ("Range", "Shape") or (
            node.operator in _CARRYING and sources and counts.issuperset(sources)
        ):
            counts.update(node.outputs)
    pin = Pin("float", "since the input holds counts, which may grow")
    found = [
        plan.profiles[each.input].observed
        for each in plan.layers
        if each.input in counts and each.input in plan.profiles
    ]
    # Flags of 0 and 1 are no counts.
    plan.pins = Pins({each.source: pin for each in found if each.extremes != (0, 1)}) | plan.pins

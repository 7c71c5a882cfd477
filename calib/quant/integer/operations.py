"""See a graph as an NPU does: operations that each read and write integers, and those that cannot."""

from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
from onnx import TensorProto

from calib.exec.graph import elements
from calib.exec.graph.nodes import Node
from calib.quant.graph.layers import Layer
from calib.quant.graph.model import OUTSIDE
from calib.quant.plan import QuantPlan
from calib.quant.targets.target import OperatorRule


@dataclass(frozen=True, eq=False)
class IntegerOperation:
    """One that runs in integers. All of its tensors have one width, 8 or 16 bits."""

    node: Node
    rule: OperatorRule
    inputs: dict[int, str]
    """The real-valued tensors that it reads, by position."""
    constants: dict[int, str]
    """Likewise, but for a layer's weights and bias."""
    outputs: list[str]
    """The real-valued tensors that it gives, past any activation function that their rounding absorbs."""
    layer: Layer | None

    @property
    def moves(self) -> bool:
        """Whether it only moves a tensor's values, and so takes that tensor's encoding."""
        return self.rule.output == "shared" and bool(self.inputs)


class Rounding(NamedTuple):
    """A tensor with an encoding of its own. Those that are moved from it count as part of it."""

    source: IntegerOperation | None
    """None for an input of the model, or the result of a float operation."""
    readers: list[IntegerOperation]


@dataclass
class IntegerGraph:
    """All in running order."""

    operations: list[IntegerOperation] = field(default_factory=list)
    floats: dict[Node, str] = field(default_factory=dict)
    """Why each of the others runs in float."""
    grids: dict[str, str] = field(default_factory=dict)
    """For each rounded tensor, the one whose encoding it has."""
    roundings: dict[str, Rounding] = field(default_factory=dict)
    """By the names of those."""
    groups: dict[IntegerOperation, list[IntegerOperation]] = field(default_factory=dict)
    """For each operation, all that must have its width, itself among them."""

    def touching(self, name: str) -> list[IntegerOperation]:
        """The operations that must be wide for a rounding to be so."""
        source, readers = self.roundings[name]
        return list(dict.fromkeys(each for near in filter(None, (source, *readers)) for each in self.groups[near]))


def analyze(plan: QuantPlan) -> IntegerGraph:
    """Go by the target's rules. Operations on shapes, indices and booleans need no encodings, and are left out."""
    graph, found = plan.graph, IntegerGraph()
    layers = {layer.node: layer for layer in plan.layers}
    types = zip(graph.main.inputs, graph.main.input_types, strict=True)
    # Each real-valued tensor so far, and whether it is float32, the only type that can be rounded.
    real = {name: elements.element(kind) == TensorProto.FLOAT for name, kind in types if name in plan.profiles}
    absorbed: set[str] = set()
    for node in graph.nodes():
        if absorbed.intersection(node.outputs):
            continue
        real |= {name: True for name in node.inputs if name in plan.profiles and name not in real}
        operation = _operation(plan, node, real, layers.get(node))
        single = node.attribute("to") == TensorProto.FLOAT if node.operator == "Cast" else None
        plain = all(real[name] for name in operation.inputs.values()) if single is None else single
        real |= dict.fromkeys(operation.outputs, plain)
        if not (operation.inputs or operation.outputs) or node.operator in ("Shape", "Size"):
            continue
        if reason := _obstacle(plan, operation, real, found):
            found.floats[node] = reason
            continue
        absorbed.update(operation.outputs)
        _add(found, operation)
    return found


def _operation(plan: QuantPlan, node: Node, real: dict[str, bool], layer: Layer | None) -> IntegerOperation:
    graph, rule = plan.graph, plan.target.rules.get(node.operator, OperatorRule("float"))
    operands = dict(enumerate(node.inputs[:1] if rule.output == "shared" else node.inputs))
    if node.operator == "Pad" and any(node.inputs[2:3]) and np.any(graph.value(node.inputs[2]) != 0):
        rule = OperatorRule("own")  # Its input's range may not hold what it pads with.
    operands = {position: name for position, name in operands.items() if rule.operands.get(position) != "parameter"}
    inputs = {position: name for position, name in operands.items() if name in real}
    own = () if not layer else (layer.side,) if layer.bias is None else (layer.side, 2)
    constants = {
        position: name
        for position, name in operands.items()
        if name in graph.constants and graph.constants[name].dtype.kind == "f" and position not in own
    }
    unrecorded = (
        rule.output in ("own", "shared", "fixed") and node.operator != "Cast" and (inputs or constants or layer)
    )
    outputs = [name for name in node.outputs if name in plan.profiles or (unrecorded and name == node.outputs[0])]
    if outputs and rule.output == "own" and (result := plan.past_activation(outputs[0])) != outputs[0]:
        low, high = graph.bounds(graph.readers(outputs[0])[0])
        # Every range holds zero, so none can do the work of a Clip that leaves zero out.
        outputs = [result] if low <= 0 <= high and not _flaw(plan, result) else outputs
    return IntegerOperation(node, rule, inputs, constants, outputs, layer)


def _obstacle(plan: QuantPlan, operation: IntegerOperation, real: dict[str, bool], found: IntegerGraph) -> str:
    node, rule, layer = operation.node, operation.rule, operation.layer
    if layer and plan.layers[layer].mode == "float":
        return plan.layers[layer].reason
    if rule.output == "float" or (node.operator == "Cast" and operation.inputs):
        return f"since {node.operator} has no integer kernel" + " for real numbers" * (node.operator == "Cast")
    if not all(real[name] for name in (*operation.inputs.values(), *operation.outputs)):
        return "since only float32 can be rounded"
    if any(plan.graph.constants[name].dtype != np.float32 for name in operation.constants.values()):
        return "since only float32 can be rounded"
    if rule.output == "shared" and node.operator == "MaxPool" and any(node.outputs[1:]):
        return "since it also gives indices"
    unrounded = [name for name in operation.inputs.values() if name not in found.grids]
    if operation.moves and unrounded and plan.graph.producer(unrounded[0]) and _flaw(plan, unrounded[0]):
        return found.floats.get(plan.graph.producer(unrounded[0]) or OUTSIDE) or _flaw(plan, unrounded[0])
    new = operation.outputs if rule.output == "own" else []
    pins = (plan.pin(name) for name in operation.outputs)
    asked = next((pin.reason for pin in pins if pin and pin.form == "float"), "")
    return asked or next(filter(None, (_flaw(plan, name) for name in (*unrounded, *new))), "")


def _flaw(plan: QuantPlan, name: str) -> str:
    """Why a tensor cannot get a range of its own."""
    if (pin := plan.pin(name)) and pin.form == "float":
        return pin.reason
    if name not in plan.profiles:
        return "since one of its tensors was not recorded, or never held a value"
    observed = plan.profiles[name].observed
    if (pin and pin.range) or observed.masked or any(each.info.mask_role for each in observed.tensors):
        return ""
    return observed.flaw and f"since one of its tensors holds {observed.flaw}"


def _add(found: IntegerGraph, operation: IntegerOperation) -> None:
    found.operations.append(operation)
    found.groups[operation] = [operation]
    for name in dict.fromkeys(operation.inputs.values()):
        if name not in found.grids:
            found.grids[name], found.roundings[name] = name, Rounding(None, [])
        if not operation.moves:
            found.roundings[found.grids[name]].readers.append(operation)
        if operation.rule.fused and (source := found.roundings[found.grids[name]].source) and source.layer:
            found.groups[source].append(operation)
            found.groups[operation] = found.groups[source]
    for name in operation.outputs:
        if operation.moves:
            found.grids[name] = found.grids[operation.inputs[0]]
        else:
            found.grids[name], found.roundings[name] = name, Rounding(operation, [])

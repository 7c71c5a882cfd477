"""The steps of preparation, in order, and their result."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from calib.core.dump import Tensor
from calib.core.encoding import Array
from calib.exec.graph.nodes import Index
from calib.exec.run.state import State
from calib.quant.graph import proto
from calib.quant.graph.constant import Constant
from calib.quant.graph.model import ModelGraph
from calib.quant.graph.observed import Observed, observe
from calib.quant.graph.proto import Shapes
from calib.quant.prepare import einsum, fixed_shapes, float16, fold, fuse, patterns, unfuse, upgrade
from calib.quant.prepare.fixed_shapes import Sizes

_QUANTIZED = {"QuantizeLinear", "DequantizeLinear", "DynamicQuantizeLinear", "MatMulInteger", "ConvInteger"}
_QUANTIZED |= {"com.microsoft.QuantizeLinear", "com.microsoft.DequantizeLinear", "com.microsoft.MatMulNBits"}


@dataclass(frozen=True)
class Prepared:
    """A model that is ready to quantize, tied to its dump. Every plan starts from this, and none changes it."""

    graph: ModelGraph
    shapes: Shapes
    observed: dict[str, Observed]
    notes: list[str]
    """A sentence for each change that the model's users must know of."""
    decided: dict[str, Array]
    """The fixed inputs by which an If was folded away, and their values."""
    before_upgrade: ModelGraph | None
    """The graph at the file's own opset, if operators had to be rewritten to raise that."""


def prepare(
    index: Index,
    recorded: Mapping[str, list[Tensor]],
    state: State,
    opset: int = 0,
    widen: bool = True,
    *,
    sizes: Sizes | None = None,
    all_integer: bool = False,
) -> Prepared:
    """Fold, fuse, and raise the opset to at least `opset`. `recorded` has the dump's tensors by the file's names.

    `widen` makes a float16 model compute in float32. The inputs get the shapes in `sizes`. With `all_integer`,
    spelled-out functions become single operations too.
    """
    fixed = {name: value for name, value in state.fixed.items() if name not in state.carry.values()}
    # A recording notes the shapes of the inputs that its samples gave.
    given = next((tensors[0].dump.shapes for tensors in recorded.values()), {})
    supplied = (given.keys() - fixed.keys()) | set(state.carry.values())
    graph, notes = ModelGraph.of(index), []
    for name in filter(fixed.__contains__, graph.main.inputs) if all_integer else ():
        # An NPU could not run the guard that refuses other values.
        graph.constants[name] = Constant.of(np.asarray(fixed[name]))
        notes.append(f"The value of {name} that was set is built in, and the model no longer takes that input.")
    _settle_inputs(graph, fixed, supplied)
    fixed_shapes.declare(graph, sizes or {})
    if widen and any(constant.dtype == np.float16 for constant in graph.constants.values()):
        float16.widen(graph)
        notes.append("What was float16 and is not quantized is now float32; inputs and outputs keep their types.")
    unfuse.unfuse(graph)
    open_inputs = {name: value for name, value in fixed.items() if name in graph.main.inputs}
    decided = {name: fixed[name] for name in sorted(fold.fold(graph, open_inputs))}
    for name, value in decided.items():
        notes.append(f"Only the branch for {name}={value.tolist()} remains: the model refuses any other value.")
    einsum.to_matmuls(graph)
    shapes, before = proto.shapes(graph), None
    if graph.opsets.get("", opset) < opset:
        original = graph.copy()[0]
        if upgrade.upgrade(graph, opset, shapes):
            before, shapes = original, proto.shapes(graph)
    if sizes:
        shapes = fixed_shapes.fold_shapes(graph)
    fuse.fuse(graph, shapes)
    if all_integer:
        patterns.fuse(graph, shapes)
        fuse.fuse(graph, shapes)
        patterns.drop_nan_checks(graph, observe(graph, shapes, index, recorded))
    return Prepared(graph, shapes, observe(graph, shapes, index, recorded), notes, decided, before)


def is_quantized(index: Index) -> bool:
    """Whether calib or another tool has rounded the model already."""
    ours = index.model.proto.producer_name == "calib"
    return ours or any(node.operator in _QUANTIZED for node in index.main.walk())


def _settle_inputs(graph: ModelGraph, fixed: Mapping[str, Any], supplied: Collection[str]) -> None:
    """An input that has an initializer becomes a constant, unless samples supply it."""
    main = graph.main
    for name in filter(graph.constants.__contains__, main.inputs):
        if name in fixed:
            graph.constants[name] = Constant.of(np.asarray(fixed[name]))
        if name in supplied:
            graph.defaults[name] = graph.constants.pop(name)
    kept = [pair for pair in zip(main.inputs, main.input_types, strict=True) if pair[0] not in graph.constants]
    main.inputs, main.input_types = [name for name, _ in kept], [type_ for _, type_ in kept]

"""Control flow, run here and not in ONNX Runtime, so that a body is tapped like any other graph."""

from collections.abc import Callable
from typing import Any

import numpy as np
from onnx import TypeProto

from calib.core.errors import CalibError
from calib.exec.graph import elements
from calib.exec.graph.inference import Types
from calib.exec.graph.nodes import Node

RunBody = Callable[[str, list[Any]], list[Any]]
"""Runs the body held by an attribute on some inputs."""


def _if(node: Node, types: Types, inputs: list[Any], run: RunBody) -> list[Any]:
    return run("then_branch" if _single(node, inputs[0]) else "else_branch", [])


def _loop(node: Node, types: Types, inputs: list[Any], run: RunBody) -> list[Any]:
    trips, going, *state = inputs
    limit = np.inf if trips is None else _single(node, trips)
    going = True if going is None else bool(_single(node, going))
    counter_shape, going_shape = (_ones(type_) for type_ in node.bodies["body"].input_types[:2])
    scans: list[list[Any]] = []
    while going and len(scans) < limit:
        counters = [np.full(counter_shape, len(scans), np.int64), np.full(going_shape, True)]
        condition, *results = run("body", [*counters, *state])
        going, state = bool(_single(node, condition)), results[: len(state)]
        scans.append(results[len(state) :])
    count = len(node.outputs) - len(state)
    return [*state, *(_stack(node, types, i - count, [scan[i] for scan in scans], 0) for i in range(count))]


def _scan(node: Node, types: Types, inputs: list[Any], run: RunBody) -> list[Any]:
    carried = len(inputs) - node.attribute("num_scan_inputs")
    state, count = inputs[:carried], len(node.outputs) - carried

    def settings(side: str, length: int) -> list[tuple[int, int]]:
        axes, backwards = (node.attribute(f"scan_{side}_{name}", [0] * length) for name in ("axes", "directions"))
        return [(axis, -1 if backward else 1) for axis, backward in zip(axes, backwards, strict=True)]

    reading = zip(inputs[carried:], settings("input", len(inputs) - carried), strict=True)
    sequences = [np.moveaxis(array, axis, 0)[::step] for array, (axis, step) in reading]
    scans = []
    for position in range(_length(node, sequences)):
        results = run("body", [*state, *(np.asarray(array[position, ...], order="C") for array in sequences)])
        state = results[:carried]
        scans.append(results[carried:])
    writing = enumerate(settings("output", count))
    return [
        *state,
        *(_stack(node, types, i - count, [s[i] for s in scans[::step]], axis) for i, (axis, step) in writing),
    ]


def _sequence_map(node: Node, types: Types, inputs: list[Any], run: RunBody) -> list[Any]:
    length = _length(node, [value for value in inputs if isinstance(value, list)])
    results = [run("body", [v[i] if isinstance(v, list) else v for v in inputs]) for i in range(length)]
    return [[result[output] for result in results] for output in range(len(node.outputs))]


TABLE: dict[str, Callable[[Node, Types, list[Any], RunBody], list[Any]]] = {
    "If": _if,
    "Loop": _loop,
    "Scan": _scan,
    "SequenceMap": _sequence_map,
}


def _ones(type_: TypeProto) -> tuple[int, ...]:
    return (1,) if elements.shape(type_) else ()


def _single(node: Node, array: Any) -> Any:
    if array.size != 1:
        raise CalibError(f"the {_name(node)} needs one value to decide by, and got shape {array.shape}")
    return array.item()


def _length(node: Node, sequences: list[Any]) -> int:
    lengths = {len(sequence) for sequence in sequences}
    if len(lengths) != 1:
        raise CalibError(f"the inputs of the {_name(node)} differ in length: {sorted(lengths)}")
    return lengths.pop()


def _stack(node: Node, types: Types, output: int, arrays: list[Any], axis: int) -> Any:
    if len({array.shape for array in arrays}) > 1:
        raise CalibError(f"a scan output of the {_name(node)} changes shape between iterations")
    if arrays:
        return np.stack(arrays, axis)
    # As in ONNX Runtime: an empty array, with the sizes that are known of each iteration's.
    body = node.bodies["body"]
    inferred = types[body.outputs[output]]
    shape = [
        size if isinstance(size, int) else 0
        for size in elements.shape(body.output_types[output]) or elements.shape(inferred) or ()
    ]
    return np.moveaxis(np.zeros([0, *shape], elements.host_dtype(elements.element(inferred))), 0, axis if shape else 0)


def _name(node: Node) -> str:
    return f"{node.operator} that gives {node.outputs[0]!r}"

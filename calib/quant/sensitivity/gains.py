"""Go backwards through a graph, and find for each channel of each tensor how much its noise harms the outputs."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace

import numpy as np
from onnx import TensorProto

from calib.core.histogram import Floats
from calib.core.ranges import Range
from calib.exec.graph import operators
from calib.exec.graph.nodes import Graph, Node
from calib.exec.run.threads import blas_threads
from calib.quant.graph import layers
from calib.quant.graph.layers import Layer
from calib.quant.graph.model import OUTSIDE
from calib.quant.graph.observed import Observed
from calib.quant.prepare.prepared import Prepared
from calib.quant.sensitivity import curves, rules
from calib.quant.sensitivity.flow import COHERENT, WHITE, Flow, through
from calib.quant.sensitivity.harm import TAIL, Profile, weight_harm

_DECIDING = {
    "ArgMax",
    "ArgMin",
    "TopK",
    "NonMaxSuppression",
    "Hardmax",
    "Multinomial",
    "Floor",
    "Ceil",
    "Round",
    "Sign",
}
_DECIDING |= {"Less", "LessOrEqual", "Greater", "GreaterOrEqual"}
"""These have no slope to go by, and yet a small error can change their answer. So their inputs count as outputs."""
EXPOSED_DEPTH = 3
"""A value that passes more convolutions than this on its way to an output is mixed with many others."""
_AVERAGED = 16
"""A mean over so many positions hides any single one."""
_INHERITED = 3.0
"""An activation function's slope is taken over so many tails past the recorded extreme."""
_FLAT = 0.1
"""An activation function counts as flat where clipping its input harms less than this share of what rounding does."""
_MOST_FLAT_HARM = 1e-4
"""And less than this in any case, since smoothing or 16 bits may yet make the rounding harmless."""


@dataclass(frozen=True)
class Gains:
    """How much each rounding would harm."""

    profiles: dict[str, Profile]
    """For each tensor that was recorded."""
    weights: dict[tuple[Node, int], float]
    """The harm of rounding a layer's weights to 8 bits, by its operation and the weights' position."""


@blas_threads(1)
def of_outputs(prepared: Prepared, outputs: Collection[str], tables: bool = True) -> Gains:
    """`outputs` names those that count, as the user's file does: all but caches and carried state.

    Without `tables`, embedding tables are not read, and count as harmless. No activation's gain depends on them.
    """
    graph, shapes, observed = prepared.graph, prepared.shapes, prepared.observed
    named = zip(graph.model.proto.graph.output, graph.main.outputs, strict=True)
    judged = [value for info, value in named if info.name in outputs]
    flow = Flow(graph, shapes, observed)
    for name in judged:
        _seed(flow, name, len(judged) ** -0.5, set())
    with np.errstate(over="ignore", invalid="ignore"):
        _backwards(flow, graph.main)
        exposed, limits = _exposed(flow, judged), _flat_ends(flow)
        profiles = {
            name: Profile(tensor, flow.total(name), name in exposed, limits.get(name, (-np.inf, np.inf)))
            for name, tensor in observed.items()
        }
        for name, curve in flow.curves.items():
            if flow.aligned(name, curve.root) and flow.width(name) > 1:
                profiles[name] = replace(profiles[name], inherited=_inherited_tails(curve, observed[curve.root]))
        weights = {
            (each.node, each.side): _weight_harm(flow, each, profiles) if tables or each.kind != "table" else 0.0
            for each in layers.find(graph)
        }
    return Gains(profiles, weights)


def _inherited_tails(curve: curves.Curve, root: Observed) -> Floats:
    """A channel that barely passed a Relu's threshold will pass it by far, and only its input shows how far."""
    points, values, channels = root.distribution[0], np.nan_to_num(curve.values[0]), root.channels
    moves = []
    for ends in (channels.low, channels.high):
        beyond = ends + _INHERITED * TAIL * (ends - channels.mean)
        moves.append((np.interp(beyond, points, values) - np.interp(ends, points, values)) / _INHERITED)
    return np.array([-np.min(moves, axis=0), np.max(moves, axis=0)])


def _weight_harm(flow: Flow, layer: Layer, profiles: Mapping[str, Profile]) -> float:
    gain = rules.output_gain(flow, layer, flow.total(layer.output))
    known = flow.weight_peaks.get((layer.node, layer.side))
    return weight_harm(layer, gain, profiles.get(layer.input), profiles.get(layer.output), known)


def _seed(flow: Flow, name: str, weight: float, seen: set[str]) -> float:
    """Make a tensor count as an output, and give the gain that this adds to it.

    Where it joins several parts, such as boxes and scores, each counts by itself, so that a large one hides no other.
    """
    source, tensor = flow.graph.producer(name), flow.observed.get(name)
    if name in seen or (source and source.operator in ("Shape", "Size")):
        return 0.0
    seen.add(name)
    joins = source and source.operator in operators.RESHAPING | operators.PERMUTING | {"Concat", "Cast", "Identity"}
    if source and not source.bodies and (joins or not tensor):
        parts = flow.graph.computed(source)[operators.MOVED_INPUTS.get(source.operator, slice(None))]
        gain = sum(_seed(flow, part, weight / len(parts), seen) for part in parts)
        flow.add(name, np.full((2, 1), gain), keep=True)
        return gain
    if source and source.operator == "Softmax":
        # A Softmax that is sure of every recorded sample hides its input's error, which other samples will show.
        _seed(flow, source.inputs[0], weight / 4, seen)
    if not tensor:
        flow.add(name, np.full((2, 1), weight))
        return weight
    # The differences between channels are signal only where a row lies across them, as with logits.
    variance = tensor.variance if tensor.channels.axis in (None, -1) else tensor.channels.variance.mean()
    gain = weight / variance if variance > 1e-12 * tensor.power else weight / (tensor.power or np.inf)
    flow.add(name, np.full((2, 1), gain))
    return float(gain)


def _backwards(flow: Flow, graph: Graph) -> None:
    for node in reversed(graph.nodes):
        casts_to_integers = node.operator == "Cast" and node.outputs[0] not in flow.observed
        if node.operator in _DECIDING or casts_to_integers:
            for name in filter(flow.observed.__contains__, node.inputs):
                _seed(flow, name, 0.25, set())
                if node.attribute("to") in (TensorProto.INT32, TensorProto.INT64):
                    flow.add(name, np.ones((2, 1)))  # An index that is off by one is wrong, however large it is.
        if node.bodies:
            _control_flow(flow, node)
        elif node.outputs and node.outputs[0] in flow.curves:
            _activation(flow, node)
        else:
            for output in filter(flow.passed.__contains__, node.outputs):
                rules.RULES.get(node.operator, rules.unknown)(flow, node, output, flow.passed[output])


def _control_flow(flow: Flow, node: Node) -> None:
    """A body is gone through once. Where a loop's state grows, the noise of its first iterations grows with it."""
    starts = node.inputs[2:] if node.operator == "Loop" else node.inputs[: -node.attribute("num_scan_inputs", 0)]
    states = [pair for pair in zip(starts, node.outputs, strict=False) if all(name in flow.observed for name in pair)]
    growth = max([1.0, *(flow.observed[last].power / (flow.observed[first].power or np.inf) for first, last in states)])
    for body in node.bodies.values():
        results = body.outputs[node.operator == "Loop" :]
        for inner, outer in zip(results, node.outputs, strict=False):
            if outer in flow.passed:
                flow.add(inner, flow.passed[outer] * growth, outer)
            elif inner in flow.observed:  # It is a state that only later iterations read.
                _seed(flow, inner, 0.25, set())
        _backwards(flow, body)
        for inner, outer in zip(body.inputs, node.inputs, strict=False):
            if inner in flow.passed:
                flow.add(outer, flow.passed[inner], inner)


def _activation(flow: Flow, node: Node) -> None:
    """The gain goes straight to the function's input, by the slope of the whole. Its inner steps get theirs too."""
    output = node.outputs[0]
    curve = flow.curves[output]
    root = flow.observed[curve.root]

    def hand_back(name: str, gain: Floats, slopes: Floats, keep: bool) -> None:
        mean, power = flow.channel_means(root)(np.array([slopes, np.square(slopes)]))
        if not flow.aligned(curve.root, output):
            mean, power = mean.mean(), power.mean()
        flow.add(name, through(gain, mean, power), output, keep=keep)

    if output in flow.passed:
        slopes = curves.slope(curve.values, curves.nudged(root.distribution[0]))
        hand_back(curve.root, flow.passed[output], slopes, keep=False)
    steady = [each[0] if np.ndim(each) else each for each in curves.operands(flow.graph, node, flow.curves, root)]
    for name in filter(flow.curves.__contains__, dict.fromkeys(node.inputs)):
        moved = curves.nudged(flow.curves[name].values[0])
        varied = [moved if each == name else value for each, value in zip(node.inputs, steady, strict=True)]
        hand_back(name, flow.total(output), curves.slope(curves.apply(node, varied), moved), keep=True)


def _exposed(flow: Flow, judged: Collection[str]) -> set[str]:
    """The tensors of which a single position can decide an output, as in a detector: no later mean hides it."""
    depths = dict.fromkeys((*judged, *(name for body in flow.graph.graphs()[1:] for name in body.outputs)), 0)
    for node in reversed(flow.graph.nodes()):
        known = [depths[name] for name in node.outputs if name in depths]
        pools = node.operator in operators.AVERAGE_POOLS or node.operator == "ReduceMean"
        averages = (
            pools and flow.ratio(node.inputs[0], node.outputs[0]) >= _AVERAGED and flow.width(node.outputs[0]) > 1
        )
        if known and not averages and node.operator not in ("Shape", "Size"):
            depth = min(known) + (node.operator in operators.CONVOLUTIONS)
            depths |= {name: min(depths.get(name, depth), depth) for name in node.inputs}
    return {name for name, depth in depths.items() if depth <= EXPOSED_DEPTH}


def _flat_ends(flow: Flow) -> dict[str, Range]:
    """For each tensor that only an activation function reads, the values beyond which that is flat.

    HardSwish gives zero for anything under -3, so levels spent down there would be wasted.
    """
    graph, results = flow.graph, dict[str, list[str]]()
    for name, curve in flow.curves.items():
        if any(reader is OUTSIDE or reader.outputs[0] not in flow.curves for reader in graph.readers(name)):
            results.setdefault(curve.root, []).append(name)
    limits = {}
    for root, names in results.items():
        if any(reader is OUTSIDE or reader.outputs[0] not in flow.curves for reader in graph.readers(root)):
            continue
        points, shares = flow.observed[root].distribution
        allowed = _FLAT * flow.total(root)[WHITE].sum() * np.square((points[-1] - points[0]) / 255) / 12
        allowed = min(allowed, _MOST_FLAT_HARM)
        ends = []
        for order in (slice(None), slice(None, None, -1)):
            harm = np.zeros(len(points))
            for name in names:
                values, gain = flow.curves[name].values[0][order], flow.total(name).sum(1)
                error = np.maximum.accumulate(values) - np.minimum.accumulate(values)
                harm += np.square(error) * np.maximum(gain[WHITE], gain[COHERENT] * np.cumsum(shares[order]))
            flat = int(np.count_nonzero(harm <= allowed))
            # A few bins at the very end are always close together, and show nothing about values beyond them.
            wide = flat and abs(points[order][flat - 1] - points[order][0]) > 0.02 * (points[-1] - points[0])
            ends.append(float(points[order][flat - 1]) if wide else None)
        low, high = -np.inf if ends[0] is None else ends[0], np.inf if ends[1] is None else ends[1]
        if low < high:
            limits[root] = low, high
    return limits

"""How each kind of operator hands a gain back to its inputs: the diagonal recursion of Optimal Brain Damage."""

from collections.abc import Callable

import numpy as np

from calib.core.histogram import Floats
from calib.exec.graph import operators
from calib.exec.graph.nodes import Node
from calib.quant.graph import layers
from calib.quant.graph.constant import channel_vector, peaks
from calib.quant.graph.layers import Layer
from calib.quant.graph.observed import Observed
from calib.quant.sensitivity import curves
from calib.quant.sensitivity.flow import COHERENT, WHITE, Flow, Gain, spread, through

Rule = Callable[[Flow, Node, str, Gain], None]
"""Takes an operation, one of its outputs, and the gain that this passes on."""

_REDUCTIONS = {"ReduceMean", "ReduceSum", "ReduceL1", "ReduceL2", "ReduceSumSquare"}
_BESIDE_SOFTMAX = {*operators.MOVED_INPUTS, "Add", "Sub", "Mul", "Div", "Cast", "Dropout", "Max", "Tanh"}
_SMALL_SHARE = 0.05
_NEAR = 16
_LOUD = 10.0
"""A channel that is huge in a few rows is divided by far more there than the others are. So its gain through a
normalization is at most this many times its own ratio of variances."""
_TINY = 1e-30
LIKENESS = 0.5
"""How far noise that has passed some layers behaves as the signal does, from 0 to 1.

The recursion takes channels and positions to be independent. In a trained convolutional network they are not: a layer
amplifies the patterns that earlier ones wrote. The recorded variances show by how much it does so for the signal. In a
transformer they do not, since a few huge tokens rule them, which the next normalization scales back.
"""


def unknown(flow: Flow, node: Node, output: str, gain: Gain) -> None:
    """With nothing better to go by, noise is taken to stay the same share of the signal."""
    for name in flow.graph.computed(node):
        before, after = flow.channels(name), flow.channels(output)
        if before and after and not flow.observed[name].masked:
            flow.add(name, spread(gain, 1) * after.variance.mean() / (before.variance.mean() or np.inf))
        elif before and not after:
            flow.add(name, spread(gain, 1))


def _moved(flow: Flow, node: Node, output: str, gain: Gain) -> None:
    moved = node.inputs[operators.MOVED_INPUTS.get(node.operator, slice(1))]
    after = flow.channels(output)
    offset = 0
    for name in moved:
        before = flow.channels(name)
        share = min(flow.ratio(name, output), 1.0) if node.operator == "Concat" else 1.0
        if not before or not after:
            flow.add(name, spread(gain, 1) * share)
        elif len(before) == len(after) and (before.axis == after.axis or np.allclose(before.mean, after.mean)):
            flow.add(name, gain * share)
        elif node.operator == "Concat" and _same(before.mean, after.mean[offset : offset + len(before)]):
            flow.add(name, gain[:, offset : offset + len(before)])
            offset += len(before)
        elif (start := _found(after.mean, before.mean)) is not None:
            flow.add(name, np.pad(gain, [(0, 0), (start, len(before) - len(after) - start)]))
        else:
            flow.add(name, spread(gain, 1) * share)


def _same(a: Floats, b: Floats) -> bool:
    return len(a) == len(b) > 1 and bool(np.allclose(a, b, rtol=1e-4, atol=0))


def _found(part: Floats, whole: Floats) -> int | None:
    """Where the channels that a Split or a Slice took begin, going by their means."""
    starts = np.flatnonzero(np.isclose(whole, part[0], rtol=1e-4, atol=0))[:4].tolist()
    return next((start for start in starts if _same(part, whole[start : start + len(part)])), None)


def _summed(flow: Flow, node: Node, output: str, gain: Gain) -> None:
    for name in node.inputs:
        flow.add(name, _broadcast(flow, name, output, gain), output)


def _broadcast(flow: Flow, name: str, output: str, gain: Gain) -> Gain:
    """One value for each channel, as from a squeeze-and-excitation block, errs alike at every position."""
    lone = flow.aligned(name, output) and flow.width(name) > 1 and flow.ratio(output, name) > 2
    return gain[[COHERENT, COHERENT]] if lone else gain


def _moments(flow: Flow, name: str, output: str, exponent: int = 1) -> tuple[Floats | float, Floats | float]:
    """The mean and the mean square of a factor, or of its reciprocal, by the channels of `output` where possible."""
    graph, after = flow.graph, flow.channels(output)
    with np.errstate(all="ignore"):
        if name in graph.constants:
            vector = (
                after
                and after.axis
                and after.axis < 0
                and channel_vector(graph.constants[name], len(after), after.axis)
            )
            by_channel = isinstance(vector, np.ndarray)
            values = np.asarray(vector if by_channel else graph.constants[name].load(), np.float64) ** exponent
            return (values, np.square(values)) if by_channel else (values.mean(), np.square(values).mean())
        if name not in flow.observed:
            return 1.0, 1.0
        tensor = flow.observed[name]
        if exponent == 1:
            mean, power = tensor.channels.mean, tensor.channels.power
        else:
            inverse = np.nan_to_num(1 / tensor.distribution[0], posinf=0, neginf=0).clip(-1e30, 1e30)
            mean, power = flow.channel_means(tensor)(np.array([inverse, np.square(inverse)]))
    return (mean, power) if flow.aligned(name, output) else (mean.mean(), power.mean())


def _product(flow: Flow, node: Node, output: str, gain: Gain) -> None:
    """For y = a * b or a / b. A factor's error is multiplied by the other, or equally by y over itself."""
    if output not in flow.observed:
        return _summed(flow, node, output, gain)
    result = flow.observed[output].channels
    for position, name in enumerate(node.inputs):
        if name not in flow.observed:
            continue
        if node.operator == "Div" and position == 1:
            own = through(gain, 0.0, result.power * _moments(flow, name, output, -1)[1])
        else:
            own = through(gain, *_moments(flow, node.inputs[1 - position], output, -1 if node.operator == "Div" else 1))
        own = _broadcast(flow, name, output, own)
        if flow.aligned(name, output) and flow.ratio(name, node.inputs[1 - position]) == flow.width(name) > 1:
            # The other factor has one value for each row, as in a normalization that is spelled out.
            own = np.minimum(own, gain * _LOUD * result.power / (flow.observed[name].channels.power + _TINY))
        # The estimate takes the two factors as independent. In a spelled-out Softmax they are anything but, and it
        # is y and the factor's relative error that are. So whichever estimate is smaller goes on.
        share = 1.0
        if curve := flow.curves.get(name):
            points, shares = flow.observed[curve.root].distribution
            squares = np.square(curves.slope(curve.values, curves.nudged(points)))
            with np.errstate(all="ignore"):
                relative = np.nan_to_num(squares / np.square(curve.values[0]), nan=0.0) @ shares
                share = min(
                    1.0, (gain[WHITE] @ result.power) * relative / (own[WHITE].sum() * (squares @ shares) + _TINY)
                )
        flow.add(name, own * share, output)
        flow.add(name, own * (1 - share), output, keep=True)


def _averaged(flow: Flow, node: Node, output: str, gain: Gain) -> None:
    source = node.inputs[0]
    count = max(np.prod(node.attribute("kernel_shape", flow.ratio(source, output))), 1)
    if node.operator in ("ReduceL1", "ReduceL2", "ReduceSumSquare"):
        known = source in flow.observed and output in flow.observed
        gain = gain * (flow.observed[output].power / (flow.observed[source].power or np.inf) if known else 1)
    elif node.operator == "ReduceSum":
        gain = gain * count**2
    whole_channels = flow.width(source) == flow.width(output) > 1 or flow.width(source) == 1
    white = 1 / count
    if node.operator != "ReduceSum" and flow.width(source) == flow.width(output) > 1:
        before, after = flow.observed[source].channels, flow.observed[output].channels
        white *= np.clip(count * after.variance.sum() / (before.variance.sum() + _TINY), 1, count) ** LIKENESS
    gain = np.array([gain[WHITE] * white, gain[COHERENT] / (1 if whole_channels else count)])
    if node.operator not in _REDUCTIONS or not _normalizes(flow, node):
        flow.add(source, gain)


def _normalizes(flow: Flow, node: Node) -> bool:
    """Whether a reduction's result scales the tensor that it came from. That only ever takes error away."""

    def root(name: str) -> str:
        return flow.curves[name].root if name in flow.curves else name

    source, reached = root(node.inputs[0]), [node.outputs[0]]
    for name in reached:
        for reader in flow.graph.readers(name):
            if reader.operator in ("Div", "Mul") and source in map(root, reader.inputs):
                return True
            if reader.outputs[0] in flow.curves or reader.operator in operators.RESHAPING | {"Expand"}:
                reached.append(reader.outputs[0])
    return False


def _normalized(flow: Flow, node: Node, output: str, gain: Gain) -> None:
    sources = flow.graph.computed(node)[: operators.SCALE_INPUT[node.operator]]
    if output != node.outputs[0]:  # The sum that a Skip normalization passes on.
        return _summed(flow, node, output, gain)
    if not all(name in flow.observed for name in (*sources, output)):
        return unknown(flow, node, output, gain)
    after = flow.observed[output].channels
    aligned = all(flow.aligned(name, output) for name in sources)
    variance = sum(
        flow.observed[name].channels.variance if aligned else flow.observed[name].variance for name in sources
    )
    factor = after.variance / (variance + node.attribute("epsilon", 1e-12))
    if node.operator in operators.LAYER_NORMS | operators.RMS_NORMS:
        # All channels share one divisor, which the median ratio of variances finds even where a few are huge.
        scale = _moments(flow, node.inputs[operators.SCALE_INPUT[node.operator]], output)[1]
        factor = np.minimum(scale * np.median(factor / (scale + _TINY)), _LOUD * factor)
    for name in sources:
        flow.add(name, gain * factor, output)


def _to_unit_length(flow: Flow, node: Node, output: str, gain: Gain) -> None:
    """Noise is divided by its row's length. Short rows count most, and only small values show that there are any."""
    if node.inputs[0] not in flow.observed or output not in flow.observed:
        return unknown(flow, node, output, gain)

    def typical_small(name: str) -> float:
        points, shares = flow.observed[name].distribution
        order = np.argsort(np.abs(points))
        sizes, below = np.abs(points)[order], np.cumsum((shares * (points != 0))[order])
        return float(sizes[np.searchsorted(below, _SMALL_SHARE * below[-1])]) + _TINY

    flow.add(node.inputs[0], spread(gain, 1) * (typical_small(output) / typical_small(node.inputs[0])) ** 2)


def _sampled(flow: Flow, node: Node, output: str, gain: Gain) -> None:
    """GridSample's positions run from -1 to 1. At worst, one pixel further on holds an unrelated value."""
    flow.add(node.inputs[0], gain, output)
    if node.inputs[0] in flow.observed:
        image, shape = flow.observed[node.inputs[0]], flow.shapes.get(node.inputs[0], ())[2:]
        pixels = max(
            [size for size in shape if isinstance(size, int)], default=np.sqrt(image.size / len(image.channels))
        )
        flow.add(node.inputs[1], spread(gain, 1) * image.variance * pixels**2)


def _softmax(flow: Flow, node: Node, output: str, gain: Gain) -> None:
    probabilities, shares = flow.observed[output].distribution if output in flow.observed else (np.array([0.5]),) * 2
    flow.add(node.inputs[0], through(spread(gain, 1), 0.0, (np.square(probabilities) * (1 - probabilities)) @ shares))


def _multiplied(flow: Flow, node: Node, output: str, gain: Gain) -> None:
    found = layers.of(flow.graph, node)
    for name in node.inputs[2:] if node.operator in operators.GEMMS | operators.CONVOLUTIONS else ():
        flow.add(name, gain, output)
    if found and found[0].kind == "product" and found[0].output_axis is not None:
        return _weighted(flow, found[0], gain)
    if node.operator in operators.MATMULS and all(name in flow.observed for name in (*node.inputs, output)):
        return _attended(flow, node, output, gain)
    unknown(flow, node, output, gain)


def _attended(flow: Flow, node: Node, output: str, gain: Gain) -> None:
    """A product of two computed matrices. Each factor's error is multiplied by a whole row of the other."""
    left, right = (flow.observed[name] for name in node.inputs)
    length: float | str | None = flow.shapes.get(node.inputs[0], (None,))[-1]
    right_power = right.power
    # Where shapes are open, a Softmax tells the length of its rows: each sums to one.
    weights, scores = _softmax_near(flow, node.inputs[0], forwards=False), _softmax_near(flow, output, forwards=True)
    if weights:
        length = 1 / (weights.channels.mean.mean() or 1)
    elif scores:
        length = flow.ratio(node.inputs[0], output) / (scores.channels.mean.mean() or 1)
        # What all keys have in common moves a whole row of scores, which the Softmax ignores.
        right_power *= _varying_share(flow, node.inputs[1])
    if not isinstance(length, int | float):
        return unknown(flow, node, output, gain)
    gain = spread(gain, 1)
    white = gain[WHITE] * length * left.power
    gains = through(gain, 0.0, length * right_power), np.array([white, gain[COHERENT] if weights else white])
    # Attention often rests on one token whose value is nearly zero. Its result then varies less than the factors would
    # have it, and passes on less of the noise that comes with the signal.
    share = min(flow.observed[output].variance / (length * left.power * right.variance + _TINY), 1) if weights else 1
    share **= LIKENESS
    for name, own in zip(node.inputs, gains, strict=True):
        flow.add(name, own * share)
        flow.add(name, own * (1 - share), keep=True)


def _softmax_near(flow: Flow, name: str, forwards: bool) -> Observed | None:
    """The result of a Softmax that a tensor leads to, or comes from, past masks, scaling and reshaping."""
    for _ in range(_NEAR):
        node = next(iter(flow.graph.readers(name)), None) if forwards else flow.graph.producer(name)
        if not node or node.operator == "Softmax":
            return flow.observed.get(node.outputs[0]) if node else None
        if node.operator not in _BESIDE_SOFTMAX or not (sources := [n for n in node.inputs if n in flow.observed]):
            break
        name = node.outputs[0] if forwards else sources[-1 if node.operator == "Where" else 0]
    return None


def _varying_share(flow: Flow, name: str) -> float:
    """The share of a tensor's power that is not its channels' means. Those were lost if it was split into heads."""
    for _ in range(_NEAR):
        if (channels := flow.channels(name)) and len(channels) > 1:
            return float(channels.variance.sum() / (channels.power.sum() or 1))
        node = flow.graph.producer(name)
        if not node or node.operator not in _BESIDE_SOFTMAX:
            break
        name = node.inputs[0]
    return 1.0


def output_gain(flow: Flow, layer: Layer, gain: Gain) -> Gain:
    """A layer's gain by its own output channels."""
    known = layer.output in flow.observed and flow.observed[layer.output].along(layer.output_axis, layer.outputs)
    return gain if known else spread(gain, layer.outputs)


def _weighted(flow: Flow, layer: Layer, gain: Gain) -> None:
    weight = layer.weight.load().astype(np.float32, copy=False)
    flow.weight_peaks[layer.node, layer.side] = peaks(weight, layer.summed_axes).astype(np.float64)
    alpha = layer.node.attribute("alpha", 1.0)
    if not layer.regular:
        energy = np.square(weight).mean(dtype=np.float64) * layer.inputs / layer.axes.groups * layer.taps
        return flow.add(layer.input, spread(gain, 1) * energy * layer.overlap * alpha**2)
    after = gain
    kernel, gain = layer.kernel(weight), output_gain(flow, layer, gain) * alpha**2
    largest = gain.max() or 1.0
    grouped = (gain / largest).astype(np.float32).reshape(2, len(kernel), 1, -1)
    if layer.taps == 1:
        before = grouped @ np.square(kernel[..., 0], out=kernel[..., 0] if layer.weight.private else None)
    else:
        energy = np.einsum("goit,goit->goi", kernel, kernel) * layer.overlap
        white = grouped[WHITE] @ energy
        coherent = grouped[COHERENT] @ np.square(kernel @ np.full(layer.taps, layer.overlap, np.float32))
        before = np.array([white, np.maximum(coherent, white)])
    gain = before.reshape(2, -1).astype(np.float64) * largest
    known = layer.input in flow.observed and flow.observed[layer.input].along(layer.input_axis, layer.inputs)
    if known and layer.convolves and layer.output in flow.observed:
        independent = gain[WHITE] @ known.variance
        recorded = after[WHITE] @ flow.observed[layer.output].channels.variance
        gain *= np.clip(recorded / independent if independent else 1.0, 1, 100) ** LIKENESS
    flow.add(layer.input, gain if known else spread(gain, 1))


def _channel_function(flow: Flow, node: Node, output: str, gain: Gain) -> None:
    """A function that differs by channel, such as PRelu. Its slope is told from the variances before and after."""
    for name in filter(flow.observed.__contains__, node.inputs):
        if flow.aligned(name, output):
            before, after = flow.observed[name].channels, flow.observed[output].channels
            flow.add(name, gain * np.minimum(after.variance / (before.variance + _TINY), 1.0), output)
        else:
            flow.add(name, gain, output)


RULES: dict[str, Rule] = {
    **dict.fromkeys((*operators.MOVED_INPUTS, *operators.MAX_POOLS, "Pad", "Resize", "Upsample"), _moved),
    **dict.fromkeys(("ReduceMax", "ReduceMin", "LogSoftmax", "Dropout", "Trilu", "Cast", "CastLike"), _moved),
    **dict.fromkeys(("Add", "Sub", "Sum", "Mean", "Min", "Max", "ScatterND", "ScatterElements"), _summed),
    **dict.fromkeys(("Mul", "Div"), _product),
    **dict.fromkeys((*operators.AVERAGE_POOLS, *_REDUCTIONS), _averaged),
    **dict.fromkeys(operators.SCALE_INPUT, _normalized),
    **dict.fromkeys(operators.WEIGHTED, _multiplied),
    **dict.fromkeys(("PRelu", "com.microsoft.BiasGelu", "com.microsoft.FastGelu"), _channel_function),
    **dict.fromkeys(("Shape", "Size"), lambda flow, node, output, gain: None),
    "Softmax": _softmax,
    "LpNormalization": _to_unit_length,
    "GridSample": _sampled,
}
"""Activation functions are not here: see `curves`. Any other operator gets `unknown`."""

"""Give every tensor and every operand its width and its encoding."""

from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from calib.core.catalog import MASK_FLOOR
from calib.core.encoding import Array, Encoding
from calib.core.ranges import Range, choose
from calib.exec.graph.nodes import Node
from calib.quant.graph.constant import Constant
from calib.quant.integer import placement
from calib.quant.integer.operations import IntegerGraph, IntegerOperation
from calib.quant.passes import ranges
from calib.quant.plan import QuantPlan, RoundedWeights
from calib.quant.sensitivity.harm import Profile
from calib.quant.weights import nearest


def run(plan: QuantPlan) -> None:
    """Place and encode. It can be run again after tensors were pinned."""
    found = placement.run(plan)
    wide = wide_operations(plan, found)
    plan.encodings, plan.harms, plan.conversions, plan.constants = {}, {}, {}, {}
    for name, (source, readers) in found.roundings.items():
        dtype = _dtype(plan, source in wide if source else is_pinned(plan, name) or not wide.isdisjoint(readers))
        plan.encodings[name], plan.harms[name] = encode(plan, name, dtype, source)
    converted: dict[tuple[str, str], Encoding] = {}
    for operation in found.operations:
        node, layer, dtype = operation.node, operation.layer, _dtype(plan, operation in wide)
        for position, name in () if operation.moves else operation.inputs.items():
            signed = operation in wide and operation.rule.operands.get(position) == "signed"
            wanted = "int16" if signed else dtype
            if plan.encoding(name).dtype != wanted:
                if (name, wanted) not in converted:
                    converted[name, wanted] = _converted(plan, name, wanted)
                plan.conversions[node, position] = converted[name, wanted]
        for position in operation.constants:
            form = operation.rule.operands.get(position, dtype)
            plan.constants.setdefault(node, {})[position] = dtype if form == "signed" else form
        if layer and layer.kind == "table":
            rows = _lazily(layer.weight, plan.encodings[layer.output])
            plan.update(layer, mode="weight-only", reason=placement.LOOKED_UP, weights=rows, weight_harm=0.0)


def is_pinned(plan: QuantPlan, name: str) -> bool:
    """Whether a tensor must have 16 bits wherever it is read or written."""
    return name in plan.pins.wide or plan.form(name) == plan.target.wide


def is_held(plan: QuantPlan, operation: IntegerOperation) -> bool:
    """Whether an operation must stay at 8 bits: it has no wider kernel, or the user said so of one of its tensors."""
    pins = (plan.pin(name) for name in (*operation.inputs.values(), *operation.outputs))
    asked = any(pin and pin.asked and not pin.range and pin.form == plan.target.activations for pin in pins)
    return asked or not operation.rule.wide


def wide_operations(plan: QuantPlan, found: IntegerGraph) -> set[IntegerOperation]:
    """Those that run in 16 bits, since they read or write a tensor that is pinned to that."""
    wide = {each for name in found.roundings if is_pinned(plan, name) for each in found.touching(name)}
    return {each for each in wide if not any(is_held(plan, other) for other in found.groups[each])}


def encode(plan: QuantPlan, name: str, dtype: str, source: IntegerOperation | None = None) -> tuple[Encoding, float]:
    """A tensor's encoding and its harm, as `source` writes it. That of a table is the table's."""
    profile, pin, node = plan.profiles.get(name), plan.pin(name), source and source.node
    if source and source.rule.output == "fixed" and not (pin and pin.range):
        low, high = source.rule.span
        # The last level lies a step under the top, which makes the scale a power of two.
        ends = low, high - (high - low) / 2 ** np.iinfo(dtype).bits
    elif source and source.rule.output == "shared":
        ends = _extremes(plan.graph.constants[source.node.inputs[0]].load(), _depth(plan, name))
    elif not (pin and pin.range) and (masked := _mask_range(plan, name)):
        ends = masked
    elif profile and _is_indicator(profile) and not (pin and pin.range):
        return Encoding.of_range(0.0, 1.0, dtype), 0.0
    else:
        encoding, harm = ranges.encode(plan, name, dtype)
        if not node or name in node.outputs:
            return encoding, harm
        low, high = plan.graph.bounds(plan.graph.readers(node.outputs[0])[0])
        return Encoding.of_range(max(encoding.range[0], low), min(encoding.range[1], high), dtype), harm
    encoding = Encoding.of_range(*ends, dtype)
    # A mask's fill is as good when it is rounded.
    counts = profile and (profile.observed.extremes != (0, 0))
    return encoding, float(profile.rounding_harm(float(encoding.scale))) if profile and counts else 0.0


def of_constants(plan: QuantPlan, node: Node, values: Mapping[int, Array]) -> dict[int, RoundedWeights]:
    """An operation's constant operands as integers, by position."""
    forms, result = plan.constants[node], node.outputs[0]
    result = result if result in plan.edges else plan.past_activation(result)
    if plan.target.rules[node.operator].output == "shared" and 0 in values:
        return {0: _lazily(Constant.of(values[0]), plan.encoding(result))}
    depth, chosen = _depth(plan, result), dict[int, Encoding]()
    for position, form in forms.items():
        if form != "bias":
            chosen[position] = Encoding.of_range(*_extremes(values[position], depth), form)
        elif 1 not in chosen or 0 in chosen:
            chosen[position] = Encoding.of_range(*_extremes(values[position], depth), plan.encoding(result).dtype)
        else:
            # The bias has the product of the two scales. Where it would not fit, the second is made coarser.
            step = plan.operand_encoding(node, 0).scale
            growth = max(1.0, np.abs(values[position]).max() / (step * chosen[1].scale * nearest.MOST_BIAS))
            chosen[1] = replace(chosen[1], scale=np.array(chosen[1].scale * growth, np.float32))
            chosen[position] = Encoding.of_scale(step * chosen[1].scale, "int32", 2**31 - 1)
    return {position: _lazily(Constant.of(values[position]), each) for position, each in chosen.items()}


def _dtype(plan: QuantPlan, wide: bool) -> str:
    return plan.target.wide if wide else plan.target.activations


def _lazily(values: Constant, encoding: Encoding) -> RoundedWeights:
    def load() -> Array:
        return encoding.quantize(np.nan_to_num(values.load()).clip(*encoding.range))

    return RoundedWeights(encoding, Constant(values.shape, np.dtype(encoding.dtype), load))


def _extremes(values: Array, depth: float) -> Range:
    """A mask's fill, such as -inf, counts as only `depth` from zero, which is enough to outweigh the scores."""
    values = np.nan_to_num(values)
    values = np.where(np.abs(values) >= -MASK_FLOOR, values.clip(-depth, depth), values)
    return float(values.min(initial=0)), float(values.max(initial=0))


def _depth(plan: QuantPlan, name: str) -> float:
    ends = _mask_range(plan, name)
    return ends[1] - ends[0] if ends else np.inf


def _mask_range(plan: QuantPlan, name: str) -> Range | None:
    """For a tensor on a mask's way to a Softmax, a range that holds its real values and reaches deep enough."""
    observed = plan.profiles[name].observed if name in plan.profiles else None
    if not observed or observed.is_mapped or not any(each.info.mask_role for each in observed.tensors):
        return None
    lows, highs = zip(*(choose(each) for each in observed.tensors), strict=True)
    # The scores before the mask joins them have the role too, and are ordinary tensors.
    ordinary = not observed.masked and (min(lows), max(highs)) == observed.extremes
    return None if ordinary else (min(lows), max(highs))


def _is_indicator(profile: Profile) -> bool:
    """Whether a tensor holds only zeros and ones, as a padding mask does. Those are exact in the range (0, 1)."""
    observed = profile.observed
    if observed.is_mapped or observed.extremes not in ((0, 1), (1, 1)):
        return False
    return any(each.info.mask_role for each in observed.tensors) or len(observed.distribution[0]) <= 2


def _converted(plan: QuantPlan, name: str, dtype: str) -> Encoding:
    """The encoding in which some operations read a tensor that was written in another."""
    grid, written = plan.edges[name].grid, plan.encoding(name)
    if np.iinfo(dtype).bits >= written.bits:
        # Over the same range, each 8-bit level is a 16-bit one too.
        return Encoding.of_range(*written.range, dtype, symmetric=dtype.startswith("int"))
    known = next((each for each in (name, grid) if each in plan.profiles), None)
    if known is None:
        return Encoding.of_range(*written.range, dtype)
    encoding, harm = encode(plan, known, dtype)
    plan.harms[grid] = max(plan.harms[grid], harm)
    return encoding

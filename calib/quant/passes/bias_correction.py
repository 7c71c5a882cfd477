"""Make up in a layer's bias for what rounding its weights does to the mean of its output."""

from calib.core.encoding import Array
from calib.core.histogram import Floats
from calib.quant.graph.layers import Layer
from calib.quant.passes import dynamic_scaling
from calib.quant.plan import QuantPlan, RoundedWeights


def shift(plan: QuantPlan, layer: Layer, weight: Array, rounded: RoundedWeights) -> Floats | None:
    """(W - rounded W) times the input's mean. None if that is unknown, or if it would need an operation of its own."""
    profile = plan.profiles.get(layer.input)
    if not profile or not layer.has_free_bias or "bias_correction" in plan.config.skip:
        return None
    channels = profile.observed.along(layer.input_axis, layer.inputs)
    # The mean comes mostly from the loud samples, and a correction for it would drown the quiet ones.
    if not channels or dynamic_scaling.is_often_quiet(profile.observed):
        return None
    return layer.response(weight - rounded.encoding.dequantize(rounded.integers.load()), channels.mean)

"""Have the running model find a tensor's scale, where one range cannot serve both loud and quiet samples."""

import numpy as np

from calib.quant.graph.layers import Layer
from calib.quant.graph.observed import Observed
from calib.quant.plan import Pin, Pins, QuantPlan

QUIET = 0.1
"""A tensor is scaled at run time if a quarter of its samples peak below this share of the loudest, as in audio."""


def run(plan: QuantPlan) -> None:
    """Pin the inputs that need it."""
    if plan.config.activations == "float" or not plan.target.dynamic:
        return
    names = [layer.input for layer in plan.with_mode("integer") if applies(layer) and layer.input in plan.profiles]
    tensors = [plan.profiles[name].observed for name in names if not plan.pin(name)]
    pin = Pin("dynamic", "since samples differ widely in loudness")
    plan.pins |= Pins({tensor.source: pin for tensor in tensors if is_often_quiet(tensor)})


def applies(layer: Layer) -> bool:
    """Whether the scale can be multiplied back after a layer, before its bias."""
    return layer.takes_bias and not layer.node.attribute("transA")


def is_often_quiet(tensor: Observed) -> bool:
    """See `QUIET`. Samples of nothing but zeros do not count."""
    peaks = np.abs(tensor.tensors[0].per_sample).max(axis=1)
    peaks = peaks[peaks > 0]
    return bool(len(peaks) and np.quantile(peaks, 0.25) < QUIET * peaks.max())

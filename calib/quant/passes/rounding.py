"""Round the weights from the dump alone, and correct the biases while each layer's weights are loaded."""

from calib.quant.graph import layers
from calib.quant.passes import bias_correction
from calib.quant.plan import QuantPlan
from calib.quant.weights import nearest


def run(plan: QuantPlan) -> None:
    """For every layer that is not in float."""
    for sharing in layers.by_weight(plan.with_mode("integer", "weight-only")):
        weight = sharing[0].weight.load()
        rounded = nearest.rounded(plan, sharing, weight)
        for layer in sharing:
            plan.update(layer, weights=rounded, bias_shift=bias_correction.shift(plan, layer, weight, rounded))

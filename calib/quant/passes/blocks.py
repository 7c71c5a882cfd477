"""For 4-bit weights: choose the layers that are rounded in blocks, and their bits."""

import numpy as np

from calib.core.encoding import ACTIVATION_TYPES
from calib.core.errors import CalibError
from calib.quant.graph import layers
from calib.quant.graph.layers import Layer
from calib.quant.passes import language
from calib.quant.plan import QuantPlan

_LEAST_INPUTS = 16
"""With fewer, a block's scale and padding would take more room than 8-bit weights do."""


def run(plan: QuantPlan) -> None:
    """Matrix products get 4 bits, and a language model's head and tables 8. Other layers are left to later passes."""
    if not plan.config.block_size:
        return
    heads = language.heads(plan)
    for sharing in layers.by_weight(plan.with_mode("integer")):
        for layer in sharing:
            if layer.kind == "table" or all(_fits(plan, each) for each in sharing):
                bits = 8 if layer.kind == "table" or any(each in heads for each in sharing) else 4
                pin = plan.pin(layer.input)
                plan.update(layer, mode="weight-only", reason=pin.reason if pin else "as asked", block_bits=bits)
            elif layer.weight.dtype != np.float32:
                plan.update(layer, mode="float", reason="since only matrix products can be quantized beside float16")
    fitting = any(decided.block_bits and layer.kind == "product" for layer, decided in plan.layers.items())
    if not fitting and not plan.pins.weights:
        raise CalibError(
            f"nothing in {plan.graph.model.path} can have 4-bit weights, which are for MatMul and Gemm with at least "
            f"{_LEAST_INPUTS} inputs: drop --weights int4"
        )


def _fits(plan: QuantPlan, layer: Layer) -> bool:
    """An override that gives a layer's input an integer type asks for 8-bit weights."""
    node, pin = layer.node, plan.pin(layer.input)
    plain = not node.attribute("transA") and node.attribute("alpha", 1) == node.attribute("beta", 1) == 1
    overridden = pin is not None and pin.asked and pin.form in ACTIVATION_TYPES
    product = node.operator in ("MatMul", "Gemm") and layer.takes_bias
    return product and plain and layer.inputs >= _LEAST_INPUTS and not overridden

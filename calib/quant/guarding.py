"""Make a model fail, and not give wrong answers, for a value of an input whose branch was folded away."""

from collections.abc import Mapping

import numpy as np
from onnx import TensorProto

from calib.quant.network import Array, Network, operation


def guard(network: Network, decided: Mapping[str, Array]) -> None:
    """Add a look-up that is out of bounds for any other value. Nothing reads it, so it must come after any pruning."""
    for name, value in decided.items():
        same, differs, index, result = (network.fresh(f"{name}_{step}") for step in ("same", "differs", "index", "ok"))
        wanted, table = network.add_weight(f"{name}_wanted", value), network.add_weight("only", np.zeros(1, np.int64))
        network.main.nodes[:0] = [
            operation("Equal", [name, wanted], same),
            operation("Not", [same], differs),
            operation("Cast", [differs], index, to=TensorProto.INT64),
            operation("Gather", [table, index], result, f"this model was quantized for {name}={value.tolist()} alone"),
        ]

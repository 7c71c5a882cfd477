"""Work out, at the end of a recording, how much each tensor matters, so that a dump can say so without its model."""

from collections.abc import Sequence

import numpy as np

from calib.comparison.scorecard import Judge
from calib.core.dump import Dump, Tensor
from calib.core.sensitivity import Sensitivity
from calib.exec.graph.nodes import Index
from calib.exec.run.state import State
from calib.quant import pipeline
from calib.quant.config import configure
from calib.quant.plan import Pins
from calib.quant.prepare.prepared import is_quantized, prepare
from calib.quant.sensitivity import gains


def assess(dump: Dump, indexes: Sequence[Index], state: State) -> Sensitivity:
    """Each model of a pipeline is judged by its own outputs."""
    tensors = dump.tensors()
    gain, rounded = np.full(len(tensors), np.nan), np.zeros(len(tensors), bool)
    config = configure("x86-vnni", "uint8")
    for model, index in enumerate(indexes):
        if is_quantized(index):
            continue
        recorded: dict[str, list[Tensor]] = {}
        for tensor in tensors:
            if tensor.key.model == model:
                recorded.setdefault(tensor.name, []).append(tensor)
        prepared = prepare(index, recorded, state)
        found = gains.of_outputs(prepared, Judge(index, state.carry).needed, tables=False)
        edges = pipeline.draft(prepared, found, config, Pins(), until="placement").edges
        for name, profile in found.profiles.items():
            low, high = profile.observed.extremes
            step = config.grid().encode(low, high)[0]
            rows = [tensor.row for tensor in profile.observed.tensors]
            gain[rows] = profile.rounding_harm(step) / (step**2 / 12)
            rounded[rows] |= name in edges
    return Sensitivity(gain, rounded)

"""Measure on data what a dump does not hold: each channel's mean and variance, and the channels of every output."""

import numpy as np

from calib.core.histogram import Floats
from calib.quant import placing
from calib.quant.network import Array
from calib.quant.observed import Channels
from calib.quant.subject import Subject
from calib.quant.trials import Trial


def measure(subject: Subject, trial: Trial) -> dict[str, Channels]:
    """For the rounded tensors of the main graph."""
    network = subject.network
    axes = {layer.input: layer.channel_axis for layer in reversed(subject.layers)}
    rounded = placing.place(network, subject.layers, subject.target, subject.usable).readers
    names = [name for name in network.visible() if name in rounded and axes.get(name, 1)]
    totals: dict[str, Floats] = {}
    for tensors in trial.outputs(network, names):
        for name in names:
            if (values := tensors[name]).size:
                own = _summarize(values, axes.get(name) or 1)
                before = totals.get(name)
                totals[name] = (
                    own if before is None else np.vstack([np.maximum(before[:2], own[:2]), before[2:] + own[2:]])
                )
    return {
        name: Channels(-below, high, total / count, (squares / count - np.square(total / count)).clip(0))
        for name, (below, high, count, total, squares) in totals.items()
        if np.isfinite(totals[name]).all()
    }


def _summarize(values: Array, axis: int) -> Floats:
    rows = np.moveaxis(values, axis, 0).reshape(values.shape[axis], -1)
    squares = np.einsum("ij,ij->i", rows, rows, dtype=np.float64)
    return np.array([-rows.min(1), rows.max(1), np.full(len(rows), rows.shape[1]), rows.sum(1, np.float64), squares])

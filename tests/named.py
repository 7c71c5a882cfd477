"""Models and dumps whose tensors have the names, or the sensitivity, that a test chooses."""

from dataclasses import replace

import numpy as np
import onnx
from cases import build, rand

import calib
from calib.core.sensitivity import Sensitivity

HOSTILE = [
    "</script><script>window.ran = 1</script>",
    "<img src=x onerror='window.ran = 1'>",
    "<!--<script>",
    '"{{ 7 * 7 }}" &amp; `code`',
    r"$\nosuchcommand{$",
    "\x1b[2J\x1b]0;title\x07\rline\nbreak",
    "[bold red]\u202ereversed",
    "__proto__",
]


def chain(names):
    """x, and then each name as the negation of the one before."""
    model = build("g (float[4,8] x) => (float[4,8] y) { y = Neg(x) }")
    del model.graph.node[:]
    links = zip(["x", *names], [*names, "y"], strict=True)
    model.graph.node.extend(onnx.helper.make_node("Neg", [a], [b]) for a, b in links)
    return model


def record_hostile(folder):
    """A dump with markup in the names of its model, data and tensors, whose findings name a tensor and a sample."""
    model = chain(HOSTILE)
    model.graph.node[0].op_type = "Log"
    onnx.save(model, folder / "<u>model.onnx")
    (folder / "<u>data").mkdir()
    for i, x in enumerate(rand(4, 8)):
        np.save(folder / "<u>data" / f"<u>{i}.npy", x)
    return calib.record(folder / "<u>model.onnx", folder / "<u>data", out=folder / "hostile.h5")


def with_sensitivity(stats, gains, rounded=()):
    """The dump with the given gains by name, or with none. All tensors count as rounded, unless some are named."""
    sensitivity = gains and Sensitivity(
        np.array([gains.get(tensor.name, np.nan) for tensor in stats]),
        np.array([tensor.name in rounded or not rounded for tensor in stats]),
    )
    return calib.Stats(replace(stats.dump, sensitivity=sensitivity))

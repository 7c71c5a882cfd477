"""What each kind of deployment needs of a quantized model."""

import platform
from dataclasses import dataclass, replace
from functools import cache

import numpy as np
import onnxruntime as ort
from onnx import numpy_helper, parser

from calib.core.errors import CalibError
from calib.core.ranges import Grid


@dataclass(frozen=True)
class Target:
    """The number formats, and where the runtime wants Q/DQ pairs."""

    name: str
    title: str
    activations: str = "uint8"
    symmetric: bool = False
    reduced: bool = False
    """Whether weights use only 7 bits."""
    fuses_outputs: bool = False
    """Whether a convolution runs in integers though its output and bias are float."""

    @property
    def bits(self) -> int:
        """Of activations."""
        return np.iinfo(self.activations).bits

    @property
    def weight_limit(self) -> int:
        """The largest magnitude of a quantized weight."""
        return 64 if self.reduced else 127

    @property
    def grid(self) -> Grid:
        """Of activations."""
        return Grid(self.bits, self.symmetric)

    def step(self, low: float, high: float) -> float:
        """The distance between an activation's levels."""
        return self.grid.encode(low, high)[0]

    @property
    def opset(self) -> int:
        """The first whose QuantizeLinear can say all this."""
        return 21 if self.bits == 16 else 13


TARGETS = {
    target.name: target
    for target in (
        Target("x86-vnni", "x86 with VNNI"),
        # Before VNNI, pairs of uint8 x int8 products are summed in 16 bits, which saturate.
        Target("x86", "x86 without VNNI", reduced=True),
        Target("arm", "Arm", "int8"),
        Target("tensorrt", "TensorRT", "int8", symmetric=True, fuses_outputs=True),
    )
}
ACTIVATIONS = ("uint8", "int8", "int16", "uint16")


def choose(name: str, activations: str | None, symmetric: bool | None) -> Target:
    """A preset with the user's changes. "cpu" is the machine that this runs on."""
    if name != "cpu" and name not in TARGETS:
        raise CalibError(f"there is no target {name!r}; choose from cpu, {', '.join(TARGETS)}")
    if activations not in (None, *ACTIVATIONS):
        raise CalibError(f"activations cannot be {activations!r}; choose from {', '.join(ACTIVATIONS)}")
    target = TARGETS[_this_cpu() if name == "cpu" else name]
    if name == "tensorrt" and (activations not in (None, "int8") or symmetric is False):
        raise CalibError("TensorRT takes only symmetric int8 activations: drop that option, or choose another --target")
    activations = activations or ("int8" if symmetric else target.activations)
    return replace(
        target,
        title=f"this CPU ({target.title})" if name == "cpu" else target.title,
        activations=activations,
        symmetric=target.symmetric if symmetric is None else symmetric,
        reduced=target.reduced and activations.endswith("int8"),
    )


@cache
def _this_cpu() -> str:
    """Ask the kernel itself, since its choice of instructions is what matters and CPU flags are not portable."""
    if platform.machine().lower().startswith(("arm", "aarch")):
        return "arm"
    text = '<ir_version: 8, opset_import: ["": 13]> g (uint8[4,64] x) => (int32[4,16] y) { y = MatMulInteger(x, w) }'
    model = parser.parse_model(text)
    model.graph.initializer.append(numpy_helper.from_array(np.full((64, 16), 127, np.int8), "w"))
    session = ort.InferenceSession(model.SerializeToString(), providers=["CPUExecutionProvider"])
    [sums] = session.run(None, {"x": np.full((4, 64), 255, np.uint8)})
    return "x86-vnni" if (sums == 64 * 255 * 127).all() else "x86"

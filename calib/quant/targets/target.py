"""The description of a runtime that the passes and the emitter go by."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Literal, NamedTuple

from calib.core.encoding import ACTIVATION_TYPES
from calib.exec.graph.nodes import Node
from calib.quant.graph.model import ModelGraph
from calib.quant.graph.proto import Shapes


class OperatorRule(NamedTuple):
    """How an operator's output is encoded when the operator runs in integers."""

    output: Literal["float", "own", "shared", "fixed", "exact"]
    """It stays in float, has a range of its own, has its input's encoding, has the range `span`, or is no real number,
    as a comparison's is not."""
    operands: Mapping[int, str] = {}
    """By position, those that do not simply have the operation's type. A constant may have a type of its own, be a
    "bias" in int32, or be a "parameter" that stays as it is. A tensor may have to be "signed" at 16 bits."""
    span: tuple[float, float] = (0.0, 0.0)
    wide: bool = True
    """Whether it can run in 16 bits."""
    fused: bool = False
    """Whether, straight after a layer, it must have that layer's width."""
    applies: Callable[[Node], bool] | None = None
    """For a layer whose integer kernel takes only some of the operator's options, whether it takes this one's."""
    reads: Literal["float", "all", "branch"] = "float"
    """For an operator without weights, beside a convolution: whether it wants all of its inputs rounded, or only the
    one that does not come straight from that convolution, as on a residual branch."""


class Speeds(NamedTuple):
    """Nanoseconds on one core, for the cost model. Only their ratios matter."""

    float_product: float
    """For a multiply-add."""
    integer_product: float
    float_depthwise: float
    """For a multiply-add of a depthwise convolution."""
    integer_depthwise: float
    weight_byte: float
    """To stream a byte of weights, which is what bounds a layer with few rows."""
    requantization: float
    """For an integer convolution to round one of its sums."""
    gathering: float
    """For an integer convolution to fetch the channels under one tap."""
    convolution: float
    """To start an integer convolution."""
    conversion: float
    """To quantize or dequantize a value."""
    operation: float
    """To start any operation."""


Workaround = Callable[[ModelGraph, Shapes], None]
"""Rewrites a finished model so that one runtime loads it, or runs it fast. What it computes does not change."""


@dataclass(frozen=True)
class Target:
    """Every fact about a runtime."""

    name: str
    title: str
    rules: Mapping[str, OperatorRule]
    """By operator. One that is absent runs in float. A layer's own input is rounded for it; any other operator runs in
    integers only if its inputs are rounded already."""
    activations: str = "uint8"
    symmetric: bool = False
    types: tuple[str, ...] = ACTIVATION_TYPES
    """The types that activations may have."""
    always_symmetric: bool = False
    weight_type: str = "int8"
    """As the file holds them, after the workarounds."""
    weight_limit: int = 127
    """The largest magnitude of a weight that meets an 8-bit activation."""
    integer_bias: bool = True
    """Whether a bias is stored in int32, on the product of the input's scale and the weights'."""
    absorbed: frozenset[str] = frozenset({"Relu", "Clip"})
    """Activation functions that the rounding after an operator applies for free, since its range ends where they do."""
    folds_casts: bool = False
    """Whether weights that meet floats are stored as Mul(Cast(int8), scale), which the runtime folds when it loads."""
    dynamic: bool = False
    """Whether a layer still runs in integers when its input's scale is found at run time."""
    block_sizes: tuple[int, ...] = ()
    """Those in which it takes weights as MatMulNBits, if it does."""
    all_integer: bool = False
    """Whether every operator runs in integers, on fixed shapes, as on an NPU: see `calib.quant.integer`."""
    wide: str = ""
    """The 16-bit type that such a target can give some of its tensors, if it has one."""
    opset: int = 0
    """The least at which its rules hold."""
    compiler: str = ""
    """The provider that can check a model for it, and the extra that installs that."""
    speeds: Speeds | None = None
    """None if integers are always taken to be faster."""
    workarounds: tuple[Workaround, ...] = ()

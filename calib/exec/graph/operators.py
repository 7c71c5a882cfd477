"""The one table of facts about operators.

An operator goes by its type, with its domain in front unless that is ONNX's own: "Conv", "com.microsoft.FusedConv".
Facts that hold for one runtime only belong to that runtime's target, not here.
"""

from typing import Any, NamedTuple, Protocol


def name(domain: str, op_type: str) -> str:
    """The name under which an operator stands in these tables."""
    return op_type if domain in ("", "ai.onnx") else f"{domain}.{op_type}"


def _names(standard: str, microsoft: str = "") -> frozenset[str]:
    return frozenset([*standard.split(), *(name("com.microsoft", op_type) for op_type in microsoft.split())])


CONVOLUTIONS = _names("Conv ConvTranspose", "FusedConv")
MATMULS = _names("MatMul", "FusedMatMul")
GEMMS = _names("Gemm", "FusedGemm")
WEIGHTED = CONVOLUTIONS | MATMULS | GEMMS | {"com.microsoft.Attention"}
"""Operators that multiply their first two inputs and sum over channels. See `layer_axes`."""
BIAS_INPUT = dict.fromkeys(WEIGHTED - MATMULS, 2)
"""The position of the optional bias."""

ROTARY = _names("RotaryEmbedding", "RotaryEmbedding GroupQueryAttention")
"""Their constant matrices are sines and cosines, and no weights."""
RECURRENT = _names("LSTM GRU RNN")
LINEAR = MATMULS | GEMMS | {"com.microsoft.MatMulNBits", "ai.onnx.ml.LinearClassifier"}
"""Fully connected layers, whose results have their channels last."""
LAYERS = WEIGHTED | LINEAR | RECURRENT | {"Einsum"}
"""Every operator that may multiply by weights and sum."""
LOOKUPS = _names("Gather", "GatherBlockQuantized")
"""They take the rows of their first input, such as an embedding table, that their second names."""

RESHAPING = _names("Reshape Flatten Squeeze Unsqueeze")
"""The output holds all of the first input's elements, in the same order."""
PERMUTING = _names("Transpose DepthToSpace SpaceToDepth")
"""The output holds all of the first input's elements, in another order."""
SELECTING = _names("Slice Split Gather GatherElements GatherND Compress Expand Tile")
"""The outputs hold some of the first input's elements, perhaps repeated."""
MOVED_INPUTS = {
    **dict.fromkeys(RESHAPING | PERMUTING | SELECTING | {"Identity"}, slice(1)),
    **dict.fromkeys(_names("SequenceAt SequenceErase SplitToSequence ConcatFromSequence"), slice(1)),
    **dict.fromkeys(_names("Concat SequenceConstruct Optional OptionalGetElement"), slice(None)),
    "SequenceInsert": slice(2),
    "Where": slice(1, None),
}
"""Operators that only move values, and the inputs that the values come from. Other inputs are shapes or indices."""

UNARY = _names(
    "Abs Neg Sign Ceil Floor Round Reciprocal Sqrt Exp Log Erf Sin Cos Tan Asin Acos Atan Sinh Cosh Tanh Asinh Acosh "
    "Atanh Relu LeakyRelu ThresholdedRelu Clip Elu Selu Celu Gelu Mish Swish Sigmoid HardSigmoid HardSwish Softplus "
    "Softsign Shrink",
    "Gelu QuickGelu",
)
"""A function of each element of the first input. Clip's other inputs are scalars."""
BINARY = _names("Add Sub Mul Div Pow Mod PRelu Min Max Sum Mean", "BiasGelu FastGelu")
"""Elementwise over inputs that broadcast. Min, Max, Sum and Mean take any number, and FastGelu's bias is optional."""
ARITHMETIC = _names("Add Sub Mul Div")
CLAMPS = _names("Relu Clip")
ELEMENTWISE = UNARY | BINARY
LOGICAL = _names("Equal Less LessOrEqual Greater GreaterOrEqual Not And Or Xor")
"""Elementwise, with a boolean result."""

SHAPE_KEEPING = _names(
    "Identity Dropout Cast CastLike CumSum QuantizeLinear DequantizeLinear RotaryEmbedding",
    "QuantizeLinear DequantizeLinear RotaryEmbedding",
)
"""Other operators whose first output has the shape of their first input."""
RESIZING = _names("Resize Upsample Pad")
"""They change the sizes of the first input's axes, and keep their order."""
REDUCTIONS = _names("ReduceMean ReduceSum ReduceMax ReduceMin ReduceProd ReduceL1 ReduceL2 ReduceSumSquare")

MAX_POOLS = _names("MaxPool GlobalMaxPool")
AVERAGE_POOLS = _names("AveragePool GlobalAveragePool")
POOLS = MAX_POOLS | AVERAGE_POOLS | _names("LpPool GlobalLpPool")
"""Each channel, on axis 1, is pooled on its own."""

LAYER_NORMS = _names("LayerNormalization", "SkipLayerNormalization")
RMS_NORMS = _names("RMSNormalization SimplifiedLayerNormalization", "SkipSimplifiedLayerNormalization")
SKIP_NORMS = _names("", "SkipLayerNormalization SkipSimplifiedLayerNormalization")
"""They normalize the sum of their first two inputs, and can give that sum as their fourth output."""
CHANNEL_NORMS = _names("BatchNormalization InstanceNormalization GroupNormalization")
"""Their scale and bias lie along axis 1. Those of layer and RMS normalizations lie along the last axes."""
NORMALIZATIONS = LAYER_NORMS | RMS_NORMS | CHANNEL_NORMS | _names("LpNormalization MeanVarianceNormalization LRN")
SCALE_INPUT = {op: 2 if "Skip" in op else 1 for op in LAYER_NORMS | RMS_NORMS | CHANNEL_NORMS}
"""The position of a normalization's learned scale."""

SOFTMAXES = _names("Softmax LogSoftmax")
MASK_INPUT = {
    "Attention": 3,
    "com.microsoft.Attention": 5,
    "com.microsoft.MultiHeadAttention": 5,
    "com.microsoft.DecoderMaskedMultiHeadAttention": 4,
    "com.microsoft.GroupQueryAttention": 10,
}
"""Operators that hold their own Softmax, and the position of the mask that is added before it."""
PAST_INPUTS = {
    "Attention": slice(4, 6),
    "com.microsoft.Attention": slice(4, 5),
    "com.microsoft.MultiHeadAttention": slice(6, 8),
    "com.microsoft.GroupQueryAttention": slice(3, 5),
}
"""Operators that append to a key/value cache, and the inputs that hold it. Its last axes are length and head size."""

RANDOM = _names("RandomNormal RandomNormalLike RandomUniform RandomUniformLike Bernoulli Multinomial")
"""Dropout is random too, but only in training mode."""
CONTROL_FLOW = _names("If Loop Scan SequenceMap")
SIZE_INPUTS = {
    **dict.fromkeys(_names("Range ConstantOfShape"), slice(None)),
    **dict.fromkeys(_names("Expand Tile Pad OneHot"), slice(1, 2)),
    **dict.fromkeys(_names("Resize Upsample"), slice(1, None)),
}
"""Operators whose output can be of any size, and the inputs whose values decide it."""
SHAPE_DECIDING_INPUTS = {
    **SIZE_INPUTS,
    **dict.fromkeys(_names("NonMaxSuppression NonZero Unique"), slice(None)),
    **dict.fromkeys(_names("Compress Reshape Slice TopK"), slice(1, None)),
    "Loop": slice(1),
}
"""All the inputs whose values decide the shape of an operator's result."""


class NodeLike(Protocol):
    """What `layer_axes` needs of a node."""

    @property
    def operator(self) -> str:
        """As `name` gives it."""

    def attribute(self, name: str, default: Any = None) -> Any:
        """The value of an attribute."""


class LayerAxes(NamedTuple):
    """Where a weighted operator's channels lie. The weight's axes are never negative; the others may be."""

    activation: int
    """The activation's input channels, over which the operator sums."""
    output: int | None
    """The output's channels. None if the weight is a vector, or if they stay inside the operator, as in Attention."""
    weight_input: int
    weight_output: int | None
    """None if the weight is a vector."""
    groups: int = 1
    """A convolution's weight spans all channels on axis 0, and those of one group on axis 1."""


def layer_axes(
    node: NodeLike, weight_side: int, weight_rank: int, activation_rank: int | None = None
) -> LayerAxes | None:
    """The channel axes of `node` when its input number `weight_side`, 0 or 1, is the weight.

    None if it is no weighted layer, as when a convolution's image is the constant. The activation's rank matters only
    where it is 1.
    """
    if node.operator in CONVOLUTIONS and weight_side == 1:
        weight_input, weight_output = (0, 1) if node.operator == "ConvTranspose" else (1, 0)
        return LayerAxes(1, 1, weight_input, weight_output, node.attribute("group", 1))
    if node.operator == "com.microsoft.Attention" and weight_side == 1:
        return LayerAxes(-1, None, 0, 1)
    if node.operator not in MATMULS | GEMMS or weight_rank < 1:
        return None
    if node.attribute("transBatchA") or node.attribute("transBatchB"):
        return None
    # A product sums over the left matrix's columns (-1) and the right one's rows (-2), unless they are transposed.
    summed = (-2 if node.attribute("transA") else -1, -1 if node.attribute("transB") else -2)
    activation = -1 if activation_rank == 1 else summed[1 - weight_side]
    if weight_rank == 1:
        return LayerAxes(activation, None, 0, None)
    output = -1 if weight_side == 1 or activation_rank == 1 else -2
    if node.operator in GEMMS:
        activation, output = activation + 2, output + 2
    weight_input, weight_output = (-1, -2) if summed[weight_side] == -1 else (-2, -1)
    return LayerAxes(activation, output, weight_rank + weight_input, weight_rank + weight_output)

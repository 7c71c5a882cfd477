"""Qualcomm's NPU, through ONNX Runtime's QNN provider. Each rule was tried in Qualcomm's simulator at 8 and 16 bits."""

from calib.exec.graph import operators
from calib.quant.targets.rewrites import drop_absorbed_functions
from calib.quant.targets.target import OperatorRule, Target

_ELEMENTWISE = "Add Sub Mul Div Min Max Sum Pow Abs Neg Sqrt Reciprocal Exp Sin Cos Floor Round Sign"
_ACTIVATIONS = "Relu LeakyRelu Elu Gelu HardSwish Softplus LogSoftmax"
_REDUCTIONS = "AveragePool GlobalAveragePool ReduceMean ReduceSum ReduceL2 LpNormalization"
_MOVING = "Identity Slice Split Gather GatherElements Expand Tile Resize Pad ReduceMax ReduceMin"
_NORMALIZATION = OperatorRule("own", {1: "uint8", 2: "bias"})

RULES = {
    **dict.fromkeys(f"{_ELEMENTWISE} {_ACTIVATIONS} {_REDUCTIONS} Concat Where Cast".split(), OperatorRule("own")),
    **dict.fromkeys(("Conv", "ConvTranspose", "Gemm"), OperatorRule("own")),
    # Unless it is signed, the second of two 16-bit matrices is silently rounded to 8 bits.
    "MatMul": OperatorRule("own", {1: "signed"}),
    **dict.fromkeys(("LayerNormalization", "InstanceNormalization", "RMSNormalization"), _NORMALIZATION),
    "Clip": OperatorRule("own", {1: "parameter", 2: "parameter"}),
    "PRelu": OperatorRule("own", wide=False),
    **dict.fromkeys(("Softmax", "Sigmoid", "HardSigmoid"), OperatorRule("fixed", span=(0.0, 1.0))),
    "Tanh": OperatorRule("fixed", span=(-1.0, 1.0)),
    **dict.fromkeys(operators.RESHAPING | operators.PERMUTING | operators.MAX_POOLS, OperatorRule("shared")),
    **dict.fromkeys(_MOVING.split(), OperatorRule("shared")),
    **dict.fromkeys((*operators.LOGICAL, "ArgMax", "ArgMin", "IsNaN"), OperatorRule("exact")),
}
"""Erf and Mish are refused. The simulator gave wrong results for Log at 16 bits, and for CumSum at 8.

Weights keep 8 bits. With 16, the simulator lost up to 10 dB on a model whose channels differ widely in size.
"""

TARGET = Target(
    "qnn",
    "Qualcomm's NPU",
    RULES,
    types=("uint8", "uint16"),
    all_integer=True,
    wide="uint16",
    opset=21,
    compiler="qnn",
    workarounds=(drop_absorbed_functions,),
)

"""Qualcomm's NPU, through ONNX Runtime's QNN provider. Each rule was tried in Qualcomm's simulator at 8 and 16 bits."""

from calib.exec.graph import operators
from calib.quant.graph.model import ModelGraph, set_attributes
from calib.quant.graph.proto import Shapes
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
    **dict.fromkeys(("Softmax", "HardSigmoid"), OperatorRule("fixed", span=(0.0, 1.0))),
    # The compiler merges these two into a layer even across a conversion, and the results are then wrong.
    "Sigmoid": OperatorRule("fixed", span=(0.0, 1.0), fused=True),
    "Tanh": OperatorRule("fixed", span=(-1.0, 1.0), fused=True),
    **dict.fromkeys(operators.RESHAPING | operators.PERMUTING | operators.MAX_POOLS, OperatorRule("shared")),
    **dict.fromkeys(_MOVING.split(), OperatorRule("shared")),
    **dict.fromkeys((*operators.LOGICAL, "ArgMax", "ArgMin", "IsNaN"), OperatorRule("exact")),
}
"""Erf and Mish are refused. The simulator gave wrong results for Log at 16 bits, and for CumSum at 8.

Weights keep 8 bits. With 16, the simulator lost up to 10 dB on a model whose channels differ widely in size.
"""


def stack_wide_weights(graph: ModelGraph, shapes: Shapes) -> None:
    """Keep ONNX Runtime's CPU, on which the model is measured, true to the NPU.

    It would fuse a MatMul and its weights into a kernel that rounds a 16-bit input to 8 bits. It leaves alone weights
    that have a third axis.
    """
    for node in graph.nodes():
        source, weights = map(graph.producer, node.inputs) if node.operator == "MatMul" else (None, None)
        if not source or not weights or {source.operator, weights.operator} != {"DequantizeLinear"}:
            continue
        matrix = graph.constants.get(weights.inputs[0])
        wide = graph.constants[source.inputs[2]].dtype.itemsize == 2
        stacked = len(shapes.get(node.outputs[0], ())) > 2
        if matrix and matrix.ndim == 2 and wide and stacked and graph.only_reader(weights.outputs[0]):
            graph.set_input(weights, 0, graph.add_constant(weights.inputs[0], matrix.reshaped((1, *matrix.shape))))
            set_attributes(weights, axis=2)


TARGET = Target(
    "qnn",
    "Qualcomm's NPU",
    RULES,
    types=("uint8", "uint16"),
    all_integer=True,
    wide="uint16",
    opset=21,
    compiler="qnn",
    workarounds=(drop_absorbed_functions, stack_wide_weights),
)

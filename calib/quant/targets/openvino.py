"""Intel's OpenVINO, which fuses a layer with its bias, its activation function and the rounding after that."""

from calib.exec.graph import operators
from calib.quant.targets.target import OperatorRule, Target

RULES = {
    **dict.fromkeys(("Conv", "ConvTranspose", "MatMul", "Gemm"), OperatorRule("float")),
    "Add": OperatorRule("float", reads="branch"),
    **dict.fromkeys(operators.POOLS, OperatorRule("float", reads="all")),
}

TARGET = Target(
    "openvino",
    "OpenVINO",
    RULES,
    # It gives wrong results for 16-bit activations, and with int8 ones EfficientNet-B0 lost 10 dB more than elsewhere.
    types=("uint8",),
    integer_bias=False,
    folds_casts=True,
)

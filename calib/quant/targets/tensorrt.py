"""NVIDIA's TensorRT, which fuses a layer with its float bias and activation, and wants Q/DQ only on the inputs."""

from calib.quant.targets.target import OperatorRule, Target

TARGET = Target(
    "tensorrt",
    "TensorRT",
    dict.fromkeys(("Conv", "ConvTranspose", "MatMul", "Gemm"), OperatorRule("float")),
    activations="int8",
    symmetric=True,
    types=("int8",),
    always_symmetric=True,
    integer_bias=False,
)

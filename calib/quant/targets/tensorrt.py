"""NVIDIA's TensorRT, which fuses a layer with its float bias and activation, and wants Q/DQ only on the inputs."""

from onnx import TensorProto

from calib.quant.graph.model import ModelGraph, set_attributes
from calib.quant.graph.proto import Shapes
from calib.quant.targets.target import OperatorRule, Target


def name_types(graph: ModelGraph, shapes: Shapes) -> None:
    """From opset 21, QuantizeLinear can name its type in place of a zero point. Only so does ONNX Runtime load it."""
    for node in graph.nodes() if graph.opsets[""] >= 21 else ():
        if node.operator == "QuantizeLinear":
            set_attributes(node, output_dtype=TensorProto.INT8)
            for each in (node, *graph.readers(node.outputs[0])):
                graph.set_inputs(each, each.inputs[:2])


TARGET = Target(
    "tensorrt",
    "TensorRT",
    {
        **dict.fromkeys(("Conv", "ConvTranspose", "MatMul", "Gemm"), OperatorRule("float")),
        # A convolution fuses with the Add after it, and gives int8, only if the residual input is rounded.
        "Add": OperatorRule("float", reads="branch"),
    },
    activations="int8",
    symmetric=True,
    types=("int8",),
    always_symmetric=True,
    integer_bias=False,
    workarounds=(name_types,),
)

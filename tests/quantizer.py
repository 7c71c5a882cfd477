"""ONNX Runtime's quantizer, as the consumer of an export."""

import onnx
import onnxruntime
from onnxruntime.quantization import quantize_static


def quantize(model, cache, **options):
    """Quantize from a cache alone, and give the new file."""
    out = cache.with_suffix(".onnx")
    quantize_static(model, out, None, calibration_cache_path=cache, **options)
    return out


def run(model, feeds):
    """The first output for each feed, with every quantizer left in place."""
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    session = onnxruntime.InferenceSession(model, options)
    return [session.run(None, feed)[0] for feed in feeds]


def weights(model):
    """Every initializer by name, scales and zero points among them."""
    return {weight.name: onnx.numpy_helper.to_array(weight) for weight in onnx.load(model).graph.initializer}

"""Run models in ONNX Runtime."""

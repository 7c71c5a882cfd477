"""The hand-off to ONNX Runtime's quantizer, and the measuring of its result."""

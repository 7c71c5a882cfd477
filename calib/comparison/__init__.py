"""Measure a quantized model against its float form: errors by kind of output, accuracy, latency and blame."""

"""From a dump to a quantized model. `pipeline` lists the passes, and `plan` holds what they decide."""

"""A model in a form that can be rewritten, with its weights, its layers, and what the dump says of its tensors."""

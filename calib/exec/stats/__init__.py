"""Reduce the tensors of a running model to statistics."""

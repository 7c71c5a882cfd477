"""Tie a dump's tensors to those of a model file."""

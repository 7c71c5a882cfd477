"""Decide, before a model runs, what is recorded and in which steps."""

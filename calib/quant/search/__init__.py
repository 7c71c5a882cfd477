"""Improve a plan with samples: candidates are run, and measured against the user's float model."""

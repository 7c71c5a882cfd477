"""Summarize each tensor on a synthetic input, so that a model can later be recognized by its values."""

from calib.core.histogram import Floats
from calib.exec.executor import Executor


def summarize(executor: Executor) -> Floats | None:
    """`Dump.probe` for the executor's models."""
    return None

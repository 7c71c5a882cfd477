"""Load the kernels while a model is being opened. For a small model, that is a good part of a recording's time."""

import math
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import cache

import numpy as np

from calib.exec.plan.layout import Layout, RowLayout, TapView
from calib.exec.stats import scanning
from calib.exec.stats.kernel import SampleTally
from calib.exec.stats.tally import Tally


@contextmanager
def loading_kernels(binned: bool) -> Iterator[None]:
    """Load them on a thread while the block runs. A failure shows when the recording first calls them."""
    with ThreadPoolExecutor(1, "calib") as pool:
        pool.submit(_use_each_once, binned)
        yield


@cache
def _use_each_once(binned: bool) -> None:
    layout = Layout([RowLayout([TapView(0, -math.inf, math.inf, None)], 0, False)], 1, binned)
    tally, sample = Tally(layout), SampleTally(np.full((1, 3), np.nan), np.full(1, -1), np.zeros((3, 0)))
    tally.add(np.zeros(1, np.int64), [np.zeros(1, np.float32)], False, sample)
    tally.histogram(0)
    Tally(layout).absorb(tally)
    scanning.move_moments(layout.links, sample.moments, sample.moments)

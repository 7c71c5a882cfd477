"""Blocks of per-sample rows, as they stream to and from files."""

import numpy as np

from calib.core.catalog import Catalog
from calib.core.samples import SampleRows, block_length


def length(catalog: Catalog) -> int:
    """How many samples' rows take a few megabytes."""
    return block_length(len(catalog.tensors))


def empty(catalog: Catalog) -> SampleRows:
    """The rows of no samples."""
    whole, hashes = np.empty(0, np.int64), np.empty(0, np.uint64)
    extremes, unmasked = np.empty((0, len(catalog.tensors), 2)), np.empty((0, len(catalog.masked)))
    return SampleRows(whole, whole, np.empty(0, object), hashes, whole, whole, extremes, unmasked)

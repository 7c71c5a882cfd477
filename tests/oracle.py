"""What a dump should say, worked out from raw values with NumPy alone."""

from collections import Counter

import numpy as np
import pytest


def assert_holds(tensors, arrays, rel=1e-5):
    """Together, `tensors` saw exactly the values of `arrays`, to float rounding."""
    assert tensors
    values = np.concatenate([np.zeros(0), *(np.asarray(array, np.float64).ravel() for array in arrays)])
    finite = values[np.isfinite(values)]
    counts = [sum(getattr(t, kind) for t in tensors) for kind in ("count", "nan_count", "inf_count")]
    assert counts == [finite.size, np.isnan(values).sum(), np.isinf(values).sum()], tensors
    if not finite.size:
        assert all(t.min is None and t.max is None for t in tensors)
        return
    close = {"rel": rel, "abs": rel * min(1, np.abs(finite).max())}
    assert min(t.min for t in tensors if t.count) == pytest.approx(finite.min(), **close), tensors
    assert max(t.max for t in tensors if t.count) == pytest.approx(finite.max(), **close), tensors
    if not tensors[0].dump.minmax_only:
        assert [int(t.histogram.counts.sum()) for t in tensors] == [t.count for t in tensors]


def bin_counts(values):
    """The float-bit histogram of the finite values, as {bin: count}."""
    values = np.asarray(values, np.float64)
    largest = np.finfo(np.float32).max
    bins = values[np.isfinite(values)].clip(-largest, largest).astype(np.float32).view(np.uint32) >> 16
    return Counter(np.where(bins == 0x8000, 0, bins).tolist())


def assert_identical(a, b):
    """Two dumps hold the same statistics, bit for bit."""
    assert a.samples == b.samples
    for s, t in zip(a, b, strict=True):
        assert (s.key, s.name, s.min, s.max) == (t.key, t.name, t.min, t.max)
        assert (s.count, s.nan_count, s.inf_count) == (t.count, t.nan_count, t.inf_count), s
        for view in ("per_sample", "unmasked_per_sample", "channel_min", "channel_max"):
            np.testing.assert_array_equal(getattr(s, view), getattr(t, view), repr(s))
        if not a.dump.minmax_only:
            np.testing.assert_array_equal(s.histogram, t.histogram, repr(s))
    np.testing.assert_array_equal(a.dump.totals.executions, b.dump.totals.executions)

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


def assert_channels(tensor, arrays, rel=1e-9):
    """Each channel of `tensor` saw the finite values that `arrays` have along its axis."""
    size = len(tensor.channel_min)
    rows = [np.moveaxis(np.asarray(array, np.float64), tensor.channel_axis, -1) for array in arrays]
    assert {array.shape[-1] for array in rows} == {size}, tensor
    values = np.ma.masked_invalid(np.concatenate([array.reshape(-1, size) for array in rows]))
    np.testing.assert_array_equal(tensor.channel_count, values.count(axis=0), repr(tensor))
    scale = np.abs(values).max(axis=0).filled(0)
    for name in ("min", "max", "mean", "std"):
        found, truth = getattr(tensor, f"channel_{name}"), getattr(values, name)(axis=0).filled(np.nan)
        assert np.isclose(found, truth, rtol=0, atol=rel * scale, equal_nan=True).all(), (tensor, name)


def assert_identical(a, b, shards=False):
    """Two dumps hold the same statistics, bit for bit. Those of `shards` may round their moments otherwise."""
    assert a.samples == b.samples
    for s, t in zip(a, b, strict=True):
        assert (s.key, s.name, s.min, s.max) == (t.key, t.name, t.min, t.max)
        assert (s.count, s.nan_count, s.inf_count) == (t.count, t.nan_count, t.inf_count), s
        for view in ("per_sample", "unmasked_per_sample", "channel_min", "channel_max", "channel_count"):
            np.testing.assert_array_equal(getattr(s, view), getattr(t, view), repr(s))
        if s.channel_count is not None:
            slack = 1e-12 * max(abs(s.min or 0), abs(s.max or 0)) if shards else 0
            np.testing.assert_allclose([s.channel_mean, s.channel_std], [t.channel_mean, t.channel_std], 0, slack)
        if not a.dump.minmax_only:
            np.testing.assert_array_equal(s.histogram, t.histogram, repr(s))
    assert a.dump.shapes == b.dump.shapes
    np.testing.assert_array_equal(a.dump.totals.executions, b.dump.totals.executions)

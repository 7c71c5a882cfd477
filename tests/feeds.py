"""What the tests of the readers share."""

import numpy as np
import pytest

from calib import CalibError
from calib.api.data import open_dataset
from calib.core.dataset import InputSpec

F = np.float32


def spec(name, dtype, *shape):
    return InputSpec(name, np.dtype(dtype), shape)


def samples(data, specs, **options):
    return [sample.load() for sample in open_dataset(data, specs, **options).samples]


def same(found, expected):
    assert [sorted(feed) for feed in found] == [sorted(feed) for feed in expected]
    for feed, wanted in zip(found, expected, strict=True):
        for name, array in feed.items():
            assert array.flags.c_contiguous
            np.testing.assert_array_equal(array, wanted[name], strict=True)


def refused(data, specs, *said, **options):
    with pytest.raises(CalibError) as caught:
        samples(data, specs, **options)
    for words in said:
        assert words in str(caught.value)

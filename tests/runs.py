"""What the tests of long runs share."""

import time

import numpy as np
from cases import W, build, feeds, rand
from oracle import assert_identical


def attention():
    """A model with channel ranges, a constant, a mask and a branch, so that every kind of statistic is at stake."""
    return build(
        """g (float[1,8] x) => (float[1,8] y) {
            scores = MatMul(x, w)
            doubled = Add(bias, bias)
            keep = Greater(x, zero)
            masked = Where(keep, scores, fill)
            weights = Softmax(masked)
            total = ReduceSum<keepdims = 0>(x)
            positive = Greater(total, zero)
            y = If(positive) <
                then_branch = a () => (float[1,8] p) { p = Add(weights, doubled) },
                else_branch = b () => (float[1,8] q) { q = Log(scores) }>
        }""",
        w=W,
        bias=W[0],
        zero=np.float32(0),
        fill=np.float32(-1e9),
    )


def recurrent():
    return build("g (float[1,8] x, float[1,8] state) => (float[1,8] next) { s = Add(x, state) next = Tanh(s) }")


CARRY = {"next": "state"}


def samples(n, seed=0):
    return feeds(rand(1, 8, n=n, seed=seed))


def sequences(lengths):
    """Each sequence but the first starts with a state of its own."""
    data = samples(sum(lengths))
    for start in np.cumsum(lengths)[:-1]:
        data[start]["state"] = np.full((1, 8), 0.5, np.float32)
    return data


def assert_same_dump(a, b, shards=False):
    """Beyond the statistics, everything that describes the run."""
    assert_identical(a, b, shards)
    a, b = a.dump, b.dump
    assert (a.catalog, a.datasets, a.options, a.versions) == (b.catalog, b.datasets, b.options, b.versions)
    np.testing.assert_array_equal(a.probe, b.probe)
    for name, column in a.samples.columns().items():
        np.testing.assert_array_equal(column[:], b.samples.columns()[name][:], name)


def wait_until(condition):
    deadline = time.monotonic() + 120
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


def left_in(folder):
    return sorted(path.name for path in folder.iterdir())

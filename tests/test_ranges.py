"""The range methods, against raw values."""

import json
import math

import brute_force
import cases
import numpy as np
import onnx
import pytest

import calib
from calib.core.ranges import METHODS, squared_error


@pytest.fixture(scope="module")
def real(example_model, example_data):
    """The example's statistics, and the values of its activations."""
    keep = brute_force.Keep()
    stats = calib.record(example_model, example_data, limit=16, hooks=[keep])
    return [(t, keep.values(t.name)) for t in stats if t.operator and t.count > 20_000]


@pytest.fixture(scope="module")
def record(tmp_path_factory):
    """Record arrays as the input `x` of t = x + x, y = -t."""
    path = tmp_path_factory.mktemp("ranges") / "model.onnx"
    onnx.save(cases.doubler([]).model, path)
    return lambda *xs, **options: calib.record(path, [{"x": np.array(x, "f4", ndmin=2)} for x in xs], **options)


def drawn(kind, size=200_000):
    rng = np.random.default_rng(0)
    return {
        "laplace": lambda: rng.laplace(size=size),
        "relu": lambda: np.maximum(rng.normal(size=size), 0),
        "skewed": lambda: rng.lognormal(size=size) - 1,
        "negative": lambda: -rng.exponential(size=size) - 1,
        "outlier": lambda: np.append(rng.normal(size=size), 60),
    }[kind]().astype("f4")


KINDS = ["laplace", "relu", "skewed", "negative", "outlier"]


def test_percentiles_of_real_activations_are_within_one_percent(real):
    assert len(real) > 5
    for tensor, values in real:
        for given, pair in ((99, (1, 99)), (99.99, (0.01, 99.99)), ((0, 99.9), (0, 99.9))):
            assert tensor.range("percentile", percentile=given) == pytest.approx(np.percentile(values, pair), rel=0.01)


@pytest.mark.parametrize(("bits", "symmetric"), [(8, False), (8, True), (4, False)])
def test_mse_of_real_activations_is_within_two_percent_of_the_best(real, bits, symmetric):
    for tensor, values in real:
        found = brute_force.error(values, *tensor.range("mse", bits=bits, symmetric=symmetric), bits, symmetric)
        # A flat background repeats some values exactly, and a histogram cannot say where in its bin each one lies.
        repeats = np.unique(values[values != 0], return_counts=True)[1].max() > 0.005 * np.count_nonzero(values)
        assert found <= (1.05 if repeats else 1.02) * brute_force.least_error(values, bits, symmetric), tensor


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(("bits", "symmetric"), [(8, False), (8, True), (3, False), (4, True), (12, False)])
def test_mse_is_within_two_percent_of_the_best(record, kind, bits, symmetric):
    values = drawn(kind)
    ends = record(values)["x"].range("mse", bits=bits, symmetric=symmetric)
    assert brute_force.error(values, *ends, bits, symmetric) <= 1.02 * brute_force.least_error(values, bits, symmetric)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("bits", [4, 8])
def test_mse_picks_the_best_power_of_two(record, kind, bits):
    values, top = drawn(kind), 2 ** (bits - 1) - 1
    found = record(values)["x"].range("mse", bits=bits, symmetric=True, power_of_two=True)
    best = min((top * 2.0**p for p in range(-9, 6)), key=lambda end: brute_force.error(values, -end, end, bits, True))
    assert found == (-best, best)


def test_mse_leaves_values_that_pile_up_at_the_end(record):
    values = 1 / (1 + np.exp(-np.random.default_rng(0).normal(size=200_000) * 20))
    found = brute_force.error(values, *record(values)["x"].range("mse"))
    assert found <= 1.02 * brute_force.error(values, 0, 1)


@pytest.mark.parametrize("bits", [4, 8, 16])
def test_squared_error_is_the_true_one(record, bits):
    values = drawn("laplace")
    tensor = record(values)["x"]
    for ends in ((tensor.min, tensor.max), (-3, 2)):
        assert squared_error(tensor, *ends, bits) == pytest.approx(brute_force.error(values, *ends, bits), rel=0.02)


def divergences(values, levels):
    """{threshold: divergence} for every bin of 2,048, one at a time, from the raw magnitudes."""
    counts, edges = np.histogram(np.abs(values), 2048, (0, np.abs(values).max()))
    counts = counts.astype(float)
    counts[0] = counts[1]
    found = {}
    for kept in range(levels, 2049):
        p = counts[:kept].copy()
        p[-1] += counts[kept:].sum()
        level = np.searchsorted(np.arange(levels + 1) * kept // levels, np.arange(kept), "right") - 1
        q = (np.bincount(level, counts[:kept]) / np.maximum(np.bincount(level, p > 0), 1))[level]
        if q[-1]:
            found[edges[kept]] = np.sum(p[p > 0] * np.log(p[p > 0] / q[p > 0])) / counts.sum()
    return found


@pytest.mark.parametrize(("kind", "levels"), [("laplace", 128), ("relu", 256), ("skewed", 128), ("outlier", 128)])
def test_entropy_agrees_with_a_plain_search(record, kind, levels):
    values = drawn(kind, 2_000_000)
    low, high = record(values)["x"].range("entropy")
    reference = divergences(values, levels)
    assert max(-low, high) == pytest.approx(min(reference, key=reference.get), rel=0.05)
    assert kind != "outlier" or high < 10


def test_methods_over_the_samples_extremes(record):
    xs = np.random.default_rng(0).normal(size=(50, 8)).astype("f4")
    tensor, lows, highs = record(*xs, minmax_only=True)["x"], xs.min(1), xs.max(1)

    def moving(extremes, pick, batch, constant):
        average, *later = (pick(extremes[start : start + batch]) for start in range(0, 50, batch))
        for extreme in later:
            average = average * (1 - constant) + extreme * constant
        return average

    assert tensor.range() == (xs.min(), xs.max())
    assert tensor.range("mean") == pytest.approx((lows.mean(), highs.mean()))
    assert tensor.range("sample-percentile") == pytest.approx((np.percentile(lows, 1), np.percentile(highs, 99)))
    assert tensor.range("moving-average") == pytest.approx((moving(lows, min, 16, 0.1), moving(highs, max, 16, 0.1)))
    found = tensor.range("moving-average", average_batch=3, average_constant=0.5)
    assert found == pytest.approx((moving(lows, min, 3, 0.5), moving(highs, max, 3, 0.5)))


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize(
    "values", [[0, 0], [0, 1, 9], [5, 5], [-2], [1, 2, 3], [1e-42, 0], [-3e38, 3e38], [np.nan, 1, np.inf]]
)
def test_odd_values_give_a_range_within_them(record, method, values):
    tensor = record(values, [np.nan])["x"]
    low, high = tensor.range(method)
    assert tensor.min <= low <= high <= tensor.max
    assert "-0.0" not in (str(low), str(high))
    assert np.isfinite(tensor.range(method, bits=16, power_of_two=True)).all()


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("symmetric", [False, True])
def test_power_of_two_scales(record, method, symmetric):
    tensor = record(*drawn("skewed", 4000).reshape(4, -1))["x"]
    low, high = tensor.range(method, bits=6, symmetric=symmetric, power_of_two=True)
    assert math.log2(brute_force.encode(low, high, 6, symmetric)[0]).is_integer()
    assert not symmetric or low == -high
    assert method != "minmax" or low <= tensor.min < tensor.max <= high


def test_overrides_by_name_pattern_and_operator(record):
    stats = record(drawn("laplace"))
    found = stats.ranges(overrides={"?": "mse", "Neg": (-1, 2), "t": {"method": "percentile", "percentile": 90}})
    assert found == {"x": stats["x"].range("mse"), "t": stats["t"].range("percentile", percentile=90), "y": (-1, 2)}
    assert found["x"] != stats["x"].range()


def test_tensors_without_values_have_no_range(record):
    stats = record([np.nan])
    assert stats["x"].range("mse") is None
    assert (stats.ranges(), stats.ranges().empty) == ({}, ["x", "t", "y"])
    assert stats.ranges(overrides={"t": (0, 1)}).empty == ["x", "y"]


@pytest.mark.parametrize("method", ["percentile", "entropy", "mse"])
def test_a_method_says_what_a_minmax_only_dump_lacks(record, method):
    with pytest.raises(calib.CalibError, match=f"{method} needs histograms.*--minmax-only"):
        record([1, 2], minmax_only=True).ranges(method)


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"method": "best"}, "choose from minmax"),
        ({"bits": 1}, "bits"),
        ({"bit": 8}, "no range option 'bit'"),
        ({"percentile": 99}, "percentile"),
        ({"method": "percentile", "percentile": 0.999}, "above 50"),
        ({"method": "percentile", "percentile": np.nan}, "above 50"),
        ({"method": "moving-average", "average_batch": 0}, "batch"),
        ({"overrides": {"nothing": "mse"}}, "matches no tensor"),
        ({"overrides": {"x": (2, 1)}}, "in order"),
        ({"overrides": {"x": {"range": (0, np.inf)}}}, "finite"),
    ],
)
def test_bad_options_are_refused(record, options, words):
    with pytest.raises(calib.CalibError, match=words):
        record([1, 2]).ranges(**options)


def test_show_takes_a_method(cli, example_dump):
    shown = cli("show", example_dump, "--json", "--method", "percentile", "--percentile", "99.9", "--symmetric").stdout
    wanted = calib.load(example_dump).ranges("percentile", percentile=99.9, symmetric=True)
    assert all(json.dumps(high) in shown for _, high in wanted.values())

"""Each finding, with its cause planted and with something harmless that resembles it."""

import numpy as np
import pytest
from cases import CASES, F, W, build, feeds, rand
from named import with_sensitivity

import calib
from calib.core.findings import samples

DENSE = "g (float[N,8] x) => (float[N,8] y) { h = MatMul(x, w) r = Relu(h) y = MatMul(r, w) }"


@pytest.fixture
def found(save):
    """Record a model, by default two dense layers, and give its findings by kind."""

    def record(data, model=None, **options):
        stats = calib.record(save(model or build(DENSE, w=W)), data, **options)
        return {finding.kind: finding for finding in stats.findings()}

    return record


def ordinary(n=32):
    return rand(32, 8, n=n)


@pytest.mark.parametrize("minmax_only", [False, True])
def test_ordinary_data_has_no_findings(found, minmax_only):
    assert found(feeds(ordinary()), minmax_only=minmax_only) == {}


def test_the_example_has_no_findings(example_dump):
    assert calib.load(example_dump).findings() == []


def test_findings_come_worst_first(found):
    xs = ordinary(12)
    xs[2][0, 0], xs[5] = np.nan, xs[5] * 255
    findings = found(feeds(xs))
    assert list(findings)[:2] == ["nonfinite", "sample"]
    assert [findings[kind].severity for kind in ("nonfinite", "sample", "unsettled")] == ["error", "warning", "note"]


# NaN and Inf


@pytest.mark.parametrize(("value", "word"), [(-1, "NaN"), (0, "Inf")])
def test_nonfinite_names_the_operator_and_the_sample(found, tmp_path, value, word):
    model = build("g (float[1,8] x) => (float[1,8] y) { t = Add(x, x) bad = Log(t) y = Neg(bad) }")
    xs = np.abs(np.concatenate(rand(1, 8, n=20))) + 1
    xs[[7, 11], 3] = value
    np.save(tmp_path / "x.npy", xs)
    finding = found(tmp_path / "x.npy", model)["nonfinite"]
    assert finding.summary.startswith(f"{word} first appears in bad, in row 7; 2 of 20 samples")
    assert [example.name for example in finding.examples] == ["bad"]
    assert "Log" in finding.advice


@pytest.mark.parametrize("name", ["mask_minus_inf", "mask_lowest", "mask_minus_1e4"])
def test_a_mask_is_no_finding(found, name):
    case = CASES[name]()
    data = [
        {"x": x, "mask": case.samples[0]["mask"] if i % 16 else np.zeros((1, 8), F)}
        for i, x in enumerate(rand(4, 8, n=64))
    ]
    assert not {"nonfinite", "precision", "sample", "unvarying"} & set(found(data, case.model))


# Precision


@pytest.fixture
def heavy_tailed(save):
    """x, a and b all have a low SQNR, and weights multiply only x."""
    x = np.random.default_rng(0).standard_t(3, (32, 4096, 8)).astype(F)
    text = "g (float[N,8] x) => (float[N,8] y) { a = Neg(x) b = Add(x, x) h = MatMul(x, w) y = Tanh(h) }"
    return x, calib.record(save(build(text, w=W)), feeds(x))


def imprecise(stats):
    return [example for finding in stats.findings() if finding.kind == "precision" for example in finding.examples]


def test_without_sensitivity_low_sqnr_is_reported_for_the_inputs_of_weights(heavy_tailed):
    x, stats = heavy_tailed
    (example,) = imprecise(with_sensitivity(stats, None))
    assert example.name == "x"
    assert float(example.detail.split()[0]) == pytest.approx(true_sqnr(x), abs=0.3)
    assert "mse" not in str(stats.findings())


def test_harm_chooses_and_orders_the_tensors_that_are_named(heavy_tailed):
    _, stats = heavy_tailed
    # a is never rounded, h does no harm although its SQNR is low, and y does although its SQNR is high.
    gains = {"x": 1, "a": 100, "b": 1, "h": 1e-9, "y": 1e6}
    named = imprecise(with_sensitivity(stats, gains, rounded=("x", "b", "h", "y")))
    assert [example.name for example in named] == ["y", "b", "x"]


def test_a_recording_names_the_tensor_whose_error_is_amplified(found):
    """Both inputs have one wide channel. Weights ignore that of `a` and amplify the rest, and all but ignore `b`."""
    gains = np.array([300, 1, 1, 1, 1, 1, 1, 1], F)
    text = "g (float[N,8] b, float[N,8] a) => (float[N,8] y) { p = MatMul(a, v) q = MatMul(b, w) y = Add(p, q) }"
    model = build(text, v=W / gains[:, None], w=W * F(1e-6))
    data = [{"a": x * gains, "b": x[::-1] * gains * 2} for x in ordinary()]
    assert [example.name for example in found(data, model)["precision"].examples] == ["a"]


def test_harm_is_each_tensors_share_of_the_true_rounding_error_times_its_gain(save):
    xs = rand(512, 8, n=16)
    x = np.array(xs, np.float64)
    values, gains = {"x": x, "h": x @ W, "r": np.maximum(x @ W, 0)}, {"x": 3, "h": 1, "r": 5}
    noise = [gains[name] * (held**2).mean() / 10 ** (true_sqnr(held) / 10) for name, held in values.items()]
    harm = with_sensitivity(calib.record(save(build(DENSE, w=W)), feeds(xs)), gains).harm
    assert harm == pytest.approx([*np.divide(noise, sum(noise)), np.nan], rel=0.05, nan_ok=True)


def true_sqnr(values):
    values = values.astype(np.float64)
    scale = (max(values.max(), 0) - min(values.min(), 0)) / 255
    return 10 * np.log10((values**2).sum() / ((values - np.rint(values / scale) * scale) ** 2).sum())


@pytest.mark.parametrize("shape", [np.positive, np.exp, lambda x: np.maximum(x, 0), lambda x: x**3 * 1e-6])
def test_the_estimate_is_near_the_true_sqnr(save, shape):
    xs = [shape(x) for x in rand(512, 8, n=16)]
    assert calib.record(save(build(DENSE, w=W)), feeds(xs)).sqnr[0] == pytest.approx(true_sqnr(np.array(xs)), abs=0.5)


def test_sparse_values_are_no_loss_of_precision(found):
    assert "precision" not in found(feeds([np.where(x > 3, x, 0) for x in rand(512, 8, n=32)]))


# Outlier channels


def wide(gains):
    model = build("g (float[N,64] x) => (float[N,8] y) { y = MatMul(x, w) }", w=rand(64, 8, n=1)[0])
    return feeds([x * gains.astype(F) for x in rand(16, 64, n=32)]), model


def test_outlier_channels_are_named(found):
    gains = np.ones(64)
    gains[[5, 41]] = 30, 60
    (example,) = found(*wide(gains))["channels"].examples
    assert example.name == "x"
    assert example.detail.startswith("channels 41, 5 reach")


@pytest.mark.parametrize("gains", [np.geomspace(1, 300, 64), np.arange(64) < 4], ids=["smooth tail", "dead channels"])
def test_uneven_channels_are_not_outliers(found, gains):
    assert "channels" not in found(*wide(gains))


# A sample that stretches the ranges


@pytest.mark.parametrize("minmax_only", [False, True])
def test_a_broken_file_is_named(found, tmp_path, minmax_only):
    (tmp_path / "data").mkdir()
    for i, x in enumerate(ordinary()):
        np.save(tmp_path / "data" / f"photo{i}.npy", x * (255 if i == 20 else 1))
    findings = found(tmp_path / "data", minmax_only=minmax_only)
    assert findings["sample"].summary.startswith("photo20.npy alone stretches 4 of the 4 ranges")
    assert "unsettled" not in findings


def test_broken_rows_do_not_hide_each_other(found, tmp_path):
    xs = np.array(ordinary(100))
    xs[[13, 77]] *= 255
    np.save(tmp_path / "x.npy", xs)
    summary = found(tmp_path / "x.npy")["sample"].summary
    assert "row 13" in summary
    assert "row 77" in summary


def test_a_broken_sample_is_found_among_more_than_can_be_read(found, tmp_path, monkeypatch):
    monkeypatch.setattr(samples, "CELLS", 1000)
    xs = np.array(ordinary(600))
    xs[555] *= 255
    np.save(tmp_path / "x.npy", xs)
    assert found(tmp_path / "x.npy")["sample"].summary.startswith("row 555 alone")


def test_a_broken_sample_is_blamed_for_the_channel_that_it_widens(found):
    data, model = wide(np.ones(64))
    data[3]["x"][0, 9] = 1000
    findings = found(data, model)
    assert "sample" in findings
    assert "sample named above" in findings["channels"].advice


def test_samples_of_many_scales_are_not_blamed(found):
    scales = np.random.default_rng(0).permutation(np.geomspace(0.01, 1, 64)).astype(F)
    assert "sample" not in found(feeds([x * scale for x, scale in zip(ordinary(64), scales, strict=True)]))


# Branches and inputs


def test_a_branch_never_taken_is_named(found):
    case = CASES["if_branches"]()
    (example,) = found(case.samples[::2], case.model)["unused"].examples
    assert example.name == "em"
    assert "else_branch of ops[0, 0, 0]" in example.detail


def test_branches_that_all_ran_are_no_finding(found):
    case = CASES["if_branches"]()
    assert "unused" not in found(case.samples, case.model)


def test_a_loop_that_never_ran_is_named(found):
    case = CASES["loop_body"]()
    assert "body of ops[0, 0, 0]" in found(case.samples[1:2], case.model)["unused"].examples[0].detail
    assert "unused" not in found(case.samples, case.model)


@pytest.mark.parametrize(
    ("state", "detail"), [(np.zeros((1, 8), F), "always 0"), (W[:1], "the same values in every sample")]
)
def test_a_state_that_never_varies_is_named(found, state, detail):
    case = CASES["carried_state"]()
    finding = found([sample | {"state": state} for sample in case.samples], case.model)["unvarying"]
    assert [example[1:] for example in finding.examples] == [("state", detail)]
    assert "--carry" in finding.advice


@pytest.mark.parametrize("options", [{"carry": {"next": "state"}}, {"set": {"state": 0}}])
def test_a_state_that_is_carried_or_set_is_no_finding(found, options):
    case = CASES["carried_state"]()
    assert "unvarying" not in found(case.samples, case.model, **options)


def test_a_cache_that_is_always_empty_is_no_finding(found):
    model = build("g (float[N,8] x, float[P,8] past) => (float[M,8] y) { y = Concat<axis=0>(past, x) }")
    assert "unvarying" not in found([{"x": x, "past": np.zeros((0, 8), F)} for x in ordinary()], model)


def test_one_sample_fed_again_and_again_is_noticed(found):
    assert "all 20 samples are the same" in found(feeds(ordinary(1) * 20))["unvarying"].summary


@pytest.mark.parametrize("shape", [lambda x: x.clip(0, 1), lambda x: np.eye(8, dtype=F)[x.argmax(axis=1)]])
def test_inputs_with_equal_extremes_still_vary(found, shape):
    assert "unvarying" not in found(feeds(map(shape, ordinary())))


# Enough samples


def test_ranges_that_still_grow_ask_for_more_samples(found):
    finding = found(feeds([x * (1 + i / 8) for i, x in enumerate(ordinary())]))["unsettled"]
    assert "widened 4 of the 4" in finding.summary


def test_few_samples_ask_for_more(found):
    assert "Only 3 samples" in found(feeds(ordinary(3)))["unsettled"].summary


def test_random_data_is_a_finding(example_model):
    assert "random" in [finding.kind for finding in calib.record(example_model, random=4).findings()]

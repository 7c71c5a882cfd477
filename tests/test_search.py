import re
from functools import partial

import numpy as np
import pytest
from cases import F, build, feeds, rand
from quantized import layers, normal, outputs, sqnr

import calib

UINT8 = {"activations": "uint8"}


@pytest.fixture
def out(tmp_path):
    return tmp_path / "int8.onnx"


@pytest.fixture
def chain(save):
    """Twenty mild layers. The input of the ninth, alone, has a huge value in every row."""
    steps = " ".join(f"m{i} = MatMul({'spiked' if i == 8 else f't{i}'}, w{i}) t{i + 1} = Sin(m{i})" for i in range(20))
    steps = steps.replace("m8 =", "peak = ReduceMax<axes=[1]>(t8) lift = Mul(peak, big) spiked = Add(t8, lift) m8 =")
    turns = {f"w{i}": np.linalg.qr(normal(8, 8, seed=i))[0] for i in range(20)}
    turns["w8"] -= turns["w8"].mean(0)
    return save(build(f"g (float[4,8] t0) => (float[4,8] t20) {{ {steps} }}", big=F(100), **turns))


CHAIN_SAMPLES = [{"t0": x / 2} for x in rand(4, 8, n=48)]


def test_the_example_gains_on_unseen_samples(cli, example_model, example_data, out, tmp_path):
    images = np.load(example_data)["image"]
    np.save(tmp_path / "known.npy", images[:128])
    stats, unseen = calib.record(example_model, images[:128], out=tmp_path / "stats.h5"), [{"image": images[128:]}]
    calib.quantize(example_model, stats, out, skip="error_diffusion", **UINT8)  # It would anticipate the fitting.
    before = sqnr(example_model, out, unseen)
    options = "--data", "known.npy", "--limit", 100, "--activations", "uint8", "--skip", "error_diffusion"
    text = cli("quantize", example_model, "stats.h5", "-o", out, *options).stdout
    searched, held = map(int, re.search(r"Searched on (\d+) samples.* On (\d+) more", text).groups())
    assert searched + held == 100 and searched > held > 0
    assert sqnr(example_model, out, unseen) > before + 1 and all(map(all, layers(out)))


@pytest.mark.parametrize(
    ("layer", "shape", "weight"),
    [
        ("Gemm<transB=1>(x, w)", (16, 64), (8, 64)),
        ("Conv<pads=[1,0,2,1], strides=[2,1], dilations=[1,2], group=2>(x, w)", (1, 8, 9, 9), (4, 4, 3, 3)),
        ('Conv<auto_pad="SAME_UPPER">(x, w)', (1, 8, 40), (4, 8, 5)),
    ],
)
def test_fitted_weights_use_correlations(save, out, layer, shape, weight):
    """With 16-bit activations, only the weights' rounding is left."""
    sizes = ",".join("?" * len(shape))
    path = save(build(f"g (float[{sizes}] x) => (float[{sizes}] y) {{ y = {layer} }}", w=normal(*weight)))
    ramp = np.linspace(-1, 1, shape[-1], dtype=F)
    samples = [{"x": normal(*shape, seed=at, scale=0.01) + ramp * (-1) ** at * (1 + at % 7 / 7)} for at in range(64)]
    stats, figures = calib.record(path, samples), []
    for data in (None, samples[:48]):
        calib.quantize(path, stats, out, data=data, activations="int16", skip="error_diffusion")
        figures.append(sqnr(path, out, samples[48:]))
    assert figures[1] > figures[0] + 5


def test_the_most_sensitive_layer_goes_to_float(chain, out):
    stats = calib.record(chain, CHAIN_SAMPLES)
    calib.quantize(chain, stats, out, skip="precision", **UINT8)
    before = sqnr(chain, out, CHAIN_SAMPLES)
    result = calib.quantize(chain, stats, out, data=CHAIN_SAMPLES, **UINT8)
    spared = [each.name for each in result.decisions if each.reason == "as the most sensitive"]
    assert "m8" in spared and len(spared) < 4 and result.share > 0.9
    assert sqnr(chain, out, CHAIN_SAMPLES) > before + 10
    assert result.outcome.after == pytest.approx(sqnr(chain, out, CHAIN_SAMPLES), abs=2)


def test_min_sqnr_leaves_only_what_it_must(chain, out):
    stats, counts = calib.record(chain, CHAIN_SAMPLES), []
    for least in (-5, 20, 33):
        calib.quantize(chain, stats, out, data=CHAIN_SAMPLES, min_sqnr=least, **UINT8)
        assert sqnr(chain, out, CHAIN_SAMPLES) >= least
        counts.append(sum(not all(types) for types in layers(out)))
    assert counts[:2] == [0, 1] and 1 < counts[2] < 20


def test_the_users_metric_decides_and_held_back_samples_can_overrule_it(save, out):
    wide = np.geomspace(1, 30, 8, dtype=F)
    path = save(build("g (float[4,8] x) => (float[4,8] y) { y = MatMul(x, w) }", w=normal(8, 8) / wide[:, None]))
    # Without smoothing, channels this far apart are clearly worse on any processor.
    samples = feeds([x * wide for x in rand(4, 8, n=40)])
    quantize = partial(calib.quantize, path, calib.record(path, samples), out, **UINT8)
    quantize()
    plain = outputs(out, samples)

    def error(wanted, actual):
        return float(sum(np.square(one["y"] - other["y"]).sum() for one, other in zip(wanted, actual, strict=True)))

    worst = quantize(data=samples, metric=error)
    assert worst.outcome.after > worst.outcome.before

    def two_faced(wanted, actual):
        """On the held-back samples, any departure from the plain model counts against a candidate."""
        if len(wanted) == worst.outcome.searched:
            return error(wanted, actual)
        return -sum(np.abs(plain - each["y"]).max(axis=(1, 2)).min() for each in actual)

    assert quantize(data=samples, metric=two_faced).outcome.overruled
    np.testing.assert_array_equal(outputs(out, samples), plain)


def test_state_is_carried_as_it_was_recorded(save, out):
    text = """g (float[1,8] x, float[1,8] state) => (float[1,8] y, float[1,8] next) {
        m = MatMul(state, w) s = Add(m, x) next = Tanh(s) y = MatMul(next, w) }"""
    path, samples = save(build(text, w=normal(8, 8, scale=0.2))), feeds(rand(1, 8, n=40))
    stats, seen = calib.record(path, samples, carry={"next": "state"}), []

    def metric(wanted, actual):
        seen.append(actual[0]["y"] - wanted[0]["y"])
        return 0.0

    calib.quantize(path, stats, out, data=samples, metric=metric, **UINT8)
    assert abs(np.array(seen)).max() < 0.05  # The held-back samples start from the state that they had.
    assert calib.compare(path, out, samples, carry={"next": "state"}).outputs["y"].sqnr > 30


def test_a_kernels_errors_cancel_on_smooth_pictures_with_no_data(save, out):
    path = save(build("g (float[1,8,16,16] x) => (float[1,8,14,14] y) { y = Conv(x, w) }", w=normal(8, 8, 3, 3)))
    samples = [{"x": normal(1, 8, 4, 4, seed=at).repeat(4, 2).repeat(4, 3)} for at in range(16)]
    stats, figures = calib.record(path, samples[:8]), []
    for skip in ("error_diffusion", ()):
        calib.quantize(path, stats, out, skip=skip)
        figures.append(sqnr(path, out, samples[8:]))
    assert figures[1] > figures[0] + 2

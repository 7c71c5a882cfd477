"""Random graphs with the features that ruin quantized models, and the harm that is predicted for a model's parts."""

import numpy as np
import pytest
from cases import F, build
from quantized import normal, sqnr

import calib

C = 16
WIDE = np.geomspace(0.05, 20, C, dtype=F)

# Each step turns {x} into {y}, both of about unit size. {t} is a fresh name, and {s} an earlier tensor.
STEPS = [
    "{t} = LAYER({x}, {plain}) {y} = Relu({t})",
    "{t} = LAYER({x}, {plain}) {y} = Add({t}, {s})",
    "{t} = LAYER({x}, {plain}) {t}g = Sigmoid({t}) {y} = Mul({t}g, {s})",
    # Uneven channels
    "{t} = LAYER({x}, {widening}) {t}r = Relu({t}) {y} = LAYER({t}r, {narrowing})",
    "{t} = LAYER({x}, {widening}) {y} = Div({t}, {sizes})",
    "{t} = Mul({x}, {sizes}) {t}a = Abs({t}) {y} = LAYER({t}a, {narrowing})",
    # Steep functions
    "{t} = LAYER({x}, {plain}) {t}m = Mul({t}, three) {y} = Tanh({t}m)",
    "{t} = LAYER({x}, {plain}) {t}m = Mul({t}, three) {y} = Sin({t}m)",
    "{t} = LAYER({x}, {plain}) {t}m = Mul({t}, {t}) {t}a = Add({t}m, tenth) {y} = Log({t}a)",
    "{t} = LAYER({x}, {plain}) {t}m = Mul({t}, three) {t}p = Softmax <axis = AXIS> ({t}m) {y} = Mul({t}p, three)",
]


def random_case(seed):
    """A model on tokens or on pictures, and samples. Its input may be in raw units, and may have rare peaks."""
    rng = np.random.default_rng(seed)
    pictures, raw, peaks = rng.random(3) < 0.5
    shape = (1, C, 8, 8) if pictures else (1, 64, C)

    def per_channel(values):
        return values.astype(F).reshape((C, 1, 1) if pictures else C)

    def layer(matrix):
        return (matrix.T[..., None, None] if pictures else matrix).astype(F)

    units = 10 ** rng.uniform(-2, 3, C) if raw else np.ones(C)
    means = rng.normal(0, 20 * raw, C)
    first = rng.normal(size=(C, C)) / 4
    constants = {"three": F(3), "tenth": F(0.1), "first": layer(first / units[:, None])}
    constants |= {"centre": per_channel(-means @ first), "last": layer(rng.normal(size=(C, C)) / 4)}
    lines, names = ["p = LAYER(x, first) h = Add(p, centre)"], ["h"]
    for at in range(rng.integers(1, 4)):
        sizes, (plain, widening, narrowing) = rng.permutation(WIDE), rng.normal(size=(3, C, C)) / 4
        own = {"plain": layer(plain), "sizes": per_channel(sizes)}
        own |= {"widening": layer(widening * sizes), "narrowing": layer(narrowing / sizes[:, None])}
        constants |= {f"{name}_{at}": values for name, values in own.items()}
        slots = {"x": names[-1], "y": f"y{at}", "t": f"t{at}", "s": rng.choice(names)}
        lines.append(rng.choice(STEPS).format(**slots, **{name: f"{name}_{at}" for name in own}))
        names.append(f"y{at}")
    text = " ".join([*lines, f"y = LAYER({names[-1]}, last)"])
    text = text.replace("LAYER", "Conv" if pictures else "MatMul").replace("AXIS", "1" if pictures else "-1")

    def sample():
        values = rng.normal(size=shape)
        values.flat[rng.integers(values.size)] += peaks * rng.uniform(10, 20)
        return {"x": ((values + per_channel(means)) * per_channel(units)).astype(F)}

    sizes, used = ",".join(map(str, shape)), {name: values for name, values in constants.items() if name in text}
    return build(f"g (float[{sizes}] x) => (float[{sizes}] y) {{ {text} }}", **used), [sample() for _ in range(32)]


@pytest.mark.parametrize("seed", range(40))
def test_a_random_graph_reaches_20_db_on_unseen_samples(save, tmp_path, seed):
    model, samples = random_case(seed)
    path, out, figures = save(model), tmp_path / "int8.onnx", {}
    stats = calib.record(path, samples[:24])
    for activations in (None, "uint8"):
        calib.quantize(path, stats, out, activations=activations, target="x86-vnni" if seed % 2 else "x86")
        figures[activations] = sqnr(path, out, samples[24:])
    assert min(figures.values()) >= 20, figures


def test_predicted_harm_ranks_layers_as_measured_harm_does(save, tmp_path):
    """Six branches are alike but for what follows them, so that no tensor's own statistics can tell them apart."""
    gains = [3, 0.1, 30, 1, 0.3, 10]
    lines = " ".join(f"n{i} = Neg(x) m{i} = MatMul(n{i}, w{i}) g{i} = Mul(m{i}, k{i})" for i in range(6))
    text = f"g (float[1,64,16] x) => (float[1,64,16] y) {{ {lines} s = Sum(g0, g1, g2, g3, g4, g5) y = MatMul(s, v) }}"
    weights = {f"w{i}": normal(C, C, seed=i) / 4 for i in range(6)} | {f"k{i}": F(k) for i, k in enumerate(gains)}
    path, out = save(build(text, v=normal(C, C) / 4, **weights)), tmp_path / "int8.onnx"
    samples = [{"x": normal(1, 64, C, seed=seed)} for seed in range(16)]
    stats, predicted, measured = calib.record(path, samples), [], []
    for name in (f"m{i}" for i in range(6)):
        result = calib.quantize(path, stats, out, include=name, activations="uint8", skip=["precision", "smoothing"])
        predicted += [-10 * np.log10(each.harm) for each in result.decisions if each.name == name]
        measured.append(sqnr(path, out, samples))
    assert np.argsort(predicted).tolist() == np.argsort(measured).tolist()
    np.testing.assert_allclose(predicted, measured, atol=3)
    harms = {tensor.name: harm for tensor, harm in zip(stats, stats.harm, strict=True)}
    assert np.argsort([-harms[f"n{i}"] for i in range(6)]).tolist() == np.argsort(measured).tolist()

"""The measure of a model's outputs: what each is taken for, and that no kind of damage hides from it."""

import gc
import json
import tracemalloc

import numpy as np
import onnx
import pytest
from cases import F, build

from calib import CalibError
from calib.comparison import latency
from calib.comparison.scorecard import Judge
from calib.core.labels import Classes
from calib.core.metrics import paired_interval, share_at_most
from calib.exec.graph.indexing import index
from calib.exec.graph.load import load


def normal(*shape, seed=0):
    return np.random.default_rng(seed).normal(size=shape).astype(F)


def db(signal, noise):
    return 10 * np.log10(np.square(signal, dtype=float).sum() / np.square(noise, dtype=float).sum())


def softmax(x):
    e = np.exp(x.astype(float) - x.max(-1, keepdims=True))
    return e / e.sum(-1, keepdims=True)


@pytest.fixture
def judge(tmp_path):
    def make(text, weights=None, **options):
        onnx.save(build(text, **weights or {}), tmp_path / "model.onnx")
        return Judge(index(load(tmp_path / "model.onnx")), **options)

    return make


@pytest.fixture
def card(judge):
    """A scorecard for a model whose only output, `y` by default, comes from the given last nodes."""

    def make(ending, wanted, actual, name="y", feed=None):
        scorecard = judge(f"g (float[] x, float[] w) => (float[] {name}) {{ {ending} }}").scorecard()
        for at, pair in enumerate(zip(wanted, actual, strict=True)):
            scorecard.add({name: pair[0]}, {name: pair[1]}, feed=feed, name=f"s{at}")
        return scorecard

    return make


LINEAR, CONV = "y = MatMul(x, w)", "y = Conv(x, w)"
DETECTOR = "b = Conv(x, w) s = Sigmoid(b) y = Concat <axis = 1> (b, s)"


@pytest.mark.parametrize(
    ("ending", "name", "values", "kind"),
    [
        (LINEAR, "y", normal(1, 1000), "logits"),
        ("logits = MatMul(x, w)", "logits", normal(1, 9, 64), "logits"),
        ("y = Softmax(x)", "y", softmax(normal(2, 10)), "probabilities"),
        (LINEAR, "y", normal(1, 512), "embedding"),
        ("y = LayerNormalization(x, w)", "y", normal(1, 7, 24), "embedding"),
        ("y = Tanh(x)", "y", np.tanh(normal(1, 768)), "embedding"),
        (CONV, "y", normal(1, 3, 16, 16), "image"),
        ("y = Tanh(x)", "y", normal(1, 16, 16, 3), "image"),
        ("y = Tanh(x)", "y", normal(1, 1, 512), "sound"),
        ("y = Sigmoid(x)", "y", 1 / (1 + np.exp(normal(1, 1, 16, 16))), "scores"),
        ("s = Sigmoid(x) y = ReduceMean(s)", "y", F([[0.9]]), "scores"),
        ("pred_boxes = MatMul(x, w)", "pred_boxes", normal(1, 20, 4), "boxes"),
        (DETECTOR, "y", normal(1, 84, 100), "boxes and scores"),
        ("y = ArgMax(x)", "y", np.arange(4), "integers"),
        (CONV, "y", normal(1, 8, 6, 6), "values"),
    ],
)
def test_kinds_and_their_figures(card, ending, name, values, kind):
    error = card(ending, [values], [values], name).outputs[name]
    assert error.kind == kind
    assert (error.top1 is not None) == (kind in ("logits", "probabilities", "integers"))


@pytest.mark.parametrize(
    ("ending", "shape"), [(CONV, (1, 3, 32, 32)), (LINEAR, (40, 10)), (LINEAR, (4, 256)), ("y = Tanh(x)", (1, 1, 4000))]
)
def test_a_bias_is_an_error(card, ending, shape):
    values = normal(*shape)
    scorecard = card(ending, [values], [values + 5])
    assert scorecard.sqnr == pytest.approx(-14, abs=1.5)
    assert "SQNR" in scorecard.broken


@pytest.mark.parametrize("shape", [(16, 10), (300, 1000), (40, 1)])
def test_a_large_mean_hides_nothing(card, shape):
    spread, noise = normal(*shape), normal(*shape, seed=1) / 10
    scorecard = card(LINEAR, [spread + 1000], [spread + 1000 + noise])
    centred = spread - spread.mean(-1 if shape[1] > 1 else None, keepdims=True)
    assert scorecard.sqnr == pytest.approx(db(centred, noise), abs=0.05)
    assert scorecard.noise == pytest.approx(10 ** (-scorecard.sqnr / 10))


def detections(box_size, seed):
    rng = np.random.default_rng(seed)
    scores = rng.uniform(0, 1e-4, (1, 20, 2000))
    scores[0, 0, :5] = 0.85
    return np.concatenate([rng.uniform(0, box_size, (1, 4, 2000)), scores], 1).astype(F)


@pytest.mark.parametrize("box_size", [640, 1])
@pytest.mark.parametrize("axes", [(0, 1, 2), (0, 2, 1)])
def test_boxes_do_not_hide_ruined_scores(card, box_size, axes):
    wanted = [detections(box_size, seed) for seed in range(3)]
    ruined, rounded = [each.copy() for each in wanted], [each.copy() for each in wanted]
    for a, b in zip(ruined, rounded, strict=True):
        a[:, 4:], b[:, 4:] = a[:, 4:].clip(0, 0.3), np.round(b[:, 4:] * 255) / 255
    wanted, ruined, rounded = ([each.transpose(axes) for each in side] for side in (wanted, ruined, rounded))
    bad, good = card(DETECTOR, wanted, ruined), card(DETECTOR, wanted, rounded)
    assert bad.sqnr < 5 and bad.broken and bad.outputs["y"].score_error == pytest.approx(0.55)
    assert good.sqnr > 30 and not good.broken


def test_scores_with_nothing_to_detect_are_not_broken(card):
    quiet = np.abs(normal(1, 8, 100)) * 1e-5
    assert not card("y = Sigmoid(x)", [quiet], [quiet * 0]).broken


def test_a_small_quantity_beside_a_large_one(card):
    wanted = normal(32, 2) * F([1e4, 0.1])
    assert card(LINEAR, [wanted], [wanted * F([1, 0])]).sqnr < 1


def test_near_ties_and_a_few_samples_raise_no_alarm(card):
    tied, clear = np.tile(normal(1, 100), (2, 64, 1))
    tied[:, :2], clear[:, :2] = (5.02, 5), (5.5, 5)
    swap = [1, 0, *range(2, 100)]
    near = card(LINEAR, [tied], [tied[:, swap]])
    assert near.outputs["y"].top1 == 0 and not near.broken
    assert not card(LINEAR, [clear[:3]], [clear[:3, swap]]).broken
    assert "0% of the time" in card(LINEAR, [clear], [clear[:, swap]]).broken


def test_nan_is_broken_unless_the_float_model_has_it_too(card):
    wanted = normal(4, 10)
    spoiled = np.where(np.arange(10) == 3, np.nan, wanted)
    bad = card(LINEAR, [wanted], [spoiled])
    assert bad.sqnr == -np.inf and "NaN" in bad.broken
    json.dumps(bad.as_json(), allow_nan=False)
    assert card(LINEAR, [spoiled], [spoiled]).sqnr == np.inf


def test_padding_is_left_out(card):
    wanted, mask = normal(2, 12, 64), (np.arange(12) < [[3], [7]]).astype(np.int64)
    noise = normal(2, 12, 64, seed=1) * np.where(mask, 0.01, 10)[..., None]
    assert card(LINEAR, [wanted], [wanted + noise], feed={"attention_mask": mask}).sqnr == pytest.approx(40, abs=1)


LANGUAGE_MODEL = """g (int64[B,S] ids, float[B,2,P,4] past) => (float[B,S,50] out, float[B,2,T,4] present) {
    e = Gather(table, ids) out = MatMul(e, head) present = Identity(past) }"""


def test_a_language_model_has_kl_and_perplexity_and_its_cache_does_not_count(judge):
    scorecard = judge(LANGUAGE_MODEL, {"table": normal(50, 8), "head": normal(8, 50)}).scorecard()
    ids, cache = np.random.default_rng(0).integers(0, 50, (2, 900)), normal(2, 2, 9, 4)
    wanted = normal(2, 900, 50) * 2 - 100
    actual = wanted + normal(2, 900, 50, seed=1) / 5 + 7
    scorecard.add({"out": wanted, "present": cache}, {"out": actual, "present": -cache}, feed={"ids": ids})
    error, p, q = scorecard.outputs["out"], softmax(wanted), softmax(actual)
    assert error.kl == pytest.approx((p * np.log(p / q)).sum(-1).mean(), rel=1e-3)
    for found, each in ((error.reference_perplexity, p), (error.perplexity, q)):
        assert found == pytest.approx(
            np.exp(-np.log(np.take_along_axis(each[:, :-1], ids[:, 1:, None], 2)).mean()), 1e-4
        )
    assert scorecard.sqnr == pytest.approx(20, abs=0.2)
    assert scorecard.outputs["present"].kind == "cache" and not scorecard.outputs["present"].judged


TWO = "g (float[] x, float[] h) => (float[] y, float[] z) { y = MatMul(x, h) z = Tanh(y) }"


def test_carried_state_counts_only_if_it_is_asked_for(judge):
    values = normal(4, 10)
    for options, ignored in (({"carry": {"z": "h"}}, True), ({"carry": {"z": "h"}, "outputs": ["z*"]}, False)):
        scorecard = judge(TWO, **options).scorecard()
        scorecard.add({"y": values, "z": values}, {"y": values, "z": -values})
        assert (scorecard.sqnr == np.inf) == ignored
    with pytest.raises(CalibError, match="matches no output"):
        judge(TWO, outputs=["nothing"])


def test_an_output_whose_length_follows_the_data_does_not_steer(judge):
    text = (
        "g (float[] x, float[] w) => (float[] y, float[] z) { y = MatMul(x, w) k = Greater(y, x) z = Compress(y, k) }"
    )
    scorecard, values = judge(text).scorecard(), normal(4, 10)
    scorecard.add({"y": values, "z": normal(5)}, {"y": values * 1.01, "z": normal(5, seed=1)})
    assert scorecard.sqnr > 35
    scorecard.add({"y": values, "z": normal(5)}, {"y": values * 1.01, "z": normal(6)})
    assert scorecard.sqnr > 35 and "length differs on 1 of 2" in scorecard.outputs["z"].note


def test_lists_of_detections_are_matched_and_losing_them_is_broken(card):
    boxes = normal(9, 6) * 100
    assert card("b = Conv(x, w) y = Compress(x, b)", [boxes], [boxes[::-1] + 0.1]).sqnr > 50
    assert card(CONV, [boxes], [boxes[:0:-1] + 0.1]).sqnr == pytest.approx(20 * np.log10(9))
    assert card(CONV, [boxes] * 4, [boxes[:0]] * 4).broken


def test_sound_of_another_length_is_judged_by_its_spectrum(card):
    tone = np.sin(np.arange(8000, dtype=F) / 5).reshape(1, 1, -1)
    assert card("y = Tanh(x)", [tone], [tone[..., 7:]]).sqnr > 30
    assert card("y = Tanh(x)", [tone], [normal(1, 1, 7993)]).broken


def test_accuracy_and_the_worst_samples(judge):
    scorecard = judge("g (float[] x, float[] w) => (float[] y) { y = MatMul(x, w) }").scorecard()
    answers = np.eye(3, dtype=F)[:, None]
    for at, (ours, theirs) in enumerate([(0, 0)] * 15 + [(1, 1), (0, 2), (0, 2), (0, 2), (1, 0)]):
        scorecard.add({"y": answers[ours]}, {"y": answers[theirs]}, name=f"s{at}", truth=0)
    accuracy = scorecard.accuracy
    assert (accuracy.reference, accuracy.quantized, accuracy.drop) == (90, 80, 10)
    assert accuracy.interval[0] < 0 < 10 < accuracy.interval[1] and "too few" in "".join(scorecard.lines())
    assert {sample.name for sample in scorecard.worst} == {"s16", "s17", "s18", "s19"}
    with pytest.raises(CalibError, match="none of the model's 3 classes"):
        scorecard.add({"y": answers[0]}, {"y": answers[0]}, truth=3)


def test_a_near_tie_is_not_the_worst_sample(card):
    wanted = [np.array([[4, -4]], F)] * 3 + [np.array([[0.01, -0.01]], F)]
    actual = [wanted[0], wanted[1] + F([2, -2]), wanted[2], wanted[3] + F([0.1, -0.1])]
    worst = card(LINEAR, wanted, actual).worst
    assert [sample.name for sample in worst] == ["s1", "s3"] and worst[1].sqnr > 20


def test_a_flat_forecast_with_a_small_error_is_not_broken(card):
    wanted = normal(32, 1, 1) * 100 + normal(32, 1, 24, seed=1)
    error = normal(32, 1, 24, seed=2)
    scorecard = card(LINEAR, wanted, wanted + error)
    assert not scorecard.broken and scorecard.outputs["y"].top1 is None
    assert scorecard.sqnr == pytest.approx(db(wanted - wanted.mean(axis=0), error), abs=0.01)
    assert card("logits = MatMul(x, w)", wanted, wanted + error, name="logits").broken


def test_quantities_that_no_longer_follow_the_input_are_broken(card):
    means = F([[100, 300, 900]])
    wanted = means + normal(32, 1, 3)
    assert card(LINEAR, wanted, [means] * 32).broken
    assert not card(LINEAR, wanted, wanted + normal(32, 1, 3, seed=1) / 100).broken
    assert not card(LINEAR, [means] * 32, [means + 0.01] * 32).broken


def test_lost_detections_count(card, judge):
    boxes = normal(10, 4)
    one_lost = card("y = Compress(x, w)", [boxes] * 8, [boxes[:9]] * 8)
    assert one_lost.sqnr == pytest.approx(20) and not one_lost.broken
    assert card("y = Compress(x, w)", [boxes] * 8, [boxes[:6]] * 8).broken
    beside = judge("g (float[] x, float[] w) => (float[] y, float[] z) { y = Compress(x, w) z = Neg(x) }").scorecard()
    for _ in range(8):
        beside.add({"y": boxes, "z": boxes}, {"y": boxes[:0], "z": boxes})
    assert "'y' has 0 values" in beside.broken


def test_nan_in_the_float_model_is_no_success(card):
    nan, values = np.full((1, 10), np.nan, F), normal(1, 10)
    nothing = card(LINEAR, [nan] * 2, [values] * 2)
    assert nothing.sqnr == -np.inf and "float model gives only NaN" in nothing.broken
    assert "NaN on 1 of 2 samples" in card(LINEAR, [nan, values], [values, values]).lines()[0]


def test_outputs_that_are_always_empty_say_so(card):
    assert "nothing was measured" in card(LINEAR, [normal(0, 6)] * 2, [normal(0, 6)] * 2).lines()[0]


@pytest.mark.parametrize("name", ["src_key_padding_mask", "bool_masked_pos", "global_attention_mask"])
def test_other_masks_hide_nothing(card, name):
    wanted, mask = normal(1, 4, 10), np.array([[0, 0, 0, 1]])
    actual = wanted * mask[..., None].astype(F)
    assert card(LINEAR, [wanted], [actual], feed={name: mask}).sqnr < 3
    assert card(LINEAR, [wanted], [actual], feed={"attention_mask": mask}).sqnr == np.inf


@pytest.mark.parametrize("count", [4, 128])
def test_class_folders_give_accuracy_for_any_number_of_classes(judge, count):
    classes = Classes(folders=tuple(range(count)))
    scorecard = judge(f"g (float[] x, float[] w) => (float[] y) {{ {LINEAR} }}").scorecard(classes, needs_labels=False)
    logits = normal(1, count)
    scorecard.add({"y": logits}, {"y": -logits}, truth=int(logits.argmax()))
    assert (scorecard.accuracy.reference, scorecard.accuracy.quantized) == (100, 0)


def test_intervals_hold_the_truth_95_times_in_100():
    rng = np.random.default_rng(0)
    draws = rng.multinomial(200, [0.08, 0.03, 0.89], 2000)
    bounds = np.array([paired_interval(lost, gained, 200) for lost, gained, _ in draws])
    assert 0.93 < np.mean((bounds[:, 0] <= 0.05) & (bounds[:, 1] >= 0.05)) < 0.98
    assert 0.96 < np.mean([share_at_most(hits, 100) >= 0.85 for hits in rng.binomial(100, 0.85, 2000)]) < 0.995


def test_memory_does_not_grow_with_the_samples(card):
    values, held = normal(4, 10), []
    for count in (50, 500):
        tracemalloc.start()
        scorecard = card(LINEAR, [values] * count, [values + 1] * count)
        gc.collect()
        held.append(tracemalloc.get_traced_memory()[0])
        tracemalloc.stop()
    assert scorecard.samples == 500 and held[1] < held[0] + 5_000


def test_latency_is_each_side_at_its_best(monkeypatch):
    costs = iter([9, 2, 1, 7, 5, 3])
    monkeypatch.setattr(latency, "timed", lambda call, on_cpu: (next(costs), None))
    assert latency.race([(None, None)], seconds=0) == (1, 2)


def test_no_figure_is_a_negative_zero(card):
    wanted = normal(1, 10)
    wanted -= wanted.mean()
    scorecard = card(LINEAR, [wanted], [wanted * F(-0.001)])
    assert "SQNR 0.0 dB" in scorecard.lines()[0] and "only 0.0 dB" in scorecard.broken

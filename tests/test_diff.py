import json

import numpy as np
import pytest
from cases import CASES, F, W, build, feeds, rand

import calib

A = np.array(rand(256, 8, n=8))
B = np.array(rand(256, 8, n=8, seed=1)) * 2 + 1
MODEL = "g (float[N,8] x) => (float[N,8] y) { h = MatMul(x, w) y = Relu(h) }"


@pytest.fixture
def record(save, tmp_path):
    def run(xs, name, text=MODEL, w=W, **options):
        return calib.record(save(build(text, w=w), f"{name}.onnx"), feeds(xs), out=tmp_path / f"{name}.h5", **options)

    return run


def values(xs):
    return {"x": xs.ravel(), "h": (xs @ W).ravel(), "y": np.maximum(xs @ W, 0).ravel()}


@pytest.mark.parametrize("method", ["minmax", "percentile", "mean"])
def test_figures_agree_with_numpy(record, method):
    a = record(A, "a")
    found = calib.diff(a, record(B, "b"), method)
    assert {change.name for change in found.tensors} == {"x", "h", "y"}
    for change in found.tensors:
        old, new = np.sort(values(A)[change.name]), np.sort(values(B)[change.name])
        low, high = a[change.name].range(method)
        assert (change.a_low, change.a_high) == (low, high)
        assert change.clipped == pytest.approx(((new < low) | (new > high)).mean(), rel=0.02)
        cuts = np.concatenate([old, new])
        gaps = np.searchsorted(old, cuts, "right") - np.searchsorted(new, cuts, "right")
        assert change.distance == pytest.approx(np.abs(gaps).max() / len(old), abs=0.003)
        if method == "minmax":
            assert change.growth == pytest.approx(np.ptp(new) / np.ptp(old), rel=1e-4)
    assert found.clipped == found.tensors[0].clipped == max(change.clipped for change in found.tensors)


def test_values_that_saturate_at_the_limit_are_not_clipped(record):
    b = B.clip(0, 1)
    b[0, 0, 0] = 5
    changes = {change.name: change for change in calib.diff(record(A.clip(0, 1), "a"), record(b, "b")).tensors}
    assert 1 / b.size <= changes["x"].clipped < 0.002


def test_new_nan_counts_as_clipped(record):
    b = A.copy()
    b[:2] = np.nan
    changes = {change.name: change for change in calib.diff(record(A, "a"), record(b, "b")).tensors}
    assert changes["x"].clipped == 0.25


def test_a_branch_that_a_never_took_is_wholly_clipped(save):
    case = CASES["if_branches"]()
    a, b = (calib.record(save(case.model), samples) for samples in (case.samples[::2], case.samples))
    assert {change.name for change in calib.diff(a, b).tensors if change.clipped == 1} == {"em", "q"}


def test_fingerprints_match_before_names(record):
    swapped = "g (float[N,8] x) => (float[N,8] h) { y = MatMul(x, w) h = Relu(y) }"
    found = calib.diff(record(A, "a"), record(A, "b", swapped))
    assert {(c.a_name, c.name, c.matched_by) for c in found.tensors} == {
        ("x", "x", "fingerprint"),
        ("h", "y", "fingerprint"),
        ("y", "h", "fingerprint"),
    }
    assert found.clipped == 0


def test_a_retrained_model_matches_by_name(record):
    changed = "g (float[N,8] x) => (float[N,8] z) { h = MatMul(x, w) z = Tanh(h) }"
    found = calib.diff(record(A, "a"), record(A, "b", changed, W * F(2)))
    assert [(c.name, c.matched_by, c.growth) for c in found.tensors] == [("h", "name", 2), ("x", "fingerprint", 1)]
    assert (found.only_in_a, found.only_in_b) == (["y"], ["z"])


def test_unrelated_models_are_refused(record, example_dump):
    with pytest.raises(calib.CalibError, match="share no operation"):
        calib.diff(record(A, "a"), example_dump)


def test_an_empty_shard_does_not_pass_for_one_that_fits(record):
    empty = record(A[:2], "b", shard="5/8")
    assert [finding.kind for finding in empty.findings()] == ["unsettled"]
    with pytest.raises(calib.CalibError, match=r"b\.h5 holds no samples"):
        calib.diff(record(A, "a"), empty)


def test_the_gate(record, cli):
    share = calib.diff(record(A, "a"), record(B, "b")).clipped
    assert "would clip 3 of b's tensors" in cli("diff", "a.h5", "b.h5", "--fail-above", share * 1.01).stdout
    failed = cli("diff", "a.h5", "b.h5", "--json", "--fail-above", f"{99 * share}%", status=1)
    assert json.loads(failed.stdout)["clipped"] == share
    assert "would be clipped" in failed.stderr
    cli("diff", "a.h5", "a.h5", "--fail-above", 0)
    assert "such as 0.01 or 1%" in cli("diff", "a.h5", "b.h5", "--fail-above", 5, status=2).stderr


def test_without_histograms_the_share_is_unknown_and_the_gate_stays_shut(record, cli):
    a, b = record(A, "a", minmax_only=True), record(B, "b", minmax_only=True)
    assert calib.diff(a, b).clipped is None
    assert calib.diff(a, a).clipped == 0
    assert calib.diff(a, record(B, "full")).clipped > 0.05
    assert "--minmax-only" in cli("diff", "a.h5", "b.h5", "--fail-above", "50%", status=1).stderr

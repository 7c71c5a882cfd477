"""Work that runs side by side gives what it gives on one thread, and leaves the process's settings as they were."""

import numpy as np
import onnx
import pytest
from cases import F, build, feeds, rand
from threadpoolctl import threadpool_info, threadpool_limits

import calib
from calib.api import quantizing
from calib.exec.run import threads
from calib.quant.search.hessians import Hessian

WIDTH = 500


def blas_counts():
    return {each["num_threads"] for each in threadpool_info() if each["user_api"] == "blas"}


@pytest.fixture
def model(save):
    """The first and the last layer read one tensor, with another layer between them."""
    text = f"""g (float[1,64,{WIDTH}] x) => (float[1,64,32] y) {{
        a = MatMul(x, u) b = Add(a, bias) r = Relu(b) c = MatMul(r, v) d = MatMul(x, w) y = Add(c, d) }}"""
    u, w = rand(WIDTH, 32, n=2)
    return save(build(text, u=u, w=w, v=rand(32, 32)[0] / 6, bias=np.ones(32, F)))


@pytest.fixture
def samples():
    mixing = rand(40, WIDTH, seed=1)[0]
    return feeds([x @ mixing for x in rand(1, 64, 40, n=21, seed=2)])


def test_the_users_blas_threads_are_back_after_a_run_and_after_an_error(model, samples, tmp_path):
    with threadpool_limits(3, "blas"):
        calib.quantize(model, samples, tmp_path / "int8.onnx", search=True)
        assert blas_counts() == {3}
        with pytest.raises(calib.CalibError):
            calib.quantize(model, samples[:1], tmp_path / "int8.onnx", search=True)
        assert blas_counts() == {3}
        with pytest.raises(ZeroDivisionError):  # The error above comes before any limit is set.
            threads.side_by_side(lambda number: 1 / number, [1, 0], 2)
        assert blas_counts() == {3}


def test_the_users_limit_is_never_passed_and_holds_for_their_metric(model, samples, tmp_path, monkeypatch):
    monkeypatch.setattr(threads, "cpus", lambda: 8)
    seen = set()

    def metric(wanted, actual):
        seen.update(blas_counts())
        return 0.0

    with threadpool_limits(3, "blas"):
        assert max(threads.side_by_side(lambda _: blas_counts(), [0], 1)[0]) == 3
        assert min(threads.side_by_side(lambda _: blas_counts(), range(4), 4)[0]) == 2
        calib.quantize(model, samples, tmp_path / "int8.onnx", metric=metric)
    assert seen == {3}


def test_limits_may_end_in_the_order_in_which_they_began():
    with threadpool_limits(3, "blas"):
        first, second = threads.blas_threads(1), threads.blas_threads(2)
        first.__enter__()
        second.__enter__()
        first.__exit__(None, None, None)
        second.__exit__(None, None, None)
        assert blas_counts() == {3}


def test_the_search_fits_the_same_weights_on_any_number_of_threads(model, samples, tmp_path, monkeypatch):
    written = []
    for count in (1, 4):
        for module in (threads, quantizing):
            monkeypatch.setattr(module, "cpus", lambda count=count: count)
        result = calib.quantize(model, samples, tmp_path / "int4.onnx", weights="int4", search=True)
        assert result.outcome.kept == ["fitted weights and biases"]
        written.append(list(onnx.load(tmp_path / "int4.onnx").graph.initializer))
    assert written[0] == written[1]


def test_the_products_of_a_wide_layer_are_numpys(model, samples, tmp_path, monkeypatch):
    seen, add = {}, Hessian.add

    def adding(hessian, values):
        seen.setdefault(hessian, []).append(values.reshape(-1, values.shape[-1]).astype(np.float64))
        add(hessian, values)

    monkeypatch.setattr(Hessian, "add", adding)
    calib.quantize(model, samples, tmp_path / "int4.onnx", weights="int4", search=True)
    wide = {hessian: np.concatenate(rows) for hessian, rows in seen.items() if rows[0].shape[1] == WIDTH}
    # The layer with a bias gets the covariance, and the one without gets the plain products.
    (with_bias, rows), (without, _) = wide.items()
    apart = ~np.eye(WIDTH, dtype=bool)  # The diagonal is damped.
    for hessian, wanted in ((with_bias, np.cov(rows.T, bias=True)), (without, rows.T @ rows / len(rows))):
        np.testing.assert_allclose(hessian.matrix()[0][apart], wanted[apart], atol=1e-5 * wanted.max())

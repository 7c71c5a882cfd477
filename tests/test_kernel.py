"""The compiled kernel: the shapes at which its vectors end, and what it relies on in Numba, NumPy and ONNX Runtime."""

import copy
import importlib.util
import itertools
import os
import subprocess
import sys

import numba
import numpy as np
import pytest
from cases import build, feeds, rand
from oracle import assert_channels, bin_counts

import calib
from calib.exec.plan.layout import Layout, RowLayout, TapView
from calib.exec.run.segment import Segment
from calib.exec.stats import compiling, kernel
from calib.exec.stats.tally import Tally

F = np.float32


@pytest.mark.parametrize("channels", [1, 3, 16, 37])
def test_runs_and_rows_of_any_length(save, channels):
    text = """g (float[N,C,L] x) => (float[] a, float[] b) {
        relu = Relu(x) a = Conv(relu, k) turned = Transpose<perm=[0,2,1]>(x) rows = Neg(turned) b = MatMul(rows, w) }"""
    path = save(build(text, k=np.ones((1, channels, 1), F), w=np.ones((channels, 1), F)))
    for batch, length in itertools.product([1, 9], [1, 2, 15, 16, 17, 49, 130]):
        xs = rand(batch, channels, length, n=2)
        stats = calib.record(path, feeds(xs))
        truth = {"x": xs, "relu": [np.maximum(x, 0) for x in xs], "rows": [-x.transpose(0, 2, 1) for x in xs]}
        for name, arrays in truth.items():
            assert_channels(stats[name], arrays)
            assert dict(zip(*stats[name].histogram, strict=True)) == bin_counts(arrays)


@pytest.mark.parametrize("size", [5, 5000])
def test_a_bin_counts_past_32_bits(size):
    """Doubling and adding one, 32 times, counts each value 2**32 - 1 times. Once more makes its counter overflow."""
    values = np.random.default_rng(0).standard_normal(size, F)
    layout = Layout([RowLayout([TapView(0, -np.inf, np.inf, None)], 0, False)], 1, True)
    tally, sample = Tally(layout), kernel.SampleTally(np.full((1, 3), np.nan), np.full(1, -1), np.zeros((3, 0)))
    for _ in range(32):
        tally.absorb(copy.deepcopy(tally))
        tally.add(np.zeros(1, np.int64), [values], False, sample)
    tally.add(np.zeros(1, np.int64), [values], False, sample)
    tally.absorb(copy.deepcopy(tally))
    assert dict(zip(*tally.histogram(0), strict=True)) == {bin_: n << 33 for bin_, n in bin_counts(values).items()}


@pytest.mark.parametrize("special", [1.0, np.inf, np.nan])
def test_two_scans_that_share_the_counting_count_each_value_once(save, special):
    text = "g (float[2,5,331] x) => (float[] a, float[] b) { a = Conv(x, k) relu = Relu(x) b = Conv(relu, k) }"
    xs = rand(2, 5, 331, n=2)
    xs[1][1, 2, 77] = special
    stats = calib.record(save(build(text, k=np.ones((1, 5, 1), F))), feeds(xs))
    for name, arrays in {"x": xs, "relu": [np.maximum(x, 0) for x in xs]}.items():
        assert_channels(stats[name], arrays)
        assert dict(zip(*stats[name].histogram, strict=True)) == bin_counts(arrays)


def imported(source):
    """As a new process would, with nothing compiled yet."""
    specification = importlib.util.spec_from_file_location(source.stem, source)
    module = importlib.util.module_from_spec(specification)
    specification.loader.exec_module(module)
    return module


@pytest.fixture
def source(tmp_path, monkeypatch):
    monkeypatch.setattr(numba.config, "CACHE_DIR", str(tmp_path / "cache"))
    text = "from calib.exec.stats.compiling import compiled\n@compiled\ndef scaled(x): return x * 1234567.0\n"
    (tmp_path / "tiny.py").write_text(text)
    monkeypatch.setitem(sys.modules, "tiny", imported(tmp_path / "tiny.py"))
    assert imported(tmp_path / "tiny.py").scaled(1.0) == 1234567
    return tmp_path / "tiny.py"


DAMAGES = {
    "empty": lambda content: b"",
    "cut": lambda content: content[: len(content) // 2],
    "zeroed": lambda content: bytes(len(content)),
    "a constant in the machine code": lambda content: content.replace(*(np.float64(x).tobytes() for x in (1234567, 7))),
}


@pytest.mark.parametrize("suffix", ["nbi", "nbc"])
@pytest.mark.parametrize("damage", DAMAGES)
def test_a_damaged_cache_file_is_replaced(source, tmp_path, suffix, damage):
    [file] = tmp_path.rglob(f"*.{suffix}")
    file.write_bytes(DAMAGES[damage](file.read_bytes()))
    assert imported(source).scaled(2.0) == 2469134
    later = imported(source).scaled
    assert (later(2.0), len(later.stats.cache_hits)) == (2469134, 1)


@pytest.mark.parametrize("private", ["FunctionCache", "CompileResultCacheImpl", "Cache._load_overload"])
def test_a_numba_without_the_private_parts_of_its_cache_still_compiles(source, monkeypatch, private):
    monkeypatch.delattr(f"numba.core.caching.{private}")
    monkeypatch.setattr(compiling, "_cache_class", compiling._cache_class.__wrapped__)
    assert imported(source).scaled(2.0) == 2469134


def test_a_numba_that_does_not_compile_is_named(example_model):
    script = f"import calib; calib.record({str(example_model)!r}, random=1)"
    environment = os.environ | {"NUMBA_DISABLE_JIT": "1"}
    result = subprocess.run([sys.executable, "-c", script], env=environment, capture_output=True, text=True)
    assert "CalibError" in result.stderr.splitlines()[-1]
    assert "unset NUMBA_DISABLE_JIT" in result.stderr.splitlines()[-1]


@pytest.mark.parametrize("field", ["_TYPE", "_DATA", "_RANK", "_DIMS"])
def test_a_numpy_whose_arrays_have_other_fields_is_refused(example_model, monkeypatch, field):
    monkeypatch.setattr(kernel, field, getattr(kernel, field) + 1)
    kernel.check_array_layout.cache_clear()
    with pytest.raises(calib.CalibError, match="cannot read the arrays of NumPy"):
        calib.record(example_model, random=1)


@pytest.mark.parametrize("disguise", [np.asfortranarray, np.ma.array])
def test_a_runtime_that_gives_other_arrays_is_refused(save, monkeypatch, disguise):
    run = Segment.run
    monkeypatch.setattr(Segment, "run", lambda self, values: list(map(disguise, run(self, values))))
    with pytest.raises(calib.CalibError, match="not a contiguous NumPy array"):
        calib.record(save(build("g (float[2,3] x) => (float[2,3] y) { y = Neg(x) }")), feeds(rand(2, 3)))

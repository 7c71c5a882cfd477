"""Shards, and `calib merge`."""

import struct
import subprocess
import sys
import tracemalloc
import warnings
from dataclasses import replace

import numpy as np
import pytest
from cases import build, chain
from hypothesis import given
from hypothesis import strategies as st
from oracle import assert_holds, assert_identical
from runs import CARRY, assert_same_dump, attention, left_in, recurrent, samples, sequences

import calib
from calib.core import samples as rows
from calib.io import dumpfile, minmaxfile
from calib.merging import MissingShardsWarning

pytestmark = pytest.mark.filterwarnings("error::calib.merging.MissingShardsWarning")


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    folder = tmp_path_factory.mktemp("models")
    for builder in (attention, recurrent):
        (folder / builder.__name__).write_bytes(builder().SerializeToString())
    return folder


@pytest.fixture
def model(models):
    return models / "attention"


@given(
    lengths=st.lists(st.integers(1, 9), min_size=1, max_size=6),
    carry=st.booleans(),
    minmax_only=st.booleans(),
    order=st.integers(1, 6).flatmap(lambda n: st.permutations(range(n))),
    workers=st.lists(st.integers(1, 4), min_size=6, max_size=6),
    first=st.integers(1, 6),
)
def test_any_split_order_and_workers_give_the_single_run(models, lengths, carry, minmax_only, order, workers, first):
    model, data = (models / "recurrent", sequences(lengths)) if carry else (models / "attention", samples(sum(lengths)))
    options = {"minmax_only": minmax_only, "carry": CARRY if carry else None}
    shards = [calib.record(model, data, shard=(i, len(order)), workers=workers[i], **options) for i in order]
    with warnings.catch_warnings(action="ignore", category=MissingShardsWarning):
        early = calib.merge(shards[:first])
    merged = calib.merge([*shards[first:], early])
    assert_same_dump(merged, calib.record(model, data, workers=1, **options), shards=True)
    assert_holds([merged["x"]], [feed["x"] for feed in data])
    assert merged["x"].per_sample.tolist() == [[feed["x"].min(), feed["x"].max()] for feed in data]


def test_a_shard_takes_every_nth_sample(model):
    assert calib.record(model, samples(11), shard="1/4").dump.samples.index.tolist() == [1, 5, 9]


def test_with_carried_state_a_shard_takes_every_nth_sequence(models):
    stats = calib.record(models / "recurrent", sequences([2, 3, 1, 2]), carry=CARRY, shard="1/2")
    assert stats.dump.samples.index.tolist() == [2, 3, 4, 6, 7]


@pytest.mark.parametrize("shard", ["4/4", "-1/4", "0/0", "1", "a/b", (1, 2, 3), (0.5, 2), 3])
def test_a_shard_that_does_not_exist_is_refused(model, shard):
    with pytest.raises(calib.CalibError, match=r"I from 0|`shard` takes"):
        calib.record(model, samples(2), shard=shard)


def test_a_shard_of_no_data_is_refused(model):
    with pytest.raises(calib.CalibError, match=r"no samples|empty"):
        calib.record(model, iter([]), shard="1/2")


def test_a_shard_can_be_split_further(model):
    parts = [calib.record(model, samples(13), shard=shard) for shard in ("3/4", "0/2", "1/4")]
    assert_same_dump(calib.merge(parts), calib.record(model, samples(13)), shards=True)
    with pytest.warns(MissingShardsWarning, match="cover 3/4"):
        calib.merge(parts[:2])


def test_dumps_of_different_data_merge_in_any_order(model):
    silence = [{"x": np.zeros((1, 8), np.float32)}]
    data = [silence + samples(n, seed=n) for n in (3, 4, 5)]
    a, b, c = (calib.record(model, each) for each in data)
    merged = calib.merge([a, b, c])
    assert (merged.samples, len(merged.dump.datasets)) == (15, 3)
    assert_holds([merged["x"]], [feed["x"] for each in data for feed in each])
    assert_same_dump(calib.merge([c, calib.merge([b, a])]), merged, shards=True)
    with pytest.raises(calib.CalibError, match="same samples"):
        calib.merge([merged, b])


def test_shards_of_two_datasets_find_their_own(model, tmp_path):
    for seed, name in enumerate("ab"):
        np.savez(tmp_path / name, x=np.concatenate([feed["x"] for feed in samples(5, seed)]))
    files = [tmp_path / "b.npz", tmp_path / "a.npz"]
    merged = calib.merge(calib.record(model, file, shard=(i, 2)) for i in (1, 0) for file in files)
    assert [dataset.name for dataset in merged.dump.datasets] == ["a.npz", "b.npz"]
    assert_same_dump(merged, calib.merge(calib.record(model, file) for file in files), shards=True)


@pytest.mark.parametrize("shards", [("0/2", "1/2", "0/2"), ("0/2", "0/3"), ("1/2", None), ("8/9", "8/9")])
def test_samples_are_never_counted_twice(model, shards):
    with pytest.raises(calib.CalibError, match="each shard once"):
        calib.merge([calib.record(model, samples(7), shard=shard) for shard in shards])


def test_the_start_of_a_dataset_does_not_merge_with_all_of_it(model):
    with pytest.raises(calib.CalibError, match="3 of the same samples"):
        calib.merge([calib.record(model, iter(samples(3))), calib.record(model, samples(7))])


def test_another_model_is_refused(save):
    one, other = (
        calib.record(
            save(build("g (float[1,8] x) => (float[1,8] y) { y = Mul(x, k) }", k=np.float32(k))), samples(2, k)
        )
        for k in (1, 2)
    )
    with pytest.raises(calib.CalibError, match="different models"):
        calib.merge([one, other])


@pytest.mark.parametrize("options", [{"minmax_only": True}, {"carry": CARRY}, {"set": {"state": 1}}])
def test_options_that_change_the_statistics_are_refused(models, options):
    plain = {"set": {"state": 0}}
    a = calib.record(models / "recurrent", samples(3), **plain)
    b = calib.record(models / "recurrent", samples(3, seed=1), **plain | options)
    with pytest.raises(calib.CalibError, match="--" + next(iter(options)).replace("_", "-")):
        calib.merge([a, b])


def test_shards_from_machines_of_different_sizes_merge(model):
    a, b = (calib.record(model, samples(6), shard=(i, 2), memory=size) for i, size in enumerate(["1G", "4G"]))
    assert_identical(calib.merge([a, b]), calib.record(model, samples(6)), shards=True)
    assert_same_dump(calib.merge([a, b]), calib.merge([b, a]), shards=True)


def test_a_file_of_one_is_refused(tmp_path):
    (tmp_path / "minmax.bin").write_bytes(minmaxfile.MAGIC + struct.pack("<7I2f", 1, 1, 1, 0, 0, 0, 0, -1, 1))
    assert calib.load(tmp_path / "minmax.bin").samples == 1
    with pytest.raises(calib.CalibError, match="file of ONE"):
        calib.merge([tmp_path / "minmax.bin"])


def test_the_probe_is_kept(model):
    a, b = (calib.record(model, samples(4), shard=(i, 2)) for i in range(2))
    probe = np.ones((len(a), 3))
    a.dump, b.dump = replace(a.dump, probe=None), replace(b.dump, probe=probe)
    np.testing.assert_array_equal(calib.merge([a, b]).dump.probe, probe)


def test_rows_stream_through_a_merge(save, tmp_path, monkeypatch):
    monkeypatch.setattr(dumpfile, "EAGER_BYTES", 0)
    one = calib.record(save(chain(400)), [{"t0": np.ones((1, 8), np.float32)}], minmax_only=True).dump
    for number in range(20):
        many = replace(rows.concatenate([one.samples] * 500), index=np.arange(500), digest=np.full(500, number, "u8"))
        dumpfile.write(tmp_path / f"{number}.h5", replace(one, samples=many))
    tracemalloc.start()
    merged = calib.merge(sorted(tmp_path.glob("*.h5")), tmp_path / "all")
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert merged["t0"].per_sample.tolist() == [[1, 1]] * 10_000
    assert peak < (tmp_path / "all").stat().st_size / 2


def test_command_line(cli, model, tmp_path):
    data = tmp_path / "data.npz"
    np.savez(data, x=np.concatenate([feed["x"] for feed in samples(10)]))
    cli("record", model, data, "--shard", "0/3", "-o", "0.h5")
    for number in (1, 2):
        calib.record(model, data, shard=(number, 3), out=tmp_path / f"{number}.h5")
    assert "shard 1/3 of data.npz is missing" in cli("merge", "2.h5", "0.h5", "-o", "part.h5").stderr
    assert not cli("merge", "1.h5", "part.h5", "-o", "all.h5").stderr
    assert "each shard once" in cli("merge", "1.h5", "1.h5", "-o", "all.h5", status=1).stderr
    assert "overwrite" in cli("merge", "0.h5", "1.h5", "-o", "1.h5", status=1).stderr
    assert "I/N" in cli("record", model, data, "--shard", "half", status=2).stderr
    assert_same_dump(calib.load(tmp_path / "all.h5"), calib.record(model, data), shards=True)
    assert left_in(tmp_path) == ["0.h5", "1.h5", "2.h5", "all.h5", "data.npz", "part.h5"]


def test_the_warning_can_be_named_before_any_merge():
    subprocess.run([sys.executable, "-c", "import calib; calib.merging.MissingShardsWarning"], check=True)

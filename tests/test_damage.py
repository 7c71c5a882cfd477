"""Damaged and released dumps."""

import json
import shutil
import tracemalloc
from dataclasses import replace
from pathlib import Path

import h5py
import numpy as np
import pytest
from runs import assert_same_dump, attention, samples

import calib
from calib.io import dumpfile

RELEASED = sorted((Path(__file__).parent / "data").glob("v1-*.h5"))


@pytest.fixture
def dump(save, tmp_path):
    calib.record(save(attention()), samples(5), out=tmp_path / "stats.h5")
    return tmp_path / "stats.h5"


def flipped(content, at, bit):
    return content[:at] + bytes([content[at] ^ 1 << bit]) + content[at + 1 :]


def test_a_flipped_bit_is_refused_or_changes_nothing(dump, tmp_path):
    content, whole, rng = dump.read_bytes(), calib.load(dump), np.random.default_rng(0)
    anywhere = rng.choice(np.flatnonzero(np.frombuffer(content, np.uint8)), 120)
    texts = [content.index(text) + 2 for text in (b"CPUExecutionProvider", b"onnxruntime", b"tensors", b"calib")]
    heap = range(content.index(b"GCOL"), content.index(b"GCOL") + 56, 4)
    refused = 0
    for at in [*anywhere, *texts, *heap]:
        (tmp_path / "flipped.h5").write_bytes(flipped(content, at, rng.integers(8)))
        try:
            loaded = calib.load(tmp_path / "flipped.h5")
        except calib.CalibError:
            refused += 1
        else:
            assert_same_dump(loaded, whole)
    assert refused > 60


def test_damage_in_rows_that_stay_on_disk_is_told_when_they_are_read(dump, monkeypatch):
    with h5py.File(dump) as file:
        at = file["samples/extremes"].id.get_chunk_info(0).byte_offset
    dump.write_bytes(flipped(dump.read_bytes(), at + 6, 0))
    monkeypatch.setattr(dumpfile, "EAGER_BYTES", 0)
    with pytest.raises(calib.CalibError, match=r"damaged.*samples/extremes"):
        _ = calib.load(dump)["x"].per_sample


def datasets(path):
    names = []
    with h5py.File(path) as file:
        file.visititems(lambda name, item: names.append(name) if getattr(item, "size", 0) else None)
    return names


def test_every_short_column_is_refused(dump, tmp_path):
    for name in set(datasets(dump)) - {"outputs"}:
        with h5py.File(shutil.copy(dump, tmp_path / "short.h5"), "r+") as file:
            file[name] = file.pop(name)[:-1]
        with pytest.raises(calib.CalibError, match="has the shape"):
            calib.load(tmp_path / "short.h5")


@pytest.mark.parametrize("name", ["models/name", "tensors/probe", "outputs", "samples/index", "histograms/bins"])
@pytest.mark.parametrize("chunked", [False, True])
def test_a_size_beyond_the_bytes_is_refused_before_it_takes_memory(dump, name, chunked):
    with h5py.File(dump, "r+") as file:
        old = file.pop(name)
        shape = (len(old), 10**7) if name == "tensors/probe" else (10**8, *old.shape[1:])
        file.create_dataset(name, shape, old.dtype, chunks=chunked or None)
        if name == "histograms/bins":
            file["histograms/offsets"][-1] = 10**8
    tracemalloc.start()
    with pytest.raises(calib.CalibError, match="the file does not hold"):
        calib.load(dump)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 10 << 20


@pytest.mark.parametrize(
    ("name", "value"),
    [
        *(("options", text) for text in ("{", "[]", "null", '{"carry": 3}', '{"providers": [1]}', '{"set": []}', 7)),
        *(("shapes", text) for text in ("[1]", '{"x": [1]}', '{"x": [[1]]}')),
        ("versions", "3"),
        ("version", "one"),
        *(("datasets/options", [text]) for text in (b"[]", b"{", b'{"shards": ["9/2"]}', b'{"shards": []}')),
        ("samples/dataset", [0, 0, 0, 0, 1]),
        ("samples/first_nonfinite", [-1, -1, 99, -1, -1]),
        ("samples/digest", np.zeros(5)),
        ("outputs", [[0, 0, 0, 99]]),
    ],
)
def test_what_is_malformed_is_refused(dump, name, value):
    with h5py.File(dump, "r+") as file:
        holder = file.attrs if name in file.attrs else file
        del holder[name]
        holder[name] = value
    with pytest.raises(calib.CalibError, match="damaged"):
        calib.load(dump)


def test_long_and_foreign_labels_come_back_whole(dump, tmp_path):
    stats = calib.load(dump)
    labels = np.array(["a", "b ", "größe.png", "", "写真/" * 400], object)
    rows = replace(stats.dump.samples, label=labels)
    dumpfile.write(tmp_path / "labelled.h5", stats.dump, (rows.take(slice(at, at + 1)) for at in range(5)))
    assert calib.load(tmp_path / "labelled.h5").dump.samples.label.tolist() == labels.tolist()


@pytest.mark.parametrize("path", RELEASED, ids=lambda path: path.stem)
def test_a_released_dump_opens_whole(path, tmp_path):
    """Saved again as today's version, it gives h5py every value that the released file gives."""
    stats = calib.load(path)
    stats.findings()
    stats.save(tmp_path / "again.h5")
    assert_same_dump(calib.load(tmp_path / "again.h5"), stats)
    assert all(tensor.channel_mean is None for tensor in stats)
    with h5py.File(path) as old, h5py.File(tmp_path / "again.h5") as new:
        assert (old.attrs["version"], new.attrs["format"]) == (1, "calib")
        for name in ("options", "versions"):
            assert json.loads(new.attrs[name]) == json.loads(old.attrs[name])
        for name in datasets(path):
            text = h5py.check_string_dtype(old[name].dtype)
            np.testing.assert_array_equal(*((f[name].asstr() if text else f[name])[:] for f in (old, new)), name)
        assert [(t.name, t.count) for t in stats] == list(
            zip(old["tensors/name"].asstr(), old["tensors/count"], strict=True)
        )


def test_damaged_text_in_a_released_dump_does_not_hang(cli, tmp_path):
    content = (RELEASED[0].parent / "v1-nan-first.h5").read_bytes()
    size_of_first_text = content.index(b"GCOL") + 24
    for at, bit in [(size_of_first_text + 1, 3), (2024, 5)]:  # Each makes HDF5 step into the heap's unused zeros.
        (tmp_path / "flipped.h5").write_bytes(flipped(content, at, bit))
        assert "damaged" in cli("show", "flipped.h5", status=1).stderr

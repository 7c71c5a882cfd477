"""Every reader of arrays gives the samples that the same values give as .npy."""

import json
import os
import pickle
import zipfile
from functools import partial

import h5py
import numpy as np
import onnx
import pytest
from cases import build
from feeds import F, refused, same, samples, spec
from onnx import numpy_helper
from onnxruntime.quantization import CalibrationDataReader

import calib
from calib.api.data import open_dataset
from calib.io.readers import limits
from calib.io.readers.arrays import npy

X = np.random.default_rng(0).normal(size=(12, 3, 4, 5)).astype(F)
IDS = np.arange(24).reshape(12, 2)
ONE = [spec("x", F, "N", 3, 4, 5)]
TWO = [*ONE, spec("ids", np.int64, "N", 2)]
ADD = build("g (float[N,3,4,5] x, float s) => (float[N,3,4,5] y) { y = Add(x, s) }")
WRITERS = {}


def writer(function):
    """Register a function that stores named arrays under a path, and gives the DATA argument."""
    WRITERS[function.__name__] = function
    return function


def rows(arrays):
    return [{name: array[row : row + 1] for name, array in arrays.items()} for row in range(len(X))]


@writer
def npz(path, arrays):
    np.savez(path / "d.npz", labels=np.array([{}] * 3), **arrays)
    return path / "d.npz"


@writer
def compressed_npz(path, arrays):
    np.savez_compressed(path / "d.npz", **arrays)
    return (path / "d.npz").rename(path / "D.NPZ")


@writer
def unnamed_npz(path, arrays):
    np.savez(path / "d.npz", *arrays.values())
    return path / "d.npz"


@writer
def odd_types_and_orders(path, arrays):
    odd = {name: np.asfortranarray(a.astype(">f8" if a.dtype == F else ">i4")) for name, a in arrays.items()}
    return npz(path, odd)


@writer
def hdf5(path, arrays):
    with h5py.File(path / "d.h5", "w") as file:
        file["notes/labels"] = [1, 2]
        for name, array in arrays.items():
            file.create_dataset(name, data=array.astype(array.dtype.newbyteorder(">")), compression="gzip")
    return path / "d.h5"


@writer
def one_hdf5(path, arrays, raw=False):
    with h5py.File(path / "d.hdf5", "w") as file:
        for row, sample in enumerate(rows(arrays)):
            for position, array in enumerate(sample.values()):
                file[f"value/{row}/{position}"] = np.frombuffer(array.tobytes(), np.uint8) if raw else array
        if raw:
            file["value"].attrs["rawData"] = "1"
    return path / "d.hdf5"


@writer
def one_raw_hdf5(path, arrays):
    return one_hdf5(path, arrays, raw=True)


@writer
def npz_folder(path, arrays):
    for row, sample in enumerate(rows(arrays)):
        folder = path / f"class {row // 6}"
        folder.mkdir(exist_ok=True)
        np.savez(folder / f"{row}.npz", label=row, **{name: array[0] for name, array in sample.items()})
    for litter in (".DS_Store", "._0.npz", "README.md", "LICENSE", "labels.txt", "Thumbs.db"):
        (path / litter).write_text("no sample")
    (path / "loop").symlink_to(path)
    return path


@writer
def raw_folder(path, arrays, suffix=".RAW"):
    for row, sample in enumerate(rows(arrays)):
        (path / f"s{row}{suffix}").write_bytes(b"".join(array.tobytes() for array in sample.values()))
    return path


@writer
def raw_folder_without_suffixes(path, arrays):
    (path / "stats.h5.checkpoint").mkdir()
    (path / "stats.h5.checkpoint/state").write_text("no sample")
    return raw_folder(path, arrays, "")


@writer
def onnx_test_data(path, arrays, named=False):
    for row, sample in enumerate(rows(arrays)):
        folder = path / f"test_data_set_{row}"
        folder.mkdir()
        for position, (name, array) in enumerate(list(sample.items())[:: -1 if named else 1]):
            onnx.save_tensor(numpy_helper.from_array(array, name if named else None), folder / f"input_{position}.pb")
        onnx.save_tensor(numpy_helper.from_array(np.ones(1)), folder / "output_0.pb")
    (path / "model.onnx").write_text("no sample")
    return path


@writer
def named_onnx_test_data(path, arrays):
    return onnx_test_data(path, arrays, named=True)


@writer
def one_list(path, arrays, entry="{file}", order=1, head=""):
    lines = []
    for row, sample in enumerate(rows(arrays)):
        for name, array in sample.items():
            array.tofile(path / f"é {name} {row}.bin")
        lines.append(" ".join(entry.format(name=name, file=f"é {name} {row}.bin") for name in list(sample)[::order]))
    (path / "list.txt").write_bytes(("\ufeff" + head + "\r\n\r\n".join(lines)).encode())
    return path / "list.txt"


@writer
def qualcomm_list(path, arrays):
    return one_list(path, arrays, "{name}:={file}", -1, "#y\n%z\n")


@writer
def quoted_absolute_list(path, arrays):
    return one_list(path, arrays, f'"{path}/{{file}}"')


@writer
def concatenated_list(path, arrays):
    raw_folder(path, arrays)
    (path / "files.lst").write_text("".join(f".\\s{row}.RAW {row % 3}\n" for row in range(len(X))))
    return path / "files.lst"


@writer
def loader(path, arrays):
    (path / "loader.py").write_text(
        f"import numpy as np\ndef samples():\n    file = np.load({str(npz(path, arrays))!r})\n"
        f"    yield from zip(*(file[name] for name in {list(arrays)}))\n"
    )
    return f"{path}/loader.py:samples"


@writer
def dicts(_, arrays):
    return rows(arrays)


@writer
def arrays_in_memory(_, arrays):
    return arrays


@writer
def reused_buffers(_, arrays):
    buffers = [array[0].copy() for array in arrays.values()]
    for row in range(len(X)):
        for buffer, array in zip(buffers, arrays.values(), strict=True):
            buffer[...] = array[row]
        yield *buffers, "label"


@writer
def ort_reader(_, arrays):
    class Reader(CalibrationDataReader):
        left = iter(rows(arrays))

        def get_next(self):
            return next(self.left, None)

    return Reader()


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "mes données").mkdir()
    return tmp_path / "mes données"


@pytest.fixture
def x_npy(tmp_path):
    np.save(tmp_path / "x.npy", X)
    return tmp_path / "x.npy"


@pytest.mark.parametrize("name", WRITERS)
@pytest.mark.parametrize("options", [{}, {"shuffle": True, "seed": 3, "limit": 7, "batch_size": 3}])
def test_gives_the_samples_of_npy(name, options, folder, x_npy):
    same(samples(WRITERS[name](folder, {"x": X}), ONE, **options), samples(x_npy, ONE, **options))


@pytest.mark.parametrize("name", WRITERS)
def test_two_inputs(name, folder, monkeypatch):
    monkeypatch.setattr(npy, "SMALL_BYTES", 0)
    same(samples(WRITERS[name](folder, {"x": X, "ids": IDS}), TWO), rows({"x": X, "ids": IDS}))


@pytest.mark.parametrize("name", WRITERS)
def test_a_fixed_batch_gets_every_row(name, folder):
    dataset = open_dataset(WRITERS[name](folder, {"x": X}), [spec("x", F, 5, 3, 4, 5)])
    found = [(sample.load(), sample.padding) for sample in dataset.samples]
    same([feed for feed, _ in found], [{"x": X[:5]}, {"x": X[5:10]}, {"x": X[[10, 11, 10, 11, 10]]}])
    assert [padding for _, padding in found] == [0, 0, 3]


@pytest.mark.parametrize("small", [0, npy.SMALL_BYTES])
@pytest.mark.parametrize("stored", [X, np.asfortranarray(X), X.astype(">f8"), X[:, None]])
def test_npy_is_split_into_rows(stored, small, tmp_path, monkeypatch):
    monkeypatch.setattr(npy, "SMALL_BYTES", small)
    np.save(tmp_path / "x.npy", stored)
    same(samples(tmp_path / "x.npy", ONE), rows({"x": X}))


def test_npy_folder_in_natural_order(folder):
    for row, array in enumerate(X):
        np.save(folder / f"{'aA'[row % 2]}{row}.npy", array)
    same(samples(folder, ONE), rows({"x": X}))
    assert [sample.name for sample in open_dataset(folder, ONE, limit=2).samples] == ["a0.npy", "A1.npy"]


def test_shuffle_is_seeded_and_a_larger_limit_only_adds(x_npy):
    def labels(**options):
        return [sample.name for sample in open_dataset(x_npy, ONE, **options).samples]

    assert labels(limit=2) == ["row 0", "row 1"]
    assert labels(shuffle=True, limit=4) == labels(shuffle=True)[:4]
    assert labels() != labels(shuffle=True) != labels(shuffle=True, seed=1)
    assert sorted(labels(shuffle=True)) == sorted(labels(limit=99))


def test_channels_last_needs_its_flag(folder):
    last = X.transpose(0, 2, 3, 1)
    refused(last, ONE, "row 0", "'x'", "[1, 4, 5, 3]", "[N, 3, 4, 5]", "--layout nhwc")
    same(samples(last, ONE, layout="nhwc"), rows({"x": X}))
    same(samples(raw_folder(folder, {"x": last}), ONE, layout="nhwc"), rows({"x": X}))


def test_integer_pixels_need_a_normalization():
    pixels = np.random.default_rng(0).integers(256, size=X.shape, dtype=np.uint8)
    refused(pixels, ONE, "row 0", "'x'", "uint8", "float32", "--scale")
    refused(pixels, ONE, "--scale 1/255", mean=0.5, std=0.5)
    found = np.concatenate([feed["x"] for feed in samples(pixels, ONE, scale="1/255", mean=(0, 0.5, 1), std=2)])
    np.testing.assert_allclose(found, (pixels / 255 - np.reshape([0, 0.5, 1], (3, 1, 1))) / 2, atol=1e-6)


def test_a_lossy_cast_needs_its_flag():
    specs, data = [spec("ids", np.int8, "N", 2)], np.array([[1.0, 2], [1.6, 300]])
    refused(data, specs, "row 1", "'ids'", "float64", "int8", "--cast")
    assert samples(data, specs, cast=True)[1]["ids"].tolist() == [[2, 127]]


def test_arrays_of_other_names(folder):
    np.savez(folder / "d.npz", images=X, labels=IDS)
    refused(folder / "d.npz", ONE, "d.npz", "'images', 'labels'", "--rename")
    same(samples(folder / "d.npz", ONE, rename={"images": "x"}), rows({"x": X}))


@pytest.mark.parametrize("name", ["npz", "hdf5", "npz_folder", "dicts"])
def test_renaming_happens_once_and_never_misses(name, folder):
    data, specs = WRITERS[name](folder, {"x": X, "y": -X}), [*ONE, ONE[0]._replace(name="y")]
    same(samples(data, specs, rename={"x": "y", "y": "x"}), rows({"x": -X, "y": X}))
    refused(data, ONE, "--rename", "'yy'", "'y'", rename={"yy": "x"})


def test_renaming_onnx_test_data_needs_names(folder, tmp_path_factory):
    refused(onnx_test_data(folder, {"x": X}), ONE, "--rename does not apply", rename={"y": "x"})
    named = onnx_test_data(tmp_path_factory.mktemp("named"), {"y": X}, named=True)
    same(samples(named, ONE, rename={"y": "x"}), rows({"x": X}))


def test_items_that_are_no_sample_are_refused():
    refused([list(X)], ONE, "sample 0", "12 arrays", "Stack")
    refused(["a.npy"], ONE, "sample 0", "is a str, not an array")
    same(samples([[X, IDS], (X, -X)], ONE), [{"x": X}] * 2)


def test_a_folder_of_two_kinds_needs_a_pattern(folder):
    np.save(raw_folder(folder, {"x": X}) / "labels.npy", IDS)
    refused(folder, ONE, "labels.npy", "--pattern '*.RAW'")
    same(samples(folder, ONE, pattern="*.raw"), rows({"x": X}))


def test_raw_bytes_are_never_reinterpreted(folder):
    X[0].astype(np.float64).tofile(folder / "0.raw")
    refused(folder, ONE, "0.raw", "480 bytes", "240", "float32")
    refused(folder, [spec("x", F, "N", "H", "W")], "open sizes")
    assert samples(folder, [spec("x", np.float64, "N", "T")])[0]["x"].shape == (1, 60)
    assert samples(folder, [spec("x", np.float64, "T")])[0]["x"].shape == (60,)
    (folder / "0.raw").rename(folder / "0.m4a")
    refused(folder, [spec("x", F, "N", "T")], "0.m4a", "raw bytes")


def test_float64_does_not_pass_for_twice_as_many_float32(folder):
    values = np.random.default_rng(0).normal(size=200)
    for content in (values, values.astype(F).astype(float)):
        content.tofile(folder / "0.dat")
        refused(folder, [spec("x", F, 1, "T")], "0.dat", "float64")
    for real in (values * 1e20, values * 1e-20, np.where(values > 0, 0, np.finfo(F).min)):
        real.astype(F).tofile(folder / "0.dat")
        same(samples(folder, [spec("x", F, 1, "T")]), [{"x": real.astype(F)[None]}])


def test_other_formats_do_not_pass_for_raw_bytes(folder):
    with (folder / "0.bin").open("wb") as file:
        np.save(file, X)
    refused(folder, [spec("x", F, "N", "T")], "0.bin", ".npy")
    h5py.File(folder / "0.bin", "w").close()
    refused(folder, [spec("x", F, "N", "T")], "0.bin", ".h5")


@pytest.mark.parametrize(
    "form", [{}, {"fmt": "%d"}, {"fmt": "%g", "delimiter": ",", "header": "x y", "newline": "\r\n"}]
)
@pytest.mark.parametrize("encoding", ["ascii", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("dtype", [F, np.uint8])
def test_text_does_not_pass_for_raw_bytes(form, encoding, dtype, folder):
    np.savetxt(folder / "0.dat", X.reshape(12, -1) * 9, encoding=encoding, **form)
    refused(folder, [spec("x", dtype, "N", "T")], "0.dat", "holds text")


def test_an_archive_does_not_pass_for_raw_bytes(folder):
    with (folder / "0.bin").open("wb") as file:
        np.savez(file, x=X)
    refused(folder, [spec("x", np.uint8, "N", "T")], "0.bin", ".npz")


@pytest.mark.parametrize("values", [np.full(99, 32, np.uint8), np.arange(32, 127, dtype=np.uint8), np.full(99, 0.7, F)])
def test_raw_bytes_that_resemble_text_are_read(values, folder):
    values.tofile(folder / "0.dat")
    same(samples(folder, [spec("x", values.dtype, "N", "T")]), [{"x": values[None]}])


@pytest.mark.parametrize("name", ["x.npy", "x.npz", "x.h5", "x.csv"])
def test_a_file_that_is_rewritten_during_a_run_is_refused(name, folder, monkeypatch):
    def write(path, array):
        if name == "x.h5":
            with h5py.File(folder / "new", "w") as file:
                file["x"] = array
            path.write_bytes((folder / "new").read_bytes())
        else:
            {"x.npy": np.save, "x.npz": np.savez, "x.csv": partial(np.savetxt, delimiter=",")}[name](path, array)

    def started():
        write(folder / name, flat)
        os.utime(folder / name, (0, 0))
        drawn = iter(open_dataset(folder / name, [spec("x", F, "N", 60)]).samples)
        return drawn, [next(drawn).load()]

    monkeypatch.setattr(npy, "SMALL_BYTES", 0)
    flat = X.reshape(12, 60)
    drawn, _ = started()
    write(folder / name, -flat)
    with pytest.raises(calib.CalibError, match=f"{name} was changed"):
        [sample.load() for sample in drawn]
    # A new file under the old name leaves the open one as it was.
    (folder / name).unlink()
    drawn, found = started()
    write(folder / f"other {name}", -flat)
    (folder / f"other {name}").replace(folder / name)
    same(found + [sample.load() for sample in drawn], rows({"x": flat}))


def test_files_that_are_left_out_are_named(cli, save, folder, recwarn):
    raw_folder(folder, {"x": X})
    for name in ("model.onnx", "model.onnx.data", "stats.h5", "labels.txt", "output_0.pb"):
        (folder / name).write_text("no sample")
    same(samples(folder, ONE), rows({"x": X}))
    assert not recwarn
    X[0].tofile(folder / "late.f32")
    (line,) = cli("record", save(ADD), folder, "--set", "s=1").stderr.splitlines()
    assert line.startswith("warning: ") and line.endswith("1 file(s) of another kind, such as late.f32")


@pytest.mark.parametrize("virtual", [False, True])
def test_no_output_replaces_a_file_that_is_read_indirectly(virtual, save, folder):
    np.save(folder / "s.npy", F(1))
    with h5py.File(folder / "part.h5", "w") as part, h5py.File(folder / "all.h5", "w") as whole:
        part["x"], layout = X, h5py.VirtualLayout(X.shape, F)
        layout[:] = h5py.VirtualSource("part.h5", "x", X.shape)
        if virtual:
            whole.create_virtual_dataset("x", layout)
        else:
            whole["x"] = h5py.ExternalLink("part.h5", "x")
    for name in ("s.npy", "part.h5"):
        with pytest.raises(calib.CalibError, match="would overwrite"):
            calib.record(save(ADD), folder / "all.h5", set={"s": folder / "s.npy"}, out=folder / name)
    same(samples(folder / "all.h5", ONE), rows({"x": X}))
    (folder / "part.h5").unlink()
    refused(folder / "all.h5", ONE, "part.h5" if virtual else "lacks the input")


def test_a_sequence_in_onnx_test_data(folder):
    (folder / "input_0.pb").write_bytes(numpy_helper.from_list([X[0], X[1]]).SerializeToString())
    np.testing.assert_array_equal(samples(folder, [spec("s", F, 3, 4, 5)._replace(kind="sequence")])[0]["s"], X[:2])


@pytest.mark.parametrize(
    "name", ["npz", "compressed_npz", "hdf5", "one_hdf5", "npz_folder", "raw_folder", "onnx_test_data"]
)
@pytest.mark.parametrize(
    ("damage", "said"),
    [
        (lambda content: content[:-9], ""),
        (lambda _: b"", "empty"),
        (lambda _: b"version https://git-lfs.github.com/spec/v1\noid sha256:0\n", "git lfs pull"),
    ],
)
def test_a_damaged_file_is_named(name, damage, said, folder):
    data = WRITERS[name](folder, {"x": X})
    file = open_dataset(data, ONE).files[-1]
    content = damage(file.read_bytes())
    file.unlink()
    file.write_bytes(content)
    refused(data, ONE, str(file), said)


def test_a_cut_off_npy_is_refused_before_any_sample(x_npy):
    os.truncate(x_npy, x_npy.stat().st_size - 1)
    refused(x_npy, ONE, "x.npy", "cut off", limit=1)


def test_pickles_are_never_loaded(folder):
    class Trap:
        def __reduce__(self):
            return os.mkdir, (str(folder / "ran"),)

    np.save(folder / "a.npy", np.array([Trap()]))
    np.savez(folder / "b.npz", x=np.array([Trap()]))
    (folder / "c.pkl").write_bytes(pickle.dumps(Trap()))
    for name in ("a.npy", "b.npz", "c.pkl"):
        refused(folder / name, ONE, name, "pickle")
        refused(folder, ONE, name, "pickle", pattern=name)
    assert not (folder / "ran").exists()


def test_no_samples(folder):
    refused(folder, ONE, "no samples", str(folder))
    np.save(folder / "x.npy", X[:0])
    (folder / "list.txt").write_text("\n\n")
    for data in (folder / "x.npy", folder / "list.txt", [], iter([])):
        refused(data, ONE, "no samples")


def test_wrong_arguments(folder, x_npy):
    refused(None, ONE, "DATA", "--random")
    refused(x_npy, ONE, "not both", random=2)
    refused(x_npy, ONE, "--resize does not apply", resize=4)
    refused(x_npy, ONE, "'limit'", limt=4)
    refused(folder / "absent.npy", ONE, "no file", "absent.npy")
    refused(x_npy, TWO, "one array", "'x', 'ids'")
    refused(one_hdf5(folder, {"x": X}), TWO, "/value/0", "'x', 'ids'")
    (folder / "list.txt").write_text("../x.npy\ngone.raw\n")
    refused(folder / "list.txt", ONE, "line 2", "gone.raw")
    (folder / "loader.py").write_text("def samples():\n    yield 1 / 0\n")
    refused(f"{folder}/loader.py:samples", ONE, "line 2", "ZeroDivisionError")


def test_limits(folder):
    with zipfile.ZipFile(folder / "many.npz", "w") as file:
        for number in range(limits.ARRAYS + 1):
            file.writestr(f"{number}.npy", "")
    refused(folder / "many.npz", ONE, "limit of 10,000")
    with h5py.File(folder / "deep.h5", "w") as file:
        file["g/" * 70 + "x"] = X
    refused(folder / "deep.h5", ONE, "limit of 64")
    with h5py.File(folder / "huge.h5", "w") as file:
        file.create_dataset("x", (2, 3, 1 << 20, 1 << 20), F, chunks=(1, 1, 8, 8))
    refused(folder / "huge.h5", ONE, "limit of 4,294,967,296")
    folder.joinpath(*"d" * 70).mkdir(parents=True)
    refused(folder, ONE, "limit of 64")


def test_identity_survives_mending_and_tells_datasets_apart(folder):
    def identity(array, name="x.npy", **options):
        np.save(folder / name, array)
        return open_dataset(folder / name, ONE, **options).info.identity

    bad = X.astype(np.float64)
    bad[7] = 1e300
    assert identity(bad) == identity(X)
    assert len({identity(X), identity(X[::-1]), identity(X[:5]), identity(X, "y.npy"), identity(X, limit=3)}) == 5


def test_a_skipped_sample_is_not_read(folder):
    (raw_folder(folder, {"x": X}) / "s1.RAW").write_text("bad")
    same([sample.load() for sample in list(open_dataset(folder, ONE).samples)[::2]], rows({"x": X})[::2])


def test_random_data_suits_the_inputs_and_is_seeded():
    specs = [
        spec("image", np.float16, "N", 3, "H", "W"),
        spec("input_ids", np.int64, "N", "T"),
        spec("attention_mask", np.int64, "N", "T"),
        spec("flag", bool),
        spec("words", object, "N"),
    ]
    found = samples(None, specs, random=3, batch_size=2)
    assert [array.shape for array in found[2].values()] == [(2, 3, 224, 224), (2, 32), (2, 32), (), (2,)]
    assert len(found) == 3 and found[0]["attention_mask"].all()
    same(samples(None, specs, random=2, batch_size=2), found[:2])
    assert (samples(None, specs, random=1, batch_size=2, seed=1)[0]["image"] != found[0]["image"]).any()
    assert len(samples(None, [spec("x", F, 4, 2)], random=3)) == 3


def test_from_the_command_line(cli, save, folder, tmp_path):
    model = save(build("g (float[N,3,4,5] x) => (float[N,3,4,5] y) { y = Neg(x) }"))
    np.savez(folder / "d.npz", images=X.transpose(0, 2, 3, 1), labels=IDS)
    cli("record", model, folder / "d.npz", "--rename=images=x", "--layout=nhwc", "--limit=5", "--batch-size=2")
    stats = calib.load(tmp_path / "stats.h5")
    assert (stats.samples, stats["y"].min, stats.dump.random) == (3, -X[:5].max(), False)
    assert json.loads(stats.dump.datasets[0].options)["limit"] == 5
    assert "random" in cli("record", model, "--random", 2, "-o", "smoke.h5").stdout
    assert "--resize" in cli("record", model, folder, "--resize", "big", status=2).stderr


def test_a_listed_file_is_not_overwritten(save, folder):
    model = save(build("g (float[N,3,4,5] x) => (float[N,3,4,5] y) { y = Neg(x) }"))
    with pytest.raises(calib.CalibError, match="overwrite"):
        calib.record(model, concatenated_list(folder, {"x": X}), out=folder / "s9.RAW")

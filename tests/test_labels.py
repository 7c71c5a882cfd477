"""Labels travel with the samples, and never reach the model."""

import json

import h5py
import numpy as np
import pytest
from feeds import F, refused, same, save_tokenizer, spec
from PIL import Image

from calib import CalibError
from calib.api.data import open_dataset

X, Y = np.arange(10, dtype=F).reshape(5, 2), np.array([2, 0, 1, 1, 0])
ONE = [spec("x", F, "N", 2)]
PICTURE = [spec("x", np.uint8, "N", 3, 2, 2)]


def labels(data, specs=ONE, **options):
    return [sample.labels for sample in open_dataset(data, specs, **options).samples]


def sources(folder):
    np.savez(folder / "a.npz", images=X, y=Y[:, None])
    with h5py.File(folder / "a.h5", "w") as file:
        file["x"], file["y"] = X, Y.astype("S1")
    np.save(folder / "x.npy", X)
    np.save(folder / "y.npy", Y.astype(float))
    (folder / "each").mkdir()
    for row in range(5):
        np.savez(folder / f"each/{row}.npz", x=X[row], y=Y[row])
    (folder / "list.txt").write_text("".join(f"each/{row}.npz {Y[row]}\n" for row in range(5)))
    np.savetxt(folder / "a.csv", np.c_[Y, X], delimiter=",", header="y,a,b", comments="")
    yield from ((folder / name, "y") for name in ("a.npz", "a.h5", "each", "a.csv"))
    yield from [(folder / "x.npy", folder / "y.npy"), (folder / "list.txt", None), ({"x": X, "y": list(Y)}, "y")]
    yield from [([{"x": x, "y": y} for x, y in zip(X, Y, strict=True)], "y"), (list(zip(Y, X, strict=True)), 0)]


def test_each_source_gives_a_label_for_each_real_row(tmp_path):
    for data, name in sources(tmp_path):
        found = list(open_dataset(data, [spec("x", F, 2, 2)], labels=name).samples)
        same([sample.load() for sample in found], [{"x": X[:2]}, {"x": X[2:4]}, {"x": X[[4, 4]]}])
        assert [sample.labels for sample in found] == [(2, 0), (1, 1), (0,)]
        assert {type(label) for sample in found for label in sample.labels} == {int}
        for sample in open_dataset(data, ONE, labels=name, shuffle=True).samples:
            assert sample.labels == (Y[int(sample.load()["x"][0, 0]) // 2],)


def test_labels_are_no_part_of_what_a_dump_keeps(tmp_path):
    np.savez(tmp_path / "a.npz", x=X, y=Y)
    assert open_dataset(tmp_path / "a.npz", ONE, labels="y").info == open_dataset(tmp_path / "a.npz", ONE).info
    assert labels(tmp_path / "a.npz") == [None] * 5


def test_a_label_is_not_fed_to_an_input_of_its_name():
    specs = [*ONE, spec("y", np.int64, "N")._replace(required=False)]
    for data in ({"x": X, "y": Y}, [{"x": X, "y": Y}]):
        assert list(next(iter(open_dataset(data, specs, labels="y").samples)).load()) == ["x"]


def test_batches_and_labels_that_are_arrays(tmp_path):
    assert labels(iter([[X[:3], Y[:3]], [X[3:], Y[3:]]]), labels=1) == [(2, 0, 1), (1, 0)]
    assert labels({"x": X[:4].reshape(2, 2, 2), "y": Y[:4].reshape(2, 2)}, labels="y") == [(2, 0), (1, 1)]
    dataset = open_dataset({"x": X, "y": np.eye(3)[Y]}, ONE, labels="y")
    assert [dataset.classes.index(sample.labels[0], 3) for sample in dataset.samples] == list(Y)


def test_labels_that_do_not_fit(tmp_path):
    refused({"x": X, "y": Y}, ONE, "'z'", "'x', 'y'", labels="z")
    refused({"x": X, "y": Y[:4]}, ONE, "5 samples", "[4]", labels="y")
    refused([(X, Y[:4])], ONE, "5 rows", "4 label", labels=1)
    refused({"x": X, "y": [0, np.nan, 0, 0, 0]}, ONE, "row 1", "no label", labels="y")
    np.save(tmp_path / "y.npy", Y[:4])
    refused(X, ONE, "y.npy has 4 label", labels=tmp_path / "y.npy")
    refused(X, ONE, "one array", labels="y")


def pictures(root, *names):
    for name in names:
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        Image.new("L", (1, 1)).save(root / name)
    return root


def indices(data, count, specs=PICTURE, **options):
    dataset = open_dataset(data, specs, **options)
    said = dataset.classes.explain(count)
    return [dataset.classes.index(sample.labels[0], count) for sample in dataset.samples], said


def test_class_folders_in_sorted_order_only_if_they_are_as_many_as_the_classes(tmp_path):
    root = pictures(tmp_path, "val/ant/a/1.png", "val/ant/b/1.png", "val/Bee/1.png", "val/cat/1.png")
    found, said = indices(root, 3)
    assert found == [1, 1, 0, 2] and "'Bee' is 0" in said
    with pytest.raises(CalibError, match=r"3 folders for 1,000 classes.*--classes"):
        indices(root, 1000)
    assert labels(pictures(root, "val/loose.png"), PICTURE) == [None] * 5


def test_numbered_folders(tmp_path):
    root = pictures(tmp_path / "data", "1/a.png", "02/a.png", "10/a.png")
    assert indices(root, 11)[0] == [1, 2, 10]
    with pytest.raises(CalibError, match="10 is none of the model's 10 classes"):
        indices(root, 10)
    (tmp_path / "classes.txt").write_text("".join(f"{number}\n" for number in range(1, 11)))
    assert indices(root, 10, classes=tmp_path / "classes.txt")[0] == [0, 1, 9]


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.txt", "dog\r\nCat\r\nant\r\n"),
        ("a.txt", "n00000001 dog\nn00000002 cat, true cat\nn00000003 emmet, ant\n"),
        ("a.json", '["dog", "cat", "ant"]'),
        ("a.json", '{"id2label": {"2": "ANT", "1": "cat", "0": "dog"}}'),
        ("a.json", '{"0": ["n1", "dog"], "1": ["n2", "cat"], "2": ["n3", "ant"]}'),
    ],
)
def test_names_are_looked_up_in_the_classes(name, content, tmp_path):
    root = pictures(tmp_path / "data", "ant/1.png", "cat/1.png")
    (tmp_path / name).write_text(content)
    (root / "val.txt").write_text("ant/1.png ant\ncat/1.png\tcat\n")
    for data in (root, root / "val.txt"):
        assert indices(data, 3, classes=tmp_path / name)[0] == [2, 1]
    with pytest.raises(CalibError, match="'eel' is not among the classes in a"):
        indices(pictures(root, "eel/1.png"), 3, classes=tmp_path / name)


def test_text_labels_use_the_config_beside_the_tokenizer(tmp_path):
    tokenizer, specs = save_tokenizer(tmp_path), [spec("ids", np.int64, "N", "T")]
    (tmp_path / "a.jsonl").write_text('{"body": "open", "y": "good"}\n{"body": "is", "y": "bad"}\n')
    with pytest.raises(CalibError, match="'good' does not tell"):
        indices(tmp_path / "a.jsonl", 2, specs, tokenizer=tokenizer, labels="y")
    (tmp_path / "config.json").write_text(json.dumps({"id2label": {0: "BAD", 1: "GOOD"}}))
    assert indices(tmp_path / "a.jsonl", 2, specs, tokenizer=tokenizer, labels="y")[0] == [1, 0]
    (tmp_path / "config.json").write_text(json.dumps({"id2label": {0: "1", 1: "2"}}))
    assert indices([("open", 1), ("is", 0)], 2, specs, tokenizer=tokenizer, labels=1)[0] == [1, 0]


def test_a_list_with_a_missing_label_gives_none(tmp_path):
    (pictures(tmp_path, "a.png") / "val.txt").write_text("a.png 3\na.png\n")
    with pytest.warns(UserWarning, match="line 2 has no label"):
        assert labels(tmp_path / "val.txt", PICTURE) == [None, None]


@pytest.mark.parametrize("name", ["list.txt", "a.csv", "classes"])
@pytest.mark.parametrize("is_sorted", [True, False])
def test_a_limit_on_data_sorted_by_class_draws_a_warning(name, is_sorted, tmp_path, recwarn):
    truth = np.arange(40) // 10 if is_sorted else np.arange(40) % 4
    for row, label in enumerate(truth):
        (tmp_path / f"classes/{label}").mkdir(parents=True, exist_ok=True)
        np.save(tmp_path / f"classes/{label}/{row}.npy", X[0])
    (tmp_path / "list.txt").write_text("".join(f"classes/{y}/{row}.npy {y}\n" for row, y in enumerate(truth)))
    (tmp_path / "a.csv").write_text("a,b,y\n" + "".join(f"1,2,{y}\n" for y in truth))
    named = {"labels": "y"} if name == "a.csv" else {}
    for harmless in ({}, {"limit": 50}, {"limit": 20, "shuffle": True}):
        labels(tmp_path / name, **named, **harmless)
    assert not recwarn
    assert len(labels(tmp_path / name, **named, limit=20)) == 20
    assert ["--shuffle" in str(each.message) for each in recwarn] == [True] * (is_sorted or name == "classes")


def test_splits_are_no_classes_and_listed_files_keep_their_folders(tmp_path):
    names = [f"{split}/{animal}/1.npy" for split in ("train", "val") for animal in ("cat", "dog")]
    for name in names:
        (tmp_path / name).parent.mkdir(parents=True)
        np.save(tmp_path / name, X[0])
    assert labels(tmp_path) == [("cat",), ("dog",)] * 2
    (tmp_path / "list.txt").write_text("\n".join(names))
    assert [sample.name for sample in open_dataset(tmp_path / "list.txt", ONE).samples] == names

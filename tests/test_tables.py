"""A table gives the samples that the same values give as .npy, however it was saved."""

import gzip

import numpy as np
import pandas as pd
import pytest
from feeds import F, refused, same, samples, save_tokenizer, spec

from calib.api.data import open_dataset

X = np.array([[1.5, 2000.25], [-3.5, 4], [0.125, 6]], F)
ONE = [spec("x", F, "N", 2)]
IDS = [spec("x", np.int64, "N", "T")]
BODY = "1.5,2000.25\n-3.5,4\n0.125,6\n"
WORDS = [spec("x", object, "N")]


@pytest.fixture
def write(tmp_path):
    def write(text, name="a.csv"):
        (tmp_path / name).write_bytes(text.encode())
        return tmp_path / name

    return write


def texts(data, **options):
    return [feed["x"][0] for feed in samples(data, WORDS, **options)]


@pytest.mark.parametrize(
    "text",
    [
        BODY,
        "a,b\n" + BODY,
        "x,y\n" + BODY,
        "0,1\n" + BODY,
        "\ufeffa,b\r\n" + BODY.replace("\n", "\r\n,\r\n \r\n"),
        "Sales 2024\n" + BODY,
        "Sales,\n,\na,b\n" + BODY,
        "Rows,3\n\na,b\n" + BODY,
        "# Exported: today\n# Source: here, there\n\na,b\n" + BODY,
        "sep=;\na;b\n1,5;2000,25\n-3,5;4\n0,125;6\n",
        "1,5;2000,25\n-3,5;4\n0,125;6\n",
        '"a","b"\n"1,5","2000,25"\n"-3,5","4"\n"0,125","6"',
        "a\tb\n" + BODY.replace(",", "\t"),
        "a, b,\n" + BODY.replace(",", ", ").replace("\n", ",\n"),
        ",a,b\n0,1.5,2.00025e3\n1,-3.5,4\n2,.125,6.\n",
    ],
)
def test_numbers_as_they_are_saved(text, write):
    same(samples(write(text), ONE), samples(X, ONE))


@pytest.mark.parametrize(
    "text",
    [
        '"1,234,567.5",(3.5)\n"2,000",-0.25',
        '1234567.5,3.5-\n"2,000",\u22120.25',
        "1.234.567,5;-3,5\n2.000;(0,25)",
        "1\xa0234\xa0567,5;-3,5\n2\u202f000;-0,250",
        "1'234'567.5;-3.5\n2'000;-0.25",
    ],
)
def test_thousands_and_minus_signs(text, write):
    same(samples(write(text), ONE), samples(np.array([[1234567.5, -3.5], [2000, -0.25]], F), ONE))


def test_other_containers(tmp_path, write):
    frame = pd.DataFrame(X, columns=["a", "b"], index=[7, 3, 5])
    frame.to_parquet(tmp_path / "a.parquet")
    pd.DataFrame({"id": list("abc"), "x": list(X)}).to_parquet(tmp_path / "lists.parquet")
    (tmp_path / "a.csv.gz").write_bytes(gzip.compress(BODY.encode()))
    (tmp_path / "parts").mkdir()
    frame[:2].to_parquet(tmp_path / "parts/0.parquet")
    frame[2:][["b", "a"]].to_csv(tmp_path / "parts/1.tsv", sep="\t")
    for name in ("a.parquet", "lists.parquet", "a.csv.gz", "parts"):
        for order in ({}, {"shuffle": True, "limit": 2}, {"batch_size": 2}):
            same(samples(tmp_path / name, ONE, **order), samples(X, ONE, **order))


def test_choosing_columns(write):
    data = write("id,B,kind,a\np,2000.25,cat,1.5\nq,4,dog,-3.5\nr,6,cat,0.125\n")
    refused(data, ONE, "'id', 'kind'", "--field", "--tokenizer")
    for field in ("a,b", "4,2"):
        same(samples(data, ONE, field=field), samples(X, ONE))
    named = [spec("a", F, "N", 1), spec("B", F, "N"), spec("kind", object, "N", 1)]
    same(samples(data, named, limit=1), [{"a": X[:1, :1], "B": X[0, 1:], "kind": np.array([["cat"]], object)}])
    refused(data, ONE, "both name", field="a,b", labels="a")
    refused(write("a,b,y\n1,2,3\n"), ONE, "3 value(s)", "--labels")


def test_a_flat_picture_must_be_normalized(write):
    data, specs = write("0,255,51,102\n"), [spec("x", F, "N", 1, 2, 2)]
    refused(data, specs, "--scale")
    np.testing.assert_allclose(samples(data, specs, scale="1/255")[0]["x"], [[[[0, 1], [0.2, 0.4]]]], 1e-6)


@pytest.mark.parametrize(
    ("text", "said"),
    [
        ("a;b\n1,234;5\n2;6\n", ("line 2", "'1,234'", "thousands")),
        ("a;b\n1,5;5\n1.234;6\n", ("line 3", "'1.234'", "thousands")),
        ('a,b\n"1,23,4.5",5\n2,6\n', ("line 2", "'1,23,4.5'")),
        ("a;b\n1,234.5;0,5\n1,234;6\n", ("line 3", "'1,234'", "thousands")),
        ("a,b\n12%,5\n2,6\n3,7\n4,8\n", ("line 2", "'12%'")),
        ("a,b\n1,2\n3,\n4,5\n", ("line 3", "'b' is empty")),
        ("a,b\n1,2\n3,#DIV/0!\n4,5\n6,7\n", ("line 3", "#DIV/0!")),
        ("1,2\nn/a,n/a\n4,5\n6,7\n", ("line 2", "n/a")),
        ("n/a,n/a\n4,5\n6,7\n", ("line 1", "n/a")),
        ("a,b\n1,2\n3\n4,5\n", ("line 3", "1 cell")),
        ("a,b\n1,2\n3,4,5\n6,7\n", ("line 3", "3 cell")),
        ("a,b\nkg,m\n1,2\n3,4\n", ("line 2", "units")),
        ('a,b\n1,2\n"3,4\n5,6\n', ("line 3", "quote")),
        ("a,b\n", ("",)),
        (",\n,\n", ("no samples",)),
    ],
)
def test_what_is_ambiguous_or_broken_is_named(text, said, write):
    refused(write(text), ONE, "a.csv", *said)


@pytest.mark.parametrize(
    ("name", "text", "options"),
    [
        ("a.csv", 'sentence,label\n"so, ""good""",1\n,0\n"two\nlines",0\n', {}),
        ("a.csv", 'Reviews;\n;\nid;Text\np;"so, ""good"""\nq;"two\r\nlines"\n', {}),
        ("a.csv", 'id,body\np,"so, ""good"""\nq,"two\nlines"\n', {"field": "body"}),
        ("a.csv", 'p,"so, ""good"""\nq,"two\nlines"\n', {"field": "2"}),
        ("a.csv", '1,"so, ""good"""\n0,"two\nlines"\n', {}),
        ("a.tsv", 'sentence\tlabel\n"so, ""good"""\t1\n"two\nlines"\t0\n', {}),
    ],
)
def test_text_as_it_is_saved(name, text, options, write):
    assert texts(write(text, name), **options) == ['so, "good"', "two\nlines"]


@pytest.mark.parametrize("lines", [['"so" good', "a, b"], ['" so good', 'the end "'], ["a; b", "c; d"]])
def test_a_tsv_keeps_the_quotes_of_its_text(lines, write):
    assert texts(write("sentence\tlabel\n" + "".join(f"{line}\t1\n" for line in lines), "a.tsv")) == lines
    assert texts(write("text\n" + "".join(f"{line}\n" for line in lines[::-1]), "a.tsv"))[0] == lines[1]


def test_text_that_is_ambiguous(write):
    refused(write("first\nsecond\n"), WORDS, "header", "--field")
    refused(write("q,a,y\nwho,me,1\n"), WORDS, "'q', 'a', 'y'", "--field")
    refused(write("q,a\nwho,me\n"), WORDS, "'body'", "'q', 'a'", field="body")
    refused(write("q,y\nwho,1\nwhy,2\nTotal,3\n"), WORDS, "line 4", "totals")


def test_text_with_a_tokenizer_and_labels(tmp_path):
    frame = pd.DataFrame({"q": ["is", "the"], "a": ["open", "café"], "y": [1, 0]})
    frame.to_csv(tmp_path / "a.csv")
    frame.to_parquet(tmp_path / "a.parquet")
    for name in ("a.csv", "a.parquet"):
        dataset = open_dataset(tmp_path / name, IDS, tokenizer=save_tokenizer(tmp_path), field="q,a", labels="y")
        found = [(sample.load()["x"].tolist(), sample.labels) for sample in dataset.samples]
        assert found == [([[1, 6, 2, 7, 2]], (1,)), ([[1, 4, 2, 5, 2]], (0,))]


def test_bad_parquet(tmp_path):
    pd.DataFrame({"a": [1, None], "b": [2, 3]}).to_parquet(path := tmp_path / "a.parquet")
    refused(path, ONE, "row 1", "'a'", "null")
    path.write_bytes(path.read_bytes()[:-9])
    refused(path, ONE, "a.parquet", "cut off")

"""`calib show`, and what it shares with the other verbs that read a dump."""

import json
import os
import pty
import struct
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from cases import CASES, feeds, rand
from named import HOSTILE, chain, record_hostile, with_sensitivity

import calib


def names(result):
    return [record["name"] for record in json.loads(result.stdout)["tensors"]]


def test_the_table_and_the_json_hold_every_tensor(cli, example_dump, example_data):
    stats = calib.load(example_dump)
    lines = cli("show", example_dump).stdout.splitlines()
    assert lines[0] == "fashion.onnx: 17 tensors over 256 samples from fashion-samples.npz"
    assert [line.split()[3] for line in lines[3:20]] == [tensor.name for tensor in stats]
    assert lines[-1].startswith("No findings")
    shown = json.loads(cli("show", example_dump, "--json").stdout)
    images = np.load(example_data)["image"]
    first = shown["tensors"][0]
    assert (first["key"], first["min"], first["max"]) == ("inputs[0, 0, 0]", images.min(), images.max())
    assert (shown["samples"], first["count"], shown["findings"]) == (256, images.size, [])


@pytest.mark.parametrize(
    ("pattern", "expected"),
    [
        ("FC1", ["fc1_out"]),
        ("bn[12]*", ["bn1_out", "bn2_out"]),
        ("Gemm", ["fc1_out", "logits"]),
        ("ops[0,0,2]", ["relu1_out"]),
    ],
)
def test_a_pattern_filters(cli, example_dump, pattern, expected):
    assert names(cli("show", example_dump, pattern, "--json")) == expected


def test_a_pattern_that_matches_nothing_is_an_error(cli, example_dump):
    assert "'nothing'" in cli("show", example_dump, "nothing", status=1).stderr


def test_skipped_tensors_are_listed_with_reasons(cli, save, tmp_path):
    case = CASES["integer_shape_arithmetic"]()
    first, _, *_ = calib.record(save(case.model), case.samples, out=tmp_path / "stats.h5").skipped
    last = cli("show", "stats.h5", "--skipped", "--top", 1).stdout.splitlines()[-1]
    assert last.startswith(str(first.key))
    assert last.endswith(first.skipped)


def test_sorting(cli, example_dump):
    widest = [t.name for t in sorted(calib.load(example_dump), key=lambda t: t.min - t.max)]
    assert names(cli("show", example_dump, "--sort", "range", "--top", 3, "--json")) == widest[:3]
    assert names(cli("show", example_dump, "--sort", "range", "--reverse", "--top", 1, "--json")) == widest[-1:]


def test_sorting_by_harm(cli, example_dump, tmp_path):
    stats = calib.load(example_dump)
    with_sensitivity(stats, {"image": 1e-9, "pool2_out": 1, "fc1_out": 1e-6}).save(tmp_path / "known.h5")
    assert names(cli("show", "known.h5", "--sort", "harm", "--top", 3, "--json")) == ["pool2_out", "fc1_out", "image"]
    header, first = cli("show", "known.h5", "--sort", "harm").stdout.splitlines()[2:4]
    assert header.endswith("harm %")
    assert 99 < float(first.split()[-1]) <= 100
    with_sensitivity(stats, None).save(tmp_path / "unknown.h5")
    assert "record it again" in cli("show", "unknown.h5", "--sort", "harm", status=1).stderr


def test_a_method_adds_its_ranges(cli, example_dump):
    low, high = calib.load(example_dump)["logits"].range("percentile", percentile=99)
    lines = cli("show", example_dump, "logits", "--method", "percentile", "--percentile", 99).stdout.splitlines()
    assert f"{low:.5g} {high:.5g}" in " ".join(lines[-1].split())


def test_only_a_narrow_terminal_shortens_names(cli, save, tmp_path, monkeypatch):
    name = "/encoder" * 30 + "/end"
    calib.record(save(chain([name])), feeds(rand(4, 8, n=16)), out=tmp_path / "stats.h5")
    monkeypatch.setenv("COLUMNS", "90")
    assert name in cli("show", "stats.h5").stdout
    assert name in cli("diff", "stats.h5", "stats.h5").stdout
    screen, terminal = pty.openpty()
    subprocess.run([Path(sys.executable).with_name("calib"), "show", tmp_path / "stats.h5", "end"], stdout=terminal)
    row = os.read(screen, 4096).decode().splitlines()[-1]
    os.close(screen), os.close(terminal)
    assert len(row) <= 90
    assert "/encoder/end " in row


def test_names_cannot_steer_the_terminal(cli, tmp_path):
    hostile_dump = record_hostile(tmp_path).path
    for arguments in (["show", hostile_dump], ["diff", hostile_dump, hostile_dump]):
        text = cli(*arguments).stdout
        assert text.replace("\n", "").isprintable()
        assert all(repr(name)[1:-1] in text or name in text for name in HOSTILE)
    assert set(HOSTILE) < set(names(cli("show", hostile_dump, "--json")))


def test_a_name_that_the_output_cannot_encode_is_spelled_out(cli, save, tmp_path, monkeypatch):
    calib.record(save(chain(["漢"])), feeds(rand(4, 8)), out=tmp_path / "stats.h5")
    monkeypatch.setenv("PYTHONIOENCODING", "cp1252")
    assert r"\u6f22" in cli("show", "stats.h5").stdout


def test_record_ends_with_the_findings_of_show(cli, example_model, example_data, tmp_path):
    images = np.load(example_data)["image"][:32]
    images[9] *= 255
    np.save(tmp_path / "broken.npy", images)
    recorded = cli("record", example_model, "broken.npy", "-o", "stats.h5").stdout
    findings = "\n".join(map(str, calib.load(tmp_path / "stats.h5").findings())) + "\n"
    assert "row 9 alone stretches" in findings
    assert recorded.endswith(findings)
    assert cli("show", "stats.h5").stdout.endswith(findings)


def test_every_verb_takes_a_minmax_only_dump(cli, example_model, example_data, tmp_path):
    calib.record(example_model, example_data, limit=16, minmax_only=True, out=tmp_path / "stats.h5")
    assert "Only min and max" in cli("show", "stats.h5", "--method", "mean").stdout
    assert "--minmax-only" in cli("show", "stats.h5", "--method", "mse", status=1).stderr
    assert "would clip none" in cli("diff", "stats.h5", "stats.h5").stdout
    cli("report", "stats.h5")
    assert "Only min and max" in (tmp_path / "report.html").read_text(encoding="utf-8")


def test_every_verb_says_that_data_was_random(cli, example_model, example_dump, tmp_path):
    stats = calib.record(example_model, random=4, out=tmp_path / "stats.h5")
    for arguments in (["show", "stats.h5", "logits"], ["diff", example_dump, "stats.h5"], ["report", "stats.h5"]):
        assert "random" in cli(*arguments).stdout
    assert json.loads(cli("show", "stats.h5", "--json").stdout)["random"]
    assert json.loads(cli("diff", "stats.h5", example_dump, "--json").stdout)["random"]
    for page in (stats._repr_html_(), stats["logits"]._repr_html_(), (tmp_path / "report.html").read_text("utf-8")):
        assert "random data" in page


def test_every_verb_takes_the_files_of_one(cli, example_dump, tmp_path):
    runs = [struct.pack("<II" + "IIIff" * 2, 1, 1, 0, 0, 0, -2, high, 0, 0, 0, 0, 1) for high in (3, 5)]
    (tmp_path / "minmax.bin").write_bytes(struct.pack("<III", 0x4F4D4D44, 1, len(runs)) + b"".join(runs))
    last = json.loads(cli("show", "minmax.bin", "--json").stdout)["tensors"][-1]
    assert (last["key"], last["min"], last["max"]) == ("ops[0, 0, 0]", -2, 5)
    cli("report", "minmax.bin")
    assert "counts are of runs" in (tmp_path / "report.html").read_text(encoding="utf-8")
    calib.export(example_dump, "one", tmp_path / "one.h5")
    assert "17 by name" in cli("diff", "one.h5", example_dump).stdout


def test_looking_at_a_dump_imports_no_runtime(example_dump, tmp_path):
    script = """import sys
from calib_cli.app import app
dump = sys.argv[1]
for arguments in (["--help"], ["show", dump, "--method", "mse"], ["diff", dump, dump], ["report", dump]):
    app(arguments, standalone_mode=False)
print(sorted({"onnx", "onnxruntime", "numba", "pandas", "matplotlib"} & set(sys.modules)))"""
    printed = subprocess.check_output([sys.executable, "-c", script, example_dump], text=True, cwd=tmp_path)
    assert printed.endswith("Wrote report.html\n[]\n")

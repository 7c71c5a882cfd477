import re
import shlex
from pathlib import Path

import numpy as np
import pytest

import calib

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", (ROOT / page).read_text(), re.MULTILINE | re.DOTALL)


@pytest.fixture
def clone(tmp_path, monkeypatch):
    (tmp_path / "models").symlink_to(ROOT / "models")
    monkeypatch.chdir(tmp_path)
    return tmp_path


def run_python(*pages):
    names = {}
    for page in pages:
        for block in blocks(page, "python"):
            exec(block, names)
    return names


def test_the_readme_commands_run(clone, cli):
    lines = [line for block in blocks("README.md", "sh") for line in block.splitlines() if line.startswith("calib ")]
    printed = [cli(*shlex.split(line, comments=True)[1:]).stdout for line in lines]
    assert "held-back samples" in printed[0]
    assert {path.name for path in clone.iterdir()} == {"models", "stats.h5", "int8.onnx", "ranges.json", "report.html"}


def test_the_readme_python_runs(clone):
    assert run_python("README.md")["t"].key == calib.Key("ops", 0, 0, 0)
    assert (clone / "int8.onnx").stat().st_size < (clone / "models/fashion.onnx").stat().st_size / 2


def test_the_format_page_reads_what_the_api_does(clone):
    names = run_python("docs/models.md", "docs/format.md")
    tensor = names["t"]
    assert (names["low"], names["high"], names["counts"].sum()) == (tensor.min, tensor.max, tensor.count)
    np.testing.assert_array_equal(names["per_sample"], tensor.per_sample)
    np.testing.assert_allclose(names["values"][[0, -1]], [tensor.min, tensor.max], rtol=0.008)
    assert names["hook"].zeros["image"] == (np.load("models/fashion-samples.npz")["image"] == 0).sum()


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    targets = re.findall(r"\]\((?!https:|#)([^)#]+)", page.read_text())
    assert [target for target in targets if not (page.parent / target).exists()] == []

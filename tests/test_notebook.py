"""What a notebook shows: summaries, the data frame, plots, and the tour."""

import io
import sys
from html.parser import HTMLParser
from pathlib import Path

import matplotlib
import nbformat
import numpy as np
import pytest
from cases import CASES, F, W, build, feeds, rand
from IPython.core.completer import provisionalcompleter
from IPython.core.interactiveshell import InteractiveShell
from matplotlib import pyplot
from named import HOSTILE, record_hostile
from nbclient import NotebookClient

import calib
from calib.core import views

matplotlib.use("agg")
TOUR = Path(__file__).parent.parent / "docs" / "tour.ipynb"


class Parsed(HTMLParser):
    """The tags and the text of some HTML."""

    def __init__(self, shown):
        super().__init__()
        self.tags, self.text = set(), ""
        self.feed(shown._repr_html_())

    def handle_starttag(self, tag, attrs):
        self.tags.add(tag)

    def handle_data(self, data):
        self.text += data


@pytest.fixture
def stats(example_dump):
    return calib.load(example_dump)


@pytest.fixture(autouse=True)
def close_figures():
    yield
    pyplot.close("all")


def test_summaries(stats):
    text = Parsed(stats).text
    assert "17 tensors over 256 samples" in text
    assert "No findings" in text
    assert list(stats)[np.nanargmax(stats.harm)].name in text
    tensor = stats["logits"]
    text = Parsed(tensor).text
    assert all(f"{value:.5g}" in text for value in (tensor.min, tensor.quantile(0.99), tensor.range("entropy")[1]))


@pytest.mark.filterwarnings("ignore:Glyph")
def test_names_stay_text(tmp_path):
    stats = record_hostile(tmp_path)
    for shown, names in [(stats, HOSTILE), (calib.diff(stats, stats), HOSTILE), *((stats[n], [n]) for n in HOSTILE)]:
        page = Parsed(shown)
        assert page.tags <= {"div", "p", "b", "br", "code", "table", "tr", "th", "td"}
        assert all(name in page.text for name in names)
    assert stats.findings()[0].summary in Parsed(stats).text
    stats[HOSTILE[4]].plot(kind="samples").figure.savefig(io.BytesIO())


def test_the_frame_has_a_row_for_each_tensor(stats):
    frame = stats.to_pandas()
    assert list(frame["name"]) == [tensor.name for tensor in stats]
    for row in frame.itertuples():
        tensor = getattr(stats, row.kind)[row.model, row.subgraph, row.position, row.output]
        assert (row.key, row.min, row.max) == (str(tensor.key), tensor.min, tensor.max)


def test_names_complete_with_tab(stats):
    shell = InteractiveShell(user_ns={"stats": stats})
    with provisionalcompleter():
        offered = {completion.text for completion in shell.Completer.completions('stats["bn', 9)}
    assert {"bn1_out", "bn2_out", "bn3_out"} <= offered


def drawn(ax):
    """The least and greatest height of the bands."""
    heights = np.concatenate([path.vertices[:, 1] for path in ax.collections[0].get_paths()])
    return heights.min(), heights.max()


def test_a_tensor_draws_three_views_with_every_method(stats):
    tensor = stats["pool1_out"]
    histogram, channels, samples = tensor.plot().figure.axes
    assert histogram.patches[0].get_data().values.sum() == tensor.count
    marked = {line.get_label(): tuple(line.get_xdata()) for line in histogram.lines}
    assert len(marked) == 7
    assert marked == {method: tensor.range(method) for method in marked}
    assert drawn(channels) == drawn(samples) == (tensor.min, tensor.max)
    assert (channels.get_xlim(), samples.get_xlim()) == ((-0.5, len(tensor.channel_max) - 0.5), (-0.5, 255.5))


def test_the_channel_plot_has_means_and_the_sample_plot_marks_nan(save):
    xs = rand(4, 8, n=6)
    xs[4][0, 0] = np.nan
    stats = calib.record(save(build("g (float[4,8] x) => (float[4,8] y) { y = MatMul(x, w) }", w=W)), feeds(xs))
    _, channels, samples = stats["x"].plot().figure.axes
    (mean,) = (patch.get_data().values for patch in channels.patches if patch.get_label() == "mean")
    assert mean == pytest.approx(np.nanmean(xs, axis=(0, 1)), abs=1e-6)
    assert [line[0, 0] for line in samples.collections[1].get_segments()] == [4]


def test_merged_channels_pool_their_moments(save):
    xs = [x * np.arange(1, 9, dtype=F) + np.arange(8, dtype=F) for x in rand(4, 8)]
    stats = calib.record(save(build("g (float[4,8] x) => (float[4,8] y) { y = MatMul(x, w) }", w=W)), feeds(xs))
    groups = np.split(np.concatenate(xs), [3, 6], axis=1)
    assert views.channel_moments(stats["x"], 3) == pytest.approx(np.array([(g.mean(), g.std()) for g in groups]), 1e-5)


def test_plots_take_and_return_axes(stats):
    _, (left, right) = pyplot.subplots(1, 2)
    assert stats["logits"].plot(left, kind="samples") is left
    assert stats.plot(right) is right
    assert drawn(right) == (min(t.min for t in stats), max(t.max for t in stats))
    assert len(pyplot.get_fignums()) == 1
    for bad in ({"kind": "pie"}, {"ax": "samples"}):
        with pytest.raises(calib.CalibError):
            stats["logits"].plot(**bad)


def test_plots_leave_out_the_fill_of_a_mask(save):
    case = CASES["mask_lowest"]()
    stats = calib.record(save(case.model), case.samples)
    real = np.array(case.truth["t"])[..., :6]
    with pytest.raises(calib.CalibError, match="has no channels"):
        stats["t"].plot(kind="channels")
    histogram, samples = stats["t"].plot().figure.axes
    assert histogram.patches[0].get_data().values.sum() == real.size
    assert drawn(samples) == pytest.approx((real.min(), real.max()), rel=1e-5)
    assert drawn(stats.plot())[0] > -100


@pytest.mark.parametrize(("library", "method"), [("pandas", "to_pandas"), ("matplotlib", "plot")])
def test_a_missing_library_gives_the_install_command(stats, monkeypatch, library, method):
    monkeypatch.setitem(sys.modules, library, None)
    monkeypatch.delitem(sys.modules, "calib.io.plots", raising=False)
    monkeypatch.delattr("calib.io.plots", raising=False)
    with pytest.raises(calib.CalibError, match=rf"{library}: pip install 'onnx-calib\[notebook\]'"):
        getattr(stats, method)()


@pytest.mark.filterwarnings("error::RuntimeWarning", "ignore:Glyph")
@pytest.mark.parametrize("minmax_only", [False, True])
@pytest.mark.parametrize("name", [name for name in CASES if CASES[name]().refusal is None])
def test_every_hard_case_can_be_looked_at(name, minmax_only, save, tmp_path):
    case = CASES[name]()
    stats = calib.record(save(case.model), case.samples, minmax_only=minmax_only, **case.options)
    assert calib.diff(stats, stats).clipped == 0
    assert len(stats.to_pandas()) == len(stats)
    assert all(tensor.name in Parsed(tensor).text for tensor in stats)
    assert all(finding.summary in Parsed(stats).text for finding in stats.findings())
    calib.report(stats, tmp_path / "report.html")
    if not minmax_only:
        ax = matplotlib.figure.Figure().subplots()
        for shown in (stats, *stats):
            shown.plot([ax] * 3)


def test_the_tour_runs(tmp_path):
    notebook = nbformat.read(TOUR, 4)
    assert not any(cell.get("outputs") for cell in notebook.cells)
    (tmp_path / "docs").mkdir()
    (tmp_path / "models").symlink_to(TOUR.parent.parent / "models")
    NotebookClient(notebook, timeout=300, resources={"metadata": {"path": tmp_path / "docs"}}).execute()
    outputs = [output for cell in notebook.cells for output in cell.get("outputs", ())]
    assert not [output for output in outputs if output.get("name") == "stderr"]
    shown = [output.get("data", {}) for output in outputs]
    assert sum("image/png" in each for each in shown) >= 2
    assert any("alone stretches" in each.get("text/html", "") for each in shown)
    assert (tmp_path / "build" / "int8.onnx").stat().st_size < (tmp_path / "models" / "fashion.onnx").stat().st_size / 2

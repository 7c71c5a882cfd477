"""The page of `compare` and `quantize` in headless Chromium, and their results in a notebook."""

import json
import re

import numpy as np
import onnx
import pytest
from browsing import browser, check_themes, check_widths, point_of, read_plot, visit  # noqa: F401
from cases import F, W, build, feeds, rand
from named import HOSTILE
from playwright.sync_api import expect

import calib

NAMES = "#layers tbody a"
WEIGHTED = ("Conv", "Gemm")
LAYERS = "g (float[N,8] x) => (float[N,8] y) {{ {} }}"


def rounded(name, scale):
    return f"{name}q = QuantizeLinear({name}, {scale}, zero) {name}d = DequantizeLinear({name}q, {scale}, zero)"


@pytest.fixture
def models(save):
    """Give a float model and one in which x is rounded finely, and the tensor between the layers by `step`."""

    def write(step=0.5, between="b", stem=""):
        reference = build(LAYERS.format("a = MatMul(x, w) b = Neg(a) y = MatMul(b, w)"), w=W)
        body = f"{rounded('x', 'fine')} a = MatMul(xd, w) b = Neg(a) {rounded('b', 'coarse')} y = MatMul(bd, w)"
        quantized = build(LAYERS.format(body), w=W, fine=F(0.03), coarse=F(step), zero=np.uint8(128))
        for node in (*reference.graph.node, *quantized.graph.node):
            for names in (node.input, node.output):
                names[:] = [between if name == "b" else name for name in names]
        return save(reference, f"{stem}float.onnx"), save(quantized, f"{stem}int8.onnx")

    return write


@pytest.fixture
def compared(visit, tmp_path):  # noqa: F811
    """Compare two models, and give the result and its page."""

    def run(pair, data=None, **options):
        result = calib.compare(*pair, data or feeds(rand(4, 8, n=16)), report=tmp_path / "report.html", **options)
        return result, visit(tmp_path / "report.html")

    return run


def test_a_comparison_gives_the_verdict_the_blame_and_the_worst_samples(compared, models):
    result, page = compared(models())
    headings = ["Verdict", "What was quantized", "Blame through the network", "Worst samples"]
    expect(page.locator("h2")).to_have_text(headings)
    expect(page.locator("#verdict .success")).to_contain_text(f"SQNR of {result.sqnr:.1f} dB, on 16 samples")
    expect(page.locator(NAMES)).to_have_text(["b", "x"])
    assert [text.split()[0] for text in read_plot(page, "#blame")] == ["x", "b"]
    worst, other = (tensor.added for tensor in result.tensors)
    assert f"{100 * worst / (worst + other):.1f}% of the blame" in read_plot(page, "#blame")[1]
    expect(page.locator("#worst tbody td:first-child")).to_have_text([sample.name for sample in result.worst])


def test_keyboard_links_and_back(compared, models):
    _, page = compared(models())
    selected = page.locator("#layers tr[aria-current] a")
    page.mouse.dblclick(*point_of(page, "#blame", 0.25))
    expect(selected).to_have_text("x")
    page.keyboard.press("/")
    page.keyboard.type("neg")
    page.keyboard.press("Enter")
    page.reload()
    expect(page.locator(NAMES)).to_have_text(["b"])
    expect(selected).to_have_text("b")
    page.go_back()
    page.get_by_role("searchbox").clear()
    expect(selected).to_have_text("x")
    selected.focus()
    page.keyboard.press("ArrowUp")
    expect(selected).to_have_text("b")
    page.keyboard.press("Tab")
    expect(page.locator("#blame .plot")).to_be_focused()


@pytest.mark.parametrize(
    ("step", "options", "words"),
    [(100, {}, "is broken"), (0.5, {"min_sqnr": 90}, "under --min-sqnr 90")],
)
def test_a_bad_result_does_not_read_like_a_success(compared, models, step, options, words):
    _, page = compared(models(step), **options)
    expect(page.locator("#verdict .error b")).to_contain_text(words)


def test_identical_models_have_only_a_verdict(compared, models):
    reference, _ = models()
    result, page = compared((reference, reference))
    expect(page.locator("h2")).to_have_text(["Verdict"])
    expect(page.locator("#verdict b").first).to_contain_text("identical")
    assert result.to_pandas().empty


def test_names_stay_text_in_both_themes_and_at_any_width(compared, models, tmp_path):
    (tmp_path / "data").mkdir()
    for i, x in enumerate(rand(4, 8)):
        np.save(tmp_path / "data" / f"<u>{i}.npy", x)
    name = "".join(HOSTILE[:4])
    result, page = compared(models(between=name, stem="<u>"), tmp_path / "data")
    assert page.locator(NAMES).first.text_content() == name
    assert read_plot(page, "#blame")[1].startswith(name)
    assert page.locator("img, u").count() == 0
    assert page.evaluate("window.ran") is None
    check_themes(page)
    check_widths(page)

    page.set_content(result._repr_html_())
    assert page.locator("img, u, script").count() == 0
    assert name in page.text_content("body")


def test_a_comparison_as_a_data_frame(models):
    result = calib.compare(*models(), feeds(rand(4, 8)))
    frame = result.to_pandas().set_index("name")
    assert list(frame.index) == ["x", "b"]
    assert frame["sqnr"].to_dict() == {tensor.name: tensor.sqnr for tensor in result.tensors}
    assert frame["share"].sum() == pytest.approx(1)


def test_a_quantization_says_what_each_layer_got_and_why(visit, example_model, example_data, tmp_path):  # noqa: F811
    options = {"activations": "uint8", "exclude": "logits", "limit": 64, "report": tmp_path / "report.html"}
    result = calib.quantize(example_model, example_data, tmp_path / "int8.onnx", **options)
    page, card = visit(tmp_path / "report.html", "#sort=id"), result.measured.scorecard
    headings = ["Verdict", "What each layer got", "Blame through the network", "Worst samples"]
    expect(page.locator("h2")).to_have_text(headings)
    expect(page.locator("#verdict .success")).to_contain_text(f"{card.sqnr:.1f} dB, on {card.samples} held-back")
    assert str(tmp_path) not in page.content()

    layers = [node.name or node.output[0] for node in onnx.load(example_model).graph.node if node.op_type in WEIGHTED]
    expect(page.locator(NAMES)).to_have_text(layers)
    ((reason, (excluded,)),) = result.floats.items()
    expect(page.locator("#layers tbody tr").first).to_contain_text(re.compile("integer.*int8.*uint8"))
    expect(page.locator("#layers tbody tr", has_text=excluded)).to_contain_text(reason)
    page.mouse.click(*point_of(page, "#blame", 1.5 / len(layers)))
    expect(page.locator("#layers tr[aria-current] a")).to_have_text(layers[1])
    page.click("#activations summary")
    expect(page.locator("#activations tbody tr").first).to_contain_text("imageuint8")
    check_themes(page)
    check_widths(page)

    frame = result.to_pandas()
    assert list(frame["name"]) == layers
    assert frame["share"].sum() == pytest.approx(1)
    page.set_content(result._repr_html_())
    expect(page.locator("tr", has_text=excluded)).to_contain_text(reason)


def test_from_a_dump_alone_the_page_claims_no_accuracy(visit, example_model, example_dump, tmp_path):  # noqa: F811
    calib.quantize(example_model, example_dump, tmp_path / "int8.onnx", report=tmp_path / "report.html")
    page = visit(tmp_path / "report.html")
    expect(page.locator("#verdict .warning")).to_have_text("Accuracy was not measured.")
    expect(page.locator("dt")).to_have_text(["Size"])


def test_a_page_does_not_say_where_the_tokenizer_lies(models):
    result = calib.compare(*models(), random=2, top=0)
    result.notes.append("The data is read as the recording's was: --max-length 9 --tokenizer /home/ada/vocab.txt")
    assert "--max-length 9 --tokenizer vocab.txt" in result._repr_html_()


def test_a_result_on_random_data_does_not_read_like_a_success(models, tmp_path):
    reference, quantized = models()
    results = calib.compare(reference, quantized, random=8), calib.quantize(reference, None, tmp_path / "q", random=32)
    for result in results:
        assert re.search(r'class="warning".*smoke test', result._repr_html_())


def test_the_command_writes_the_page_even_when_a_goal_is_missed_and_spares_other_files(cli, models, tmp_path):
    pair = models()
    np.save(tmp_path / "x.npy", np.concatenate(rand(4, 8)))
    (tmp_path / "report.html").write_text("notes")
    command = ["compare", *pair, "x.npy", "--json", "--min-sqnr", 90, "--report"]
    assert "will not overwrite" in cli(*command, "report.html", status=1).stderr
    assert json.loads(cli(*command, "report.html", "--force", status=1).stdout)["failures"]
    assert "A goal was missed" in (tmp_path / "report.html").read_text("utf-8")

    calib.compare(*pair, tmp_path / "x.npy", report=tmp_path / "report.html")
    for path in (*pair, tmp_path / "x.npy"):
        with pytest.raises(calib.CalibError, match="overwrite the input"):
            calib.compare(*pair, tmp_path / "x.npy", report=path, force=True)
    onnx.checker.check_model(pair[1])

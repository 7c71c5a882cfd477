"""The page of a dump, driven in headless Chromium."""

import re
import shutil

import numpy as np
import pytest
from browsing import browser, check_themes, check_widths, point_of, read_plot, visit  # noqa: F401
from cases import CASES, W, build, feeds, rand
from named import HOSTILE, chain, record_hostile, with_sensitivity
from playwright.sync_api import expect

import calib
from calib.core import overview

NAMES = "#tensors tbody td:nth-child(2)"
SELECTED = "#tensors tr[aria-current]"


@pytest.fixture
def view(visit, tmp_path):  # noqa: F811
    """Open a dump's page, by default with the table in graph order."""
    return lambda stats, fragment="#sort=key": visit(calib.report(stats, tmp_path / "report.html"), fragment)


@pytest.fixture
def stats(example_dump):
    return with_sensitivity(calib.load(example_dump), None)


def spans(texts):
    return np.array([re.search(r"(?m)^(\S+) to (\S+)$", text).groups() for text in texts], float)


def test_search_sort_and_click(view, stats):
    page = view(stats)
    assert page.locator("h2").first.text_content() == "Findings"
    expect(page.locator(NAMES)).to_have_text([tensor.name for tensor in stats])

    page.get_by_role("searchbox").fill("POOL")
    expect(page.locator(NAMES)).to_have_text(["pool1_out", "pool2_out", "pool3_out"])
    greatest = [t.name for t in sorted(stats, key=lambda t: -t.max) if t.operator == "MaxPool"]
    for expected in (greatest, greatest[::-1]):
        page.get_by_role("button", name="max").click()
        expect(page.locator(NAMES)).to_have_text(expected)
    page.get_by_role("cell", name="pool1_out").click()
    expect(page.locator("#name")).to_have_text("pool1_out")


def test_harm_orders_the_table_and_chooses_the_first_tensor(view, stats):
    stats = with_sensitivity(stats, {"image": 1e-9, "pool2_out": 1e-3, "logits": 1}, rounded=("image", "pool2_out"))
    page = view(stats, "")
    assert page.locator(NAMES).all_text_contents()[:3] == ["pool2_out", "image", "conv1_out"]
    expect(page.locator("#name")).to_have_text("pool2_out")
    expect(page.locator("#facts")).to_contain_text("100.0% of the harm")
    assert page.get_attribute("#harm .harm", "d").count("M") == 2
    page.get_by_role("link", name="logits").click()
    expect(page.locator("#facts")).to_contain_text("not rounded")
    check_widths(page)


def test_the_plots_show_the_dump(view, stats):
    page, tensor = view(stats, "#tensor=pool1_out"), stats["pool1_out"]
    counts = [text.split()[-2].replace(",", "") for text in read_plot(page, "#histogram")]
    assert sum(map(int, counts)) == tensor.count
    methods = [item.split() for item in page.locator("#methods li").all_text_contents()]
    assert len(methods) == 7
    for method, low, _, high in methods:
        assert (float(low), float(high)) == pytest.approx(tensor.range(method), rel=1e-3)
    assert spans(read_plot(page, "#samples")) == pytest.approx(tensor.per_sample, rel=1e-3)
    channels = read_plot(page, "#channels")
    assert spans(channels)[:, 1] == pytest.approx(tensor.channel_max, rel=1e-3)
    moments = np.array([re.search(r"mean (\S+), standard deviation (\S+)", t).groups() for t in channels], float)
    assert moments == pytest.approx(np.column_stack([tensor.channel_mean, tensor.channel_std]), rel=1e-3)

    # The drawing itself: each channel's bar reaches its maximum, on an axis from the tensor's min to its max.
    tops = np.array(re.findall(r"V([\d.]+)H", page.get_attribute("#channels .bars", "d")), float)
    assert 1 - tops / 1000 == pytest.approx((tensor.channel_max - tensor.min) / (tensor.max - tensor.min), abs=1e-4)


def test_the_pointer_can_rest_anywhere(view, stats):
    page = view(stats)
    for figure in ("#network", "#histogram", "#channels", "#samples"):
        for share in (0.001, 0.5, 0.999):
            page.mouse.move(*point_of(page, figure, share))
        expect(page.locator(f"{figure} output")).to_contain_text(" to ")
    page.locator("#methods li").first.hover(position={"x": 1, "y": 5})
    expect(page.locator("#samples output")).to_be_empty()


def test_search_matches_as_show_does(view, save):
    names = ["/a/Relu_1", "/a/relu_12", "b.0", "bx0", "c[1]", "c1", "d-e", "a" * 60, "é漢😀"]
    stats = calib.record(save(chain(names)), feeds(rand(4, 8)), minmax_only=True)
    page = view(stats)
    patterns = ["*relu_?", "neg", "ne", "ops[0,0,2]", "OPS[0, 0, 3]", "b.?", "c[1]", "c[!2]", "[b-c]*", "[z-a]*", "c["]
    for pattern in [*patterns, "*", "?-?", "[]c]1", "(", "\\", "???", "*a" * 25 + "*b", "*/*_1*", "*a*1"]:
        page.get_by_role("searchbox").fill(pattern)
        expected = [tensor.name for tensor in stats if overview.matches(tensor.info, pattern)]
        assert page.locator(NAMES).all_text_contents() == expected, pattern


def test_the_keyboard_does_everything(view, stats):
    page, names = view(stats, "#tensor=image"), [tensor.name for tensor in stats]
    press = page.keyboard.press
    press("/")
    page.keyboard.type("bn2")
    press("Enter")
    expect(page.locator("#name")).to_have_text("bn2_out")
    press("Control+a"), press("Delete")

    # Tab passes the headers, stops once in the table, and leaves it in both directions.
    for _ in range(page.locator("#tensors th").count() + 1):
        press("Tab")
    expect(page.locator(f"{SELECTED} a")).to_be_focused()
    for key, name in [("ArrowDown", "relu2_out"), ("End", names[-1]), ("Home", names[0]), ("PageDown", names[10])]:
        press(key)
        expect(page.locator("#name")).to_have_text(name)
    press("Tab")
    expect(page.locator("#histogram .plot")).to_be_focused()
    press("Shift+Tab"), press("Shift+Tab"), press("Space")
    expect(page.locator("#tensors th").last).to_have_attribute("aria-sort", re.compile("ending"))

    page.focus("#network .plot")
    press("ArrowRight"), press("Enter")
    expect(page.locator("#name")).to_have_text(names[11])


def test_text_can_be_copied_from_a_focused_row(view, stats):
    page = view(stats)
    page.get_by_role("link", name="pool1_out").click()
    page.evaluate("getSelection().selectAllChildren(document.activeElement)")
    page.keyboard.press("Control+c")
    page.focus("[type=search]")
    page.keyboard.press("Control+v")
    expect(page.get_by_role("searchbox")).to_have_value("pool1_out")


def test_the_address_holds_the_state(view, stats):
    page = view(stats)
    opening = page.text_content("#name")
    page.get_by_role("link", name="relu1_out").click()
    page.get_by_role("link", name="pool2_out").click()
    page.get_by_role("searchbox").fill("pool?_*")
    page.get_by_role("button", name="max").click()
    listed = page.locator(NAMES).all_text_contents()
    assert f"tensor={str(stats['pool2_out'].key).replace(' ', '')}" in page.url

    page.reload()
    expect(page.locator("#name")).to_have_text("pool2_out")
    expect(page.get_by_role("searchbox")).to_have_value("pool?_*")
    expect(page.locator(NAMES)).to_have_text(listed)
    link = page.get_by_role("link", name="pool3_out").evaluate("link => link.href")

    for name in ("relu1_out", opening):
        page.go_back()
        expect(page.locator("#name")).to_have_text(name)
        expect(page.locator(SELECTED)).to_contain_text(name)
    expect(page.locator(NAMES)).to_have_count(len(stats))
    page.go_forward()
    expect(page.locator("#name")).to_have_text("relu1_out")

    page.goto(link)
    expect(page.locator("#name")).to_have_text("pool3_out")
    page.goto(link.partition("#")[0] + "#tensor=%zz&sort=-nothing&constants")
    expect(page.locator("#name")).to_have_text(opening)


@pytest.mark.parametrize("width", [500, 1300])
def test_a_double_click_opens_what_it_was_aimed_at(view, stats, width):
    page = view(stats)
    page.set_viewport_size({"width": width, "height": 420})
    page.mouse.dblclick(*point_of(page, "#network", 3.5 / len(stats)))
    expect(page.locator("#name")).to_have_text(list(stats)[3].name)
    expect(page.locator("#name")).to_be_in_viewport()
    page.get_by_role("link", name="conv2_out").dblclick()
    expect(page.locator("#name")).to_have_text("conv2_out")


def test_a_long_table_follows_the_overview_and_has_pages(view, save):
    names = [f"t{i}" for i in range(699)]
    page = view(calib.record(save(chain(names)), feeds(rand(4, 8)), minmax_only=True))
    page.mouse.click(*point_of(page, "#network", 600.5 / 701))
    expect(page.locator("#name")).to_have_text(re.compile("t(598|599|600)"))
    expect(page.locator(SELECTED)).to_be_in_viewport()
    expect(page.locator(SELECTED)).to_contain_text(page.text_content("#name"))
    second = page.locator(NAMES).all_text_contents()
    page.get_by_role("button", name="Previous").click()
    assert page.locator(NAMES).all_text_contents() + second == ["x", *names, "y"]
    page.locator(NAMES).last.click()
    page.keyboard.press("ArrowDown")
    expect(page.locator("#name")).to_have_text(second[0])
    expect(page.locator("#channels")).to_contain_text("only min and max")


def test_a_branch_that_never_ran_says_so_and_its_gap_opens_nothing(view, save):
    case = CASES["if_branches"]()
    stats = calib.record(save(case.model), case.samples[::2])
    page = view(stats, "#tensor=x")
    expect(page.locator("#place")).to_be_empty()
    drawn = [tensor for tensor in stats if not tensor.info.constant]
    page.mouse.click(*point_of(page, "#network", (drawn.index(stats["em"]) + 0.5) / len(drawn)))
    expect(page.locator("#network output")).to_have_text("em never ran")
    expect(page.locator("#name")).to_have_text("x")

    page.locator("#findings").get_by_role("link", name="em").click()
    expect(page.locator("#facts")).to_contain_text("never ran")
    expect(page.locator("#place")).to_have_text("In the else_branch of ops[0, 0, 0]; it never ran.")
    page.get_by_role("link", name=next(t.name for t in drawn if t.key.subgraph and t.count), exact=True).click()
    expect(page.locator("#place")).to_contain_text("In the then_branch of ops[0, 0, 0]; it ran")


def test_samples_with_nan_are_marked_from_where_it_began(view, save):
    xs = [np.abs(x) for x in rand(4, 8, n=6)]
    xs[2][0, 0] = xs[5][1, 1] = -1
    model = build("g (float[4,8] x) => (float[4,8] y) { bad = Log(x) y = Neg(bad) }")
    page = view(calib.record(save(model), feeds(xs)), "#tensor=y")
    assert [i for i, text in enumerate(read_plot(page, "#samples")) if "NaN or Inf, first in bad" in text] == [2, 5]
    assert page.get_attribute("#samples .nonfinite", "d").count("M") == 2
    expect(page.locator("#channels")).to_contain_text("no weighted layer")
    page.get_by_role("link", name="x", exact=True).click()
    assert page.get_attribute("#samples .nonfinite", "d") == ""


def test_constants_are_hidden_until_asked_for(view, save):
    text = "g (float[N,8] x) => (float[N,8] y) { c = Neg(w) d = Abs(c) y = MatMul(x, d) }"
    page = view(calib.record(save(build(text, w=W)), feeds(rand(4, 8))))
    expect(page.locator(NAMES)).to_have_text(["x", "y"])
    expect(page.locator(".controls output")).to_have_text("2 of 4, and 2 hidden")
    page.get_by_label("constants").check()
    page.reload()
    expect(page.locator(NAMES)).to_have_text(["x", "c", "d", "y"])
    assert [text.split()[0] for text in read_plot(page, "#network")] == ["x", "y"]


def test_names_stay_text_in_both_themes_and_at_any_width(view, tmp_path):
    stats = record_hostile(tmp_path)
    page = view(stats)
    assert page.locator(NAMES).all_text_contents() == ["x", *HOSTILE, "y"]
    page.locator(NAMES).nth(2).click()
    assert page.text_content("#name") == HOSTILE[1]
    assert stats.findings()[0].summary in page.text_content("#findings")
    page.click("#findings a")
    assert page.text_content("#name") == HOSTILE[0]
    assert read_plot(page, "#network")[2].startswith(HOSTILE[1])
    assert page.locator("img, u").count() == 0
    assert page.evaluate("window.ran") is None
    check_themes(page)
    check_widths(page)


@pytest.mark.parametrize("name", ["all_nan", "all_zero", "always_empty", "mask_lowest", "float64", "loop_body"])
def test_every_tensor_of_a_hard_case_can_be_chosen(view, save, name):
    case = CASES[name]()
    stats = calib.record(save(case.model), case.samples)
    chosen = view(stats, "#constants=1&sort=key").eval_on_selector_all(
        "#tensors tbody tr", "rows => rows.map(row => (row.click(), document.querySelector('#name').textContent))"
    )
    assert chosen == [tensor.name for tensor in stats]


def test_the_report_never_replaces_its_dump(cli, example_dump, tmp_path):
    shutil.copy(example_dump, tmp_path)
    assert "overwrite the input" in cli("report", "stats.h5", "-o", "stats.h5", status=1).stderr
    assert (tmp_path / "stats.h5").read_bytes() == example_dump.read_bytes()

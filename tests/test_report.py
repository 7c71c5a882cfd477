"""The report, driven in headless Chromium."""

import re
import shutil

import pytest
from cases import CASES, feeds, rand
from named import HOSTILE, chain, record_hostile
from playwright.sync_api import expect, sync_playwright

import calib

NAMES = "#tensors tbody td:nth-child(2)"


@pytest.fixture(scope="module")
def browser():
    path = next(filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))), None)
    if path is None:
        pytest.skip("the report's tests need chromium on the PATH")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=path)


@pytest.fixture
def view(browser, tmp_path):
    """Open a dump's report. The test fails if the page asks for anything but itself, or logs anything."""
    page = browser.new_page(offline=True)
    report, requests, errors = tmp_path / "report.html", set(), []
    page.on("request", lambda request: requests.add(request.url))
    page.on("pageerror", lambda error: errors.append(error.message))
    page.on("console", lambda message: errors.append(message.text))

    def load(stats):
        page.goto(calib.report(stats, report).as_uri())
        return page

    yield load
    page.close()
    assert (requests, errors) == ({report.as_uri()}, [])


def plotted(page, figure):
    return page.eval_on_selector(f"{figure} canvas", "c => Chart.getChart(c).data.datasets.map(set => set.data)")


def test_search_sort_and_click(view, example_dump):
    stats = calib.load(example_dump)
    page = view(stats)
    assert page.locator("h2").first.text_content() == "Findings"
    expect(page.locator(NAMES)).to_have_text([tensor.name for tensor in stats])

    page.fill("#search", "POOL")
    expect(page.locator(NAMES)).to_have_text(["pool1_out", "pool2_out", "pool3_out"])
    greatest = [t.name for t in sorted(stats, key=lambda t: -t.max) if t.operator == "MaxPool"]
    for expected in (greatest, greatest[::-1]):
        page.click("th[data-column=max]")
        expect(page.locator(NAMES)).to_have_text(expected)

    page.get_by_role("cell", name="pool1_out").click()
    expect(page.locator("#name")).to_have_text("pool1_out")
    tensor = stats["pool1_out"]
    bars, *lines = plotted(page, "#histogram")
    assert sum(bar["y"] or 0 for bar in bars) == tensor.count
    for line, label in zip(lines, page.locator("#methods li").all_text_contents(), strict=True):
        assert [point["x"] for point in line] == pytest.approx(tensor.range(label.partition(":")[0]))
    assert [band["y"][1] for band in plotted(page, "#channels")[0]] == tensor.channel_max.tolist()
    assert [band["y"] for band in plotted(page, "#samples")[0]] == tensor.per_sample.tolist()


def test_a_long_table_follows_the_chart_and_scrolls_to_both_ends(view, save):
    page = view(calib.record(save(chain([f"t{i}" for i in range(699)])), feeds(rand(4, 8)), minmax_only=True))
    x = page.eval_on_selector("#network", "canvas => Chart.getChart(canvas).scales.x.getPixelForValue(450)")
    page.click("#network", position={"x": x, "y": 60})
    expect(page.locator("#name")).to_have_text(re.compile("t4(48|49|50)"))
    expect(page.locator("tr.selected")).to_be_in_viewport()
    expect(page.locator("tr.selected")).to_contain_text(page.text_content("#name"))
    for top, end, name in ((0, "first", "x"), (10**6, "last", "y")):
        page.wait_for_function(
            "([top, end, name]) => (scroller.scrollTop = top, "
            "scroller.querySelector(`tbody tr:${end}-child`).cells[1].textContent === name)",
            arg=[top, end, name],
        )
    assert page.locator(NAMES).all_text_contents() == ["x", *(f"t{i}" for i in range(699)), "y"]


def test_names_stay_text(view, tmp_path):
    stats = record_hostile(tmp_path)
    page = view(stats)
    assert page.locator(NAMES).all_text_contents() == ["x", *HOSTILE, "y"]
    page.locator(NAMES).nth(2).click()
    assert page.text_content("#name") == HOSTILE[1]
    assert stats.findings()[0].summary in page.text_content("#findings")
    page.click("#findings code[data-key]")
    assert page.text_content("#name") == HOSTILE[0]
    assert page.locator("img, u").count() == 0
    assert page.evaluate("window.ran") is None


@pytest.mark.parametrize("name", ["all_nan", "all_zero", "always_empty", "mask_lowest", "float64", "loop_body"])
def test_every_tensor_of_a_hard_case_can_be_chosen(view, save, name):
    case = CASES[name]()
    stats = calib.record(save(case.model), case.samples)
    chosen = view(stats).eval_on_selector_all(
        "#tensors tbody tr", "rows => rows.map(row => (row.click(), document.querySelector('#name').textContent))"
    )
    assert chosen == [tensor.name for tensor in stats]


def test_the_report_never_replaces_its_dump(cli, example_dump, tmp_path):
    shutil.copy(example_dump, tmp_path)
    assert "overwrite the input" in cli("report", "stats.h5", "-o", "stats.h5", status=1).stderr
    assert (tmp_path / "stats.h5").read_bytes() == example_dump.read_bytes()

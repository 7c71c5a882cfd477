"""Fixtures and checks for pages, in headless Chromium."""

import shutil

import pytest
from playwright.sync_api import sync_playwright

NO_BACKGROUND_CONNECTIONS = [
    "--disable-gpu",
    "--disable-quic",
    "--no-first-run",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
]


@pytest.fixture(scope="module")
def browser():
    path = next(filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))), None)
    if path is None:
        pytest.skip("the tests of pages need chromium on the PATH")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=path, args=NO_BACKGROUND_CONNECTIONS)


@pytest.fixture
def visit(browser):
    """Open a file. The test fails if the page asks for anything but itself, throws, or logs anything."""
    page = browser.new_page(offline=True)
    files, requests, errors = set(), set(), []
    page.on("request", lambda request: requests.add(request.url.partition("#")[0]))
    page.on("pageerror", lambda error: errors.append(error.message))
    page.on("console", lambda message: errors.append(message.text))

    def load(path, fragment=""):
        files.add(path.as_uri())
        page.goto(path.as_uri() + fragment)
        return page

    yield load
    page.close()
    assert (requests, errors) == (files, [])


def read_plot(page, figure):
    """What a plot says of each bar, from left to right, as the arrow keys step through it."""
    return page.eval_on_selector(
        f"{figure} .plot",
        """plot => {
          const output = plot.querySelector("output");
          const press = (key) => (plot.dispatchEvent(new KeyboardEvent("keydown", { key })), output);
          const texts = [press("Home").textContent];
          for (let text; (text = press("ArrowRight").textContent) !== texts.at(-1); ) texts.push(text);
          return texts;
        }""",
    )


def point_of(page, figure, share):
    """The place on the screen that lies `share` of the way along a plot."""
    page.locator(f"{figure} .plot").scroll_into_view_if_needed()
    box = page.locator(f"{figure} .plot").bounding_box()
    return box["x"] + share * box["width"], box["y"] + box["height"] / 2


def luminance(colour):
    """WCAG's relative luminance of a computed CSS colour."""
    shares = [float(part) / 255 for part in colour[colour.index("(") + 1 : -1].split(",")[:3]]
    linear = [c / 12.92 if c <= 0.04045 else ((c + 0.055) / 1.055) ** 2.4 for c in shares]
    return 0.2126 * linear[0] + 0.7152 * linear[1] + 0.0722 * linear[2]


def check_themes(page):
    """The page follows the reader's theme, and all of its text has WCAG's contrast of 4.5."""
    for scheme in ("light", "dark"):
        page.emulate_media(color_scheme=scheme)
        pairs = page.evaluate(
            """() => [...document.querySelectorAll("main *")]
              .filter((e) => e.checkVisibility() && [...e.childNodes].some((n) => n.data?.trim()))
              .map((e) => {
                let behind = e;
                while (getComputedStyle(behind).backgroundColor === "rgba(0, 0, 0, 0)") behind = behind.parentElement;
                return [getComputedStyle(e).color, getComputedStyle(behind).backgroundColor, e.textContent];
              })"""
        )
        assert (luminance(pairs[0][1]) < 0.1) == (scheme == "dark")
        for ink, paper, text in pairs:
            darker, lighter = sorted((luminance(ink), luminance(paper)))
            assert (lighter + 0.05) / (darker + 0.05) >= 4.5, (scheme, text)


def check_widths(page):
    """At any width, nothing has to be scrolled sideways, and no cell that holds text is hidden."""
    for width in (340, 600, 820, 1024, 1300):
        page.set_viewport_size({"width": width, "height": 800})
        assert not page.evaluate(
            """() => [
              ...[document.documentElement, ...document.querySelectorAll(".scroller")]
                .filter((e) => e.scrollWidth > e.clientWidth),
              ...[...document.querySelectorAll("th, td")].filter((e) => e.textContent && !e.offsetWidth),
            ].map((e) => e.outerHTML.slice(0, 80))"""
        ), width

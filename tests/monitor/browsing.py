"""The report's page in headless Chromium. GRADTAP_TEST_CHROMIUM names the browser if PATH does not."""

import contextlib
import os
import shutil

import pytest
from playwright.sync_api import sync_playwright

from gradtap.cli import main
from tests.monitor import made_up

WIDE, NARROW = {"width": 1280, "height": 800}, {"width": 420, "height": 800}


@pytest.fixture(scope="module")
def browser():
    found = filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome")))
    path = os.environ.get("GRADTAP_TEST_CHROMIUM") or next(found, None)
    assert path, "install chromium, or set GRADTAP_TEST_CHROMIUM"
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=path, args=["--disable-gpu"])


@contextlib.contextmanager
def visited(browser, url, home, **options):
    """The page must have no error, and ask for nothing outside `home`."""
    problems = []
    with browser.new_page(viewport=WIDE, **options) as page:
        page.set_default_timeout(60_000)
        page.on("pageerror", problems.append)
        page.on(
            "console", lambda said: said.type == "error" and "net::" not in said.text and problems.append(said.text)
        )
        page.on("request", lambda request: request.url.startswith((home, "data:")) or problems.append(request.url))
        page.goto(url)
        assert problems == []
        yield page
    assert problems == []


@contextlib.contextmanager
def opened(browser, *runs):
    output = runs[0].parent / "report.html"
    assert main(["report", *map(str, runs), "-o", str(output)]) == 0
    with visited(browser, output.as_uri(), output.as_uri(), offline=True) as page:
        yield drawn(page)


@pytest.fixture(scope="module")
def shared_page(browser, tmp_path_factory):
    """Loading Plotly takes longer than most tests."""
    home = tmp_path_factory.mktemp("runs")
    runs = [made_up.write_with_histograms(home / run.__name__, run()) for run in (made_up.calm, made_up.stormy)]
    with opened(browser, *runs) as page:
        yield page


@pytest.fixture
def page(shared_page):
    """As it first opens."""
    resize(shared_page, WIDE)
    shared_page.evaluate("""() => {
        document.activeElement.blur();
        for (const details of document.querySelectorAll("details")) details.open = false;
        for (const box of [window, byId("findings"), document.querySelector(".scroll")]) box.scrollTo(0, 0);
        current = null;
        history.replaceState(null, "", "#");
        const fresh = Object.entries({ ...fromAddress(), shown: PAGE });
        change(Object.fromEntries(fresh.filter(([key, value]) => value !== state[key])));
    }""")
    return drawn(shared_page)


def resize(page, size):
    page.set_viewport_size(size)
    page.wait_for_function("() => byId('heat').layout.width === byId('heat').clientWidth")
    drawn(page)


def headings(page):
    return page.locator("h2:visible").all_inner_texts()


def labels(page, plot):
    return page.locator(f"{plot} .annotation-text").all_text_contents()


def is_in_sight(page, selector):
    """All of its height, below the toolbar."""
    box, toolbar = page.locator(selector).first.bounding_box(), page.locator("#toolbar").bounding_box()
    return toolbar["height"] <= box["y"] and box["y"] + box["height"] <= page.viewport_size["height"]


def traces(page, selector):
    return page.eval_on_selector(selector, "plot => plot.data")


def drawn(page):
    page.wait_for_selector("body.drawn")
    return page


def press(page, *keys):
    for key in keys:
        page.keyboard.press(key)
    drawn(page)


def focused(page):
    """A row's name, or else the element's id or text."""
    return page.evaluate("(at => at.dataset.name || at.id || at.textContent)(document.activeElement)")


def ranges(page):
    """Of the step axis of every plot that has one."""
    plots = page.eval_on_selector_all(
        ".js-plotly-plot:not(.histogram):visible", "all => all.map(p => p._fullLayout.xaxis.range)"
    )
    return {tuple(ends) for ends in plots}


def open_rows(page):
    assert page.locator(".plots").count() == page.locator(".curve .main-svg:first-child").count()
    return page.locator("tr[aria-expanded=true]:has(+ tr .plots) code").all_inner_texts()


def column(page, title):
    at = page.locator("th").all_inner_texts().index(title) + 1
    return page.locator(f".row td:nth-child({at})").all_inner_texts()

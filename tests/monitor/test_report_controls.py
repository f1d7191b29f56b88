"""How the report's page answers to the keys, the mouse, its address and a narrow window, in a real browser."""

from urllib.parse import parse_qs

import pytest

from tests.monitor import browsing, made_up
from tests.monitor.browsing import (
    NARROW,
    WIDE,
    column,
    drawn,
    focused,
    is_in_sight,
    open_rows,
    press,
    ranges,
    resize,
    traces,
)

browser, shared_page, page = browsing.browser, browsing.shared_page, browsing.page


def drag(page, selector, start, end):
    """From one point to another, each as shares of the plot's width and height."""
    page.eval_on_selector(selector, "plot => plot.scrollIntoView({block: 'center'})")
    box = page.locator(f"{selector} .nsewdrag").first.bounding_box()
    for (x, y), button in ((start, page.mouse.down), (end, page.mouse.up)):
        page.mouse.move(box["x"] + x * box["width"], box["y"] + y * box["height"], steps=2)
        button()
    page.wait_for_function("() => state.range !== extent")
    drawn(page)


def top_of(page, selector):
    return page.locator(selector).bounding_box()["y"]


def scroll_to(page, selector):
    page.eval_on_selector(
        selector, "part => scrollBy(0, part.getBoundingClientRect().top - byId('toolbar').offsetHeight)"
    )


def click(page, selector):
    """Playwright's own click may scroll."""
    box = page.locator(selector).bounding_box()
    page.mouse.click(box["x"] + 10, box["y"] + 10)
    drawn(page)


def row(at):
    return f".row[data-name='{made_up.NAMES[at]}']"


@pytest.mark.parametrize("size", [WIDE, NARROW], ids=["wide", "narrow"])
def test_the_page_stays_in_place(page, size):
    resize(page, size)
    page.click(row(2))
    scroll_to(drawn(page), row(30))
    actions = {
        "opening a row": lambda: click(page, row(31)),
        "zooming": lambda: press(page, "+"),
        "a run with no experts and other badges": lambda: click(page, "#runs button:first-child"),
        "typing steps": lambda: press(page, "s", *"20", "Tab", *"39", "Enter"),
    }
    before = top_of(page, row(30))
    for name, act in actions.items():
        act()
        assert top_of(page, row(30)) == pytest.approx(before, abs=1.5), name
    assert ranges(page) == {(19.5, 39.5)} and len(open_rows(page)) == 2


def test_the_page_stays_in_place_when_its_end_is_taken_away(page):
    page.click(row(99))
    drawn(page).evaluate("scrollTo(0, document.body.scrollHeight)")
    before = top_of(page, row(99))
    click(page, row(99))
    assert open_rows(page) == [] and top_of(page, row(99)) == before


def test_the_keyboard_reaches_the_plots_of_an_open_row(page):
    press(page, "/", "Enter", "PageDown", "PageDown", "Enter")
    assert not is_in_sight(page, ".plots"), "the row is at the window's lower edge"
    press(page, "ArrowDown")
    assert page.evaluate("document.activeElement.ariaLabel") == f"The plots of {made_up.NAMES[20]}"
    assert is_in_sight(page, ".plots")
    press(page, "+")
    assert page.locator(".opening:focus").count() == 1
    press(page, "ArrowLeft")
    assert open_rows(page) == [] and focused(page) == made_up.NAMES[20]


@pytest.mark.parametrize("size", [WIDE, NARROW], ids=["wide", "narrow"])
def test_keys_act_in_sight(page, size):
    resize(page, size)
    told = "[aria-current=true]" if size is WIDE else "#total"
    for key, parts in {"n": ["#total", told], "/": ["#search", row(0)], "m": ["#heat"]}.items():
        scroll_to(page, row(60))
        press(page, key)
        assert all(is_in_sight(page, part) for part in parts), key
        press(page, "Escape")
    assert page.is_visible("#current") == (size is NARROW) and "audit" in page.text_content("#current")
    scroll_to(page, row(60))
    press(page, "s")
    assert focused(page) == "first" and 0 < top_of(page, "#first") < 100


def test_escape_clears_the_search(page):
    for keys in ([], ["Enter"]):  # in the field, and in the table
        press(page, "/", *"lm_", *keys)
        assert page.locator(".row").count() == 1
        press(page, "Escape")
        assert (page.input_value("#search"), page.locator(".row").count()) == ("", 100) and "search" not in page.url


def test_show_on_an_absent_gradient_goes_to_its_parameters(page):
    page.get_by_label("Show absent").click()
    assert drawn(page).locator("td code").all_inner_texts() == ["lm_head.weight"] and is_in_sight(page, ".row")
    page.get_by_label("Show dead expert").click()
    assert is_in_sight(drawn(page), "#expert-curves") and page.input_value("#search") == ""


def test_at_420_px_all_has_room_and_the_names_stay_in_sight(page):
    resize(page, NARROW)
    page.click(row(0))
    for part in (".histogram .nsewdrag", ".finding summary >> nth=0", ".curve .nsewdrag"):
        box = drawn(page).locator(part).bounding_box()
        assert box["width"] > 280 and 0 < box["x"] < box["x"] + box["width"] < 420, part
    assert page.evaluate("document.documentElement.scrollWidth") <= 420

    page.get_by_role("button", name="Name").focus()
    while focused(page) != "Elements":
        press(page, "Tab")
        name, button = (page.locator(part).bounding_box() for part in (f"{row(0)} td >> nth=0", ":focus"))
        assert 0 < name["x"] < name["x"] + name["width"] <= button["x"] < 420, focused(page)
    assert page.eval_on_selector(".scroll", "box => box.scrollLeft") > 100


def view_of(page):
    fields = [page.input_value(field) for field in ("#first", "#last", "#search", "#owner")]
    pressed = page.locator("[aria-pressed=true]").all_inner_texts()
    sort = page.eval_on_selector_all("th[aria-sort]", "all => all.map(th => [th.textContent, th.ariaSort])")
    layers = page.locator("#heat .ytick text").all_text_contents()
    return fields, pressed, sort, layers, page.is_checked("#relative"), open_rows(page), ranges(page)


def test_the_address_holds_the_whole_view(page):
    drag(page, "#heat", (0.5, 0.25), (0.7, 0.75))
    press(page, "m", "s", *"20", "Tab", *"39", "Enter", "Escape", "/", *"q_proj &", "Backspace")
    for name in ("Peak", "Largest", "eval/loss"):
        page.get_by_role("button", name=name).click()
    page.check("#relative")
    page.select_option("#owner", made_up.NAMES[9])
    for at in (0, 11):
        page.click(row(at))
    before = view_of(drawn(page))
    assert parse_qs(page.url.partition("#")[2]) == {
        **{"run": ["stormy"], "steps": ["20-39"], "layers": ["3-8"], "measure": ["relative"], "activation": ["max"]},
        **{"against": ["median"], "figure": ["eval/loss"], "experts": [made_up.NAMES[9]], "search": ["q_proj "]},
        **{"sort": ["-peak"], "open": [made_up.NAMES[0], made_up.NAMES[11]]},
    }
    page.reload()
    assert view_of(drawn(page)) == before

    page.evaluate("location.hash = 'run=calm&steps=5-9&sort=name'")
    page.wait_for_function("() => state.run.label === 'calm'")
    assert ranges(drawn(page)) == {(4.5, 9.5)} and open_rows(page) == [] and page.input_value("#search") == ""


@pytest.mark.parametrize(
    "fragment",
    [
        "run=gone&steps=9-5&layers=50-60&measure=constructor&activation=__proto__&sort=-&open=gone&figure=x&experts=y",
        "%E0%A4%A=%&&steps=500-99999999999999999999&sort=words",
    ],
)
def test_a_damaged_address_is_ignored(page, fragment):
    before = view_of(page)
    page.evaluate("fragment => { location.hash = fragment; }", fragment)
    page.wait_for_function("() => location.hash === '#run=stormy'")
    assert view_of(drawn(page)) == before


def test_the_table_is_one_stop_for_tab_and_arrows_move_in_it(page):
    names = made_up.NAMES
    page.get_by_role("button", name="Elements").focus()
    press(page, "Tab", "ArrowDown", "ArrowDown", "ArrowUp", "Enter")
    assert focused(page) == names[1] and open_rows(page) == [names[1]]
    press(page, "Tab")
    assert focused(page) == "more"
    press(page, "Shift+Tab", "ArrowLeft")
    assert focused(page) == names[1] and open_rows(page) == []
    press(page, "End", "Tab", "Enter")
    assert focused(page) == names[100] and page.locator(".row").count() == 111


def test_the_focus_stays_on_sorting_and_on_choosing(page):
    for name in ("Peak", "Surprise", "Against its median", "calm"):
        button = page.get_by_role("button", name=name, exact=True).last
        button.focus()
        press(page, "Enter")
        assert focused(page) == name
        assert button.get_attribute("aria-pressed") == "true" or name in page.inner_text("th[aria-sort=descending]")
    press(page, "/", *"lm_head", "Enter", "r")
    assert focused(page) == "lm_head.weight" and page.inner_text("#runs [aria-pressed=true]") == "stormy"


def test_a_range_of_steps_is_chosen_by_keys(page):
    press(page, "s", *"20", "Tab", *"39", "Enter")
    assert ranges(page) == {(19.5, 39.5)} and page.url.endswith("&steps=20-39")
    assert set(column(page, "At step")) == {"30"}, "the table leaves out the higher spike at step 60"
    press(page, "Escape", "]")
    assert ranges(page) == {(29.5, 49.5)}
    press(page, "+")
    assert [page.input_value(field) for field in ("#first", "#last")] == ["35", "44"]
    press(page, "s", *"70", "Enter")
    assert ranges(page) == {(69.5, 99.5)}, "a first step beyond the last one opens the end"
    press(page, "Escape", "0")
    assert ranges(page) == {(-0.5, 99.5)}


def test_zooming_the_curve_zooms_all_plots(page):
    page.click("tr.row")
    drag(drawn(page), "#total", (0.2, 0.5), (0.7, 0.5))
    (ends,) = ranges(page)
    assert ends == pytest.approx((19.5, 69.5), abs=0.5) and page.locator(".js-plotly-plot").count() == 15
    page.locator("#total .nsewdrag").first.dblclick(force=True)
    page.wait_for_function("() => state.range === extent")
    assert ranges(drawn(page)) == {(-0.5, 99.5)}


def test_the_heat_map_keeps_its_zoom(page):
    def zoom():
        return page.eval_on_selector(
            "#heat", "plot => [...plot._fullLayout.xaxis.range, ...plot._fullLayout.yaxis.range]"
        )

    drag(page, "#heat", (0.5, 0.25), (0.7, 0.75))
    before = zoom()
    assert before == pytest.approx([49.5, 69.5, 8.5, 2.5], abs=0.5) and ranges(page) == {tuple(before[:2])}
    for key in "mmrmr":
        press(page, key)
        assert zoom() == before


def test_open_rows_outlast_a_sort_and_a_search(page):
    first = made_up.NAMES[0]
    page.click("tr.row")
    for _ in range(2):
        page.get_by_role("button", name="Name").click()
        assert open_rows(drawn(page)) == [first], "even where it is sorted beyond the rows that are shown"
    for search, expected in (("layers.0", [first]), ("lm_head", []), ("", [first])):
        page.fill("#search", search)
        assert open_rows(drawn(page)) == expected


def test_the_histogram_is_whole_at_1024_px_and_has_its_runs_colour(page):
    resize(page, {"width": 1024, "height": 768})
    page.click("tr.row")
    colours = []
    for at in (1, 0):
        frame, plot = (drawn(page).locator(part).first.bounding_box() for part in (".scroll", ".histogram .main-svg"))
        assert frame["x"] < plot["x"] and plot["x"] + plot["width"] <= frame["x"] + frame["width"] <= 1024
        assert plot["width"] > 280 and page.evaluate("document.documentElement.scrollWidth") <= 1024
        colours.append(traces(page, "#total")[at]["line"]["color"])
        assert {bars["marker"]["color"] for bars in traces(page, ".histogram")} == {colours[-1]}
        press(page, "r")
    assert colours[0] != colours[1]


def test_the_plots_follow_the_windows_width_and_keep_their_heights(page):
    height = page.evaluate("document.body.offsetHeight")
    for size in ({"width": 1500, "height": 800}, WIDE):
        resize(page, size)
    press(page, "+")
    assert page.evaluate("document.body.offsetHeight") == height

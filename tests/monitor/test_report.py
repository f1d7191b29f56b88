"""The report's page in headless Chromium. GRADTAP_TEST_CHROMIUM names the browser if PATH does not."""

import contextlib
import math
import os
import shutil

import pytest
from playwright.sync_api import sync_playwright

import gradtap
from gradtap.cli import main
from gradtap.report import summary
from tests.monitor import made_up
from tests.monitor.common import Loop, record, told, write_log

HOSTILE = "</script><img src=x onerror=ran=1><b>&amp;$data %{y}<!--"


@pytest.fixture(scope="module")
def browser():
    found = filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome")))
    path = os.environ.get("GRADTAP_TEST_CHROMIUM") or next(found, None)
    assert path, "install chromium, or set GRADTAP_TEST_CHROMIUM"
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=path, args=["--disable-gpu"])


@contextlib.contextmanager
def opened(browser, *runs):
    """The report on the runs. It must draw with no error, and ask for nothing but its own file."""
    output, problems = runs[0].parent / "report.html", []
    assert main(["report", *map(str, runs), "-o", str(output)]) == 0
    with browser.new_page(offline=True, viewport={"width": 1024, "height": 768}) as page:
        page.set_default_timeout(60_000)
        page.on("pageerror", problems.append)
        page.on("console", lambda message: message.type == "error" and problems.append(message.text))
        page.on("request", lambda request: request.url.startswith(("file:", "data:")) or problems.append(request.url))
        page.goto(output.as_uri())
        assert problems == []
        page.wait_for_selector("body.drawn")
        yield page
    assert problems == []


def traces(page, selector):
    return page.eval_on_selector(selector, "plot => plot.data")


def test_two_real_runs(browser, tmp_path):
    loops = {"calm": Loop(), "wild": Loop()}
    for name, loop in loops.items():
        gradtap.watch(loop.grads, tmp_path / name / "run", ratios=True, histograms=True)
        loop.train(20)
    with told() as live:
        loops["wild"].train(factor=50)
        loops["wild"].train(factor=math.nan)
    with opened(browser, tmp_path / "calm/run", tmp_path / "wild/run") as page:
        assert page.locator("h2").all_inner_texts() == ["Findings", "Total norm", "Layers", "Parameters"]
        calm, wild = page.locator("article").all_inner_texts()
        assert "No NaN or infinity" in calm and len(live) == 2 and all(text in wild for text in live)
        total = traces(page, "#total")
        assert [trace["name"] for trace in total] == ["calm/run", "wild/run", "spike", "NaN / inf"]
        assert total[0]["y"] == pytest.approx([math.hypot(*norms.values()) for norms in loops["calm"].norms])
        assert (total[2]["x"], total[3]["x"]) == ([20], [21])

        page.locator(".runs").first.get_by_text("wild/run").click()
        heat, broken = traces(page, "#heat")
        norms = loops["wild"].norms
        assert page.locator("#heat .ytick text").all_text_contents() == ["0", "2"]
        assert broken["z"][0] == [None] * 21 + [1]
        assert 10 ** heat["z"][1][20] == pytest.approx(math.hypot(norms[20]["2.weight"], norms[20]["2.bias"]))

        page.get_by_role("button", name="Elements").click()
        assert page.locator("td code").all_inner_texts() == ["0.weight", "2.weight", "0.bias", "2.bias"]
        page.fill("#search", "BIAS 2.")
        assert page.locator("td code").all_inner_texts() == ["2.bias"]
        page.click("tr.row")
        assert traces(page, ".curve")[1]["y"][:21] == pytest.approx([step["2.bias"] for step in norms[:21]])
        assert sum(sum(bars["y"]) for bars in traces(page, ".histogram")) == 2


def test_clipping_is_drawn_under_the_true_norm(browser, tmp_path):
    norms = [40.0 if step == 15 else 2.0 for step in range(20)]
    run = write_log(tmp_path / "a", [record(step, {"w": norm}, clip=0.5 / norm) for step, norm in enumerate(norms)])
    with opened(browser, run) as page:
        true, clipped, _ = traces(page, "#total")
        assert (true["y"], clipped["y"], clipped["name"]) == (norms, [0.5] * 20, "a, after clipping")
        assert page.locator(".finding .badge").all_inner_texts()[:2] == ["spike", "clipping"]


def test_names_stay_text(browser, tmp_path):
    norms = {HOSTILE: 0.0, "__proto__": 1.0, "größe.层": 1.0}
    run = write_log(tmp_path / "<i>&lt;", [record(step, norms, zero=(HOSTILE,)) for step in range(12)])
    only_nan = write_log(tmp_path / "b", [record(3, {"other": math.nan})])
    with opened(browser, run, only_nan) as page:
        assert HOSTILE in page.inner_text("#findings") and "<i>&lt;" in page.title()
        assert page.locator("td code").all_inner_texts() == [*norms, "other"]
        assert page.locator("#heat .ytick text").all_text_contents() == [HOSTILE, "__proto__", "größe"]
        assert page.locator("#total .legendtext").first.text_content() == "<i>&lt;"
        page.click("tr.row")
        page.locator(".runs").first.get_by_text("b", exact=True).click()
        page.get_by_text("Against its median").click()
        assert page.evaluate("window.ran") is None and page.locator("main img, main b").count() == 0


def test_thinning_loses_no_spike_even_beside_an_overflow(browser, tmp_path, monkeypatch):
    monkeypatch.setattr(summary, "TOTAL_POINTS", 40)
    monkeypatch.setattr(summary, "ROW_POINTS", 40)
    spikes = {0: 5.0, 137: 30.0, 501: 2.0, 999: 70.0}

    def norms(step):
        unfrozen = {"late.0.w": 0.5} if step >= 600 else {}
        return {"layers.0.w": math.inf if step == 138 else spikes.get(step, 1.0), **unfrozen}

    run = write_log(tmp_path / "a", [record(step, norms(step), loss_scale=64) for step in range(1000)])
    with opened(browser, run) as page:
        page.click("tr.row")
        for curve in (traces(page, ".curve")[0], traces(page, "#total")[0]):
            high = {step: norm for step, norm in zip(curve["x"], curve["y"], strict=True) if norm > 1.5}
            assert len(curve["x"]) == 40 and high == pytest.approx(spikes, rel=1e-4)
        assert [trace["x"] for trace in traces(page, "#total") if trace["name"] == "overflow"] == [[138]]
        layer, late = traces(page, "#heat")[0]["z"]
        assert [10**power for power in layer if power > 0] == pytest.approx(list(spikes.values()))
        assert late.count(None) == 24

        # Around a finding, every step is there.
        page.get_by_label("Show spike at step 137").click()
        for curve in (traces(page, ".curve")[0], traces(page, "#total")[0]):
            assert curve["x"] == list(range(122, 153)) and curve["y"][14:18] == [1, 30, None, 1]
        assert traces(page, "#heat")[1]["z"][0] == [1 if step == 138 else None for step in range(122, 153)]
        assert "highest of" not in page.inner_text("#heat-note")


# The tests from here on share one page, since loading Plotly takes longer than any of them.


@pytest.fixture(scope="module")
def shared_page(browser, tmp_path_factory):
    home = tmp_path_factory.mktemp("runs")
    runs = [made_up.write_with_histograms(home / run.__name__, run()) for run in (made_up.stormy, made_up.calm)]
    with opened(browser, *runs) as page:
        page.evaluate("() => { window.initial = { ...state }; }")
        yield page


@pytest.fixture
def page(shared_page):
    shared_page.fill("#search", "")
    shared_page.evaluate("document.activeElement.blur(); scrollTo(0, 0); change(initial)")
    return drawn(shared_page)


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
        ".js-plotly-plot:not(.histogram)", "all => all.map(p => p._fullLayout.xaxis.range)"
    )
    return {tuple(ends) for ends in plots}


def open_rows(page):
    assert page.locator(".plots").count() == page.locator(".curve .main-svg:first-child").count()
    return page.locator("tr[aria-expanded=true]:has(+ tr .plots) code").all_inner_texts()


def column(page, title):
    at = page.locator("th").all_inner_texts().index(title) + 1
    return page.locator(f".row td:nth-child({at})").all_inner_texts()


def drag(page, selector, start, end):
    """From one point to another, each as shares of the plot's width and height."""
    page.eval_on_selector(selector, "plot => plot.scrollIntoView({block: 'center'})")
    box = page.locator(f"{selector} .nsewdrag").first.bounding_box()
    for (x, y), button in ((start, page.mouse.down), (end, page.mouse.up)):
        page.mouse.move(box["x"] + x * box["width"], box["y"] + y * box["height"], steps=2)
        button()
    page.wait_for_function("() => state.range !== EXTENT")
    drawn(page)


def heat_colours(page, *steps):
    """The pixels of the heat map's first layer, in a run of STEPS steps."""
    script = """async (image, shares) => {
        const picture = Object.assign(new Image(), { src: image.href.baseVal });
        await picture.decode();
        const pen = new OffscreenCanvas(picture.width, picture.height).getContext("2d", { willReadFrequently: true });
        pen.drawImage(picture, 0, 0);
        return shares.map((share) => [...pen.getImageData(share * picture.width, 3, 1, 1).data.slice(0, 3)]);
    }"""
    return page.eval_on_selector("#heat .hm image", script, [(step + 0.5) / made_up.STEPS for step in steps])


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
    assert focused(page) == "lm_head.weight" and page.inner_text(".runs [aria-pressed=true]") == "stormy"


def test_a_range_of_steps_is_chosen_by_keys(page):
    press(page, "s", *"20", "Tab", *"39", "Enter")
    assert ranges(page) == {(19.5, 39.5)} and page.url.endswith("#steps=20-39")
    assert set(column(page, "At step")) == {"30"}, "the table leaves out the higher spike at step 60"
    press(page, "Escape", "]")
    assert ranges(page) == {(29.5, 49.5)}
    press(page, "+")
    assert [page.input_value(field) for field in ("#first", "#last")] == ["35", "44"]
    press(page, "s", *"70", "Enter")
    assert ranges(page) == {(69.5, 99.5)}, "a first step beyond the last one opens the end"
    press(page, "Escape", "0")
    assert ranges(page) == {(-0.5, 99.5)}


def test_a_link_holds_the_view(page):
    page.goto(f"{page.url}#run=calm&steps=5-9&measure=relative")
    page.wait_for_function("() => state.run.label === 'calm'")
    assert page.locator("[aria-pressed=true]").all_inner_texts() == ["calm", "Against its median"]
    assert drawn(page).eval_on_selector("#heat", "plot => plot.layout.xaxis.range") == [4.5, 9.5]


def test_zooming_the_curve_zooms_all_plots(page):
    page.click("tr.row")
    drag(drawn(page), "#total", (0.2, 0.5), (0.7, 0.5))
    (ends,) = ranges(page)
    assert ends == pytest.approx((19.5, 69.5), abs=0.5) and page.locator(".js-plotly-plot").count() == 10
    page.locator("#total .nsewdrag").first.dblclick(force=True)
    page.wait_for_function("() => state.range === EXTENT")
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
    page.click("tr.row")
    colours = []
    for at in range(2):
        frame, plot = (drawn(page).locator(part).first.bounding_box() for part in (".scroll", ".histogram .main-svg"))
        assert frame["x"] < plot["x"] and plot["x"] + plot["width"] <= frame["x"] + frame["width"] <= 1024
        assert plot["width"] > 280 and page.evaluate("document.documentElement.scrollWidth") <= 1024
        colours.append(traces(page, "#total")[at]["line"]["color"])
        assert {bars["marker"]["color"] for bars in traces(page, ".histogram")} == {colours[-1]}
        press(page, "r")
    assert colours[0] != colours[1]


def test_the_plots_follow_the_windows_width_and_keep_their_heights(page):
    height = page.evaluate("document.body.offsetHeight")
    for width in (1400, 1024):
        page.set_viewport_size({"width": width, "height": 768})
        page.wait_for_function("() => byId('heat').layout.width === byId('heat').clientWidth")
    press(page, "+")
    assert page.evaluate("document.body.offsetHeight") == height


@pytest.mark.parametrize("scheme", ["dark", "light"])
def test_a_12_fold_and_a_600_fold_spike_look_different(page, scheme):
    page.emulate_media(color_scheme=scheme)
    page.wait_for_function("() => byId('heat').layout.paper_bgcolor === colour('card')")
    press(page, "m")
    usual, low, high = heat_colours(page, 20, *made_up.SPIKES)
    assert min(math.dist(usual, low), math.dist(low, high), math.dist(usual, high)) > 150
    assert (sum(usual) < 200) == (scheme == "dark")


def test_a_nan_that_spread_is_counted_and_its_origin_marked(page):
    assert "in 111 parameters by step 97. It began in 1 of them" in page.inner_text(".finding:has(.nonfinite)")
    page.fill("#search", "nan")
    assert page.inner_text("#table-note").startswith("111 of 111")
    page.fill("#search", "first nan")
    assert page.locator("td code").all_inner_texts() == made_up.NAMES[:1]


def test_every_parameter_in_a_spike_has_its_badge(page):
    page.click("#more")
    assert page.locator(".row:has(.badge.spike) code").all_inner_texts() == made_up.NAMES[:-1]


def test_going_to_a_spike_shows_what_brought_it(page):
    press(page, "n", "n", "n")
    assert "It came from rank 5, micro-batch 2" in page.inner_text("#current") and ranges(page) == {(44.5, 75.5)}
    for plot in ("#total", "#largest"):
        assert "rank 5, micro-batch 2" in page.locator(f"{plot} .textpoint").all_text_contents()
    rises = [float(text.rstrip("×")) for text in column(page, "Rise")]
    assert rises == sorted(rises, reverse=True) and rises[0] == pytest.approx(630, rel=0.03)
    assert 0 < page.locator("#total").bounding_box()["y"] < 250


def test_all_that_the_log_holds_is_shown(page):
    records = list(made_up.stormy())
    marks = {trace["name"]: trace["x"] for trace in traces(page, "#total")}
    assert (marks["skipped"], marks["audit"]) == ([60], [5])
    assert "40 deviations" in page.inner_text(".finding:has(.skipped)")
    assert "weights differ" in page.inner_text(".finding:has(.audit)")
    assert page.locator(".row:has(.audit) code").all_inner_texts() == [made_up.NAMES[8]]
    assert traces(page, "#clip")[0]["y"] == pytest.approx([one.clip for one in records[:96]], rel=1e-4)
    assert traces(page, "#noise")[0]["y"][-1] == pytest.approx(64, rel=0.06), "(100 + 28) / (3 - 1), not a mean ratio"

    assert column(page, "Update ÷ weight")[:3] == ["0.00100", "0.00200", "0.00300"]
    assert column(page, "Surprise")[0] == "600×"
    press(page, "m", "m")
    assert 10 ** traces(page, "#heat")[0]["z"][0][0] == pytest.approx(3e-3)
    press(page, "m")
    assert 10 ** traces(page, "#heat")[0]["z"][0][30] == pytest.approx(12)

    assert page.input_value("#owner") == made_up.EXPERTS == page.inner_text(".row:has(.expert) code")
    assert [at for at, row in enumerate(traces(page, "#experts")[0]["z"]) if row[75] is None] == [2, 4]
    dead = page.eval_on_selector("#experts", "plot => plot.layout.shapes.slice(1).map(s => [s.y0, s.x0, s.x1])")
    assert dead == [[1.5, 69.5, 81.5], [3.5, 69.5, 81.5]]
    page.select_option("#owner", made_up.NAMES[9])
    assert len(traces(drawn(page), "#experts")[0]["z"]) == 4

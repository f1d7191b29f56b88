"""`gradtap report`, and its page in headless Chromium. GRADTAP_TEST_CHROMIUM names the browser if PATH does not."""

import contextlib
import math
import os
import shutil
import sys

import pytest
from playwright.sync_api import sync_playwright

import gradtap
from gradtap.cli import main
from gradtap.monitor.report import summary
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
    with browser.new_page(offline=True) as page:
        page.set_default_timeout(120_000)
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


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["nowhere"], "there is no nowhere"),
        (["good", "."], "there is no gradients.jsonl"),
        (["notes.txt"], "not a gradient log"),
        (["good", "-o", "good/gradients.jsonl"], "in the place of a log"),
        (["good", "-o", "notes.txt/report.html"], "cannot write"),
    ],
)
def test_bad_input_gets_one_line(arguments, words, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    write_log(tmp_path / "good", [record(0, {"w": 1.0})])
    (tmp_path / "notes.txt").write_text("notes\n")
    assert main(["report", *arguments]) == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert words in line and not (tmp_path / "report.html").exists()


def test_without_plotly_it_says_what_to_install(monkeypatch, capsys):
    monkeypatch.setitem(sys.modules, "plotly", None)
    assert main(["report", "anywhere"]) == 2
    assert "pip install plotly" in capsys.readouterr().err

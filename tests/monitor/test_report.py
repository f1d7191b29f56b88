"""What the report's page shows of a log, in a real browser."""

import itertools
import math

import pytest
import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

import gradtap
from gradtap.logs.record import Activation, Largest, Origin
from gradtap.report import summary
from tests.harness.ranks import run_on_ranks
from tests.monitor import browsing, made_up
from tests.monitor.browsing import (
    NARROW,
    WIDE,
    column,
    drawn,
    headings,
    is_in_sight,
    labels,
    open_rows,
    opened,
    press,
    ranges,
    resize,
    traces,
)
from tests.monitor.common import Loop, read_log, record, tiny_model, told, write_log

browser, shared_page, page = browsing.browser, browsing.shared_page, browsing.page

HOSTILE = "</script><img src=x onerror=ran=1><b>&amp;$data %{y}<!--"


def marks(page, plot):
    return {trace["name"]: trace["x"] for trace in traces(page, plot) if trace["mode"] == "markers"}


def train_with_bad_batches(directory):
    loop, factors = Loop(DistributedDataParallel(tiny_model())), {(14, 1, 2): 300.0, (16, 1, 1): math.nan}
    torch.manual_seed(dist.get_rank())
    gradtap.watch(loop.grads, directory, noise=32)
    for step in range(17):
        for micro in range(3):
            loss = (loop.model(torch.randn(32, 4)) - 1).square().mean()
            (loss * factors.get((step, dist.get_rank(), micro), 1.0) / 3).backward()
        loop.optimizer.step()
        loop.optimizer.zero_grad()


def train_on_ranks_that_differ(directory):
    loop = Loop(DistributedDataParallel(tiny_model()))
    gradtap.audit(loop.grads)
    gradtap.watch(loop.grads, directory)
    loop.model.module[0].weight.data.add_(0.1 * dist.get_rank())
    loop.train(5)


def train_in_fp16(directory):
    loop = Loop(scaler=torch.amp.GradScaler("cpu", init_scale=2.0**18))
    gradtap.watch(loop.grads, directory)
    loop.train(12)


@pytest.fixture(scope="module")
def real_logs(tmp_path_factory):
    home = tmp_path_factory.mktemp("real")
    run_on_ranks(lambda: (train_with_bad_batches(home / "ranks"), train_on_ranks_that_differ(home / "audit")), 2)
    run_on_ranks(lambda: train_in_fp16(home / "fp16"), 0)
    return [home / name for name in ("fp16", "audit", "ranks")]


def test_real_logs_of_several_ranks_of_a_loss_scale_and_of_an_audit(real_logs, browser):
    scaled, audited, _ = (read_log(path).records for path in real_logs)
    with opened(browser, *real_logs) as page:
        found = page.eval_on_selector_all(
            ".finding:has(button:not([hidden]))",
            "all => all.map(f => [...f.querySelectorAll('.badge, small')].map(e => e.textContent))",
        )
        assert [key for key, _ in itertools.groupby(found)] == [
            ["NaN / inf", "ranks"], ["audit", "audit"], ["spike", "ranks"], ["overflow", "fp16"]
        ]  # fmt: skip
        assert page.inner_text("#facts").count("on 2 ranks") == 2
        assert labels(page, "#largest") == ["rank 1, micro-batch 1", "rank 1, micro-batch 2"]
        first = next(one for one in audited if one.findings)
        total = marks(page, "#total")
        assert (total["NaN / inf"], total["spike"], total["overflow"], total["audit"][0]) == (
            [16],
            [14],
            [0],
            first.step,
        )
        assert first.findings[0].message in page.text_content("#findings")
        scales = traces(page, "#lossScale")[0]["y"]
        assert scales == [one.loss_scale for one in scaled] and scales[0] > scales[-1]

        page.get_by_label("Show overflow").click()
        assert drawn(page).inner_text("#runs [aria-pressed=true]") == "fp16"


def test_two_real_runs(browser, tmp_path):
    loops = {"calm": Loop(), "wild": Loop()}
    for name, loop in loops.items():
        gradtap.watch(loop.grads, tmp_path / name / "run", ratios=True, histograms=True)
        loop.train(20)
    with told() as live:
        loops["wild"].train(factor=50)
        loops["wild"].train(factor=math.nan)
    with opened(browser, tmp_path / "calm/run", tmp_path / "wild/run") as page:
        assert "No NaN or infinity" in page.inner_text(".finding:has-text('calm/run')")
        shown = page.text_content("#findings")
        assert len(live) == 2 and all(text.partition(" To look closer")[0] in shown for text in live), (live, shown)
        total = traces(page, "#total")
        assert [trace["name"] for trace in total] == ["calm/run", "wild/run", "NaN / inf", "spike"]
        assert total[0]["y"] == pytest.approx([math.hypot(*norms.values()) for norms in loops["calm"].norms])
        assert (total[2]["x"], total[3]["x"]) == ([21], [20])

        heat, broken, *_ = traces(page, "#heat")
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
        assert (true["y"], clipped["y"], clipped["name"]) == (norms, [0.5] * 20, "after clipping")
        assert headings(page) == ["Total norm", "Findings", "Layers", "Clipping", "Parameters"], "no empty plots"
        assert page.locator(".finding .badge").all_inner_texts()[:2] == ["spike", "clipping"]


def test_names_stay_text(browser, tmp_path):
    norms = {HOSTILE: 0.0, "__proto__": 1.0, "größe.层": 1.0}
    more = {"zero": (HOSTILE,), "figures": {HOSTILE: 1.0}, "activations": {"<b>": Activation(1.0, 1.0, 1.0)}}
    run = write_log(tmp_path / "<i>&lt;", [record(step, norms, **more) for step in range(12)])
    only_nan = write_log(tmp_path / "b", [record(3, {"other": math.nan}, loss=math.nan, origin=Origin("<b>x</b>"))])
    with opened(browser, run, only_nan) as page:
        assert HOSTILE in page.inner_text("#findings") and "<i>&lt;" in page.title()
        assert labels(page, "#total") == ["<b>x</b>"]
        page.locator("#runs").get_by_text("<i>&lt;").click()
        assert drawn(page).locator("td code").all_inner_texts() == [*norms, "other"]
        end, *others = page.locator("#heat .ytick text").all_text_contents()
        assert HOSTILE.endswith(end[1:]) and "<!--" in end and others == ["__proto__", "größe"]
        assert page.text_content("#activations .ytick text") == "<b>" and page.inner_text("#figure") == HOSTILE
        page.click("tr.row")
        assert open_rows(drawn(page)) == page.evaluate("[...fromAddress().open]") == [HOSTILE]
        page.locator("#runs").get_by_text("b", exact=True).click()
        page.get_by_role("button", name="Against its median").click()
        assert page.evaluate("window.ran") is None and page.locator("img, i, b:not(header > b)").count() == 0


def test_thinning_loses_no_spike_even_beside_an_overflow(browser, tmp_path, monkeypatch):
    monkeypatch.setattr(summary, "TOTAL_POINTS", 40)
    monkeypatch.setattr(summary, "ROW_POINTS", 40)
    spikes = {0: 5.0, 137: 30.0, 501: 2.0, 999: 70.0}

    def norms(step):
        unfrozen = {"late.0.w": 0.5} if step >= 600 else {}
        return {"layers.0.w": math.inf if step == 138 else spikes.get(step, 1.0), **unfrozen}

    losses = {137: 9.0, 700: -9.0}
    records = [record(step, norms(step), loss_scale=64, loss=losses.get(step, 1.0)) for step in range(1000)]
    with opened(browser, write_log(tmp_path / "a", records)) as page:
        (loss,) = traces(page, "#loss")
        assert len(loss["x"]) <= 40 and losses.items() <= set(zip(loss["x"], loss["y"], strict=True))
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
        assert traces(page, "#loss")[0]["x"] == list(range(122, 153))
        assert "highest of" not in page.inner_text("#heat-note")


def overlaps(page, plot):
    """The pairs of a label and a mark, or of two labels, that share a pixel."""
    texts, points = (
        page.eval_on_selector_all(f"{plot} {part}", "all => all.map(one => one.getBoundingClientRect())")
        for part in (".annotation-text", ".point")
    )
    assert texts and points
    pairs = [*itertools.combinations(texts, 2), *itertools.product(texts, points)]
    return [
        (a, b) for a, b in pairs
        if a["left"] < b["right"] and b["left"] < a["right"] and a["top"] < b["bottom"] and b["top"] < a["bottom"]
    ]  # fmt: skip


def test_a_crowded_plot_keeps_its_labels_apart_and_each_spike_in_the_heat_map(browser, tmp_path):
    sizes = {240: 50.0, 251: 60.0, 262: 55.0, 283: 58.0, 580: 70.0, 599: math.nan}
    records = [
        record(step, {"w": sizes.get(step, 1.0)}, largest=Largest(step % 100, 1, sizes.get(step, 1.0), 1.0))
        for step in range(600)
    ]
    with opened(browser, write_log(tmp_path / "a", records)) as page:
        assert labels(page, "#largest")[0] == "rank 99, micro-batch 1" and len(labels(page, "#largest")) > 2
        for size in WIDE, NARROW:
            resize(page, size)
            assert overlaps(page, "#largest") == overlaps(page, "#total") == []
            (powers,) = traces(page, "#heat")[0]["z"]
            assert len(powers) <= page.locator("#heat .nsewdrag").bounding_box()["width"]
            assert [10**power for power in powers if power] == pytest.approx([50, 60, 55, 58, 70])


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


def test_the_first_screen_is_the_loss_and_the_norm_with_the_gravest_findings_beside_them(page):
    assert all(is_in_sight(page, part) for part in ("#loss", "#total", ".finding:has(.absent)"))
    plot, findings = (page.locator(part).bounding_box() for part in ("#loss", "#findings"))
    assert plot["width"] > 800 and plot["x"] + plot["width"] < findings["x"]
    badges = page.locator(".finding .badge").all_inner_texts()
    assert badges == ["NaN / inf", "audit", "spike", "spike", "dead expert", "absent", "skipped", "clipping", "log"]
    assert page.inner_text("#runs [aria-pressed=true]") == "stormy", "though it was the second to be named"
    assert max(map(len, page.locator(".finding summary").all_inner_texts())) < 160
    assert page.locator(".finding p:visible").count() == 0

    (loss, _), records = traces(page, "#loss"), list(made_up.stormy())
    assert loss["y"] == pytest.approx([one.loss for one in records[:97]], rel=1e-5)
    assert marks(page, "#loss") == {"NaN / inf": [97]}


def test_learning_rates_and_the_scripts_figures(page):
    records = list(made_up.stormy())
    shared, lower = traces(page, "#lr")
    assert shared["y"] == pytest.approx([one.lr[0] for one in records]) and "groups 0, 1" in shared["hovertemplate"]
    assert lower["y"] == pytest.approx([one.lr[2] for one in records])
    assert traces(page, "#figures")[0]["y"] == pytest.approx([one.figures["reward"] for one in records])
    page.get_by_role("button", name="eval/loss").click()
    assert traces(drawn(page), "#figures")[0]["x"] == [0, 25, 50, 75]


def test_activations_by_layer(page):
    def values(step):
        return [row[step] and 10 ** row[step] for row in traces(drawn(page), "#activations")[0]["z"]]

    assert values(0)[1:] == pytest.approx(range(2, 12))
    page.get_by_role("button", name="Largest").click()
    assert values(0)[0] == pytest.approx(8)
    page.check("#relative")
    assert values(60) == pytest.approx([0] * 4 + [600] * 7)
    page.get_by_role("button", name="Gradient", exact=True).click()
    broken = traces(drawn(page), "#activations")[1]["z"]
    assert (values(50)[10], broken[10][50], broken[0][98]) == (None, None, 1), "what backward never reached is no NaN"


def test_the_origin_is_told_and_marked(page):
    told = page.inner_text(".finding:has(.nonfinite) summary")
    assert "layers.0 (backward), rank 6, micro-batch 1, sample 3" in told
    assert "96.pt" in page.text_content(".finding:has(.nonfinite) p")
    assert any("layers.4 (forward), rank 5" in label for label in labels(page, "#total"))
    for plot in "#heat", "#activations":
        dots = traces(page, plot)[2]
        assert (dots["x"], dots["y"]) == ([60, 96], [4, 0])
    page.fill("#search", "origin")
    assert page.locator("td code").all_inner_texts() == made_up.NAMES[:10] + made_up.NAMES[40:50]


def test_each_expert_has_a_curve_that_shows_when_it_died(page):
    *curves, died = traces(page, "#expert-curves")
    assert [curve["customdata"][0] for curve in curves] == pytest.approx([0.01 * (1 + at) for at in range(6)])
    assert [step for step, norm in zip(curves[2]["x"], curves[2]["customdata"], strict=True) if not norm] == [70, 81]
    low, _ = page.eval_on_selector("#expert-curves", "plot => plot.layout.yaxis.range")
    assert 10**low < min(curves[2]["y"]) < min(curves[0]["y"]), "zero is on the axis, below all else"
    assert died["x"] == [70] and labels(page, "#expert-curves") == ["experts 2 and 4 died"]


def test_the_largest_micro_batch_is_marked_at_a_nan(page):
    assert marks(page, "#largest") == {"NaN / inf": [96], "stands out": [60]}
    assert labels(page, "#largest") == ["rank 6, micro-batch 1", "rank 5, micro-batch 2"]


def test_only_the_rise_of_a_spike_has_the_warning_colour(page):
    assert page.locator("td.high").count() == 100
    press(page, "r")
    assert float(column(page, "Rise")[0].rstrip("×")) > 10 and page.locator("td.high").count() == 0


def test_a_nan_is_red_under_every_measure(page):
    for _ in range(4):
        broken, values = (traces(page, "#heat")[at]["z"][0] for at in (1, 0))
        is_update = page.inner_text("#measures [aria-pressed=true]").startswith("Update")  # which the log knows
        assert (broken[95], broken[98], values[98] is None) == (None, None if is_update else 1, not is_update)
        press(page, "m")


@pytest.mark.parametrize("scheme", ["dark", "light"])
def test_a_12_fold_and_a_600_fold_spike_look_different(page, scheme):
    page.emulate_media(color_scheme=scheme)
    page.wait_for_function("() => byId('heat').layout.paper_bgcolor === colour('card')")
    press(page, "m")
    usual, low, high = heat_colours(page, 20, *made_up.SPIKES)
    assert min(math.dist(usual, low), math.dist(low, high), math.dist(usual, high)) > 150
    assert (sum(usual) < 200) == (scheme == "dark")


def test_a_nan_that_spread_is_counted_and_its_first_parameter_marked(page):
    assert "in 111 parameters" in page.inner_text(".finding:has(.nonfinite)")
    page.fill("#search", "nan")
    assert page.inner_text("#table-note").startswith("111 of 111")
    page.fill("#search", "first nan")
    assert page.locator("td code").all_inner_texts() == made_up.NAMES[:1]


def test_every_parameter_in_a_spike_has_its_badge(page):
    page.click("#more")
    assert page.locator(".row:has(.badge.spike) code").all_inner_texts() == made_up.NAMES[:-1]


def test_going_to_a_spike_shows_what_brought_it(page):
    press(page, "n", "n", "n")
    assert "rank 5, micro-batch 2" in page.inner_text("[aria-current=true] p") and ranges(page) == {(44.5, 75.5)}
    for plot in ("#total", "#largest"):
        assert "rank 5" in labels(page, plot)[0]
    rises = [float(text.rstrip("×")) for text in column(page, "Rise")]
    assert rises == sorted(rises, reverse=True) and rises[0] == pytest.approx(630, rel=0.03)
    assert is_in_sight(page, "#total")


def test_all_that_the_log_holds_is_shown(page):
    records = list(made_up.stormy())
    assert (marks(page, "#total")["skipped"], marks(page, "#total")["audit"]) == ([60], [5])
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

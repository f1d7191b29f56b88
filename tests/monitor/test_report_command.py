"""What `gradtap report` prints, and what it does with bad input."""

import io
import json
import math
import sys
from pathlib import Path

import pytest

from gradtap.cli import main
from gradtap.logs.record import Origin
from gradtap.report.briefs import brief
from gradtap.report.summary import summarise
from tests.monitor import made_up
from tests.monitor.common import read_log, record, write_log


@pytest.fixture(scope="module")
def stormy(tmp_path_factory):
    return str(write_log(tmp_path_factory.mktemp("runs") / "stormy", made_up.stormy()))


def test_the_findings_are_printed_gravest_first(stormy, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    assert main(["report", stormy]) == 0
    facts, nan, audit, high, low, experts, skipped, *_, wrote = capsys.readouterr().out.splitlines()
    assert facts == "stormy: steps 0 to 99 · 111 parameters · PyTorch on 1 rank"
    assert "in 111 parameters" in nan and "rank 6, micro-batch 1" in nan and "Audit (replicas)" in audit
    assert "step 60" in high and "rank 5, micro-batch 2" in high and "step 30" in low
    assert "2 of 6" in experts and "Skipped step 60" in skipped
    assert wrote.startswith("Wrote report.html") and Path("report.html").exists()


def test_json_has_every_name_and_needs_no_plotly(stormy, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setitem(sys.modules, "plotly", None)
    assert main(["report", stormy, "--json"]) == 0
    result = json.loads(capsys.readouterr().out, parse_constant=pytest.fail)
    assert (result["format_version"], result["page"], list(tmp_path.iterdir())) == (1, None, [])
    audit, low, high, skipped, experts, nan = result["runs"][0]["findings"]
    assert (audit["kind"], audit["audit_kind"], audit["first"], audit["last"]) == ("audit", "replicas", 5, 85)
    assert (low["times"], low["largest"]["stands_out"]) == (pytest.approx(12, rel=0.02), False)
    assert high["largest"] == {"step": 60, "rank": 5, "micro_batch": 2, "norm": 4800, "usual": 1, "stands_out": True}
    assert (high["peak"], high["in_total"], set(high["names"])) == (60, True, set(made_up.NAMES[:-1]))
    assert (skipped["kind"], experts["names"]) == ("skipped", [f"{made_up.EXPERTS}[2]", f"{made_up.EXPERTS}[4]"])
    assert (nan["began_in"], len(nan["names"]), nan["largest"]["norm"]) == (made_up.NAMES[:1], 111, None)
    assert high["origin"] == {"module": made_up.BLOCKS[4], "pass": "forward", "rank": 5, "micro_batch": 2, "sample": 7}
    assert "origin" not in low and not any("at the end" in note for note in result["runs"][0]["notes"])


def test_json_with_a_page_prints_only_json(tmp_path, capsys):
    run, page = write_log(tmp_path / "a", [record(0, {"w": 1.0})]), tmp_path / "page.html"
    assert main(["report", str(run), "--json", "-o", str(page)]) == 0
    assert json.loads(capsys.readouterr().out)["page"] == str(page) and page.exists()


def test_a_log_neither_steers_nor_floods_a_plain_terminal(tmp_path, monkeypatch):
    records = [record(step, {"w": 1.0}, skipped="层\x1b[2J" * (step % 2)) for step in range(20)]
    monkeypatch.setattr(sys, "stdout", out := io.TextIOWrapper(io.BytesIO(), "ascii", write_through=True))
    assert main(["report", str(write_log(tmp_path / "\x1b", records)), "-o", str(tmp_path / "page.html")]) == 0
    printed = out.buffer.getvalue()
    assert b"\x1b" not in printed and printed.count(rb"\u5c42\x1b[2J") == 3 and b"7 more of this kind" in printed


def test_a_group_gets_the_badges_of_its_parameters(tmp_path):
    norms, more = {"layers.1": 1.0, "layers.10": 1.0}, {"zero": ("layers.10.up[1]",), "absent": ("layers.1.bias",)}
    records = [record(step, norms, grouped=True, experts={"layers.10.up": [1.0, 0.0]}, **more) for step in range(10)]
    assert summarise(read_log(write_log(tmp_path, records)), "a", 1).drawing["flags"] == [["absent"], ["expert"]]


@pytest.mark.parametrize(
    ("origin", "place", "row"),
    [
        (Origin("a.mlp.up", "forward", 0), "a.mlp.up (forward), rank 0", 0),
        (Origin(weight="b.w"), "b.w", 1),
        (Origin(weight="b.w", state="exp_avg_sq"), "exp_avg_sq of b.w", 1),
        (Origin(direction="backward", sample=0), "the backward pass, sample 0", None),
    ],
)
def test_each_kind_of_origin_is_told_and_its_group_marked(origin, place, row, tmp_path):
    records = [record(0, {"a": math.nan, "b": math.nan}, grouped=True, origin=origin)]
    summary = summarise(read_log(write_log(tmp_path, records)), "a", 1)
    assert brief(summary.messages[0]) == f"Not finite in 2 parameters. From {place}."
    assert ["origin" in flags for flags in summary.drawing["flags"]] == [row == 0, row == 1]


def test_a_log_of_the_first_release_is_drawn(tmp_path, capsys):
    sample = Path(__file__).parents[1] / "samples" / "gradients-v1.jsonl"
    assert main(["report", str(sample), "-o", str(tmp_path / "page.html")]) == 0
    assert "overflow at step 0, in 2 parameters" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["nowhere"], "there is no nowhere"),
        (["good", "empty"], "there is no empty/gradients.jsonl"),
        (["notes.txt"], "not a gradient log"),
        (["good", "-o", "good/gradients.jsonl"], "in the place of a log"),
        (["good", "-o", "notes.txt/report.html"], "cannot write"),
        (["good", "--follow", "--json"], "Leave out -o and --json"),
        (["good", "--follow", "-o", "report.html"], "Leave out -o and --json"),
        (["notes.txt", "--follow"], "not a gradient log"),
        (["good", "--follow", "--port", "70000"], "there is no port 70000"),
        (["good", "--port", "8000"], "Add --follow"),
    ],
)
def test_bad_input_gets_one_line(arguments, words, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    write_log(tmp_path / "good", [record(0, {"w": 1.0})])
    (tmp_path / "notes.txt").write_text("notes\n")
    (tmp_path / "empty").mkdir()
    assert main(["report", *arguments]) == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert words in line and not (tmp_path / "report.html").exists()


def test_without_plotly_it_says_what_to_install(monkeypatch, capsys):
    monkeypatch.setitem(sys.modules, "plotly", None)
    assert main(["report", "anywhere"]) == 2
    assert "pip install plotly" in capsys.readouterr().err


@pytest.mark.parametrize("waiting", ["a", "c"])
def test_a_model_with_no_steps_yet_does_not_hide_the_others(waiting, tmp_path, capsys):
    write_log(tmp_path / "b", [record(0, {"w": 1.0})])
    (tmp_path / waiting).mkdir()
    (tmp_path / waiting / "gradients.jsonl").touch()
    assert main(["report", str(tmp_path), "--json"]) == 0
    out, err = capsys.readouterr()
    assert len(json.loads(out)["runs"]) == 1 and f"{waiting}/gradients.jsonl holds no steps" in err

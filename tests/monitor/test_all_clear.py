"""The report calls a run fine only as far as its log shows that."""

import contextlib
import math
import sys

import pytest
import torch

import gradtap
from gradtap.logs.reader import logs_in
from gradtap.report.briefs import brief
from gradtap.report.review import review
from gradtap.report.summary import summarise
from tests.harness.ranks import on_ranks
from tests.monitor.common import Loop, read_log, record, strict_lines, told, write_log

FINE, NAN = {"a": 1.0}, {"a": math.nan}


def said(directory):
    return [(message.kind, message.text) for message in review(read_log(directory), "run").messages]


def kinds(directory):
    return [kind for kind, _ in said(directory)]


def loss_with(loop, fault):
    """With the "gradient", the loss itself is finite."""
    loss = loop.model(torch.ones(4)).square().sum()
    return loss * math.nan if fault == "loss" else loss + (0 * loss).sqrt() if fault else loss


@pytest.mark.parametrize("background", [False, True])
@pytest.mark.parametrize("fault", ["loss", "gradient"])
@on_ranks(0)
def test_a_nan_that_the_script_takes_no_step_on_is_found(fault, background, tmp_path):
    watch = gradtap.watch((loop := Loop()).grads, tmp_path, background=background)
    with told() as texts:
        for batch in range(20):
            loss_with(loop, fault * (batch == 5 or batch > 15)).backward()
            if torch.nn.utils.clip_grad_norm_(loop.model.parameters(), 1e3).isfinite() and batch != 8:
                loop.optimizer.step()
            loop.optimizer.zero_grad()
        watch._exit(), watch._exit()
    lines = strict_lines(tmp_path)[1:]
    assert {line["step"]: line["discarded"] for line in lines if "discarded" in line} == {5: {"5": 1}, 13: {"14": 4}}
    assert kinds(tmp_path) == ["nonfinite"] * 2 and "at step 14, in 4 gradients that no step" in said(tmp_path)[1][1]
    assert len(texts) == 2 and texts[0].endswith("gradtap check --from 5 -- COMMAND")


@pytest.mark.parametrize(("factor", "kind"), [(2.0**30, "fine"), (math.nan, "nonfinite")])
@on_ranks(0)
def test_in_fp16_an_overflow_that_is_thrown_away_is_no_nan(factor, kind, tmp_path):
    watch = gradtap.watch((loop := Loop()).grads, tmp_path)
    loop.optimizer.step()  # As under `run`, no backward of the first step is seen.
    for batch in range(12):
        with torch.autocast("cpu", torch.float16):
            (loop.model(torch.ones(4)).float().square().sum() * (factor if batch == 5 else 1)).backward()
        if all(one.grad.isfinite().all() for one in loop.model.parameters()):
            loop.optimizer.step()
        loop.optimizer.zero_grad()
    watch.remove()
    assert kinds(tmp_path) == [kind] and loop.grads.step == 12


@on_ranks(0)
def test_in_bf16_a_loss_scale_excuses_no_infinity(tmp_path):
    watch = gradtap.watch((loop := Loop(scaler=torch.amp.GradScaler("cpu"))).grads, tmp_path)
    with told():
        for batch in range(12):
            with torch.autocast("cpu", torch.bfloat16):
                loss = loop.model(torch.ones(4)).float().square().sum() / (batch != 5)
            loop.scaler.scale(loss).backward()
            if loss.isfinite():
                loop.scaler.step(loop.optimizer), loop.scaler.update()
            loop.optimizer.zero_grad()
        watch.remove()
    assert kinds(tmp_path) == ["nonfinite"]


@on_ranks(0)
def test_an_exception_is_not_laid_to_a_training_that_was_over(tmp_path):
    watches = []
    for name in "teacher", "student":
        watches.append(gradtap.watch((loop := Loop()).grads, tmp_path / name))
        loop.train(5)
    sys.last_value = KeyError()
    for watch in watches:
        watch._exit()
    assert (kinds(tmp_path / "teacher"), kinds(tmp_path / "student")) == (["fine"], ["note"])


@on_ranks(0)
def test_a_spike_that_overflows_has_its_inputs_saved(tmp_path):
    gradtap.watch((loop := Loop(scaler=torch.amp.GradScaler("cpu", 1024))).grads, tmp_path)
    with told() as texts:
        loop.train(20), loop.train(1, factor=1e4), loop.train(2)
    assert kinds(tmp_path) == ["spike", "overflow"] and "inputs-000020" in texts[0] and "inputs" not in texts[1]
    assert (tmp_path / "inputs-000020.safetensors").exists()


@pytest.mark.parametrize("is_moved", [False, True])
@on_ranks(0)
def test_the_last_line_tells_of_lost_steps_and_of_the_exception(is_moved, tmp_path):
    watch = gradtap.watch((loop := Loop()).grads, tmp_path / "run", every=2)
    loop.train(12)
    loop.scaler = torch.amp.GradScaler("cpu", 4)  # `attach` was not told of it.
    with told(), contextlib.suppress(gradtap.GradtapError):
        loop.train(7)
    sys.last_value = KeyError("the script's own words")
    if is_moved:
        (tmp_path / "run").rename(tmp_path / "moved")
    watch._exit(), watch._exit()
    assert (tmp_path / "run").exists() != is_moved
    if not is_moved:
        last = strict_lines(tmp_path / "run")[-1]
        assert (last["step"], last["gap_after"], last["error"]) == (10, 4, "KeyError")
        assert kinds(tmp_path / "run") == ["note", "note"]


@pytest.mark.parametrize(
    ("steps", "lacks"),
    [
        ([*range(20), *range(50, 60)], "20 to 49"),
        ([*range(0, 200, 10), *range(230, 300, 10)], "191 to 229"),
        ([*range(0, 200, 10), *range(202, 300, 10)], ""),
        ([*range(20), *range(20, 900, 100)], ""),
    ],
    ids=["killed", "every=10", "renumbered", "another every"],
)
def test_steps_that_the_log_lacks_are_told_and_left_blank(steps, lacks, tmp_path):
    *notes, (kind, text) = said(write_log(tmp_path, [record(step, FINE) for step in steps]))
    assert kind == "fine" and "in the recorded steps" in text
    assert [f"lacks steps {lacks}," in note for _, note in notes] == [True] * bool(lacks)
    assert [f"{a} to {b}" for a, b in summarise(read_log(tmp_path), "", 1).drawing["holes"]] == [lacks] * bool(lacks)


def test_a_gap_is_told_once(tmp_path):
    records = [record(step, FINE, gap=10 * (step == 30)) for step in (*range(20), *range(30, 40))]
    assert kinds(write_log(tmp_path, records)) == ["note", "fine"]


@pytest.mark.parametrize("end", [70, 100])
def test_a_nan_from_before_a_rollback_keeps_its_start(end, tmp_path):
    first = [record(step, NAN if step >= 45 else FINE) for step in range(80)]
    messages = said(write_log(tmp_path, first + [record(step, FINE) for step in range(30, end)]))
    assert {kind for kind, _ in messages} == {"note"}
    assert messages[0][1].startswith("Before the run went back to step 30: Real NaN or infinity at steps 45 to 79")


def test_a_spike_that_comes_again_after_a_resume_is_told_once(tmp_path):
    records = [record(step, {"a": 90.0 if step == 45 else 1.0}) for step in (*range(50), *range(30, 60))]
    assert kinds(write_log(tmp_path, records)) == ["spike", "note"]


def test_a_short_run_and_a_loss_that_creeps_up(tmp_path):
    assert "too short" in said(write_log(tmp_path / "a", [record(step, FINE) for step in range(3)]))[0][1]
    creeping = write_log(tmp_path / "b", [record(step, FINE, loss=1.02**step) for step in range(200)])
    assert said(creeping) == [("note", "The loss has grown over the run, from about 1.09 to 47.1.")]


def test_a_loss_that_is_not_finite_is_named_in_brief(tmp_path):
    log = read_log(write_log(tmp_path, [record(0, FINE, loss=math.inf)]))
    assert brief(review(log, "").messages[0]) == "Not finite in the loss."


def test_a_log_counts_once_by_whatever_name(tmp_path):
    write_log(tmp_path / "a", [record(0, FINE)])
    assert logs_in([tmp_path / "a", tmp_path / "a/gradients.jsonl", tmp_path / "a/../a", tmp_path]) == [tmp_path / "a"]

"""The log survives kills and resumes, and never takes another file's place."""

import copy
import json
import math
from dataclasses import replace
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

import gradtap
from gradtap import cli
from gradtap.findings.finding import Finding
from gradtap.logs.format import format_step
from gradtap.logs.judge import findings_of
from gradtap.logs.reader import read_runs
from gradtap.logs.record import Largest, Record
from gradtap.logs.writer import LogWriter
from gradtap.ops.contributions import NoiseScale
from tests.harness.ranks import on_ranks
from tests.monitor.common import Loop, logged_steps, read_log, record, strict_lines, tiny_model, told, write_log

SAMPLE = Path(__file__).parents[1] / "samples" / "gradients-v1.jsonl"


@pytest.mark.quick
def test_version_1_stays_readable():
    log = read_log(SAMPLE)
    assert [(one.step, one.loss_scale) for one in log.records] == [(0, 131072), (1, 65536), (2, 65536)]
    first, _, last = log.records
    assert not math.isfinite(first.norm) and first.nonfinite == ("head.weight", "head.bias")
    assert (last.names, last.zero, last.absent) == (
        ("unused", "masked", "head.weight", "head.bias"),
        ("masked",),
        ("unused",),
    )
    assert (last.norm, list(last.norms)) == (pytest.approx(0.75), [0, 0, pytest.approx(0.5590170), 0.5])
    assert log.latest["head.weight"]["histogram"] == {"negative": {"-1": 1}, "positive": {"0": 1}}
    assert last == Record(2, last.norm, last.names, last.norms, loss_scale=65536, zero=last.zero, absent=last.absent)


def plainly(value):
    """Equal for equal figures, whether they stand in a list or in an array, and also for two NaNs."""
    if isinstance(value, dict):
        return {key: plainly(item) for key, item in value.items()}
    if isinstance(value, Finding):
        return plainly([value.kind, value.message, value.parameters])
    if isinstance(value, NoiseScale):
        return plainly([value.signal, value.noise, value.scale])
    if isinstance(value, str | int | float):
        return f"{value:.5g}" if isinstance(value, float) else value
    return [plainly(item) for item in value]


@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("clip", 0.125),
        ("clip", math.nan),
        ("skipped", 'the "norm" is\n7 層 \udc80'),
        ("noise", NoiseScale(-0.5, 3.0, -6.0)),
        ("noise", NoiseScale(0.0, math.inf, math.nan)),
        ("largest", Largest(0, 0, 0.0, 0.0)),
        ("largest", Largest(4095, 7, math.inf, math.nan)),
        ("findings", (Finding("zero", "two\nlines", ("a", "b")), Finding("factor", "no names"))),
        ("experts", {"a": [0.0, 1.2345e-12, math.nan, math.inf], 'q"[0]': [2.0]}),
        ("zero", ("a[3]",)),
        ("updates", [1.2345e-7, math.nan]),
        ("updates", [0.0, math.inf]),
        ("surprises", [math.nan, 612.25]),
    ],
)
def test_each_key_comes_back_as_it_was_written(key, value, tmp_path):
    norms = {"a": 3.0, "b": 4.0}
    log = read_log(write_log(tmp_path, [record(0, norms, **{key: value}), record(1, norms)]))
    assert plainly(getattr(log.records[0], key)) == plainly(value) and not log.damaged
    assert getattr(log.records[1], key) == getattr(record(1, norms), key)
    assert set(strict_lines(tmp_path)[2]) == {"step", "norm", "time", "stats"}


def test_nulls_unknown_keys_and_a_finding_without_names_lose_no_step(tmp_path):
    header, line = strict_lines(write_log(tmp_path, [record(0, {"w": 1.0})]))
    line |= dict.fromkeys(["clip", "loss_scale", "skipped", "zero", "noise", "largest", "experts"])
    line |= {"later": [1], "findings": [{"kind": "factor", "message": "twice", "later": 1}]}
    (tmp_path / "gradients.jsonl").write_text(f"{json.dumps(header)}\n{json.dumps(line)}\n")
    (one,) = read_log(tmp_path).records
    assert (one.skipped, one.clip, one.findings) == ("", 1, (Finding("factor", "twice"),))


def test_a_log_cut_at_any_byte_opens_and_is_continued(tmp_path):
    path = write_log(tmp_path, [record(step, {"w": 1.0}) for step in range(2)]) / "gradients.jsonl"
    whole = path.read_bytes()
    for size in range(len(whole)):
        path.write_bytes(whole[:size])
        kept = list(range(whole[: size + 1].count(b"\n") - 1))
        if kept:
            assert [one.step for one in read_log(tmp_path).records] == kept
        else:
            with pytest.raises(gradtap.GradtapError, match="holds no steps"):
                read_log(tmp_path)
        write_log(tmp_path, [record(7, {"w": 2.0})])
        assert strict_lines(tmp_path)[0]["version"] == 1 and logged_steps(tmp_path) == [*kept, 7]


def test_a_long_cut_line_is_dropped(tmp_path):
    wide = {f"layer.{at}.weight": 1.0 for at in range(2000)}
    path = write_log(tmp_path, [record(0, wide), record(1, wide)]) / "gradients.jsonl"
    path.write_bytes(path.read_bytes()[:-10])
    assert logged_steps(write_log(tmp_path, [record(2, wide)])) == [0, 2]


def test_of_a_repeated_step_the_later_counts(tmp_path):
    write_log(tmp_path, [record(step, {"w": 1.0}) for step in range(4)])
    log = read_log(write_log(tmp_path, [record(step, {"w": 2.0}) for step in range(2, 5)]))
    assert [one.norm for one in log.records] == [1, 1, 2, 2, 2] and log.restarts == [2]


@pytest.mark.parametrize("overflows", [False, True])
@on_ranks(0)
def test_a_resume_from_the_optimizers_count_hides_no_step(overflows, tmp_path):
    def job(steps, checkpoint=None):
        optimizer = torch.optim.Adam((model := tiny_model()).parameters())
        scaler, checkpoints = torch.amp.GradScaler("cpu", enabled=overflows), {}
        checkpoint and optimizer.load_state_dict(checkpoint)
        watch = gradtap.watch(grads := gradtap.attach(model, optimizer, scaler=scaler), tmp_path)
        for step in steps:
            scaler.scale(model(torch.ones(4)).sum() * (math.inf if step % 4 == 1 else 1)).backward()
            step % 4 == 1 and not overflows and grads.skip_step()
            watch.log(index=step)
            scaler.step(optimizer)
            scaler.update()
            optimizer.zero_grad()
            checkpoints[step + 1] = copy.deepcopy(optimizer.state_dict())
        grads.detach()
        return checkpoints

    with told():
        job(range(15, 20), job(range(10, 17), job(range(10))[10])[15])
    log = read_log(tmp_path)
    assert [(one.step, one.figures["index"]) for one in log.records] == [(step, step) for step in range(20)]
    assert log.restarts == [15]


@pytest.mark.parametrize(
    ("resumed_at", "names", "first"),
    [(3, "w", 4), (4, "w", 7), (7, "w", 10), (7, "wv", 10), (4, "u", 4), (50, "w", 50)],
    ids=[
        "before some skips",
        "beside some skips",
        "at the end",
        "with a layer unfrozen",
        "another model",
        "beyond the log",
    ],
)
def test_which_skips_a_resume_is_behind_by(resumed_at, names, first, tmp_path):
    write_log(tmp_path, [replace(record(at, {"w": 1.0}), skipped="skip_step" * (at in (1, 5, 6))) for at in range(10)])
    write_log(tmp_path, [replace(record(resumed_at, dict.fromkeys(names, 2.0)), resumed_at=resumed_at)])
    assert [one.step for one in read_runs(tmp_path)[-1].records if one.resumed_at] == [first]


def test_a_resume_after_a_look_at_an_older_checkpoint_or_a_change_of_optimizer(tmp_path):
    def job(steps, **keys):
        write_log(tmp_path, [replace(record(at, {"w": 1.0}), skipped="skip_step" * (at == 1), **keys) for at in steps])
        return [one.step for one in read_log(tmp_path).records if one.resumed_at == keys.get("resumed_at", 0)]

    job(range(20))
    assert (job([4, 5], resumed_at=4), job([14], resumed_at=14)) == ([5, 6], [15])
    job(range(30, 40), ahead=30)
    assert job([8, 9], resumed_at=8) == [38, 39]


def test_the_last_steps_of_an_earlier_attempt_are_not_judged_as_a_short_run(tmp_path):
    write_log(tmp_path, [replace(record(step, {"w": 1.0}), absent=("v",) * (step > 25)) for step in range(30)])
    write_log(tmp_path, [record(step, {"w": 1.0}) for step in range(10, 26)])
    assert findings_of(read_log(tmp_path).records) == []


def test_what_a_rollback_has_not_reached_again_makes_no_spike(tmp_path, capsys):
    write_log(tmp_path, [record(step, {"w": 50.0}) for step in range(90)])
    write_log(tmp_path, [record(step, {"w": 50.0 * 0.9**step}) for step in range(1, 70)])
    assert cli.main(["report", "--json", str(tmp_path)]) == 0
    (run,) = json.loads(capsys.readouterr().out)["runs"]
    assert run["findings"] == [] and any(note.startswith("From step 70 on") for note in run["notes"])


def test_the_models_of_several_jobs_are_all_reported(tmp_path, capsys):
    for name in (names := ["gan/netD", "gan/netG/watch-2", "plain"]):
        write_log(tmp_path / name, [record(0, {"w": 1.0})])
    assert cli.main(["report", "--json", str(tmp_path)]) == 0
    assert [run["path"] for run in json.loads(capsys.readouterr().out)["runs"]] == [str(tmp_path / n) for n in names]


def test_a_job_that_begins_anew_is_another_run_and_makes_no_spike(tmp_path, capsys):
    write_log(tmp_path, [record(step, {"w": 50.0}) for step in range(40)])
    write_log(tmp_path, [record(step, {"w": 1.0}) for step in range(20)])
    write_log(tmp_path, [record(step, {"v": 1.0}) for step in range(5, 9)])
    assert [len(log.records) for log in read_runs(tmp_path)] == [40, 20, 4]
    assert cli.main(["report", "--json", "-o", str(tmp_path / "page.html"), str(tmp_path)]) == 0
    runs = json.loads(capsys.readouterr().out)["runs"]
    assert [(run["label"][-7:], run["findings"]) for run in runs] == [(f"(run {n})", []) for n in (1, 2, 3)]


@on_ranks(2)
def test_jobs_that_run_side_by_side_each_get_a_whole_log(tmp_path):
    writer = LogWriter(tmp_path)
    for step in range(3):
        for turn in range(2):
            if turn == dist.get_rank():
                writer.append(format_step(record(step, {}), {}, {}, {}), {})
            dist.barrier()
    assert logged_steps(tmp_path) == logged_steps(tmp_path / "watch-2") == [0, 1, 2]


@pytest.mark.parametrize(
    "line", [b"\0\0\xff", b"[]", b"{}", b'{"step":"1","norm":1,"stats":{}}', b'{"step":1,"norm":1,"stats":{"w":null}}']
)
def test_a_damaged_line_is_counted_and_passed_over(line, tmp_path):
    header, *steps = SAMPLE.read_bytes().splitlines()
    (tmp_path / "gradients.jsonl").write_bytes(b"\n".join([header, line, *steps]))
    log = read_log(tmp_path)
    assert log.damaged == [2] and len(log.records) == 3


def test_a_log_that_was_edited_on_windows_or_joined_reads_the_same(tmp_path):
    text = SAMPLE.read_text().replace('"step":2,', '"step":2.0,')
    (tmp_path / "gradients.jsonl").write_text(f"\n{text}\n{text}", encoding="utf-8-sig", newline="\r\n")
    for log in read_runs(tmp_path):
        assert log.records[1:] == read_log(SAMPLE).records[1:] and not log.damaged


@pytest.mark.parametrize(
    ("content", "words"),
    [
        (b"my notes", "not a gradient log"),
        (b'{"step": 0, "loss": 1}\n', "not a gradient log"),
        (b"\x89PNG\r\n", "not a gradient log"),
        (b"\n\nmy notes\n", "not a gradient log"),
        (b'{"format":"gradtap.gradients","version":2}\n', "version 2"),
        ("{}".encode("utf-16"), "UTF-16"),
    ],
)
def test_a_foreign_file_is_refused_and_left_alone(content, words, tmp_path):
    loop, path = Loop(), tmp_path / "gradients.jsonl"
    gradtap.watch(loop.grads, tmp_path)
    path.write_bytes(content)
    with told() as texts:
        loop.train()
    assert words in texts[0]
    for refused in (lambda: gradtap.watch(loop.grads, tmp_path), lambda: read_log(tmp_path)):
        with pytest.raises(gradtap.GradtapError, match=words):
            refused()
    assert path.read_bytes() == content

"""The log survives kills and resumes, and never takes another file's place."""

import math
from pathlib import Path

import pytest

import gradtap
from gradtap.monitor.log import read_log
from tests.monitor.common import Loop, logged_steps, record, strict_lines, told, write_log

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
    log = read_log(tmp_path)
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

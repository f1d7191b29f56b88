"""`gradtap check -- COMMAND`, `run --audit`, `run --save`, and `diff` on what that saved."""

import contextlib
import json
import os
import re
import runpy
import sys

import psutil
import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

import gradtap
from gallery.common import Model, accumulation, adamw, batches, loss_of, micro_batches, mine
from gradtap import cli
from gradtap.launch.orders import Orders
from tests.cli.forked import become_worker, checked, gallery_script, kinds
from tests.cli.test_run import LAUNCHERS, PROGRAMS, ROOT, free_port, run_on_ranks
from tests.monitor.common import read_log


def check(capfd, *words):
    status = cli.main(["check", "--json", *map(str, words)])
    out, err = capfd.readouterr()
    return status, json.loads(out), err


def launcher(name, tmp_path):
    program, *options = LAUNCHERS[name][0].format(port=free_port(), empty=tmp_path / "none").split()
    return [PROGRAMS / program, *options]


@pytest.fixture
def in_the_repository(monkeypatch, tmp_path):
    monkeypatch.chdir(ROOT)
    monkeypatch.setenv("HF_HOME", str(tmp_path))  # keeps a developer's own Accelerate settings out


def test_torchrun_against_one_process(in_the_repository, tmp_path, capfd):
    script = "gallery.mean_of_means"
    other = f"SEED=0 {sys.executable} -m {script}"
    status, result, err = check(capfd, "--against", other, "--", *launcher("torchrun", tmp_path), script)
    assert (status, [finding["kind"] for finding in result["findings"]]) == (1, ["weighting"]), (result, err)
    assert (result["ran"], result["ranks"], result["audited_steps"], result["against"]["ranks"]) == ("DDP", 2, 3, 1)
    assert "Traceback" not in err and psutil.Process().children(recursive=True) == []


@pytest.mark.long
@pytest.mark.parametrize(
    ("name", "script", "kind"),
    [("deepspeed", "deepspeed_zero0_fp16", "factor"), ("accelerate", "same_samples", "duplicates")],
)
def test_other_launchers(name, script, kind, in_the_repository, tmp_path, capfd):
    status, result, err = check(capfd, "--", *launcher(name, tmp_path), f"gallery.{script}")
    assert (status, [finding["kind"] for finding in result["findings"]]) == (1, [kind]), (result, err)


ENDLESS = """
import os, subprocess, sys, torch
print("the script's own output")
daemon = "import os, time; os.fork() and os._exit(0); print(os.getpid(), flush=True); time.sleep(600)"
started = subprocess.Popen([sys.executable, "-c", daemon], start_new_session=True, stdout=subprocess.PIPE)
open(sys.argv[1], "wb").write(started.stdout.readline())
model = torch.nn.Linear(4, 4)
optimizer = torch.optim.SGD(model.parameters(), 0.1)
while True:
    model(torch.randn(3, 4)).square().mean().backward()
    optimizer.step()
    optimizer.zero_grad()
"""


def test_a_sound_script_is_ended_with_all_that_it_started(tmp_path, capfd):
    assert cli.main(["check", "--steps", "2", "--", sys.executable, "-c", ENDLESS, str(tmp_path / "pid")]) == 0
    out, err = capfd.readouterr()
    assert out.startswith("PyTorch on 1 rank, 2 parameters: audited 2 steps\n\nOK: ") and "Not checked:" not in out
    assert "the backwards of each step add up; the weights move; what moves the loss gets a gradient." in out
    assert "the script's own output" in err
    with contextlib.suppress(psutil.NoSuchProcess):
        assert psutil.Process(int((tmp_path / "pid").read_text())).status() == psutil.STATUS_ZOMBIE


@pytest.mark.quick
@pytest.mark.parametrize(
    ("code", "flags", "reason"),
    [
        ("print('{')", [], "never took an optimizer step"),
        ("raise KeyError('no such dataset')", [], "crashed before its first step, with KeyError: 'no such dataset'"),
        ("import os; os.kill(os.getpid(), 11)", [], "with Segmentation fault in <module> (<string>:1)"),
        ("import os; os.kill(os.getpid(), 9)", [], "with signal 9"),
        ("import time; time.sleep(600)", ["--timeout", "0.3"], "took no step for 0.3 s"),
    ],
)
def test_a_script_that_gives_no_verdict(code, flags, reason, capfd):
    status, result, err = check(capfd, *flags, "--", sys.executable, "-c", code)
    assert (status, result["ok"], result["findings"]) == (2, False, [])
    assert reason in result["error"] and reason in err


PARTING = """
import os, signal, sys, threading, time
def load():
    if sys.argv[1] == "hang":
        threading.Event().wait()
    threading.Thread(target=lambda: signal.raise_signal(signal.SIGSEGV)).start()
if os.environ["RANK"] == "1":
    load()
time.sleep(600)
"""


@pytest.mark.parametrize(
    ("how", "places"),
    [
        ("hang", r"ranks 0, 2 in <module> \(train.py:9\); rank 1 in wait \(threading.py:\d+\), called from train.py:5"),
        ("die", r"had ended with Segmentation fault on rank 1 in <lambda> \(train.py:6\)"),
    ],
)
def test_a_job_that_stops_is_told_where_each_rank_is(how, places, tmp_path, capfd):
    (tmp_path / "train.py").write_text(PARTING)
    ranks = 'for rank in 0 1 2; do RANK=$rank "$@" & done; wait'
    command = "sh", "-c", ranks, "sh", sys.executable, str(tmp_path / "train.py"), how
    status, result, _ = check(capfd, "--timeout", "4", "--", *command)
    assert status == 2 and re.search(places, result["error"]), result
    assert result["new_files"] == []


FORKING = """
import os, sys, torch.distributed as dist
rank = int(os.fork() == 0)
dist.init_process_group("gloo", f"file://{sys.argv[1]}", rank=rank, world_size=2)
os.abort() if rank else os.wait()
sys.exit(1)
"""


def test_ranks_that_the_script_starts_are_named_too(tmp_path, capfd):
    _, result, _ = check(capfd, "--", sys.executable, "-c", FORKING, str(tmp_path / "store"))
    assert result["error"].endswith("with Aborted on rank 1 in <module> (<string>:5)"), result


@pytest.mark.quick
def test_bad_input_starts_nothing(tmp_path, capfd):
    touch = ["--", "touch", str(tmp_path / "started")]
    (tmp_path / "step-000000.safetensors").touch()
    for words, message in [
        (["check", "--"], "no command to check"),
        (["check", "--ranks", "2", *touch], "--ranks is for check's own loop"),
        (["check", "--precision", "bf16", *touch], "Pass --against"),
        (["check", "--against", "python 'a", *touch], "cannot be split into words"),
        (["check", "--engine", "ddp", "--against", "python a.py"], "Put it after --"),
        (["check", "--", str(tmp_path / "missing"), "a"], "cannot start"),
        (["run", *touch], "nothing to do"),
        (["run", "--audit", "--steps", "2", *touch], "Pass --save"),
        (["run", "--save", str(tmp_path), *touch], "holds saved gradients already"),
        (["diff", str(ROOT / "docs"), str(tmp_path)], "has no saved steps"),
    ]:
        assert cli.main(words) == 2
        (line,) = capfd.readouterr().err.splitlines()
        assert message in line
    assert not (tmp_path / "started").exists()


def script(*, seed=0, shift=0, divide=True, by_hand=False, wrap=DistributedDataParallel, scale=None, tried=False):
    """Sums its losses, and divides the gradient by the tokens afterwards, as fairseq does."""

    def train():
        torch.manual_seed(seed)
        model = Model()
        optimizer = adamw(model.parameters())
        if tried:
            model(torch.zeros(1, 2, dtype=torch.long))
        model, scaler = (
            wrap(model),
            torch.amp.GradScaler("cpu", scale or 1.0, backoff_factor=1e-17, enabled=bool(scale)),
        )
        for tokens, labels in batches(ragged=True):
            for part in micro_batches(mine(((tokens + shift) % 50, labels)), accumulation()):
                scaler.scale(loss_of(model, part, "sum")).backward()
            scaler.unscale_(optimizer)
            gradients = [parameter.grad for parameter in model.parameters()]
            if divide:
                torch._foreach_mul_(gradients, dist.get_world_size() / float(labels.ne(-100).sum()))
            if by_hand:
                torch._foreach_mul_(gradients, 0.25 / nn.utils.get_total_norm(gradients))
            else:
                nn.utils.clip_grad_norm_(model.parameters(), 0.25)
            scaler.step(optimizer)
            scaler.update()
            optimizer.zero_grad()

    return train


def test_what_a_script_does_before_it_clips_is_part_of_the_gradient():
    result = checked(script(scale=3e38, tried=True), 2, against=script())
    assert kinds(result) == [] and list(result.comparison.errors) == [1, 2, 3], result


def test_clipping_by_hand_hides_no_factor_even_from_sketches():
    summing = script(divide=False, by_hand=True)
    result = checked(summing, 2, against=summing, flags=["--sketch-above", 100])
    assert kinds(result) == ["factor"] and result.findings[0].factor == 0.5 and result.comparison.by_sketches


def test_the_gradient_is_not_blamed_for_another_start():
    result = checked(script(), 2, against=script(seed=1))
    assert result.findings == [] and "start from other weights" in result.error
    result = checked(script(), 2, against=script(shift=1))
    assert kinds(result) == [] and result.comparison.was_fed and len(result.comparison.errors) == 3, result


def test_the_first_backward_is_audited():
    result = checked(gallery_script("hook_that_sums"), flags=["--steps", 1])
    assert [(finding.kind, finding.step) for finding in result.findings] == [("factor", 0)]


def test_a_compiled_model():
    def compiled(model):
        return torch.compile(DistributedDataParallel(model), backend="eager")

    result = checked(script(wrap=compiled), 1)
    assert kinds(result) == [] and result.trial.left_out == {}


def test_a_refused_engine_gives_the_reason():
    error = checked(lambda: script(seed=dist.get_rank(), wrap=lambda model: model)()).error
    assert "cannot attach to the training: the ranks hold different weights in embed.weight" in error


@pytest.mark.parametrize("example", ["pcgrad", "split_backward", "adaptive_clipping", "new_embedding_rows", "fisher"])
def test_an_example_gets_no_finding(example):
    def train():
        sys.argv = [example, "--engine", "fsdp2"]
        dist.init_process_group = dist.destroy_process_group = lambda *_, **__: None
        runpy.run_module(f"examples.{example}", run_name="__main__")

    assert kinds(result := checked(train)) == [] and result.trial.steps == 3 and result.trial.parameters, result
    assert not any("everything" in what for what in result.trial.left_out), result


def run_as_ordered(orders, folder, train, ranks):
    def body():
        become_worker(orders, folder)
        train()

    run_on_ranks(body, ranks)


def test_run_saves_gradients_for_diff_and_keeps_the_audit_on(tmp_path, capfd):
    name = "factor_hidden_by_clipping"
    for folder, ranks, flags in [("one", 1, []), ("sound", 2, ["--sound"]), ("faulty", 2, [])]:
        run_as_ordered(Orders(save=str(tmp_path / folder), steps=2), tmp_path, gallery_script(name, *flags), ranks)
    assert sorted(os.listdir(tmp_path / "one")) == ["step-000000.safetensors", "step-000001.safetensors"]  # noqa: PTH208
    assert gradtap.load(tmp_path / "faulty" / "step-000001.safetensors").metadata["accumulation"] == 3
    assert cli.main(["diff", str(tmp_path / "one"), str(tmp_path / "sound")]) == 0
    assert capfd.readouterr().out.count("OK: ") == 2
    assert cli.main(["diff", "--json", str(tmp_path / "one"), str(tmp_path / "faulty")]) == 1
    (finding,) = json.loads(capfd.readouterr().out)["findings"]
    assert (finding["kind"], finding["factor"], finding["step"]) == ("factor", 3, 0)

    run_as_ordered(Orders(str(tmp_path / "log"), 2, audit=True), tmp_path, gallery_script("same_samples"), 2)
    assert capfd.readouterr().err.count("gradtap run: the audit found `duplicates` at step 0") == 1
    records = read_log(tmp_path / "log").records
    assert [(record.step, [finding.kind for finding in record.findings]) for record in records][:2] == [
        (0, ["duplicates"]),
        (2, []),
    ]

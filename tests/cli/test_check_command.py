"""`gradtap check` as users run it, with ranks that it starts itself."""

import importlib.metadata
import json
import signal
import socket
import subprocess
import sys

import psutil
import pytest

from tests.cli.trials import CONFIGS, MODELS, ROOT, command, finish, start

# Anything that tried to compile would fail.
NO_COMPILER = {"CXX": "/nonexistent/c++", "CC": "/nonexistent/cc"}


def check_config(name, tmp_path, *flags, **environment):
    environment |= {**NO_COMPILER, "TORCH_EXTENSIONS_DIR": str(tmp_path)}
    return command("check", "--config", CONFIGS / name, "--ranks", 2, *flags, **environment)


def test_zero0_in_fp16_is_a_finding_that_names_the_loss_scale(tmp_path):
    status, out, err = check_config("zero0_fp16.json", tmp_path)
    assert status == 1
    assert "FINDING: the update is 1/128 of the reference: the loss scale\n" in out
    assert "No trainer was checked" in out
    assert "starting the ranks" in err
    assert "\n  2 steps of 3: the check ends at the first finding\n" in out


@pytest.mark.parametrize(
    ("name", "stage", "changed"),
    [
        ("zero2_offload.json", 2, ["optimizer.params"]),
        ("zero2_logged.json", 2, ["train_batch_size: 64 -> 16", "steps_per_print: inf", "scheduler: removed"]),
        pytest.param(
            "zero3_auto.json",
            3,
            ['gradient_accumulation_steps: "auto" -> 3', 'bf16.enabled: "auto" -> false'],
            marks=pytest.mark.long,
        ),
    ],
)
def test_sound_configs_pass(name, stage, changed, tmp_path):
    status, out, _ = check_config(name, tmp_path, "--json")
    result = json.loads(out)
    assert (status, result["ok"], result["findings"]) == (0, True, [])
    assert result["ran"] == f"DeepSpeed ZeRO-{stage} {importlib.metadata.version('deepspeed')}"
    assert len(result["steps"]) == 3
    assert all(any(change.startswith(text) for change in result["changes"]) for text in changed)
    assert {"optimizer.params", "GPUs and NCCL"} <= {item["what"] for item in result["left_out"]}


def test_trainer_makes_the_gradients_of_mt5_too_large():
    status, out, _ = command("check", "--engine", "ddp", "--trainer", "transformers", "--model", f"{MODELS}:mt5")
    assert status == 1
    assert "the gradient is 6 times the reference: the number of ranks times the accumulation count" in out
    assert "a mean of the micro-batches' means" in out
    assert "No trainer" not in out


def wait_for_training(process):
    """Returns the ranks and the watchdog."""
    assert any("checking step" in line for line in process.stderr)
    ranks = psutil.Process(process.pid).children(recursive=True)
    assert len(ranks) == 3
    return ranks


def assert_gone(ranks, seconds=0):
    _, alive = psutil.wait_procs(ranks, timeout=seconds)
    assert [rank for rank in alive if rank.status() != psutil.STATUS_ZOMBIE] == []


@pytest.mark.parametrize(
    ("number", "status", "has_watchdog"),
    [(signal.SIGINT, 130, True), (signal.SIGKILL, -signal.SIGKILL, True), (signal.SIGKILL, -signal.SIGKILL, False)],
)
def test_no_rank_outlives_the_command(number, status, has_watchdog, tmp_path):
    # As under nohup in the foreground. The tests may run in the background, where SIGINT is ignored too.
    wanted = {signal.SIGHUP: signal.SIG_IGN, signal.SIGINT: signal.default_int_handler}
    usual = {one: signal.signal(one, handler) for one, handler in wanted.items()}
    process = start("check", "--engine", "ddp", "--model", f"{MODELS}:hanging", TMPDIR=str(tmp_path))
    for one, handler in usual.items():
        signal.signal(one, handler)
    try:
        ranks = wait_for_training(process)
        process.send_signal(signal.SIGHUP)
        (watchdog,) = [one for one in ranks if "gradtap" not in " ".join(one.cmdline()[1:])]
        sockets = [c for p in (psutil.Process(process.pid), *ranks) for c in p.net_connections() if not c.raddr]
        if not has_watchdog:
            watchdog.kill()
    finally:
        process.send_signal(number)
    assert finish(process)[0] == status
    assert_gone(ranks, seconds=3 * (number == signal.SIGKILL))
    assert {connection.laddr.ip for connection in sockets} == {"127.0.0.1"}
    assert list(tmp_path.glob("gradtap-*" if has_watchdog else "gradtap-files-*")) == []


TRAINING_SCRIPT = f"""
from pathlib import Path
from {MODELS} import hanging

for name in "train.log", "new.log":
    Path(__file__).with_name(name).write_text("another run begins")
"""


def test_a_hang_says_where_each_rank_is_and_the_models_file_overwrites_nothing(tmp_path):
    (tmp_path / "train.py").write_text(TRAINING_SCRIPT)
    (tmp_path / "train.log").write_text("precious")
    flags = "--timeout", 6, "--json", "--logs", tmp_path / "logs"
    process = start("check", "--engine", "ddp", "--model", f"{tmp_path}/train.py:hanging", *flags)
    ranks = wait_for_training(process)
    status, out, _ = finish(process)
    (finding,) = json.loads(out)["findings"]
    assert (status, finding["kind"]) == (1, "hang")
    assert "while checking step 1 of 3: rank 0 in " in finding["message"]
    assert "rank 1 in wait (threading.py:" in finding["message"]
    assert_gone(ranks)
    assert (tmp_path / "train.log").read_text() == "precious" and list(tmp_path.glob(".*")) == []
    assert json.loads(out)["new_files"] == [str(tmp_path / "new.log")]
    (log,) = (tmp_path / "logs").glob("ddp-rank1-*.log")
    assert " in wait\n" in log.read_text()


@pytest.mark.long
def test_no_group_gives_up_before_the_timeout():
    _, out, _ = command("check", "--engine", "ddp", "--model", f"{MODELS}:telling_timeouts", "--timeout", 2.5 * 86400)
    assert "RuntimeError: [3, 3]" in out


@pytest.mark.long
def test_under_torchrun_a_segfault_on_another_rank_is_reported_once():
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = str(free.getsockname()[1])
    torchrun = ("-m", "torch.distributed.run", "--nproc-per-node", "2", "--master-addr", "127.0.0.1", "--master-port")
    status, out, _ = command("check", "--engine", "ddp", "--model", f"{MODELS}:segfaulting", before=(*torchrun, port))
    assert status == 1
    assert out.count("FINDING") == 1
    assert "FINDING: rank 1 died of SIGSEGV while checking step 1 of 3; in <lambda> (models.py:" in out


@pytest.mark.long
def test_a_second_check_inside_one_torchrun_has_its_own_verdict():
    check = f"{sys.executable} -m gradtap check --engine ddp --steps 1"
    torchrun = "-m", "torch.distributed.run", "--standalone", "--local-addr", "127.0.0.1", "--nproc-per-node", "2"
    words = sys.executable, *torchrun, "--no-python", "sh", "-c", f"{check}; {check} --model {MODELS}:segfaulting"
    out = subprocess.run(words, cwd=ROOT, capture_output=True, text=True, timeout=280).stdout
    assert (out.count("OK: "), out.count("FINDING: rank 1 died")) == (1, 1), out

"""`gradtap run`."""

import contextlib
import dataclasses
import json
import os
import signal
import socket
import sys
import threading
import warnings
from collections import OrderedDict
from pathlib import Path

import pytest
import torch
from torch.distributed.checkpoint.state_dict import get_optimizer_state_dict
from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.distributed.pipelining import PipelineStage, ScheduleGPipe

from examples import muon_fsdp2
from gradtap import cli
from gradtap.cli import run
from gradtap.launch import client
from gradtap.launch.orders import Orders
from gradtap.report.summary import summarise
from gradtap.session import attaching, monitoring
from tests.cli.forked import become_worker
from tests.harness import ranks as harness
from tests.harness.model import ADAM
from tests.harness.ranks import on_ranks
from tests.monitor.common import read_log, strict_lines, told
from tests.trainers import script as scripts
from tests.trainers import unaware
from tests.trainers.hugging_face import make_accelerator, make_trainer
from tests.trainers.lightning_engines import fabric_loop, set_up_fabric
from tests.trainers.script import ZERO3
from tests.trainers.task import CLIP, STEPS, Model, loader, norm_of, one_process, optimizer_for

ROOT, PROGRAMS = Path(__file__).parents[2], Path(sys.executable).parent


def exit_as_worker():
    """The watches write in the background, and finish as a process exits, which a forked rank never does."""
    for finish in reversed(threading._threading_atexits):
        finish()


def run_on_ranks(body, ranks):
    return harness.run_on_ranks(lambda: (body(), exit_as_worker())[0], ranks)


def logged_norms(directory):
    if any(map(client.is_ours, os.environ)):
        exit_as_worker()
    return scripts.logged_norms(directory)


def gradtap_run(directory, *command, options=()):
    return cli.main(["run", "--watch", str(directory), *options, "--", *map(str, command)])


def assert_logged(directory, engine, ranks, clip, every=1):
    (norms,) = run_on_ranks(lambda: list(map(norm_of, one_process(clip=clip, edits=False)[0])), 0)
    assert logged_norms(directory) == pytest.approx(dict(list(enumerate(norms))[::every]), rel=1e-5)
    header = json.loads((directory / "gradients.jsonl").read_text().splitlines()[0])
    assert (header["engine"], header["world_size"]) == (engine, ranks)
    assert not list(directory.glob("model-*"))


def free_port():
    """Below the range that the kernel hands out, or another test's ranks could take it before the launcher does."""
    for port in range(20000 + os.getpid() % 5000, 30000):
        with contextlib.suppress(OSError), socket.create_server(("127.0.0.1", port)):
            return port
    raise OSError("no port is free")


LAUNCHERS = {
    "python": ("python -m", "lightning", "PyTorch", 1, CLIP),
    "torchrun": (
        "torchrun --nproc-per-node 2 --master-addr 127.0.0.1 --local-addr 127.0.0.1 --master-port {port} -m",
        *("ddp", "DDP", 2, 0),
    ),
    "deepspeed": (
        "deepspeed --hostfile {empty} --num_accelerators 2 --master_addr 127.0.0.1 --master_port {port} --module",
        *("zero2", "DeepSpeed ZeRO-2", 2, CLIP),
    ),
    "accelerate": (
        "accelerate launch --multi_gpu --num_processes 2 --main_process_ip 127.0.0.1 --main_process_port {port} -m",
        *("transformers", "DDP", 2, CLIP),
    ),
}


@pytest.mark.full
@pytest.mark.parametrize(
    "launcher", [pytest.param(name, marks=[pytest.mark.long] * (name == "accelerate")) for name in LAUNCHERS]
)
def test_an_unchanged_script_logs_the_norms_of_one_process(launcher, tmp_path, monkeypatch, capfd):
    line, script, engine, ranks, clip = LAUNCHERS[launcher]
    program, *options = (word.format(port=free_port(), empty=tmp_path / "none") for word in line.split())
    monkeypatch.setenv("PYTHONPATH", str(ROOT), prepend=os.pathsep)
    monkeypatch.setenv("HF_HOME", str(tmp_path))  # keeps a developer's own Accelerate settings out
    monkeypatch.chdir(tmp_path)  # the script changes it again
    (elsewhere := tmp_path / "elsewhere").mkdir()
    status = gradtap_run("a run's $log", PROGRAMS / program, *options, "tests.trainers.unaware", script, elsewhere)
    assert status == 0, capfd.readouterr().err
    assert_logged(tmp_path / "a run's $log", engine, ranks, clip)
    (said,) = [line for line in capfd.readouterr().err.splitlines() if "gradtap run:" in line]
    assert f"parameters under {engine}" in said


# What happens inside a worker, on forked ranks, which cost far less than a launcher's.


def start_as_worker(directory, every=1):
    (notes := directory.parent / f"{directory.name}-notes").mkdir(parents=True, exist_ok=True)
    become_worker(Orders(str(directory), every), notes)


def test_a_loop_with_fsdp2_that_first_creates_the_optimizers_state(tmp_path):
    def body():
        start_as_worker(tmp_path, every=2)
        model = Model()
        for unit in (*model.blocks, model):
            fully_shard(unit)
        optimizer = optimizer_for(model)
        get_optimizer_state_dict(model, optimizer)
        for state in optimizer.state.values():
            state["step"].zero_()  # as a checkpoint would set it
        unaware.loop(model, optimizer)

    run_on_ranks(body, 2)
    assert_logged(tmp_path, "FSDP2", 2, clip=0, every=2)


@on_ranks(2)
def test_the_first_loss_has_the_micro_batches_that_fsdp2_did_not_sync(tmp_path):
    start_as_worker(tmp_path)
    optimizer, losses = torch.optim.SGD((model := fully_shard(torch.nn.Linear(2, 1))).parameters()), []
    torch.ones(9, requires_grad=True).sum().backward()  # It warms a kernel up, and is no loss of the model.
    for _ in range(2):
        for number in range(3):
            model.set_requires_gradient_sync(number == 2)
            (loss := model(torch.full((2,), float(number))).square().sum()).backward()
            losses.append(loss.item())
        optimizer.step()
        optimizer.zero_grad()
    exit_as_worker()
    if torch.distributed.get_rank() == 0:
        expected = [sum(losses[:3]), sum(losses[3:])]
        assert [line["loss"] for line in strict_lines(tmp_path)[1:]] == pytest.approx(expected, rel=1e-5)


@on_ranks(2)
def test_a_pipeline_with_a_scaler_a_dropped_batch_a_new_optimizer_and_a_new_schedule(tmp_path):
    start_as_worker(tmp_path)
    rank, scaler, expected = torch.distributed.get_rank(), torch.amp.GradScaler("cpu", init_scale=64.0), []
    model = torch.nn.Sequential(OrderedDict({str(rank): torch.nn.Linear(4, 4)}))
    stage = PipelineStage(model, rank, 2, torch.device("cpu"))
    scaler.scale(torch.zeros(()))
    schedules = [ScheduleGPipe(stage, 2, lambda y, target: scaler.scale((y - target).square().mean())) for _ in "ab"]
    for step in range(5):
        schedule = schedules[step == 3]
        if step in (0, 2):
            optimizer = torch.optim.SGD(model.parameters(), 0.1 + step)
        for _ in range(2 if step == 1 else 1):
            optimizer.zero_grad()
            losses = []
            schedule.step(target=torch.randn(4, 4), losses=losses) if rank else schedule.step(torch.randn(4, 4))
        scaler.unscale_(optimizer)
        squares = sum(parameter.grad.square().sum().item() for parameter in model.parameters())
        torch.distributed.all_reduce(both := torch.tensor([squares, sum(one.item() for one in losses) / 2 / 64]))
        torch.nn.utils.clip_grads_with_norm_(model.parameters(), 0.01, norm := both[0].sqrt())
        expected += [step, norm.item(), both[1].item(), optimizer.param_groups[0]["lr"]]
        scaler.step(optimizer)
        scaler.update()
    exit_as_worker()
    if rank == 0:
        lines = strict_lines(tmp_path)[1:]
        logged = [figure for line in lines for figure in (line["step"], line["norm"], line["loss"], *line["lr"])]
        assert logged == pytest.approx(expected, rel=1e-5)


@on_ranks(0)
def test_the_first_loss_has_the_weight_that_backward_was_given(tmp_path):
    start_as_worker(tmp_path)
    optimizer, losses = torch.optim.SGD((model := torch.nn.Linear(2, 1)).parameters()), []
    for _ in range(2):
        (score := model(torch.ones(2)).sum()).backward(torch.tensor(-1.0))
        losses.append(-score.item())
        optimizer.step()
        optimizer.zero_grad()
    exit_as_worker()
    assert [line["loss"] for line in strict_lines(tmp_path)[1:]] == pytest.approx(losses, rel=1e-5)


def test_an_optimizer_inside_another_and_a_module_around_the_wrapper(tmp_path):
    def body():
        start_as_worker(tmp_path)
        system = torch.nn.ModuleDict({"student": torch.nn.parallel.DistributedDataParallel(Model()), "ema": Model()})
        unaware.loop(system.student, ZeroRedundancyOptimizer(system.student.parameters(), torch.optim.AdamW, **ADAM))

    run_on_ranks(body, 2)
    assert_logged(tmp_path, "DDP", 2, clip=0)


def test_the_example_with_muon_and_its_own_clipping(tmp_path, monkeypatch):
    monkeypatch.setattr(muon_fsdp2, "STEPS", 13)
    monkeypatch.setattr(muon_fsdp2, "BAD_STEP", 11)

    def body():
        start_as_worker(tmp_path)
        return muon_fsdp2.train()

    printed, _ = run_on_ranks(body, 2)
    log = read_log(tmp_path)
    assert [record.norm for record in log.records] == pytest.approx(printed, rel=1e-5)
    clips = [min(muon_fsdp2.MAX_NORM / norm, 1) for norm in printed]
    assert [record.clip for record in log.records] == pytest.approx(clips, rel=1e-4)
    assert [path.name for path in tmp_path.iterdir()] == ["gradients.jsonl"]
    first = summarise(log, "muon", 1).messages[0]
    assert first.kind == "spike" and f"step {muon_fsdp2.BAD_STEP}" in first.text


@on_ranks(0)
def test_a_model_keeps_its_log_when_it_gets_a_new_optimizer(tmp_path):
    start_as_worker(tmp_path)
    model = Model()
    for _ in range(10):
        unaware.loop(model, optimizer_for(model))
    assert list(logged_norms(tmp_path)) == list(range(10 * STEPS))
    assert not list(tmp_path.glob("model-*"))


@on_ranks(2)
def test_one_ranks_own_probe_is_passed_over(tmp_path):
    start_as_worker(tmp_path)
    if torch.distributed.get_rank() == 0:  # The other rank is never asked, so it need not be waited for.
        attaching.TIMEOUT, monitoring.GRACE, probe = 1000.0, 0.2, torch.nn.Linear(2, 1)
        optimizer = torch.optim.SGD(probe.parameters())
        probe(torch.ones(2)).backward()
        optimizer.step()
        assert not list(tmp_path.iterdir())


@on_ranks(0)
def test_a_loop_with_new_scalers_whose_model_grows(tmp_path):
    start_as_worker(tmp_path)
    model, norms = torch.nn.Sequential(torch.nn.Linear(2, 2)), {}
    optimizer = torch.optim.SGD(model.parameters())
    for step in range(6):
        if step == 3:
            optimizer.add_param_group({"params": model.append(torch.nn.Linear(2, 2))[1].parameters()})
        scaler = torch.amp.GradScaler("cpu", init_scale=2.0 ** (step + 3))
        scaler.scale(model(torch.ones(2)).sum()).backward()
        scaler.unscale_(optimizer)
        norms[step] = float(torch.nn.utils.clip_grad_norm_(model.parameters(), 0.01))
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()
    assert logged_norms(tmp_path) == pytest.approx(norms)


@on_ranks(0)
def test_the_options_of_watch_and_the_guard(tmp_path, capfd):
    flags = ["--guard", "--activations", "1", "--by", "layer", "--updates", "--ratios", "--histograms", "--foreground"]
    flags += ["--", "python", "a.py"]
    arguments = cli.parse(["run", "--watch", str(tmp_path / "log"), *flags])
    become_worker(run._orders(arguments, flags[-2:]), tmp_path)
    model = torch.nn.Sequential(torch.nn.Linear(2, 2), torch.nn.Linear(2, 2))
    optimizer = torch.optim.AdamW(model.parameters())
    with told() as texts:
        for step in range(4):
            model(torch.full((3, 2), torch.nan if step == 2 else 1.0)).sum().backward()
            optimizer.step()
            optimizer.zero_grad()
    exit_as_worker()
    *_, skipped, last = strict_lines(tmp_path / "log")
    assert skipped["skipped"] and list(last["stats"]) == ["0", "1"] and list(last["activations"]) == ["1"]
    assert {"ratio", "histogram", "update"} <= set(last["stats"]["0"]) and model[0].weight.isfinite().all()
    assert "gradtap check --from 2 --guard -- python a.py" in str([texts, capfd.readouterr().err])


def test_a_loop_with_fsdp1(tmp_path):
    def body():
        start_as_worker(tmp_path)
        model = FullyShardedDataParallel(Model(), device_id=torch.device("cpu"))
        unaware.loop(model, optimizer_for(model))

    run_on_ranks(body, 2)
    assert_logged(tmp_path, "FSDP1", 2, clip=0)


@pytest.mark.parametrize("library", ["transformers", "accelerate", "fabric"])
def test_deepspeed_under_another_library_is_watched_once(library, tmp_path):
    engine = dataclasses.replace(ZERO3, ranks=2)

    def body():
        start_as_worker(tmp_path)
        if library == "transformers":
            make_trainer(engine, tmp_path).train()
        elif library == "fabric":
            fabric_loop(engine, *set_up_fabric(engine))
        else:
            accelerator, model = make_accelerator(engine), Model()
            model, _, batches = accelerator.prepare(model, optimizer_for(model), loader())
            for batch in batches:
                with accelerator.accumulate(model):
                    accelerator.backward(model(**batch)["loss"])

    run_on_ranks(body, 2)
    assert_logged(tmp_path, ZERO3.name, 2, CLIP)


@pytest.mark.filterwarnings("ignore::gradtap.GradtapWarning")
@on_ranks(0)
def test_first_steps_that_overflow_are_counted(tmp_path):
    start_as_worker(tmp_path)
    model = Model()
    model.gain.register_hook(lambda gradient: gradient * torch.inf)
    unaware.loop(model, optimizer_for(model), torch.amp.GradScaler("cpu"))
    assert list(logged_norms(tmp_path)) == list(range(STEPS))


@on_ranks(0)
def test_a_second_model_gets_its_own_directory(tmp_path):
    start_as_worker(tmp_path)
    for model in Model(), Model():
        unaware.loop(model, optimizer_for(model))
    assert list(logged_norms(tmp_path)) == list(range(STEPS))
    assert logged_norms(tmp_path / "model-2") == logged_norms(tmp_path)


def test_what_cannot_be_watched_trains_all_the_same(tmp_path, capfd):
    """Each rank trains a model of its own."""

    def body(watched):
        if watched:
            start_as_worker(tmp_path)
        model = Model()
        model.gain.data += torch.distributed.get_rank()
        unaware.loop(model, optimizer_for(model))
        return [parameter.tolist() for parameter in model.parameters()]

    assert run_on_ranks(lambda: body(True), 2) == run_on_ranks(lambda: body(False), 2)
    assert capfd.readouterr().err.count("gradtap run: not watching, and training goes on") == 1
    assert not list(tmp_path.iterdir())


def test_a_log_that_cannot_be_written_stops_nothing_even_if_warnings_are_errors(tmp_path, capfd):
    def body():
        become_worker(Orders(str(tmp_path / "file" / "run")), tmp_path)
        (tmp_path / "file").touch()
        warnings.simplefilter("error")
        model = Model()
        unaware.loop(model, optimizer := optimizer_for(model))
        return int(optimizer.state[model.gain]["step"])

    assert run_on_ranks(body, 0) == [STEPS]
    assert "training goes on" in capfd.readouterr().err.lower()


# The command itself.


POOL = """
import multiprocessing, torch
def train(_):
    optimizer = torch.optim.SGD((model := torch.nn.Linear(2, 2)).parameters(), 0.01)
    for _ in range(200):
        model(torch.randn(4, 2)).square().mean().backward()
        optimizer.step(), optimizer.zero_grad()
torch.optim.SGD(torch.nn.Linear(2, 2).parameters(), 0.01)  # Its imports are then made once.
with multiprocessing.get_context("fork").Pool(2) as pool:
    pool.map(train, range(4), 1)
"""


def test_a_sweep_in_a_pool_loses_no_step(tmp_path):
    assert gradtap_run(tmp_path, sys.executable, "-c", POOL) == 0
    assert [len(read_log(path.parent).records) for path in tmp_path.rglob("gradients.jsonl")] == [200] * 4


@pytest.mark.quick
def test_the_exit_status_is_passed_on_and_finding_nothing_is_said(tmp_path, capfd):
    assert gradtap_run(tmp_path, sys.executable, "-c", "import sys; sys.exit(7 + ('torch' in sys.modules))") == 7
    assert "found nothing to attach to" in capfd.readouterr().err
    assert gradtap_run(tmp_path, sys.executable, "-c", "import os; os.kill(os.getpid(), 9)") == 128 + 9


def test_orders_that_a_launcher_has_copied_into_a_file_are_taken_out(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (copied := tmp_path / ".deepspeed_env").write_text("MINE=1\n")
    assert gradtap_run(tmp_path / "log", "sh", "-c", "env | grep -e ^PYTHON -e ^PWD >> .deepspeed_env") == 0
    left = copied.read_text()
    assert left.startswith("MINE=1\n") and "PWD=" in left and "_GRADTAP_" not in left and "startup" not in left


def test_the_users_own_sitecustomize_still_runs(tmp_path, monkeypatch, capfd):
    (tmp_path / "sitecustomize.py").write_text("print('mine ran'); MINE = 1")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    code = "import sitecustomize, sys; print(sitecustomize.MINE, sys.argv[1:])"
    assert gradtap_run(tmp_path, sys.executable, "-c", code, "--watch", "a b", "--", "$HOME") == 0
    assert capfd.readouterr().out == "mine ran\n1 ['--watch', 'a b', '--', '$HOME']\n"


IN_A_THREAD = """
import sys, threading, torch
sys.stderr = open("/dev/full", "w", buffering=1)
def note(event, arguments):
    if event == "import" and threading.current_thread().name == "gradtap watch":
        print("imported", arguments[0])
sys.addaudithook(note)
optimizer = torch.optim.SGD((model := torch.nn.Linear(2, 2)).parameters())
def train(steps):
    for step in range(steps):
        model(torch.ones(2) / (step != 40)).sum().backward()
        optimizer.step()
        optimizer.zero_grad()
train(early := int(sys.argv[1]))
threading.Thread(target=lambda: (threading.main_thread().join(), train(50 - early), print("trained"))).start()
"""


@pytest.mark.parametrize(("early", "options"), [(0, []), (5, ["--to", "tensorboard", "--activations"])])
def test_a_thread_that_trains_on_after_the_main_one_with_stderr_on_a_full_disk(early, options, tmp_path, capfd):
    """The watch's own threads must import nothing: a loader's worker that is forked meanwhile would hang."""
    gradtap_run(tmp_path, sys.executable, "-c", IN_A_THREAD, early, options=options)
    assert capfd.readouterr().out == "trained\n" and list(logged_norms(tmp_path)) == list(range(50))
    assert len(list(tmp_path.glob("inputs-*"))) == 1


COUNTING = """
import os, signal, sys, time
got = []
signal.signal(int(sys.argv[1]), lambda *_: (got.append(1), os.write(1, b"\\n")))
signal.signal(signal.SIGUSR1, signal.SIG_IGN)
signal.signal(signal.SIGUSR2, lambda *_: os._exit(40 + len(got)))
os.write(1, b"\\n")
for _ in range(1200):  # short naps, so that a signal between two of them is not slept over
    time.sleep(0.05)
"""


@pytest.mark.parametrize(
    ("number", "send", "times"),
    [(signal.SIGTERM, os.kill, 1), (signal.SIGINT, os.kill, 2), (signal.SIGINT, os.killpg, 100)],
)
def test_a_signal_arrives_once_even_with_another_close_behind(number, send, times, tmp_path):
    reading, writing = os.pipe()
    if (pid := os.fork()) == 0:
        try:
            os.setpgid(0, 0)
            os.dup2(writing, 1)
            signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job starts with it ignored
            os._exit(gradtap_run(tmp_path, sys.executable, "-c", COUNTING, int(number)))
        finally:
            os._exit(1)
    os.close(writing)
    with open(reading) as lines:  # noqa: PTH123
        try:
            lines.readline()
            for _ in range(times):
                send(pid, number)
                lines.readline()
                os.kill(pid, signal.SIGUSR1)
            os.kill(pid, signal.SIGUSR2)
            assert os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]) == 40 + times
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(pid, signal.SIGKILL)


def test_bad_input_gets_one_line_and_starts_nothing(tmp_path, capfd):
    started = tmp_path / "started"
    (tmp_path / "gradients.jsonl").write_text("someone else's\n")
    for status, message, directory, command, options in [
        (2, "no command to run", tmp_path / "a", [], []),
        (2, "--every must be", tmp_path / "a", ["touch", started], ["--every", "0"]),
        (2, "--steps says", tmp_path / "a", ["touch", started], ["--steps", "2"]),
        (2, "not a writable directory", tmp_path / "gradients.jsonl" / "a", ["touch", started], []),
        (2, "gradients.jsonl", tmp_path, ["touch", started], []),
        (127, "cannot start", tmp_path / "a", [tmp_path / "missing"], []),
        (126, "cannot start", tmp_path / "a", [tmp_path / "gradients.jsonl"], []),
    ]:
        assert gradtap_run(directory, *command, options=options) == status
        (line,) = capfd.readouterr().err.splitlines()
        assert message in line
    assert not started.exists()

"""The real clients, offline. tests/trainers has `to="trainer"` on the real trainers."""

import json
import math
import os

import pytest
import torch
import wandb
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from torch.utils.tensorboard import SummaryWriter
from transformers import Trainer, TrainingArguments
from wandb.proto.wandb_internal_pb2 import Record

import gradtap
from tests.harness.ranks import run_on_ranks
from tests.monitor.common import Loop, logged_steps, told


@pytest.mark.parametrize("own_writer", [False, True])
def test_tensorboard(own_writer, tmp_path):
    def body():
        loop, to = Loop(), SummaryWriter(tmp_path) if own_writer else "tensorboard"
        gradtap.watch(loop.grads, tmp_path, 2, to=to, ratios=True, histograms=True)
        loop.train(3)
        return loop.norms

    (norms,) = run_on_ranks(body, 0)
    board = EventAccumulator(str(tmp_path), {"histograms": 0}).Reload()
    totals = {event.step: event.value for event in board.Scalars("gradtap/norm")}
    assert totals == pytest.approx({step: math.hypot(*norms[step].values()) for step in (0, 2)})
    assert board.Scalars("gradtap/norm/0.bias")[1].value == pytest.approx(norms[2]["0.bias"])
    assert len(board.Scalars("gradtap/ratio/0.bias")) == 2
    assert [event.histogram_value.num for event in board.Histograms("gradtap/histogram/0.weight")] == [32, 32]


def test_under_transformers_the_norms_stand_at_the_steps_of_its_loss(tmp_path):
    class Model(torch.nn.Linear):
        def forward(self, x):
            return {"loss": super().forward(x).square().mean()}

    def body():
        options = TrainingArguments(
            tmp_path, max_steps=3, logging_steps=1, save_strategy="no", report_to=[], use_cpu=True
        )
        trainer = Trainer(Model(2, 1), options, train_dataset=[{"x": torch.randn(2)} for _ in range(24)])
        gradtap.watch(gradtap.attach(trainer), tmp_path, to="tensorboard")
        trainer.train()
        return {line["step"]: line["grad_norm"] for line in trainer.state.log_history if "grad_norm" in line}

    (own,) = run_on_ranks(body, 0)
    totals = {event.step: event.value for event in EventAccumulator(str(tmp_path)).Reload().Scalars("gradtap/norm")}
    assert list(own) == [1, 2, 3] and totals == pytest.approx(own)


def history(path):
    """The rows of an offline run. Its file is in LevelDB's log format: chunks of 7 + n bytes, in blocks of 32 KiB."""
    data, at, message, rows = path.read_bytes(), 7, b"", []
    while at + 7 <= len(data):
        if (left := -at % 32768) in range(1, 7):
            at += left
            continue
        size, kind = int.from_bytes(data[at + 4 : at + 6], "little"), data[at + 6]
        message, at = message + data[at + 7 : at + 7 + size], at + 7 + size
        if kind in (1, 4):  # a whole message, or the last chunk of one
            items, message = Record.FromString(message).history.item, b""
            rows += [{i.key or ".".join(i.nested_key): json.loads(i.value_json) for i in items}] * bool(items)
    return rows


def offline(directory):
    os.environ.update(WANDB_MODE="offline", WANDB_ERROR_REPORTING="false", WANDB_SILENT="true", WANDB_CONSOLE="off")
    os.environ.update({f"WANDB_{name}DIR": str(directory) for name in ("", "CACHE_", "CONFIG_", "DATA_")})
    return wandb.Settings(x_disable_stats=True, x_disable_meta=True, disable_git=True)


def test_wandb_loses_neither_its_own_rows_nor_the_scripts(tmp_path):
    scripts = {"silent": lambda run, step: None, "counting": lambda run, step: run.log({"loss": step}, step=step)}

    def body():
        settings, norms = offline(tmp_path), {}
        try:
            for name, script in scripts.items():
                run, loop = wandb.init(id=name, settings=settings), Loop()
                gradtap.watch(loop.grads, tmp_path / name, to="wandb" if name == "silent" else run, histograms=True)
                with told() as texts:
                    for step in range(3):
                        loop.train()
                        script(run, step)
                assert texts == []
                run.finish()
                with told() as texts:
                    loop.train()
                assert "could not write step 3 to Weights & Biases" in texts[0]
                assert name == "silent" or "is finished" in texts[0]
                norms[name] = [of_step["0.bias"] for of_step in loop.norms[:3]]
        finally:
            wandb.teardown()
        return norms

    for name, norms in run_on_ranks(body, 0)[0].items():
        rows = history(next(tmp_path.glob(f"wandb/offline-*/run-{name}.wandb")))
        assert [row["gradtap/step"] for row in rows] == [0, 1, 2]
        assert [row["gradtap/norm/0.bias"] for row in rows] == pytest.approx(norms)
        assert [row.get("loss") for row in rows] == ([0, 1, 2] if name == "counting" else [None] * 3)
        assert sum(rows[0]["gradtap/histogram/0.weight.values"]) == 32
        assert logged_steps(tmp_path / name) == [0, 1, 2, 3]


def test_wandb_in_shared_mode(tmp_path):
    """`mode` is "offline" or "shared", never both. W&B's service takes them as two flags, and here it is given both."""

    def body():
        wandb.Settings._shared = property(lambda _: True)
        try:
            run, loop = wandb.init(settings=offline(tmp_path)), Loop()
            with pytest.raises(Exception, match="step in shared mode"):
                run.step  # noqa: B018
            gradtap.watch(loop.grads, tmp_path, to=run)
            run._settings.mode = "shared"
            with told() as texts:
                loop.train(2)
                run.log({"loss": 1.0})
                loop.train()
            run._settings.mode = "offline"
            run.finish()
        finally:
            wandb.teardown()
        assert texts == []
        return [of_step["0.bias"] for of_step in loop.norms]

    (norms,) = run_on_ranks(body, 0)
    rows = history(next(tmp_path.glob("wandb/offline-*/run-*.wandb")))
    assert [row.get("gradtap/step") for row in rows] == [0, 1, None, 2]
    assert rows.pop(2)["loss"] == 1.0
    assert [row["gradtap/norm/0.bias"] for row in rows] == pytest.approx(norms)


def test_the_trainers_log_gets_the_figures_and_the_step(tmp_path):
    loop, calls = Loop(), []
    loop.grads._view.tap.trainer_log = lambda figures, step: calls.append((step, figures["gradtap/norm/2.bias"]))
    gradtap.watch(loop.grads, tmp_path, to="trainer")
    loop.train(2)
    assert calls == [(step, pytest.approx(loop.norms[step]["2.bias"])) for step in range(2)]

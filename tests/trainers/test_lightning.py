"""`attach(trainer)` on Lightning's Trainer, and `attach(model, optimizer)` on what Fabric's `setup` returned."""

import copy
import csv
import dataclasses
import pickle

import pytest
import torch
from lightning import pytorch as pl

import gradtap
from tests.harness.faults import engine_fault
from tests.harness.model import ADAM
from tests.harness.ranks import on_ranks, run_on_ranks
from tests.monitor.common import strict_lines, told
from tests.trainers.lightning_engines import Module, fabric_loop, make_trainer, set_up_fabric
from tests.trainers.script import DDP, DDP_FP16, FSDP1, FSDP2, ONE, ZERO2, ZERO3, Script
from tests.trainers.task import (
    ACCUMULATION,
    CLIP,
    SAMPLES,
    STEPS,
    Model,
    norm_of,
    one_process,
    optimizer_for,
    own_loader,
)

DIVIDES_TWICE = "Lightning with DeepSpeed: both divide the loss by the accumulation count"


def module_for(engine):
    module = Module()
    module.loss_factor = ACCUMULATION if engine.is_deepspeed else 1  # undoes DIVIDES_TWICE
    return module


@pytest.mark.parametrize(
    "engine", [pytest.param(ONE, marks=pytest.mark.quick), DDP, DDP_FP16, FSDP1, FSDP2, ZERO3], ids=str
)
def test_hooks_see_and_edit_the_unclipped_gradient_once_a_step(engine, tmp_path):
    def body():
        trainer, script = make_trainer(engine, tmp_path), Script(engine, tmp_path)
        script.add_to(gradtap.attach(trainer))
        trainer.fit(module_for(engine), own_loader())
        script.check()

    run_on_ranks(body, engine.ranks)


@engine_fault(reason=DIVIDES_TWICE, error=r"assert 1\.11\d+ == 2\.22\d+")
@on_ranks(2)
def test_accumulation_under_deepspeed(tmp_path):
    trainer, norms = make_trainer(dataclasses.replace(ZERO2, ranks=2), tmp_path, max_steps=1), []
    gradtap.attach(trainer).before_step(lambda grads: norms.append(grads.norm()))
    trainer.fit(Module(), own_loader())
    assert norms[0] == pytest.approx(norm_of(one_process()[0][0]), rel=1e-5)


@pytest.mark.parametrize("engine", [ONE, ZERO2], ids=str)
def test_the_step_and_the_log_go_on_after_a_resume(engine, tmp_path):
    """The checkpoint follows the skipped step, so the optimizer's own count is one behind."""

    def body(resume):
        trainer, script = make_trainer(engine, tmp_path, max_epochs=1 + resume), Script(engine, tmp_path)
        script.add_to(gradtap.attach(trainer))
        checkpoint = tmp_path / "checkpoint"
        if resume:
            trainer.fit(module_for(engine), own_loader(first_step=3), ckpt_path=checkpoint)
            script.check(first_step=3)
        else:
            trainer.fit(module_for(engine), own_loader(last_step=3))
            trainer.save_checkpoint(checkpoint)

    run_on_ranks(lambda: body(resume=False), engine.ranks)
    run_on_ranks(lambda: body(resume=True), engine.ranks)


@pytest.mark.parametrize("is_late", [False, True])
@on_ranks(2)
def test_a_guard_gets_its_history_back_from_a_distributed_checkpoint(is_late, tmp_path):
    def fit(module, epochs, data, **options):
        trainer, guards = make_trainer(dataclasses.replace(FSDP2, ranks=2), tmp_path, max_epochs=epochs), []
        module.on_train_start = lambda: guards.append(gradtap.guard(gradtap.attach(trainer), sigma=100, window=3))
        if not is_late:
            vars(module).pop("on_train_start")()
        trainer.fit(module, data, **options)
        return trainer, guards[0]

    fit(Module(), 1, own_loader(last_step=3))[0].save_checkpoint(tmp_path / "checkpoint")
    (louder := Module()).loss_factor = 1e4
    with told():
        assert fit(louder, 2, own_loader(first_step=3), ckpt_path=tmp_path / "checkpoint")[1].skipped == [3, 4]


@on_ranks(0)
def test_what_needs_the_model_waits_for_fit(tmp_path):
    trainer = make_trainer(ONE, tmp_path)
    grads = gradtap.attach(trainer, keep="blocks.1")
    kept, weights = grads.select("blocks.1").select("*.down.*"), grads.weights.select("gain")
    assert grads.step == 0
    with pytest.raises(gradtap.PhaseError, match=r"only in fit\(\)"):
        len(grads)
    trainer.fit(Module(), own_loader())
    last = one_process(edits=False)[0][-1]
    assert (kept.names, weights.names) == (["blocks.1.down.weight", "blocks.1.down.bias"], ["gain"])
    assert kept.norm() == pytest.approx(norm_of({name: last[name] for name in kept}), rel=1e-5)


@on_ranks(0)
def test_the_module_can_attach_and_read_in_its_own_hooks(tmp_path):
    script, norms = Script(ONE, tmp_path), []

    class Attaching(Module):
        def on_train_start(self):
            script.add_to(gradtap.attach(self.trainer))

        def on_before_optimizer_step(self, optimizer):
            norms.append(script.grads.norm())

    make_trainer(ONE, tmp_path).fit(Attaching(), own_loader())
    script.check()
    assert norms == pytest.approx(list(map(norm_of, one_process()[0])), rel=1e-5)


@on_ranks(0)
def test_manual_optimization(tmp_path):
    class ByHand(Module):
        def training_step(self, batch, index):
            self.manual_backward(self(**batch)["loss"] / ACCUMULATION)
            if (index + 1) % ACCUMULATION == 0:
                self.optimizers().step()
                self.optimizers().zero_grad()

    module, script = ByHand(), Script(ONE, tmp_path, clip=0)
    module.automatic_optimization = False
    trainer = make_trainer(ONE, tmp_path, accumulate_grad_batches=1, gradient_clip_val=None)
    script.add_to(gradtap.attach(trainer))
    trainer.fit(module, own_loader())
    script.check()


@on_ranks(0)
def test_an_optimizer_that_is_replaced_midway_is_followed(tmp_path):
    class Replacing(pl.Callback):
        def on_train_batch_end(self, trainer, module, outputs, batch, index):
            if index == ACCUMULATION - 1:
                trainer.strategy.setup_optimizers(trainer)

    trainer, steps = make_trainer(ONE, tmp_path, callbacks=[Replacing()]), []
    gradtap.attach(trainer).after_step(lambda grads: steps.append(grads.step))
    trainer.fit(Module(), own_loader())
    assert steps == list(range(1, STEPS + 1))


@on_ranks(0)
def test_clipping_by_value_does_not_hide_an_overflow_after_an_edit(tmp_path):
    engine = dataclasses.replace(ONE, precision="fp16")
    trainer, module = make_trainer(engine, tmp_path, gradient_clip_algorithm="value", max_steps=1), Module()
    gradtap.attach(trainer).before_step(lambda grads: grads.update({"gain": torch.tensor([torch.inf])}))
    trainer.fit(module, own_loader())
    assert all(map(torch.equal, module.parameters(), Model().parameters()))


@on_ranks(0)
def test_clipping_by_value_shows_in_the_log(tmp_path):
    trainer = make_trainer(ONE, tmp_path, gradient_clip_algorithm="value", gradient_clip_val=1e-3, max_steps=1)
    gradtap.watch(gradtap.attach(trainer), tmp_path / "log")
    trainer.fit(Module(), own_loader())
    (line,) = strict_lines(tmp_path / "log")[1:]
    assert (line["norm"], line["clip"]) == (pytest.approx(norm_of(one_process()[0][0]), rel=1e-5), "NaN")


@on_ranks(0)
def test_a_later_hook_is_not_taken_for_the_trainers_clipping(tmp_path):
    trainer = make_trainer(ONE, tmp_path, gradient_clip_val=None, max_steps=1)
    gradtap.watch(grads := gradtap.attach(trainer), tmp_path / "log")
    grads.before_step(lambda grads: grads.add_noise_(1.0, 0))
    trainer.fit(Module(), own_loader())
    assert "clip" not in strict_lines(tmp_path / "log")[1]


@on_ranks(0)
def test_a_guard_does_not_judge_one_model_by_anothers_norms(tmp_path):
    trainer, louder = make_trainer(ONE, tmp_path), Module()
    guard, louder.loss_factor = gradtap.guard(grads := gradtap.attach(trainer), sigma=100, window=4), 1e4
    trainer.fit(Module(), own_loader())
    trainer.fit_loop.max_epochs = 2
    trainer.fit(louder, own_loader())
    assert (guard.skipped, grads.step) == ([], 2 * STEPS)


@on_ranks(0)
def test_attaching_twice_stacks_nothing_and_detach_leaves_nothing(tmp_path):
    trainer, module, calls = make_trainer(ONE, tmp_path), Module(), []
    gradtap.attach(trainer).before_step(lambda grads: calls.append(grads.step))
    grads = gradtap.attach(trainer)
    trainer.fit(module, own_loader())
    assert calls == list(range(STEPS))
    assert all(map(torch.equal, module.parameters(), copy.deepcopy(module).parameters()))
    grads.detach()
    parts = trainer, trainer.fit_loop, trainer.fit_loop.epoch_loop, trainer.precision_plugin
    assert not {"fit", "run", "advance", "_clip_gradients"} & {name for part in parts for name in vars(part)}
    assert not trainer.optimizers[0]._optimizer_step_pre_hooks
    assert not any(parameter._backward_hooks for parameter in module.parameters())


@on_ranks(0)
def test_a_copy_of_the_trainer_is_plain(tmp_path):
    trainer, module, twin_module, calls = make_trainer(ONE, tmp_path), Module(), Module(), []
    gradtap.attach(trainer).before_step(calls.append)
    copy.deepcopy(trainer).fit(twin_module, own_loader())
    assert not calls and trainer.global_step == 0
    trainer.fit(module, own_loader())
    assert len(calls) == STEPS and all(map(torch.equal, module.parameters(), twin_module.parameters()))
    assert b"gradtap" not in pickle.dumps(module).replace(str(tmp_path).encode(), b"")


@on_ranks(0)
def test_what_cannot_be_followed_is_refused(tmp_path):
    with pytest.raises(gradtap.UnsupportedError, match="ddp_spawn"):
        gradtap.attach(pl.Trainer(accelerator="cpu", devices=2, strategy="ddp_spawn", logger=False))


@pytest.mark.parametrize("engine", [DDP, DDP_FP16], ids=str)
def test_several_optimizers_make_one_step(engine, tmp_path, monkeypatch):
    for module in "script", "task":  # An overflow would stop only the optimizer that has the infinity.
        monkeypatch.setattr(f"tests.trainers.{module}.OVERFLOWED", None)

    class Manual(Module):
        def __init__(self):
            super().__init__()
            self.automatic_optimization = False

        def configure_optimizers(self):
            halves = list(self.parameters())[::2], list(self.parameters())[1::2]
            return [torch.optim.AdamW(half, **ADAM) for half in halves]

        def training_step(self, batch, index):
            self.manual_backward(self(**batch)["loss"] / ACCUMULATION)
            if (index + 1) % ACCUMULATION == 0:
                for optimizer in self.optimizers()[:: 1 if index % 4 == 1 else -1]:
                    optimizer.step()
                    optimizer.zero_grad()

    def body():
        trainer = make_trainer(engine, tmp_path, accumulate_grad_batches=1, gradient_clip_val=None)
        script = Script(engine, tmp_path, clip=0)
        script.add_to(gradtap.attach(trainer))
        trainer.fit(Manual(), own_loader())
        script.check()

    run_on_ranks(body, engine.ranks)


def test_watch_writes_to_the_trainers_logger_beside_the_loss(tmp_path):
    def body():
        trainer = make_trainer(DDP, tmp_path, logger=pl.loggers.CSVLogger(tmp_path, version=0), log_every_n_steps=1)
        gradtap.watch(gradtap.attach(trainer), tmp_path / "watched", to="trainer")
        trainer.fit(Module(), own_loader())
        return list(map(norm_of, one_process(edits=False)[0]))

    expected, _ = run_on_ranks(body, DDP.ranks)
    (file,) = tmp_path.rglob("metrics.csv")
    rows = list(csv.DictReader(file.read_text().splitlines()))
    norms = {int(row["step"]): float(row["gradtap/norm"]) for row in rows if row["gradtap/norm"]}
    assert list(norms) == [int(row["step"]) for row in rows if row["loss"]]
    assert list(norms.values()) == pytest.approx(expected, rel=1e-5)


@on_ranks(0)
def test_each_of_several_optimizers_can_be_attached_to(tmp_path):
    steps = []

    class TwoOptimizers(Module):
        def configure_optimizers(self):
            return [optimizer_for(block) for block in self.blocks]

        def on_train_start(self):
            grads = gradtap.attach(self.trainer.model, self.optimizers()[1]).select(self.blocks[1])
            grads.before_step(lambda grads: steps.append((grads.step, grads.norm())))

        def training_step(self, batch):
            self.manual_backward(self(**batch)["loss"])
            for optimizer in self.optimizers():
                optimizer.step()
                optimizer.zero_grad()

    module = TwoOptimizers()
    module.automatic_optimization = False
    trainer = make_trainer(ONE, tmp_path, accumulate_grad_batches=1, gradient_clip_val=None)
    trainer.fit(module, torch.utils.data.DataLoader(SAMPLES, len(SAMPLES) // STEPS))
    first = {name: value for name, value in one_process()[0][0].items() if name.startswith("blocks.1")}
    assert [step for step, _ in steps] == list(range(STEPS))
    assert steps[0][1] == pytest.approx(norm_of(first), rel=1e-5)


@pytest.mark.parametrize("engine", [ONE, DDP_FP16, FSDP1, FSDP2, ZERO2, ZERO3], ids=str)
def test_fabric(engine, tmp_path):
    def body():
        fabric, model, optimizer = set_up_fabric(engine)
        script = Script(engine, tmp_path, *((CLIP, 1) if engine.is_deepspeed else (0, ACCUMULATION)))
        gradtap.attach(model, optimizer)
        script.add_to(gradtap.attach(model, optimizer))
        fabric_loop(engine, fabric, model, optimizer)
        script.check()

    run_on_ranks(body, engine.ranks)


@on_ranks(2)
def test_the_step_goes_on_after_fabric_loads_a_deepspeed_checkpoint(tmp_path):
    engine = dataclasses.replace(ZERO2, ranks=2)
    fabric, model, optimizer = set_up_fabric(engine)
    grads, state = gradtap.attach(model, optimizer), {"model": model, "optimizer": optimizer}
    fabric_loop(engine, fabric, model, optimizer, last_step=2)
    fabric.save(tmp_path, state)
    fabric_loop(engine, fabric, model, optimizer, first_step=2)
    assert grads.step == STEPS
    fabric.load(tmp_path, state)
    assert grads.step == 2

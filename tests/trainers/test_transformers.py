"""`attach(trainer)` on Transformers' Trainer."""

import copy
import dataclasses

import deepspeed
import pytest
import torch
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from transformers import TrainerCallback

import gradtap
from tests.harness.ranks import on_ranks, run_on_ranks
from tests.harness.run import assert_all_close
from tests.monitor.common import told
from tests.trainers.hugging_face import InOrder, arguments, make_trainer
from tests.trainers.script import DDP, DDP_FP16, FSDP1, FSDP2, ONE, ZERO2, ZERO2_FP16, ZERO3, Script
from tests.trainers.task import MICRO_BATCH, SAMPLES, STEPS, Model, norm_of, one_process


@pytest.mark.parametrize(
    "engine", [pytest.param(ONE, marks=pytest.mark.quick), DDP, DDP_FP16, FSDP1, FSDP2, ZERO2_FP16, ZERO3], ids=str
)
def test_hooks_see_and_edit_the_unclipped_gradient_once_a_step(engine, tmp_path):
    def body():
        trainer, script = make_trainer(engine, tmp_path), Script(engine, tmp_path)
        script.add_to(gradtap.attach(trainer))
        trainer.train()
        script.check()

    run_on_ranks(body, engine.ranks)


@pytest.mark.parametrize("engine", [ONE, ZERO2], ids=str)
def test_the_step_and_the_log_go_on_after_a_resume(engine, tmp_path):
    """The checkpoint follows the skipped step, so the optimizer's own count is one behind."""

    def body(resume):
        trainer = make_trainer(engine, tmp_path, save_strategy="steps", save_steps=3, max_steps=STEPS if resume else 3)
        script = Script(engine, tmp_path)
        script.add_to(gradtap.attach(trainer))
        trainer.train(resume_from_checkpoint=resume)
        if resume:
            script.check(first_step=3)

    run_on_ranks(lambda: body(resume=False), engine.ranks)
    run_on_ranks(lambda: body(resume=True), engine.ranks)


def test_a_guard_gets_its_history_back_from_a_distributed_checkpoint(tmp_path):
    def body(resume):
        trainer = make_trainer(FSDP2, tmp_path, save_strategy="steps", save_steps=3, max_steps=STEPS if resume else 3)
        plugin = trainer.accelerator.state.fsdp_plugin
        plugin.state_dict_config = plugin.optim_state_dict_config = None
        plugin.set_state_dict_type("SHARDED_STATE_DICT")
        trainer.model.register_forward_hook(lambda *call: {"loss": call[2]["loss"] * (1e4 if resume else 1)})
        guard = gradtap.guard(gradtap.attach(trainer), sigma=100, window=3)
        with told():
            trainer.train(resume_from_checkpoint=resume)
        return guard.skipped

    assert run_on_ranks(lambda: body(resume=False), 2) == [[], []]
    assert (tmp_path / "checkpoint-3" / "optimizer_0" / ".metadata").exists()
    assert run_on_ranks(lambda: body(resume=True), 2) == [[3, 4], [3, 4]]


@on_ranks(0)
def test_a_fused_optimizer_in_fp16(tmp_path):
    """Transformers' default. It checks for overflow by itself, so its `step` runs even then."""
    engine = dataclasses.replace(ONE, precision="fp16")
    trainer, script = make_trainer(engine, tmp_path, optim="adamw_torch_fused"), Script(engine, tmp_path)
    script.add_to(gradtap.attach(trainer))
    trainer.train()
    script.check()


@pytest.mark.parametrize("engine", [FSDP2, ZERO3], ids=str)
def test_evaluations_and_a_short_last_step_in_each_epoch(engine, tmp_path):
    def body():
        options = {"eval_strategy": "steps", "eval_steps": 1, "eval_on_start": True, "logging_steps": 1}
        trainer, norms = make_trainer(engine, tmp_path, max_steps=4, **options), {}
        trainer.train_dataset = SAMPLES[: 3 * MICRO_BATCH]
        gradtap.attach(trainer).before_step(lambda grads: norms.update({grads.step + 1: grads.norm()}))
        trainer.train()
        theirs = {line["step"]: line["grad_norm"] for line in trainer.state.log_history if "grad_norm" in line}
        assert list(norms) == [1, 2, 3, 4]
        assert norms == pytest.approx(theirs, rel=1e-5)

    run_on_ranks(body, 2)


@on_ranks(2)
def test_an_error_in_one_ranks_hook_hangs_nobody(tmp_path):
    trainer = make_trainer(DDP, tmp_path, max_steps=1)

    def hook(grads):
        if trainer.is_world_process_zero():
            raise ZeroDivisionError
        grads.norm()

    gradtap.attach(trainer).before_step(hook)
    with pytest.raises(ZeroDivisionError if trainer.is_world_process_zero() else gradtap.RankMismatchError):
        trainer.train()


@on_ranks(ZERO3.ranks)
def test_a_frozen_reference_engine_is_left_alone(tmp_path):
    class WithReference(InOrder):
        def compute_loss(self, model, inputs, **options):
            if not hasattr(self, "reference"):  # built after the trained one, so that it is the newest engine
                self.reference, *_ = deepspeed.initialize(model=Model().eval(), config=ZERO3.deepspeed_config())
            with torch.no_grad():
                baseline = self.reference(**inputs)["loss"]
            return super().compute_loss(model, inputs, **options) - baseline

    trainer, script = make_trainer(ZERO3, tmp_path, WithReference), Script(ZERO3, tmp_path)
    script.add_to(gradtap.attach(trainer))
    trainer.train()
    script.check()
    assert "step" not in vars(trainer.reference)


@on_ranks(FSDP2.ranks)
def test_names_selections_and_keep_work_before_training(tmp_path):
    trainer = make_trainer(FSDP2, tmp_path)
    model = trainer.model
    grads = gradtap.attach(trainer, keep=[model.gain, model.blocks[1]])
    assert grads.names == [name for name, _ in model.named_parameters()]
    assert (grads.step, "gain" in grads, "lost" in grads) == (0, True, False)
    kept = grads.select(model.gain, "blocks.1")
    assert kept.select("gain").weights.names == ["gain"]
    with pytest.raises(KeyError, match="matches no parameter"):
        grads.select("*.baIs")
    with pytest.raises(KeyError, match="matches no parameter"):
        gradtap.attach(trainer, keep="*.baIs")
    with pytest.raises(gradtap.PhaseError, match="before_step"):
        grads.norm()
    trainer.train()
    assert "FSDP2" in repr(grads)
    last = one_process(edits=False)[0][-1]
    assert_all_close(kept.gather(), {name: last[name] for name in kept.names}, 1e-5)


@on_ranks(0)
def test_attaching_twice_stacks_nothing_and_detach_leaves_nothing(tmp_path):
    trainer, calls = make_trainer(ONE, tmp_path), []
    gradtap.attach(trainer).before_step(lambda grads: calls.append(grads.step))
    train = trainer.train
    grads = gradtap.attach(trainer)
    assert trainer.train is train
    trainer.train()
    assert calls == list(range(STEPS))
    gradtap.attach(trainer.model, trainer.optimizer).detach()  # the same attachment again
    assert "detached" in repr(grads)
    assert not {"train", "training_step", "on_train_begin"} & {*vars(trainer), *vars(trainer.callback_handler)}
    assert not trainer.optimizer.optimizer._optimizer_step_pre_hooks
    assert not any(parameter._backward_hooks for parameter in trainer.model.parameters())
    trainer.train()
    assert calls == list(range(STEPS))
    assert gradtap.attach(trainer).step == STEPS


@on_ranks(0)
def test_looking_changes_nothing(tmp_path):
    plain, watched = make_trainer(ONE, tmp_path), make_trainer(ONE, tmp_path)
    gradtap.attach(watched).before_step(lambda grads: grads.stats())
    plain.train()
    watched.train()
    assert all(map(torch.equal, plain.model.parameters(), copy.deepcopy(watched.model).parameters()))


@on_ranks(0)
def test_a_copy_of_the_trainer_trains_its_own_model_unattached(tmp_path):
    trainer, calls = make_trainer(ONE, tmp_path), []
    gradtap.attach(trainer).before_step(calls.append)
    (twin := copy.deepcopy(trainer)).train()
    assert not calls and all(map(torch.equal, trainer.model.parameters(), Model().parameters()))
    trainer.train()
    assert len(calls) == STEPS and all(map(torch.equal, trainer.model.parameters(), twin.model.parameters()))


@on_ranks(0)
def test_each_training_of_a_fresh_model_is_followed(tmp_path):
    trainer, norms = InOrder(model_init=lambda: Model(), args=arguments(tmp_path), train_dataset=SAMPLES), []
    gradtap.attach(trainer).before_step(lambda grads: norms.append((grads.step, pytest.approx(grads.norm(), 1e-5))))
    trainer.train()
    trainer.train()
    assert norms == 2 * list(enumerate(map(norm_of, one_process(edits=False)[0])))


@on_ranks(0)
def test_a_callback_can_attach(tmp_path):
    trainer, script = make_trainer(ONE, tmp_path), Script(ONE, tmp_path)

    class Attaching(TrainerCallback):
        def on_train_begin(self, *args, **kwargs):
            script.add_to(gradtap.attach(trainer))

    trainer.add_callback(Attaching())
    trainer.train()
    script.check()


@on_ranks(0)
def test_an_optimizer_beside_a_trainer_is_refused(tmp_path):
    trainer = make_trainer(ONE, tmp_path)
    with pytest.raises(ValueError, match="knows its optimizer"):
        gradtap.attach(trainer, torch.optim.SGD(trainer.model.parameters()))


def test_watch_writes_to_the_trainers_logger_beside_its_own_norm(tmp_path):
    def body():
        trainer = make_trainer(DDP, tmp_path, report_to=["tensorboard"], logging_steps=1)
        gradtap.watch(gradtap.attach(trainer), tmp_path / "watched", to="trainer")
        trainer.train()

    run_on_ranks(body, DDP.ranks)
    (file,) = tmp_path.rglob("events.*")
    events = EventAccumulator(str(file)).Reload()
    (tag,) = [tag for tag in events.Tags()["scalars"] if tag.endswith("gradtap/norm")]
    ours, theirs = ({event.step: event.value for event in events.Scalars(tag)} for tag in (tag, "train/grad_norm"))
    assert list(theirs) == list(range(1, STEPS + 1))
    assert ours == pytest.approx(theirs, rel=1e-5)


@on_ranks(0)
def test_state_and_updates_can_be_chosen_before_the_trainer_has_an_optimizer(tmp_path):
    trainer = make_trainer(ONE, tmp_path, optim="adamw_torch")
    grads = gradtap.attach(trainer, updates=True)
    moment, updates, before = grads.state("exp_avg"), grads.updates, {}
    assert grads.state_keys == []
    grads.before_step(lambda grads: before.update(grads.weights.gather()))
    trainer.train()
    parameters = {name: p for name, p in trainer.model.named_parameters() if p.requires_grad}
    assert_all_close(updates.gather(), {name: p.detach() - before[name] for name, p in parameters.items()}, 0)
    assert_all_close(
        moment.gather(), {name: trainer.optimizer.state[p]["exp_avg"] for name, p in parameters.items()}, 0
    )
    assert updates.norm() > 0

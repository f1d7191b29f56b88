"""`check --resumed`: what it names, on plain loops, on the trainers' own resumes, and on another number of ranks."""

import contextlib
import copy
import json
import os
import sys
import threading
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint.state_dict import (
    StateDictOptions,
    get_state_dict,
    set_optimizer_state_dict,
    set_state_dict,
)
from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard
from torch.nn.parallel import DistributedDataParallel
from torch.optim import lr_scheduler as schedulers
from torch.optim.swa_utils import AveragedModel

from gallery.common import Model, adamw, batches, loss_of, mine
from gradtap import cli
from gradtap.launch.orders import Orders
from tests.cli.forked import become_worker, checked, kinds
from tests.harness.ranks import run_on_ranks
from tests.trainers import hugging_face
from tests.trainers.lightning_engines import pl

PARTS = "model", "optimizer", "schedule", "scaler", "random", "step"


@pytest.fixture(autouse=True)
def in_a_new_folder(tmp_path):
    with contextlib.chdir(tmp_path):
        yield


def plain(load=None, saves_after=2, spoil=lambda saved: None, make=adamw, interval=1):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8), nn.Dropout(), nn.Linear(8, 1))
    optimizer, scaler = make(model.parameters()), torch.amp.GradScaler("cpu", 4.0, growth_interval=interval)
    schedule, data, first = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5), torch.randn(20, 6, 4), 0
    parts = dict(zip(PARTS, (model, optimizer, schedule, scaler), strict=False))
    if load:
        spoil(saved := torch.load("last.pt"))
        for name in parts.keys() & load:
            parts[name].load_state_dict(saved[name])
        torch.set_rng_state(saved["random"] if "random" in load else torch.get_rng_state())
        first = saved["step"] * ("step" in load)
    for step in range(first, 20):
        scaler.scale(model(data[step]).square().mean()).backward()
        scaler.step(optimizer), scaler.update(), schedule.step(), optimizer.zero_grad()
        if step + 1 == saves_after:
            states = {name: part.state_dict() for name, part in parts.items()}
            torch.save(states | {"random": torch.get_rng_state(), "step": step + 1}, "last.pt")


def resuming(first, second, ranks=0, **options):
    return checked(first, ranks, resumed=second, flags=("--steps", 4), **options)


def assert_joins(result):
    assert kinds(result) == [] and (result.resume.joins_at, result.resume.steps) == (2, 2), result


@pytest.mark.quick
def test_a_whole_resume_passes():
    assert_joins(resuming(plain, lambda: plain(PARTS)))


@pytest.mark.parametrize("is_restored", [True, False])
def test_a_small_weight_of_the_loss_that_is_lost_in_bf16(is_restored):
    def train(resumes=False):
        torch.manual_seed(0)
        optimizer, data, first = adamw((model := nn.Linear(8, 8)).parameters()), torch.randn(20, 6, 8), 2 * resumes
        for part, state in zip((model, optimizer), torch.load("last.pt"), strict=True) if resumes else ():
            part.load_state_dict(state)
        for seen, step in enumerate(range(first, 20), first * is_restored):
            with torch.autocast("cpu", torch.bfloat16):
                outputs = model(data[step])
            (outputs.float().square().mean() * (1 + 0.015 * seen)).backward()
            optimizer.step(), optimizer.zero_grad()
            if step == 1:
                torch.save([model.state_dict(), optimizer.state_dict()], "last.pt")

    result = resuming(train, lambda: train(resumes=True))
    assert kinds(result) == ["resume"] * (not is_restored) and not result.left_out, result
    assert all("As it resumes, the gradient differs" in finding.message for finding in result.findings)


@pytest.mark.parametrize("flat", [False, True])
def test_run_gives_its_guard_the_history_of_a_distributed_checkpoint(flat, tmp_path):
    options = StateDictOptions(flatten_optimizer_state_dict=flat)

    def restore(model, optimizer, folder):
        dcp.load(state := {"optimizer": get_state_dict(model, optimizer, options=options)[1]}, checkpoint_id=folder)
        set_optimizer_state_dict(model, optimizer, state["optimizer"], options=options)

    def train(guards, load=None, save=None):
        if guards:
            become_worker(Orders(guard=True), tmp_path)
        torch.manual_seed(0)
        optimizer = torch.optim.Adam((model := fully_shard(nn.Linear(4, 4))).parameters())
        if load:
            restore(model, optimizer, load)
        for _ in range(1 if load else 12):
            before = model.weight.full_tensor().clone()
            (model(torch.ones(4)).sum() * (100 if load else 1)).backward()
            optimizer.step(), optimizer.zero_grad()
        if save:
            dcp.save({"optimizer": get_state_dict(model, optimizer, options=options)[1]}, checkpoint_id=save)
        is_skipped = torch.equal(before, model.weight.full_tensor())
        if load:  # A rollback
            restore(model, optimizer, load)
        return is_skipped

    for guards in False, True:
        run_on_ranks(lambda guards=guards: train(guards, save=str(guards)), 2)
        assert run_on_ranks(lambda guards=guards: train(True, load=str(guards)), 2) == [guards] * 2


def test_a_checkpoint_of_an_earlier_and_longer_run_is_no_finding():
    run_on_ranks(lambda: plain(saves_after=9), 0)
    Path("last.pt").rename("old.pt")
    result = resuming(plain, lambda: plain(PARTS, spoil=lambda saved: saved.update(torch.load("old.pt"))))
    assert not result.findings and "from a later step than the first has reached" in result.error, result


def set_steps(saved):
    for state in saved["optimizer"]["state"].values():
        state["step"].zero_()


@pytest.mark.parametrize(
    ("lost", "spoil", "says"),
    [
        ("", lambda saved: saved["model"]["3.weight"].normal_(), "the weights differ"),
        ("", lambda saved: saved["optimizer"]["state"][0]["exp_avg_sq"].mul_(2), "exp_avg_sq differs"),
        ("", set_steps, "the optimizer's step count is 0, and was 2"),
        (
            "",
            lambda saved: saved["optimizer"]["param_groups"][0].update(lr=1),
            "the learning rate is 1, and was 0.00025",
        ),
        ("", lambda saved: saved["model"]["1.running_mean"].zero_(), "a buffer differs: 1.running_mean"),
        ("scaler", None, "the loss scale is 4, and was 16"),
        ("random", None, "the random state differs"),
        ("step", None, "the batch is another"),
    ],
)
def test_the_first_thing_that_differs_is_named(lost, spoil, says):
    result = resuming(plain, lambda: plain(set(PARTS) - {lost}, spoil=spoil or len))
    assert kinds(result) == ["resume"] and says in result.findings[0].message, result


@pytest.mark.parametrize(("lost", "interval"), [("", 2000), ("scaler", 2000), ("scaler", 2**31 - 1)])
def test_a_scaler_that_is_lost_while_it_still_has_its_first_scale(lost, interval):
    result = resuming(lambda: plain(interval=interval), lambda: plain(set(PARTS) - {lost}, interval=interval))
    assert kinds(result) == ["resume"] * (matters := bool(lost) and interval == 2000)
    assert not matters or "steps at this loss scale is 0, and was 2" in result.findings[0].message


class WarmingUp(torch.optim.Optimizer):
    def __init__(self, parameters):
        super().__init__(parameters, {"lr": 0.1})
        self.steps = 0

    def step(self):
        self.steps += 1
        for parameter in self.param_groups[0]["params"]:
            parameter.data -= self.steps * self.param_groups[0]["lr"] * parameter.grad


def test_what_an_optimizer_keeps_outside_its_state_shows_in_the_update():
    result = resuming(lambda: plain(make=WarmingUp), lambda: plain(PARTS, make=WarmingUp))
    assert kinds(result) == ["resume"] and "the last update differs by 0.67" in result.findings[0].message, result


class Narrow(nn.Linear):
    def forward(self, x):
        return super().forward(x.bfloat16())


@pytest.mark.parametrize(("rate", "lost"), [(0.01, True), (0.01, False), (1e-9, False)])
def test_the_update_of_16_bit_weights_is_compared_or_listed_as_left_out(rate, lost):
    def train():
        torch.manual_seed(0)
        model, data, first = Narrow(16, 16).bfloat16(), torch.randn(20, 6, 16), 0
        optimizer = WarmingUp(model.parameters())
        if Path("last.pt").exists():
            model.load_state_dict(torch.load("last.pt"))
            first, optimizer.steps = 2, 0 if lost else 2
        for step in range(first, 20):
            optimizer.param_groups[0]["lr"] = rate if step >= 2 else 0.1
            model(data[step]).square().mean().backward()
            optimizer.step(), optimizer.zero_grad()
            if step == 1:
                torch.save(model.state_dict(), "last.pt")

    result = resuming(train, train)
    assert ["the last update differs" in one.message for one in result.resume.findings] == [True] * lost, result
    assert ("the update" in result.left_out) == (rate < 1e-3), result


def linear(parts=lambda model, optimizer: {}, lost=(), after_step=lambda model, **_: None, save=torch.save):
    """It resumes by itself. `parts` are saved beside the model and the optimizer, unless they are `lost`."""
    torch.manual_seed(0)
    model, data, first = nn.Sequential(nn.Linear(4, 4), nn.Dropout(0.1)), torch.randn(20, 6, 4), 0
    others = parts(model, optimizer := adamw(model.parameters()))
    everything = {"model": model, "optimizer": optimizer, **others}
    if Path("last.pt").exists():
        saved, first = torch.load("last.pt"), 2
        for name in everything.keys() - set(lost):
            everything[name].load_state_dict(saved[name])
        torch.set_rng_state(saved["random"])
    for step in range(first, 20):
        model(data[step]).square().mean().backward()
        optimizer.step(), optimizer.zero_grad(), after_step(model, **others)
        if step == 1:
            save(
                {name: part.state_dict() for name, part in everything.items()} | {"random": torch.get_rng_state()},
                "last.pt",
            )


class Phases(schedulers.SequentialLR):
    pass


def sequence(optimizer, kind=schedulers.SequentialLR):
    return kind(optimizer, [schedulers.ConstantLR(optimizer, 1.0), schedulers.StepLR(optimizer, 9)], [50])


@pytest.mark.parametrize(
    ("make", "says"),
    [
        (lambda optimizer: schedulers.StepLR(optimizer, 1000), "the scheduler StepLR sets other rates in 997 steps"),
        (sequence, "the scheduler SequentialLR sets other rates in 56 steps: its count is 1, and was 3"),
        (lambda optimizer: sequence(optimizer, Phases), "the scheduler Phases sets other rates in 56 steps"),
        (lambda optimizer: schedulers.ExponentialLR(optimizer, 0.9), None),
    ],
)
def test_a_lost_scheduler_is_found_by_the_rates_to_come(make, says):
    def script():
        linear(lambda _, optimizer: {"plan": make(optimizer)}, ["plan"], lambda _, plan: plan.step())

    result = resuming(script, script)
    assert kinds(result) == ["resume"] * bool(says) and (not says or says in result.findings[0].message), (
        result.findings
    )
    assert says or list(result.left_out) == ["the schedule after 10,000 more steps"]


class Own(schedulers.StepLR):
    calls = 0

    def step(self):
        self.calls += 1
        Path(f"call-{self.calls}").touch()


@pytest.mark.parametrize("lost", [["plan"], []])
def test_a_scheduler_with_its_own_step_is_not_run_ahead_and_is_listed_if_lost(lost):
    def script():
        linear(lambda _, optimizer: {"plan": Own(optimizer, 1000)}, lost, lambda _, plan: plan.step())

    result = resuming(script, script)
    assert kinds(result) == [] and list(result.left_out) == ["the scheduler Own"] * len(lost), result
    assert not lost or "not as saved in calls" in result.left_out["the scheduler Own"]
    assert not Path("call-30").exists()


def test_a_scheduler_that_the_resumed_run_lacks_is_listed():
    def first():
        linear(lambda _, optimizer: {"plan": schedulers.StepLR(optimizer, 1000)}, [], lambda _, plan: plan.step())

    result = resuming(first, lambda: linear(lambda *_: {}, [], lambda _: None))
    assert result.left_out == {"the scheduler StepLR": "the resumed run has none of that class"}, result


class Counting:
    calls = 0

    def __call__(self, _):
        self.calls += 1
        assert self.calls < 9 or os.getpid() != self.process, "the script's own scheduler was stepped ahead"
        return 1 / self.calls


def test_schedulers_that_keep_state_or_go_by_an_epoch_or_a_metric():
    def parts(_, optimizer):
        Counting.process = os.getpid()
        plateau, restarts = (
            schedulers.ReduceLROnPlateau(optimizer),
            schedulers.CosineAnnealingWarmRestarts(optimizer, 5),
        )
        return {"plan": schedulers.LambdaLR(optimizer, Counting()), "plateau": plateau, "restarts": restarts}

    def after_step(_, plan, plateau, restarts):
        restarts.step(plan.last_epoch), plan.step(), plateau.step(float(plan.last_epoch))

    result = resuming(*[lambda: linear(parts, ["restarts"], after_step)] * 2)
    assert kinds(result) == [] and result.left_out == {}, result
    Path("last.pt").unlink()
    (found,) = resuming(*[lambda: linear(parts, ["plateau"], after_step)] * 2).findings
    assert "has a best value of 3 from 0 steps ago, and had 1 from 2 steps ago" in found.message


def test_an_average_whose_count_is_lost_and_a_copy_for_evaluation():
    def script(update):
        average = []

        def parts(model, _):
            average.append(AveragedModel(model))
            return {"weights": average[0].module}

        linear(parts, ["weights"] * (update == "copy"), lambda model, weights: updates[update](average[0], model))

    updates = {
        "average": AveragedModel.update_parameters,
        "copy": lambda own, model: own.module.load_state_dict(model.state_dict()),
    }
    (found,) = resuming(*[lambda: script("average")] * 2).findings
    assert "1 step after the resume, weights that no optimizer trains differ" in found.message
    Path("last.pt").unlink()
    assert_joins(resuming(*[lambda: script("copy")] * 2))


@pytest.mark.parametrize("lost", [[], ["average"]])
def test_a_moving_average_of_the_weights(lost):
    def parts(model, optimizer):
        return {"average": AveragedModel(model), "frozen": nn.Linear(2, 2), "plan": sequence(optimizer)}

    def script():
        linear(parts, lost, lambda model, average, frozen, plan: (average.update_parameters(model), plan.step()))

    result = resuming(script, script)
    assert kinds(result) == ["resume"] * len(lost), result.findings
    assert not lost or "no optimizer trains differ: AveragedModel.module.0.weight" in result.findings[0].message


def test_an_average_that_is_built_anew_in_each_step():
    def script():
        averages = [nn.Linear(4, 4)]

        def after_step(model):
            average = copy.deepcopy(averages[0])
            average.weight.data.lerp_(model[0].weight.data, 0.5)
            averages[0] = average

        linear(after_step=after_step)

    (found,) = resuming(script, script).findings
    assert "no optimizer trains differ: Linear.weight" in found.message


def test_no_rank_ends_the_job_while_another_is_saving():
    def script():
        torch.manual_seed(0)
        model, data, first = DistributedDataParallel(nn.Linear(4, 4)), torch.randn(20, 2, 6, 4), 0
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        if Path("last.pt").exists():
            first, _ = 2, model.load_state_dict(torch.load("last.pt"))
        try:
            for step in range(first, 20):
                model(data[step, dist.get_rank()]).square().mean().backward()
                optimizer.step(), optimizer.zero_grad()
                if step == 1 and dist.get_rank() == 0:
                    threading.Timer(2, torch.save, (copy.deepcopy(model.state_dict()), "last.pt")).start()
        finally:
            assert Path("last.pt").exists()

    assert_joins(resuming(script, script, 2))


@pytest.mark.parametrize("is_sharded", [False, True])
def test_an_average_that_the_first_rank_alone_loads_is_lost_only_if_it_is_sharded(is_sharded):
    def script(resumes):
        torch.manual_seed(0)
        average, path = copy.deepcopy(model := nn.Linear(4, 4)).requires_grad_(False), f"{dist.get_rank()}.pt"
        if is_sharded:
            model, average = (FullyShardedDataParallel(one, device_id=torch.device("cpu")) for one in (model, average))
        model, data = model if is_sharded else DistributedDataParallel(model), torch.randn(20, 2, 6, 4)
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        kept = [*model.parameters(), *(average.parameters() if dist.get_rank() == 0 else ())]
        for parameter, saved in zip(kept, torch.load(path), strict=True) if resumes else ():
            parameter.data.copy_(saved)
        for step in range(2 * resumes, 20):
            model(data[step, dist.get_rank()]).square().mean().backward()
            optimizer.step(), optimizer.zero_grad()
            for own, trained in zip(average.parameters(), model.parameters(), strict=True):
                own.data.lerp_(trained.data, 0.1)
            if step == 1:
                torch.save([parameter.data for parameter in kept], path)

    result = resuming(lambda: script(False), lambda: script(True), 2)
    assert kinds(result) == ["resume"] * is_sharded, result.findings
    assert not is_sharded or "_flat_param, on rank 1" in result.findings[0].message


def test_a_forward_after_the_step_and_a_slow_save_are_no_faults():
    def save_later(state, path):
        threading.Timer(2, torch.save, (copy.deepcopy(state), path)).start()

    def script():
        linear(after_step=lambda model: model(torch.ones(9, 4)), save=save_later)

    assert_joins(resuming(script, script))


def test_a_single_step_after_the_join_is_told_of():
    result = checked(linear, 0, resumed=linear, flags=("--steps", 3))
    assert kinds(result) == [] and list(result.left_out) == ["the update, and moving averages"], result


@pytest.mark.parametrize("lost", ["", "generator", "generator its"])
def test_a_gan_names_the_network_that_was_not_loaded(lost):
    def script():
        torch.manual_seed(0)
        parts = {"generator": (generator := nn.Linear(4, 4)), "critic": (critic := nn.Linear(4, 1))}
        parts |= {"its": (its := adamw(generator.parameters())), "other": (other := adamw(critic.parameters()))}
        data, saved = torch.randn(20, 6, 4), torch.load("last.pt") if Path("last.pt").exists() else {}
        for name in saved.keys() - set(lost.split()):
            parts[name].load_state_dict(saved[name])
        for step in range(2 * bool(saved), 20):
            fake = generator(data[step])
            other.zero_grad(), critic(fake.detach()).square().mean().backward(), other.step()
            its.zero_grad(), (critic(fake) - 1).square().mean().backward(), its.step()
            if step == 1:
                with Path("last.pt").open("wb") as file:
                    torch.save({name: part.state_dict() for name, part in parts.items()}, file)

    result = resuming(script, script)
    if lost == "generator its":
        assert not result.findings and "in the training of linear, the second command loaded nothing" in result.error
        return
    assert kinds(result) == ["resume"] * bool(lost), result.findings
    assert not lost or "the weights are those of the start. The rest" in result.findings[0].message, result.findings
    assert not lost or "Also" not in result.findings[0].message


def test_a_resume_that_cannot_be_checked_says_why():
    assert "wrote no checkpoint in its 4 steps" in resuming(lambda: plain(saves_after=9), plain).error


def distributed_checkpoint(resumes):
    torch.manual_seed(0)
    optimizer = adamw((model := fully_shard(Model())).parameters())
    if resumes:
        dcp.load(state := dict(zip("mo", get_state_dict(model, optimizer), strict=True)), checkpoint_id="saved")
        set_state_dict(model, optimizer, model_state_dict=state["m"], optim_state_dict=state["o"])
    for step, batch in list(enumerate(batches()))[2 * resumes :]:
        loss_of(model, mine(batch)).backward()
        optimizer.step()
        optimizer.zero_grad()
        if step == 1:
            dcp.save(dict(zip("mo", get_state_dict(model, optimizer), strict=True)), checkpoint_id="saved")


def test_a_distributed_checkpoint_on_another_number_of_ranks():
    result = resuming(lambda: distributed_checkpoint(False), lambda: distributed_checkpoint(True), 2, resumed_ranks=3)
    assert_joins(result)
    assert list(result.left_out) == ["the random state, and each rank's batch"]


class Scored(Model):
    def forward(self, tokens, labels):
        return {"loss": loss_of(super().forward, (tokens, labels))}


ROWS = [{"tokens": row, "labels": labels} for batch in batches() for row, labels in zip(*batch, strict=True)]


def trainer(resume=None, **options):
    torch.manual_seed(0)
    options |= {"max_steps": 9, "save_strategy": "steps", "save_steps": 2, "lr_scheduler_type": "linear"}
    (model := Scored()).blocks[0].drop.p = 0.1
    hugging_face.Trainer(model, hugging_face.arguments("out", **options), train_dataset=ROWS).train(resume)


def test_the_resume_of_transformers():
    assert_joins(resuming(trainer, lambda: trainer("out/checkpoint-2"), 2))
    (found,) = resuming(trainer, lambda: trainer("out/checkpoint-2", ignore_data_skip=True)).findings
    assert "the batch" in found.message


def lightning(rows, resume=None):
    class Module(pl.LightningModule):
        def training_step(self, batch):
            return self.model(**batch)["loss"]

        def configure_optimizers(self):
            return adamw(self.parameters())

    torch.manual_seed(0)
    (module := Module()).model = Scored()
    saving = pl.callbacks.ModelCheckpoint("out", "{step}", save_top_k=-1, every_n_train_steps=2 * (rows > 8) or None)
    fit = pl.Trainer(accelerator="cpu", logger=False, enable_progress_bar=False, callbacks=saving, max_steps=9).fit
    fit(module, torch.utils.data.DataLoader(ROWS[:rows], 4), ckpt_path=resume)


def test_the_resume_of_lightning():
    assert_joins(resuming(lambda: lightning(4), lambda: lightning(4, "out/step=2.ckpt")))


@pytest.mark.parametrize("rows", [8, 40], ids=["between epochs", "within an epoch"])
def test_lightning_repeats_batches_of_a_plain_loader(rows):
    (found,) = resuming(lambda: lightning(rows), lambda: lightning(rows, "out/step=2.ckpt")).findings
    assert "the batch is another" in found.message


@pytest.mark.full
def test_the_second_command_reads_what_the_first_wrote_and_no_file_is_changed(monkeypatch, capfd):
    monkeypatch.setenv("PYTHONPATH", str(Path(__file__).parents[2]), prepend=os.pathsep)
    (kept := Path("checkpoint.pt")).write_text("a week of training")
    command = f"{sys.executable} -m gallery.resume_without_optimizer --sound"
    status = cli.main(["check", "--json", "--resumed", f"{command} --resume", "--", *command.split()])
    assert status == 0 and json.loads(capfd.readouterr().out)["resumed"]["joins_at"] == 1
    assert cli.main(["check", "--resumed", command, "--", *command.split()]) == 2
    assert "the second command loaded nothing" in "".join(capfd.readouterr())
    assert kept.read_text() == "a week of training" and list(Path().iterdir()) == [kept] and not dist.is_initialized()

"""`gradtap check --` on scripts as people write them: other libraries, several models, and further reported faults."""

import dataclasses

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.nn.parallel import DistributedDataParallel

from gallery.common import Model, adamw, batches, loss_of, mine
from tests.cli.forked import checked, kinds
from tests.trainers import task
from tests.trainers.hugging_face import make_accelerator, make_trainer
from tests.trainers.lightning_engines import fabric_loop, set_up_fabric
from tests.trainers.script import ZERO3


def train(model, optimizer):
    for batch in batches():
        loss_of(model, mine(batch)).backward()
        optimizer.step()
        optimizer.zero_grad()


def optimizer_before_fsdp1():
    model = Model()
    optimizer = adamw(model.parameters())
    train(FullyShardedDataParallel(model, device_id=torch.device("cpu")), optimizer)


def optimizer_of_another_copy():
    model = FullyShardedDataParallel(Model(), use_orig_params=True, device_id=torch.device("cpu"))
    train(model, adamw(Model().parameters()))


def optimizer_after_a_forward_of_fsdp2():
    """The root stays gathered, and shows the optimizer its copies: https://github.com/pytorch/pytorch/issues/149205"""
    model = fully_shard(Model())
    model(next(batches())[0])
    train(model, adamw(model.parameters()))


def ddp_that_was_converted():
    """Converting detaches DDP's hooks: https://github.com/pytorch/pytorch/issues/104336"""
    model = DistributedDataParallel(Model()).double().float()
    train(model, adamw(model.parameters()))


def methods_of_the_module():
    model = DistributedDataParallel(Model())
    train(lambda tokens: model.module.head(model.module.blocks(model.module.embed(tokens))), adamw(model.parameters()))


def channels_last_in_buckets_of_the_optimizer():
    """The buckets give the weights other strides than DDP has planned for."""
    model = DistributedDataParallel(nn.Conv2d(3, 8, 3).to(memory_format=torch.channels_last))
    optimizer = ZeroRedundancyOptimizer(model.parameters(), torch.optim.SGD, parameters_as_bucket_view=True, lr=0.1)
    torch.manual_seed(dist.get_rank())
    for _ in range(6):
        model(torch.randn(4, 3, 8, 8)).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()


def gan():
    generator, critic = (DistributedDataParallel(nn.Linear(8, size)) for size in (8, 1))
    for_generator, for_critic = adamw(generator.parameters()), adamw(critic.parameters())
    torch.manual_seed(dist.get_rank())
    for _ in range(6):
        for_critic.zero_grad()
        critic(torch.cat([generator(torch.randn(4, 8)), torch.randn(4, 8)])).square().mean().backward()
        for_critic.step()
        for_generator.zero_grad()
        (critic(generator(torch.randn(4, 8))) - 1).square().mean().backward()
        for_generator.step()


def two_optimizers():
    model = fully_shard(Model())
    parameters = list(model.parameters())
    optimizers = [adamw(parameters[:3]), torch.optim.SGD(parameters[3:], 0.1, 0.9, nesterov=True, foreach=True)]
    for batch in batches():
        loss_of(model, mine(batch)).backward()
        for optimizer in optimizers:
            optimizer.step()
        model.zero_grad(set_to_none=False)


@pytest.mark.parametrize(
    ("script", "expected"),
    [
        (optimizer_before_fsdp1, ["zero"]),
        (optimizer_of_another_copy, ["zero"]),
        (optimizer_after_a_forward_of_fsdp2, ["zero"]),
        (ddp_that_was_converted, ["replicas"]),
        (methods_of_the_module, ["replicas"]),
        (channels_last_in_buckets_of_the_optimizer, ["batches"]),
        (gan, []),
        (two_optimizers, []),
    ],
)
def test_a_script(script, expected):
    result = checked(script)
    assert kinds(result) == expected, result


def test_a_rank_that_runs_out_of_input_under_join_holds_nothing_up():
    def script():
        model = DistributedDataParallel(Model())
        optimizer = torch.optim.SGD(model.parameters(), 0.1)  # Join does not hand an optimizer's state on.
        for epoch in range(2):
            with model.join():
                for batch in list(batches())[: 8 if dist.get_rank() or epoch else 2]:
                    loss_of(model, mine(batch)).backward()
                    optimizer.step()
                    optimizer.zero_grad()

    result = checked(script)
    assert kinds(result) == [] and result.trial.notes == [] and result.trial.steps == 3, result
    assert "the ranks hold one model" in result.trial.passed and "everything at step 2" in result.trial.left_out


@pytest.mark.parametrize("library", ["transformers", "accelerate", "fabric"])
@pytest.mark.parametrize(
    "kind", ["ddp", pytest.param("fsdp2", marks=pytest.mark.long), pytest.param("zero3", marks=pytest.mark.long)]
)
def test_a_sound_job_under_another_library(library, kind, tmp_path):
    engine = dataclasses.replace(ZERO3, ranks=2, **({} if kind == "zero3" else {"kind": kind, "precision": "fp32"}))

    def script():
        if library == "transformers":
            make_trainer(engine, tmp_path).train()
        elif library == "fabric":
            fabric_loop(engine, *set_up_fabric(engine))
        else:
            accelerator, model = make_accelerator(engine), task.Model()
            model, optimizer, loader = accelerator.prepare(model, task.optimizer_for(model), task.loader())
            for batch in loader:
                with accelerator.accumulate(model):
                    accelerator.backward(model(**batch)["loss"])
                    optimizer.step()
                    optimizer.zero_grad()

    result = checked(script)
    assert kinds(result) == [] and result.trial.steps == 3 and result.trial.left_out == {}, result

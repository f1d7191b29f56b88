"""What is passed to `attach`: worked out where that is safe, and otherwise refused with the mend."""

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel

import gradtap
from tests.harness.ranks import on_ranks
from tests.harness.run import Run, assert_all_close
from tests.setups import fsdp2, pytorch

DDP = next(setup for setup in pytorch.SETUPS if setup.name == "ddp")


def adam(model):
    return torch.optim.Adam(model.parameters())


@on_ranks(0)
def test_wrong_arguments():
    model = nn.Linear(2, 2)
    for arguments, options, message in [
        ((model,), {"keep": True}, r"attach\(model, optimizer\)"),
        ((model, adam(nn.Linear(2, 2))), {}, "none of the model's parameters"),
        ((model, [adam(model), 3]), {}, "an optimizer of type int"),
        ((model, []), {}, "list of optimizers is empty"),
        ((object(), adam(model)), {}, "no adapter for builtins.object"),
        ((model, adam(model)), {"keep": ["wieght"]}, "Did you mean 'weight'"),
        ((model, adam(model)), {"timeout": 0}, "positive"),
        ((model, adam(model)), {"scaler": 128}, "GradScaler"),
        ((model, adam(model)), {"group": [0]}, "process group"),
    ]:
        with pytest.raises(gradtap.GradtapError, match=message):
            gradtap.attach(*arguments, **options)
    assert not model.weight._backward_hooks


@on_ranks(3)
def test_the_model_inside_ddp_is_enough():
    run = Run(DDP, attach=False)
    run.grads = gradtap.attach(run.job.model.module, run.job.optimizer)
    run.backward(0)
    run.check_gradients()
    with pytest.raises(gradtap.PhaseError, match="not reduced"):
        run.grads.local()


@on_ranks(4)
def test_one_ranks_share_never_passes_for_the_whole():
    rank = dist.get_rank()
    pair, single = ([dist.new_group(range(at, at + n)) for at in range(0, 4, n)][rank // n] for n in (2, 1))
    plain, in_pairs = nn.Linear(2, 1), DistributedDataParallel(nn.Linear(2, 1), process_group=pair)
    plain.bias.data += rank
    for model, group, expected in ((plain, single, rank), (in_pairs, pair, rank // 2 * 2 + 0.5)):
        with pytest.raises(gradtap.UnsupportedError, match=r"(different weights|account for) .* group="):
            gradtap.attach(model, adam(model))
        grads = gradtap.attach(model, adam(model), group=group)
        (model(torch.ones(2)) * rank).backward()
        assert grads["bias"] == expected
    stage = nn.Linear(2, 1 + rank)
    with pytest.raises(gradtap.RankMismatchError, match="different parameters"):
        gradtap.attach(stage, adam(stage))
    with pytest.raises(gradtap.UnsupportedError, match="names of the unsplit model"):
        gradtap.attach([plain], adam(plain))


@on_ranks(2)
def test_parameters_that_nothing_reduces():
    mesh = init_device_mesh("cpu", (2,))
    model = nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2))
    fully_shard(model, mesh=mesh, ignored_params={model[0].bias})
    with pytest.raises(gradtap.UnsupportedError, match=r"FSDP2 \(version 2.*'0\.bias'.*ignored_params"):
        gradtap.attach(model, adam(model))
    with pytest.raises(ValueError, match="Attach to the root"):
        gradtap.attach(model[1], adam(model))

    run = Run(DDP)
    run.job.model.module.blocks[0].up.weight.requires_grad_()
    with pytest.raises(gradtap.UnsupportedError, match="wrap the model in DDP again"):
        run.grads.norm()


@on_ranks(3)
def test_fsdp2_after_a_forward_without_backward():
    run = Run(fsdp2.SETUPS[0], attach=False, accumulation=1)
    run.job.loss(run.job.model, run.job.batch((0, 0, 0)))  # the root now shows its unsharded parameters
    run.attach().weights.scale_(0.5)
    for parameter in run.parameters.values():
        parameter.data *= 0.5
    run.follow_weights()
    run.step(after=run.check_gradients)


@on_ranks(3)
def test_an_fsdp2_step_that_would_miss_unsynced_gradients():
    run = Run(fsdp2.SETUPS[0])
    run.grads.before_step(lambda grads: grads.norm())
    run.backward(0)
    with pytest.raises(gradtap.PhaseError, match=r"set_requires_gradient_sync\(True\)"):
        run.job.step()


@on_ranks(3)
def test_a_second_backward_through_one_ddp_forward():
    """DDP reduces only the first, so the second is each rank's own until an edit makes the ranks agree."""
    model = DistributedDataParallel(nn.Linear(2, 1))
    grads = gradtap.attach(model, adam(model))
    output = model(torch.ones(2)) * dist.get_rank()
    output.backward(retain_graph=True)
    first = grads.snapshot()
    grads.zero_()
    (3 * output).backward()
    assert_all_close(grads.gather(), {"weight": torch.full((1, 2), 3.0), "bias": torch.full((1,), 3.0)}, 1e-6)
    grads.add_(first)
    assert float(model.module.bias.grad) == pytest.approx(4)

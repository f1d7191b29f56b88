"""Composable `replicate`, and models whose parts have different wrappers."""

import contextlib
from functools import partial

import torch
import torch.distributed as dist
from torch.distributed._composable import replicate
from torch.distributed._composable.replicate_with_fsdp import replicate as replicate_with_fsdp
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard
from torch.nn.parallel import DistributedDataParallel

from tests.harness.job import Setup
from tests.harness.ranks import device
from tests.setups.pytorch_parallel import AnyMix


class Mixed(AnyMix):
    def __init__(self, recipe, wrap):
        super().__init__(recipe)
        mesh = init_device_mesh(device().type, (self.data_size,))
        self.model = wrap(self.make_model().to(device()), mesh, {"find_unused_parameters": recipe.unused})
        self.optimizer = self.make_optimizer(self.model)

    def syncing(self, last):
        stack = contextlib.ExitStack()
        for module in self.model.modules():
            if hasattr(module, "set_requires_gradient_sync"):
                module.set_requires_gradient_sync(last)
            elif isinstance(module, DistributedDataParallel | FullyShardedDataParallel) and not last:
                stack.enter_context(module.no_sync())
        return stack

    def squares(self, parameter):
        """Of a parameter under FSDP1, a rank has a flat range, and no gradient if that is empty."""
        if not hasattr(parameter, "_fsdp_flattened"):
            return super().squares(parameter)
        total = torch.zeros((), device=device()) + super().squares(parameter)
        dist.all_reduce(total)
        return total


def replicated(model, mesh, options):
    return replicate(model, **options)


def replicated_with_fsdp(model, mesh, options):
    for module in (*model.blocks, model):
        replicate_with_fsdp(module, mesh=mesh)
    return model


def fsdp2_in_replicate(model, mesh, options):
    fully_shard(model.blocks[0], mesh=mesh, reshard_after_forward=True)
    return replicate(model, **options)


def ddp_in_fsdp2(model, mesh, options):
    model.blocks[1] = DistributedDataParallel(model.blocks[1])
    return fully_shard(model, mesh=mesh, ignored_params=set(model.blocks[1].parameters()))


def fsdp1_in_ddp(model, mesh, options):
    model.blocks[0] = FullyShardedDataParallel(model.blocks[0], use_orig_params=True, device_id=device())
    names = [name for name, _ in model.blocks[0].named_parameters(prefix="blocks.0")]
    DistributedDataParallel._set_params_and_buffers_to_ignore_for_model(model, names)
    return DistributedDataParallel(model, **options)


def setup(name, wrap, engine, depth=-2, **facts):
    return Setup(name, partial(Mixed, wrap=wrap), engine, depth=depth, lacks=frozenset({"net"}), **facts)


SETUPS = [
    setup("replicate", replicated, "DDP"),
    setup("replicate-with-fsdp", replicated_with_fsdp, "FSDP2", ranks=2),
    setup("fsdp2-in-replicate", fsdp2_in_replicate, "FSDP2 and DDP", depth=0, ranks=2),
    setup("ddp-in-fsdp2", ddp_in_fsdp2, "FSDP2 and DDP", ranks=2),
    setup("fsdp1-in-ddp", fsdp1_in_ddp, "FSDP1 and DDP"),
]

"""FSDP2 on the meshes of large runs: named dimensions, context parallelism and experts."""

import contextlib
import math
from functools import partial

import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as collectives
from torch import nn
from torch.distributed._composable import replicate
from torch.distributed._composable.replicate_with_fsdp import replicate as replicate_with_fsdp
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import DataParallelMeshDims, FSDPModule, fully_shard
from torch.distributed.fsdp._fully_shard._fsdp_common import FSDPMeshInfo, ShardPlacementResult
from torch.distributed.tensor import DTensor, Replicate, Shard, distribute_tensor
from torch.distributed.tensor.experimental._context_parallel._cp_custom_ops import flex_cp_allgather

from tests.harness.job import Setup
from tests.harness.model import loss_of, make_batch, make_model
from tests.harness.ranks import device
from tests.setups.pytorch import STALE_WEIGHTS
from tests.setups.pytorch_parallel import AnyMix


def mesh_of(**sizes):
    return init_device_mesh(device().type, tuple(sizes.values()), mesh_dim_names=tuple(sizes))


class Sharded(AnyMix):
    """The ranks along "cp" each get a part of every sequence, and those along "tp" all of it."""

    def __init__(self, recipe, **sizes):
        super().__init__(recipe)
        self.mesh, self.data_rank, self.data_size = mesh_of(**sizes), 0, 1
        for name in [name for name in sizes if name not in ("cp", "tp")]:
            self.data_rank = self.data_rank * sizes[name] + self.mesh.get_local_rank(name)
            self.data_size *= sizes[name]
        self.parts, self.part = (sizes["cp"], self.mesh.get_local_rank("cp")) if "cp" in sizes else (1, 0)
        self.model = self.make_model().to(device())

    def divide_by_batches(self, by_hand=True):
        """FSDP would divide by the size of its mesh, which context parallelism widens and experts narrow."""
        for module in self.model.modules():
            if isinstance(module, FSDPModule):
                module.set_gradient_divide_factor(self.data_size)
                module.set_force_sum_reduction_for_comms(by_hand)  # Gloo has no PREMUL_SUM.

    def reference_model(self):
        return self.make_model()

    def batch(self, key):
        return make_batch(self.recipe, key, length=6)

    def loss(self, model, batch):
        if model is not self.model:
            return super().loss(model, batch)
        tokens, targets = (tensor.chunk(self.parts, 1)[self.part].to(device()) for tensor in batch)
        return loss_of(self.logits(tokens), targets) / self.parts

    def logits(self, tokens):
        return self.model(tokens)

    def syncing(self, last):
        self.model.set_requires_gradient_sync(last)
        return contextlib.nullcontext()


class NamedDims(Sharded):
    """Every parameter and activation is a DTensor on the whole mesh, and FSDP is told which dimensions are its own."""

    SPLITS = (("up.weight", 0), ("up.bias", 0), ("lora_b.weight", 0), ("down.weight", 1))

    def __init__(self, recipe, sizes, **dims):
        super().__init__(recipe, **sizes)
        self.by_token = [Replicate() if name == "tp" else Shard(0) for name in sizes]
        for name, parameter in list(self.model.named_parameters()):
            split = next((Shard(dim) for end, dim in self.SPLITS if name.endswith(end)), Replicate())
            spread = distribute_tensor(parameter, self.mesh, [split if dim == "tp" else Replicate() for dim in sizes])
            path, _, attribute = name.rpartition(".")
            setattr(self.model.get_submodule(path), attribute, nn.Parameter(spread, parameter.requires_grad))
        self.model.head.weight = self.model.embed.weight
        # DTensor's cache may have given the parameters an earlier job's equal mesh.
        self.mesh = self.model.embed.weight.device_mesh
        for block in self.model.blocks:
            for layer in (block.norm, block.lora_a, block.down):
                layer.register_forward_hook(lambda _, __, output: output.redistribute(placements=self.by_token))
        wrap = fully_shard if "shard" in dims else replicate_with_fsdp
        for module in (*self.model.blocks, self.model):
            wrap(module, mesh=self.mesh, dp_mesh_dims=DataParallelMeshDims(**dims))
        if self.parts > 1:
            self.divide_by_batches()
        self.optimizer = self.make_optimizer(self.model)

    def logits(self, tokens):
        return self.model(DTensor.from_local(tokens.flatten(), self.mesh, self.by_token)).to_local()


class Attention(nn.Module):
    """Torch's ring attention has no CPU kernel. This gathers keys and values, as its flex attention does."""

    group = None

    def __init__(self, width):
        super().__init__()
        self.qkv = nn.Linear(width, 3 * width, bias=False)

    def forward(self, x):
        queries, keys, values = self.qkv(x).chunk(3, -1)
        if self.group is not None:
            keys, values = flex_cp_allgather(keys, values, 1, self.group.group_name)
        return x + nn.functional.scaled_dot_product_attention(queries, keys, values)


class ContextParallel(Sharded):
    def __init__(self, recipe):
        super().__init__(recipe, data=dist.get_world_size() // 2, cp=2)
        self.model.blocks[-1].group = self.mesh.get_group("cp")
        both = self.mesh._flatten("both")
        for module in (*self.model.blocks, self.model):
            fully_shard(module, mesh=both)
        self.divide_by_batches()
        self.optimizer = self.make_optimizer(self.model)

    def make_model(self):
        model = make_model(self.recipe)
        model.blocks.append(Attention(self.recipe.sizes[1]))
        return model


class Experts(nn.Module):
    """Each rank runs its own experts on the tokens of all expert-parallel ranks, and sends the results back."""

    def __init__(self, width):
        super().__init__()
        self.up, self.down = (nn.Parameter(torch.randn(4, *shape) / 3) for shape in ((6, width), (width, 6)))

    def forward(self, x, shares):
        if not isinstance(self.up, DTensor):
            return self.mix(x, shares, self.up, self.down)
        group = self.up.device_mesh.get_group()
        x, shares = (collectives.all_gather_tensor_autograd(tensor, 0, group) for tensor in (x, shares))
        mixed = self.mix(x, shares.chunk(group.size(), -1)[group.rank()], self.up.to_local(), self.down.to_local())
        return collectives.reduce_scatter_tensor_autograd(mixed.contiguous(), "sum", 0, group)

    @staticmethod
    def mix(x, shares, up, down):
        return torch.einsum("bse,bseh,ewh->bsw", shares, torch.einsum("bsw,ehw->bseh", x, up).tanh(), down)


class Mixture(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.router, self.experts = nn.Linear(width, 4), Experts(width)

    def forward(self, x):
        return x + self.experts(x, self.router(x).softmax(-1))


class ExpertParallel(Sharded):
    """The experts have a mesh of their own, either by a call of `fully_shard` or by parameter; or no wrapper at all."""

    def __init__(self, recipe, by):
        super().__init__(recipe, data=dist.get_world_size())
        sparse = mesh_of(expert_data=self.data_size // 2, ep=2)
        *blocks, mixture = self.model.blocks
        experts = mixture.experts
        for name, parameter in list(experts.named_parameters()):
            setattr(experts, name, nn.Parameter(distribute_tensor(parameter, sparse["ep"], [Shard(0)])))
        if by == "nothing":
            for parameter in experts.parameters():
                parameter.register_hook(lambda gradient: gradient / self.data_size)
            replicate(self.model, ignored_modules=[experts], find_unused_parameters=recipe.unused)
        else:
            own = FSDPMeshInfo(sparse["expert_data"], shard_mesh_dim=0)
            places = {
                experts.up: ShardPlacementResult(Shard(1), own),
                experts.down: ShardPlacementResult(Shard(0), own),
            }
            if by == "call":
                fully_shard(experts, mesh=own.mesh)
            fully_shard(mixture, mesh=self.mesh, shard_placement_fn=places.get)
            for module in (*blocks, self.model):
                fully_shard(module, mesh=self.mesh)
        self.divide_by_batches(by_hand=self.data_size > 2)  # With a single shard, FSDP would then divide twice.
        self.optimizer = self.make_optimizer(self.model)

    def make_model(self):
        model = make_model(self.recipe)
        model.blocks.append(Mixture(self.recipe.sizes[1]))
        return model


def setup(name, job, engine="FSDP2", ranks=4, depth=-2, lacks=()):
    faults = STALE_WEIGHTS if engine == "FSDP2" else {}
    # A dimension that tensor parallelism splits must be even.
    facts = {"lacks": frozenset({"net", *lacks}), "faults": faults, "recipe": {"sizes": (11, 7, 14)}}
    return Setup(name, job, engine, ranks=ranks, depth=depth, **facts)


def named_dims(name, sizes, depth=-2, **dims):
    return setup(
        name, partial(NamedDims, sizes=sizes, **dims), ranks=math.prod(sizes.values()), depth=depth, lacks={"late"}
    )


SETUPS = [
    named_dims("dims", {"tp": 1, "data": 2}, depth=-1, shard="data"),
    named_dims("dims-tp", {"data": 2, "tp": 2}, shard="data"),
    named_dims("dims-context", {"data": 2, "cp": 2}, shard=("data", "cp")),
    named_dims("dims-replicate", {"data": 2}, replicate="data"),
    setup("context", ContextParallel, ranks=2, depth=0),
    setup("context-data", ContextParallel),
    setup("experts", partial(ExpertParallel, by="parameter"), ranks=2, depth=0),
    setup("experts-sharded", partial(ExpertParallel, by="parameter")),
    setup("experts-own-call", partial(ExpertParallel, by="call"), ranks=2),
    setup("experts-beside-ddp", partial(ExpertParallel, by="nothing"), "DDP", ranks=2),
]

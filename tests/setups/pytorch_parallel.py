"""PyTorch's tensor, sequence and pipeline parallelism, alone and on a mesh with FSDP2."""

import contextlib
from functools import partial

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed import pipelining
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Replicate, Shard
from torch.distributed.tensor import parallel as tp

import gradtap
from tests.harness.job import Setup
from tests.harness.model import Block, loss_of, make_batch, make_optimizer
from tests.harness.ranks import device
from tests.setups.pytorch import STALE_WEIGHTS, TorchJob


class AnyMix(TorchJob):
    """Plain tensors beside DTensors on any meshes, which torch's clipping and its optimizers' default do not take."""

    def make_optimizer(self, model):
        return make_optimizer(model, self.recipe, foreach=False)

    def clip(self):
        parameters = [parameter for group in self.optimizer.param_groups for parameter in group["params"]]
        factor = self.recipe.clip / (self.over_stages(sum(map(self.squares, parameters))).sqrt() + 1e-6)
        for parameter in parameters:
            if parameter.grad is not None:
                parameter.grad.mul_(min(float(factor), 1.0))

    def squares(self, parameter):
        if (gradient := parameter.grad) is None:
            return 0
        return (gradient.full_tensor() if isinstance(gradient, DTensor) else gradient).square().sum()

    def over_stages(self, total):
        return total


class OnMesh(AnyMix):
    def __init__(self, recipe, data_size):
        super().__init__(recipe)
        shape = (data_size, dist.get_world_size() // data_size)
        self.mesh = init_device_mesh(device().type, shape, mesh_dim_names=("data", "model"))
        self.data_rank, self.data_size = self.mesh.get_local_rank("data"), data_size


class TensorParallel(OnMesh):
    """Only some layers are split, so the rest are plain tensors, or under FSDP2 on the data mesh alone."""

    def __init__(self, recipe, data_size=1, sequence=False):
        super().__init__(recipe, data_size)
        self.model, mesh = self.make_model().to(device()), self.mesh["model"]
        for block in self.model.blocks:
            plan = {"up": tp.ColwiseParallel(), "lora_b": tp.ColwiseParallel(), "down": tp.RowwiseParallel()}
            tp.parallelize_module(block, mesh, plan)
            for style in self.around_norm() if sequence else ():
                tp.parallelize_module(block.norm, mesh, style)
        for module in (*self.model.blocks, self.model) if data_size > 1 else ():
            fully_shard(module, mesh=self.mesh["data"])
        self.optimizer = self.make_optimizer(self.model)

    @staticmethod
    def around_norm():
        yield tp.PrepareModuleInput(input_layouts=Replicate(), desired_input_layouts=Shard(1))
        yield tp.SequenceParallel()
        yield tp.PrepareModuleOutput(output_layouts=Shard(1), desired_output_layouts=Replicate())

    def batch(self, key):
        return make_batch(self.recipe, key, length=6)

    def syncing(self, last):
        if self.data_size > 1:
            self.model.set_requires_gradient_sync(last)
        return contextlib.nullcontext()


class Stages(nn.Module):
    """Four stages. A chunk is this model with the other stages' layers deleted, so it keeps their names."""

    def __init__(self, recipe, keep=range(4)):
        super().__init__()
        torch.manual_seed(recipe.seed)
        vocabulary, width, hidden = recipe.sizes
        layers = [nn.Embedding(vocabulary, width), *(Block(width, hidden, recipe.late) for _ in range(2))]
        layers.append(nn.Linear(width, vocabulary))
        self.embed = layers[0] if 0 in keep else None
        self.blocks = nn.ModuleDict({str(at): layers[at + 1] for at in range(2) if at + 1 in keep})
        self.head = layers[3] if 3 in keep else None
        for name, parameter in self.named_parameters():
            parameter.requires_grad_(name not in recipe.frozen)

    def forward(self, x):
        for layer in filter(None, (self.embed, *self.blocks.values(), self.head)):
            x = layer(x)
        return x


class Pipeline(OnMesh):
    divides_afterwards = True

    def __init__(self, recipe, schedule, data_size=1, by_chunks=False):
        super().__init__(recipe, data_size)
        self.by_chunks, self.group = by_chunks, self.mesh.get_group("model")
        rank, size = self.group.rank(), self.group.size()
        single = issubclass(schedule, pipelining.schedules.PipelineScheduleSingle)
        count = size if single else 2 * size
        mine = [rank] if single else [rank, count - 1 - rank if "ZBV" in schedule.__name__ else rank + size]
        layers = 4 // count
        self.chunks = [Stages(recipe, range(at * layers, (at + 1) * layers)).to(device()) for at in mine]
        for chunk in self.chunks if data_size > 1 else ():
            fully_shard(chunk, mesh=self.mesh["data"])
        stages = [
            pipelining.PipelineStage(chunk, at, count, device(), group=self.group, **self.shapes(at, count))
            for chunk, at in zip(self.chunks, mine, strict=True)
        ]
        self.first, self.last = 0 in mine, count - 1 in mine
        self.model = schedule(stages[0] if single else stages, recipe.accumulation, loss_fn=loss_of)
        self.optimizer = self.make_optimizer(self)

    def shapes(self, index, count):
        """Given shapes spare the schedule a trial forward and backward."""
        vocabulary, width, _ = self.recipe.sizes
        hidden = partial(torch.zeros, device=device(), requires_grad=True)
        tokens = torch.zeros(2, 5, dtype=torch.long, device=device())
        return {
            "input_args": hidden(2, 5, width) if index else tokens,
            "output_args": hidden(2, 5, vocabulary if index == count - 1 else width),
        }

    def attach(self, **options):
        return gradtap.attach(self.chunks if self.by_chunks else self.model, self.optimizer, **options)

    def named_parameters(self):
        return [pair for chunk in self.chunks for pair in chunk.named_parameters()]

    def reference_model(self):
        return Stages(self.recipe)

    def _state(self):
        """Each stage has keys of its own, since their optimizers' groups differ."""
        model, optimizer = get_state_dict(nn.ModuleList(self.chunks), self.optimizer)
        return {f"stage{self.group.rank()}": {"model_state_dict": model, "optim_state_dict": optimizer}}

    def load(self, folder):
        dcp.load(state := self._state(), checkpoint_id=folder)
        set_state_dict(nn.ModuleList(self.chunks), self.optimizer, **state[f"stage{self.group.rank()}"])

    def window(self, batches):
        tokens, targets = (torch.cat(parts).to(device()) for parts in zip(*batches, strict=True))
        losses = []
        self.model.step(*[tokens] * self.first, **({"target": targets, "losses": losses} if self.last else {}))
        return sum(losses) if losses else None

    def over_stages(self, total):
        dist.all_reduce(total, group=self.group)
        return total


def tensor_parallel(name, engine, ranks, lacks=(), **options):
    # The vocabulary and the width stay odd; a split dimension must be even.
    facts = {"lacks": frozenset({"late", "net", *lacks}), "recipe": {"sizes": (11, 7, 14)}}
    faults = STALE_WEIGHTS if "data_size" in options else {}
    return Setup(name, partial(TensorParallel, **options), engine, ranks=ranks, faults=faults, **facts)


def pipeline(name, schedule, ranks, depth=0, lacks=(), **options):
    engine = "PyTorch pipelining" + " with FSDP2" * ("data_size" in options)
    lacks = frozenset({"checkpointing", "net", *lacks})
    job = partial(Pipeline, schedule=schedule, **options)
    return Setup(name, job, engine, ranks=ranks, depth=depth, pipeline=True, lacks=lacks, recipe={"accumulation": 4})


SETUPS = [
    tensor_parallel("tp", "PyTorch tensor parallelism", 2),
    tensor_parallel("tp-sequence", "PyTorch tensor parallelism", 2, {"local", "reduced"}, sequence=True),
    tensor_parallel("tp-sequence-fsdp2", "FSDP2", 4, data_size=2, sequence=True),
    pipeline("pp-1f1b", pipelining.Schedule1F1B, 4, by_chunks=True, lacks={"late"}),
    pipeline("pp-1f1b-fsdp2", pipelining.Schedule1F1B, 4, depth=1, data_size=2),
    pipeline("pp-zero-bubble", pipelining.ScheduleInterleavedZeroBubble, 2, depth=1, lacks={"late"}),
    pipeline("pp-zero-bubble-v", pipelining.ScheduleZBVZeroBubble, 2, lacks={"late"}),
    pipeline("pp-zero-bubble-fsdp2", pipelining.ScheduleInterleavedZeroBubble, 4, data_size=2, lacks={"late"}),
]

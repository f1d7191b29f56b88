"""FSDP1, with original and with flat parameters."""

import contextlib
from functools import partial

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import CPUOffload, FullyShardedDataParallel, MixedPrecision, ShardingStrategy
from torch.distributed.fsdp.sharded_grad_scaler import ShardedGradScaler
from torch.distributed.fsdp.wrap import CustomPolicy

from tests.cpu.fsdp1 import allow_offload
from tests.harness.job import LOSS_SCALE, Setup
from tests.harness.model import make_model, make_optimizer
from tests.harness.ranks import GPU, device
from tests.setups.pytorch import DTYPES, STALE_WEIGHTS, TorchJob


class Fsdp1(TorchJob):
    def __init__(
        self,
        recipe,
        strategy="FULL_SHARD",
        flat=False,
        precision="fp32",
        sync="last",
        offload=False,
        mixed=(),
        **options,
    ):
        """`sync` is "always", "last", or "ends": the first micro-batch and the last. `options` go to the wrapper."""
        super().__init__(recipe)
        self.flat, self.sync, self._first = flat, sync, True
        if offload and not GPU:
            allow_offload()
        if "HYBRID" in strategy:
            shape = (2, dist.get_world_size() // 2)
            options["device_mesh"] = init_device_mesh(device().type, shape, mesh_dim_names=("replicate", "shard"))
        model = self.make_model()
        units = set(self.units(model))
        self.model = FullyShardedDataParallel(
            model,
            auto_wrap_policy=CustomPolicy(lambda module: module in units),
            sharding_strategy=ShardingStrategy[strategy],
            use_orig_params=not flat,
            mixed_precision=MixedPrecision(param_dtype=DTYPES[precision], **dict(mixed)),
            cpu_offload=CPUOffload(offload),
            device_id=device(),
            **options,
        )
        self.optimizer = self.make_optimizer(self.model)
        if offload and not flat and not GPU:
            # Computing on the host, FSDP takes the last step's offloaded gradient for an earlier micro-batch's.
            self.optimizer.zero_grad = partial(self.optimizer.zero_grad, set_to_none=False)
        if precision == "fp16":
            self.scaler = ShardedGradScaler(device().type, init_scale=LOSS_SCALE)
            if offload:  # keeps the scale on the host: unscale_ would not wait for its copy from a GPU
                self.scaler.scale(torch.zeros(()))

    def make_model(self):
        return make_model(self.recipe)

    def make_optimizer(self, model):
        return make_optimizer(model, self.recipe)

    def units(self, model):
        """What gets its own wrapper: the blocks, and frozen layers, which a flat parameter cannot mix with others."""
        for module in model.modules():
            if isinstance(module, nn.ModuleList):
                yield from module
            elif self.flat and {p.requires_grad for p in module.parameters(recurse=False)} == {False}:
                yield module

    def syncing(self, last):
        first, self._first = self._first, last
        synced = last or self.sync == "always" or (first and self.sync == "ends")
        return contextlib.nullcontext() if synced else self.model.no_sync()

    def own_gradients(self):
        if self.flat or self.model.cpu_offload.offload_params:  # FSDP has no getter for these.
            return {}
        with FullyShardedDataParallel.summon_full_params(self.model, writeback=False, with_grads=True):
            return super().own_gradients()

    def clip(self):
        self.model.clip_grad_norm_(self.recipe.clip)

    def save(self, folder):
        """Each rank's own optimizer state: on a CPU, `optim_state_dict` gives one of Adam's moments for both."""
        torch.save((self.model.state_dict(), self.optimizer.state_dict()), folder / str(self.data_rank))

    def load(self, folder):
        model, optimizer = torch.load(folder / str(self.data_rank))
        self.model.load_state_dict(model)
        self.optimizer.load_state_dict(optimizer)


# A flat parameter is frozen as a whole, and is in one group of the optimizer.
FLAT = {"groups": 1, "frozen": ("blocks.0.up.weight", "blocks.0.up.bias")}


def setup(name, strategy="FULL_SHARD", precision="fp32", *, depth=0, **options):
    job = partial(Fsdp1, strategy=strategy, precision=precision, **options)
    ranks = 4 if "HYBRID" in strategy else 3
    facts = {"faults": {} if strategy == "NO_SHARD" else STALE_WEIGHTS, "recipe": FLAT if options.get("flat") else {}}
    return Setup(name, job, "FSDP1", precision, ranks, depth, **facts)


SETUPS = [
    setup("fsdp1", depth=2),
    setup("fsdp1-flat", flat=True, sync="ends", depth=1),
    setup("fsdp1-grad-op-fp16", "SHARD_GRAD_OP", "fp16", sync="ends", mixed={"reduce_dtype": torch.float32}),
    setup("fsdp1-no-shard", "NO_SHARD", sync="ends"),
    setup("fsdp1-no-shard-flat-bf16", "NO_SHARD", "bf16", flat=True),
    setup("fsdp1-offload", offload=True),
    setup("fsdp1-hybrid", "HYBRID_SHARD", sync="always"),
    setup("fsdp1-hybrid-grad-op-flat-offload-fp16", "_HYBRID_SHARD_ZERO2", "fp16", flat=True, offload=True),
]

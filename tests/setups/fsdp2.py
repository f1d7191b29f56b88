"""FSDP2 and HSDP."""

import contextlib
from functools import partial

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import CPUOffloadPolicy, MixedPrecisionPolicy, OffloadPolicy, fully_shard

from tests.harness.job import LOSS_SCALE, Setup
from tests.harness.ranks import GPU, device
from tests.setups.pytorch import DTYPES, STALE_WEIGHTS, TorchJob


class Fsdp2(TorchJob):
    def __init__(self, recipe, precision="fp32", sync="last", offload=False, replicas=1, reshard=True, reduce=None):
        """`sync` is "always", "last", or "scatter": HSDP's all-reduce alone waits for the last micro-batch."""
        super().__init__(recipe)
        self.sync, size = sync, dist.get_world_size()
        shape = {"shard": size} if replicas == 1 else {"replicate": replicas, "shard": size // replicas}
        options = {
            "mesh": init_device_mesh(device().type, tuple(shape.values()), mesh_dim_names=tuple(shape)),
            "mp_policy": MixedPrecisionPolicy(param_dtype=DTYPES[precision], reduce_dtype=reduce),
            "offload_policy": CPUOffloadPolicy(pin_memory=GPU) if offload else OffloadPolicy(),
            "reshard_after_forward": reshard,
        }
        self.model = self.make_model()
        for module in (*getattr(self.model, "blocks", ()), self.model):
            fully_shard(module, **options)
        self.optimizer = self.make_optimizer(self.model)
        if precision == "fp16":
            self.scaler = torch.amp.GradScaler(device().type, init_scale=LOSS_SCALE)

    def syncing(self, last):
        if self.sync == "last":
            self.model.set_requires_gradient_sync(last)
        elif self.sync == "scatter":
            self.model.set_requires_all_reduce(last)
        return contextlib.nullcontext()


class Finalized(Fsdp2):
    """The script says when to reduce, after backward has returned."""

    def __init__(self, recipe):
        super().__init__(recipe)
        self.model.set_manual_backward_finalization(True)

    @contextlib.contextmanager
    def syncing(self, last):
        self.model.set_requires_gradient_sync(False)
        yield
        if last:
            self.model.set_requires_gradient_sync(True)
            self.model.finalize_backward()


SETUPS = [
    Setup("fsdp2", Fsdp2, "FSDP2", depth=2),
    Setup("fsdp2-sync", partial(Fsdp2, sync="always", reshard=False), "FSDP2", faults=STALE_WEIGHTS),
    Setup("fsdp2-offload", partial(Fsdp2, offload=True), "FSDP2", depth=0),
    Setup("fsdp2-bf16", partial(Fsdp2, precision="bf16"), "FSDP2", "bf16", depth=0),
    Setup("fsdp2-bf16-reduce-fp32", partial(Fsdp2, precision="bf16", reduce=torch.float32), "FSDP2", "bf16"),
    Setup("fsdp2-fp16", partial(Fsdp2, precision="fp16", sync="always"), "FSDP2", "fp16"),
    Setup("hsdp", partial(Fsdp2, replicas=2), "FSDP2", ranks=4),
    Setup(
        "hsdp-scatter",
        partial(Fsdp2, replicas=2, sync="scatter"),
        "FSDP2",
        ranks=4,
        depth=0,
        lacks=frozenset({"late"}),
        recipe={"unused": False},
    ),
]
if torch.__version__ >= "2.16":
    SETUPS.append(Setup("fsdp2-finalized", Finalized, "FSDP2"))

"""One process and DDP, and the loop that all of PyTorch's engines share."""

import contextlib
from functools import partial

import torch
import torch._dynamo  # optimizers import it on first use, which would cost every forked rank a second
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.nn.parallel import DistributedDataParallel

from tests.harness.job import LOSS_SCALE, Job, Setup
from tests.harness.model import make_model, make_optimizer
from tests.harness.ranks import device

DTYPES = {"fp32": None, "bf16": torch.bfloat16, "fp16": torch.float16}


class TorchJob(Job):
    scaler = None
    autocast = None
    unscale_early = False
    """Whether `unscale_` comes right after the last backward, so that the tests see the state after it."""

    def attach(self, **options):
        return super().attach(scaler=self.scaler, **options)

    def make_model(self):
        return make_model(self.recipe)

    def make_optimizer(self, model):
        return make_optimizer(model, self.recipe)

    def syncing(self, last):
        return contextlib.nullcontext()

    def backward(self, batch, last):
        with self.syncing(last):
            with torch.autocast(device().type, self.autocast, enabled=self.autocast is not None):
                loss = self.loss(self.model, batch)
            share = loss / self.recipe.accumulation
            (self.scaler.scale(share) if self.scaler else share).backward()
        if last and self.unscale_early:
            self.scaler.unscale_(self.optimizer)
        return loss

    def own_gradients(self):
        scale = self.scaler.get_scale() if self.scaler and not self.unscale_early else 1
        found = {name: p.grad for name, p in self.named_parameters() if p.grad is not None}
        return {name: getattr(grad, "full_tensor", grad.clone)().float() / scale for name, grad in found.items()}

    def clip(self):
        torch.nn.utils.clip_grad_norm_(self.model.parameters(), self.recipe.clip)

    def step(self):
        if self.recipe.clip:
            if self.scaler and not self.unscale_early:
                self.scaler.unscale_(self.optimizer)
            self.clip()
        if self.scaler:
            self.scaler.step(self.optimizer)
            self.scaler.update()
        else:
            self.optimizer.step()
        self.optimizer.zero_grad()

    def save(self, folder):
        dcp.save(self._state(), checkpoint_id=folder)

    def load(self, folder):
        state = self._state()
        dcp.load(state, checkpoint_id=folder)
        set_state_dict(self.model, self.optimizer, model_state_dict=state["model"], optim_state_dict=state["optimizer"])

    def _state(self):
        return dict(zip(("model", "optimizer"), get_state_dict(self.model, self.optimizer), strict=True))


class Plain(TorchJob):
    def __init__(self, recipe, precision="fp32", unscale_early=False, fused=None):
        super().__init__(recipe)
        self.fused = fused
        self.model = self.wrap(self.make_model().to(device()))
        self.optimizer = self.make_optimizer(self.model)
        self.autocast, self.unscale_early = DTYPES[precision], unscale_early
        if precision == "fp16":
            self.scaler = torch.amp.GradScaler(device().type, init_scale=LOSS_SCALE, growth_interval=3)

    def wrap(self, model):
        return model

    def make_optimizer(self, model):
        return make_optimizer(model, self.recipe, fused=self.fused)


class Ddp(Plain):
    def __init__(self, recipe, no_sync=True, views=False, zero=False, **options):
        self.no_sync, self.views, self.zero = no_sync, views, zero
        super().__init__(recipe, **options)

    def wrap(self, model):
        return DistributedDataParallel(
            model, find_unused_parameters=self.recipe.unused, gradient_as_bucket_view=self.views
        )

    def make_optimizer(self, model):
        if self.zero:
            return make_optimizer(model, self.recipe, ZeroRedundancyOptimizer, optimizer_class=torch.optim.AdamW)
        return super().make_optimizer(model)

    def save(self, folder):
        if self.zero:
            self.optimizer.consolidate_state_dict()
        if self.data_rank == 0:
            torch.save((self.model.state_dict(), self.optimizer.state_dict()), folder / "state")
        dist.barrier()

    def load(self, folder):
        model, optimizer = torch.load(folder / "state", device())
        self.model.load_state_dict(model)
        self.optimizer.load_state_dict(optimizer)

    def syncing(self, last):
        return self.model.no_sync() if self.no_sync and not last else contextlib.nullcontext()


UNSCALED = frozenset({"second"})  # a scaler takes no backward after unscale_

STALE_WEIGHTS = {"evaluation": "FSDP: weights that a forward left gathered are used again after the step"}

SETUPS = [
    Setup("plain", Plain, "PyTorch", ranks=0, depth=2),
    Setup("plain-distributed", Plain, "PyTorch", ranks=1, depth=0),
    Setup("plain-scaler-fused", partial(Plain, precision="fp16", fused=True), "PyTorch", "fp16", ranks=0),
    Setup("ddp", Ddp, "DDP", depth=2),
    Setup("ddp-views-sync", partial(Ddp, no_sync=False, views=True), "DDP"),
    Setup("ddp-views", partial(Ddp, views=True), "DDP", depth=0),
    Setup("ddp-zero-redundancy", partial(Ddp, zero=True), "DDP"),
    Setup("ddp-scaler", partial(Ddp, precision="fp16"), "DDP", "fp16"),
    Setup("ddp-unscaled", partial(Ddp, precision="fp16", unscale_early=True), "DDP", "fp16", lacks=UNSCALED),
]

"""DDP, FSDP1 and FSDP2."""

from __future__ import annotations

import collections
import contextlib
from abc import abstractmethod
from collections.abc import Sequence
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import nn
from torch.distributed import fsdp
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp.sharded_grad_scaler import ShardedGradScaler
from torch.distributed.fsdp.wrap import CustomPolicy
from torch.nn.parallel import DistributedDataParallel

from gradtap.internals import Compiler, EarlyFsdp2
from gradtap.sample.drivers.base import Driver, trainable

Compiler.module()  # Optimizers import it on first use, which takes seconds and would look like a hang.


class _Torch(Driver):
    scaler_class: Any = torch.amp.GradScaler
    drops_gradients = True

    @abstractmethod
    def wrap(self, model: nn.Module) -> nn.Module: ...

    def start(self, model: nn.Module, adam: dict[str, Any]) -> None:
        self.model = self.wrap(model)
        self.optimizer = torch.optim.AdamW(trainable(self.model), **adam)
        self.scaler = self.scaler_class(self.device.type, enabled=self.plan.precision == "fp16")

    def step(self, batches: Sequence[Any], gain: float) -> None:
        for number, batch in enumerate(batches, start=1):
            with contextlib.nullcontext() if number == len(batches) else self.accumulating():
                self.scaler.scale(self.loss(batch) * (gain / len(batches))).backward()
        if self.clip:
            self.scaler.unscale_(self.optimizer)
            self.clip_norm()
        self.scaler.step(self.optimizer)
        self.scaler.update()
        self.optimizer.zero_grad(set_to_none=self.drops_gradients)

    def units(self, model: nn.Module) -> list[nn.Module]:
        """The modules that FSDP shards one by one, besides the root."""
        return layers(model) if self.plan.fsdp.get("wrap_layers", True) else []

    def accumulating(self) -> AbstractContextManager[Any]:
        return contextlib.nullcontext()

    def loss(self, batch: Any) -> torch.Tensor:
        return self.workload.loss(self.model, batch, self.device)

    def clip_norm(self) -> None:
        nn.utils.clip_grad_norm_(self.model.parameters(), self.clip)


class Ddp(_Torch):
    def wrap(self, model: nn.Module) -> nn.Module:
        return DistributedDataParallel(model.to(self.device), find_unused_parameters=bool(self.plan.model))

    def accumulating(self) -> AbstractContextManager[Any]:
        return self.model.no_sync()  # type: ignore[no-any-return]

    def loss(self, batch: Any) -> torch.Tensor:
        with torch.autocast(self.device.type, self.dtype, enabled=self.dtype is not None):
            return super().loss(batch)


class Fsdp1(_Torch):
    scaler_class = ShardedGradScaler

    def wrap(self, model: nn.Module) -> nn.Module:
        if self.plan.offload and not self.on_gpu:
            torch.Tensor.pin_memory = lambda tensor, *_, **__: tensor  # type: ignore[method-assign]
            torch.cpu.Stream.synchronize = lambda stream: None  # type: ignore[attr-defined]
            # With the host as its device, FSDP1 takes the last step's offloaded gradient for an earlier micro-batch's.
            self.drops_gradients = False
        units, settings = set(self.units(model)), self.plan.fsdp
        prefetch = settings.get("backward_prefetch", "BACKWARD_PRE")
        return fsdp.FullyShardedDataParallel(
            model,
            sharding_strategy=fsdp.ShardingStrategy[settings.get("sharding_strategy", "FULL_SHARD")],
            backward_prefetch=None if prefetch == "NO_PREFETCH" else fsdp.BackwardPrefetch[prefetch],
            forward_prefetch=settings.get("forward_prefetch", False),
            auto_wrap_policy=CustomPolicy(units.__contains__),
            mixed_precision=fsdp.MixedPrecision(self.dtype, self.dtype, self.dtype),
            cpu_offload=fsdp.CPUOffload(self.plan.offload),
            device_id=self.device,
            use_orig_params=True,
        )

    def accumulating(self) -> AbstractContextManager[Any]:
        """With offload, FSDP1 documents that it accumulates only inside `no_sync`."""
        return self.model.no_sync() if self.plan.offload else contextlib.nullcontext()

    def clip_norm(self) -> None:
        self.model.clip_grad_norm_(self.clip)


class Fsdp2(_Torch):
    def wrap(self, model: nn.Module) -> nn.Module:
        api: Any = fsdp
        if not hasattr(fsdp, "fully_shard"):  # torch 2.5
            api = EarlyFsdp2.module()
        ranks, replicas = self.plan.ranks, self.plan.fsdp.get("replicas", 1)
        sizes = {"replicate": replicas, "shard": ranks // replicas} if replicas > 1 else {"shard": ranks}
        options = {
            "mesh": init_device_mesh(self.device.type, tuple(sizes.values()), mesh_dim_names=tuple(sizes)),
            "mp_policy": api.MixedPrecisionPolicy(param_dtype=self.dtype),
            "offload_policy": api.CPUOffloadPolicy(self.on_gpu) if self.plan.offload else api.OffloadPolicy(),
        }
        for module in self.units(model):
            api.fully_shard(module, reshard_after_forward=self.plan.fsdp.get("reshard_after_forward", True), **options)
        api.fully_shard(model, **options)
        return model


def layers(model: nn.Module) -> list[nn.Module]:
    """The members of the outermost lists of modules, but for those that share a weight with the rest of the model."""

    def members(module: nn.Module) -> list[nn.Module]:
        if isinstance(module, nn.ModuleList | nn.Sequential):
            lists = nn.ModuleList | nn.ModuleDict
            return [each for child in module for each in (members(child) if isinstance(child, lists) else [child])]
        return [each for child in module.children() for each in members(child)]

    def uses(module: nn.Module) -> collections.Counter[int]:
        return collections.Counter(id(parameter) for _, parameter in module.named_parameters(remove_duplicate=False))

    everywhere = uses(model)
    return [
        layer
        for layer in members(model)
        if (own := uses(layer)) and all(everywhere[key] == count for key, count in own.items())
    ]

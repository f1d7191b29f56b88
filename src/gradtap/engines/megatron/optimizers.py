"""What a chain of Megatron's optimizers holds for each of the model's parameters."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import torch

from gradtap.engines.base import Clipping
from gradtap.engines.megatron.model import computing
from gradtap.kernels.scales import scale_in
from gradtap.layout.catalog import group_label
from gradtap.layout.names import derives_from


class Optimizers:
    """The tables go by the model's parameter, and leave out those that this rank does not step."""

    def __init__(self, optimizer: Any) -> None:
        self._outermost = optimizer
        self.inner = inner_optimizers(optimizer)
        self.masters: dict[torch.Tensor, torch.Tensor | None] = {}
        self.groups: dict[torch.Tensor, str] = {}
        self.scalers: dict[torch.Tensor, Any] = {}
        """Under fp16, each optimizer of the chain has a loss scaler of its own."""
        self.owners: dict[torch.Tensor, int] = {
            parameter: rank
            for link in layer_wise_optimizers(optimizer)
            for by_rank in (link.dp_cp_params_list, link.expt_dp_params_list)
            for rank, parameters in enumerate(by_rank or ())
            for parameter in parameters
        }
        """For each parameter of a layer-wise optimizer, on all ranks: the data-parallel rank that steps it."""
        labels = {id(group): group_label(index, group) for index, group in enumerate(optimizer.param_groups)}
        for inner in self.inner:
            for index, group in enumerate(inner.param_groups):
                for parameter, master in _members(inner, index):
                    self.masters[parameter], self.groups[parameter] = master, labels[id(group)]
                    self.scalers[parameter] = getattr(inner, "grad_scaler", None)
            # Before the reduction, a rank also has gradients that only other ranks step.
            for buffer in getattr(inner, "buffers", ()):
                self.scalers.update(dict.fromkeys(buffer.param_index_map, inner.grad_scaler))

    def loss_scale(self) -> float:
        if self.inner and all(getattr(inner, "grad_scaler", None) is None for inner in self.inner):
            return 1.0  # Megatron keeps even a constant scale on the GPU, and reading it would wait for all work there.
        return scale_in(self._outermost.get_loss_scale())

    def clipping(self, norm: Any) -> Clipping | None:
        """`norm` is what `step` returned. It is not the whole gradient's where some parameters are clipped apart."""
        config = getattr(self._outermost, "config", None)
        if norm is None or config is None or config.clip_grad <= 0:
            return None
        if getattr(self._outermost, "grad_norms_by_group", None):
            return None
        if getattr(config, "dsa_indexer_clip_grad", None) is not None:
            return None
        return Clipping(float(norm), float(config.clip_grad))


def inner_optimizers(optimizer: Any) -> list[Any]:
    """The optimizers that do the work, without the chains around them and the stubs of frozen stages."""
    return [
        link
        for link in _links(optimizer)
        if not derives_from(link, "ChainedOptimizer") and not getattr(link, "is_stub_optimizer", False)
    ]


def layer_wise_optimizers(optimizer: Any) -> list[Any]:
    return [link for link in _links(optimizer) if derives_from(link, "LayerWiseDistributedOptimizer")]


def _links(optimizer: Any) -> Iterator[Any]:
    yield optimizer
    for link in optimizer.chained_optimizers if derives_from(optimizer, "ChainedOptimizer") else ():
        yield from _links(link)


def _members(optimizer: Any, group: int) -> list[tuple[torch.Tensor, torch.Tensor | None]]:
    """The model's parameters that this rank steps in one group, each with its fp32 master if it has one."""
    if derives_from(optimizer, "DistributedOptimizer"):
        if optimizer.ddp_config.use_megatron_fsdp:
            return [(computing(master), master) for master in optimizer.param_groups[group]["params"]]
        full, half = optimizer.model_fp32_groups[group], optimizer.model_float16_groups[group]
        masters = optimizer.shard_fp32_from_float16_groups[group]
    elif derives_from(optimizer, "FP32Optimizer"):
        full, half, masters = optimizer.param_groups[group]["params"], [], []
    else:
        full, half = optimizer.fp32_from_fp32_groups[group], optimizer.float16_groups[group]
        masters = optimizer.fp32_from_float16_groups[group]
    return [*((parameter, None) for parameter in full), *zip(half, masters, strict=True)]

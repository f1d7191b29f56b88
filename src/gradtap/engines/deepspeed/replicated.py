"""DeepSpeed's modes in which every rank holds the whole gradient: ZeRO-0 and `BF16_Optimizer`."""

from __future__ import annotations

import math
import types
from collections.abc import Callable, Sequence
from typing import Any

import torch

from gradtap.engines.deepspeed.engine import DeepSpeed, DeepSpeedSlot
from gradtap.engines.events import Event, Listener
from gradtap.engines.refusals import require_attributes, unsupported
from gradtap.layout.pieces import Piece, Pieces
from gradtap.layout.placement import Placement


class _Replicated(DeepSpeed):
    """The gradient is this rank's own until the boundary, where it is averaged in place."""

    def place(self, slot: DeepSpeedSlot) -> Placement:
        return slot.everywhere()

    def install(self, listener: Listener) -> None:
        super().install(listener)
        self.watch_clearing(self.ds, self.optimizer)

    def finding(self, has_gradient: bool) -> Event | None:
        """Nothing shows whether the ranks have reduced. That is harmless only where reducing twice changes nothing."""
        if not has_gradient:
            return None
        is_mean = all(slot.data_group.size() == self.divisor() for slot in self.slots)
        return Event.GRADIENT_FOUND if is_mean else Event.LEFTOVER_FOUND

    def pieces(self, slot: DeepSpeedSlot, tensor: torch.Tensor | None, scale: float) -> Pieces:
        if tensor is None:
            return ()
        if self.synced:
            return (Piece(tensor.view(slot.placement.region), slot.placement, scale),)
        return (self.local_piece(slot, tensor, scale),)

    def working_copies(self, slots: Sequence[DeepSpeedSlot]) -> list[Pieces]:
        has_masters = self.optimizer is not self.ds.basic_optimizer
        return [(Piece(slot.parameter.data, slot.placement),) if slot.at and has_masters else () for slot in slots]


class Zero0(_Replicated):
    """Gradients are in `.grad`. In 16 bits the optimizer has master weights: flat if it is fused, else one for one."""

    _fp32_norm: torch.Tensor | None = None

    def refuse_unknown_settings(self) -> None:
        super().refuse_unknown_settings()
        kind = type(self.optimizer).__name__
        # 0.17.6 builds one of these where BF16_Optimizer is meant, and so shards nothing at stage 1.
        if self.ds.zero_optimization_stage() > (1 if kind in ("FP16_Optimizer", "FP16_UnfusedOptimizer") else 0):
            raise self.unknown_optimizer()
        if any(getattr(module, "sparse", False) is True for module in self.ds.module.modules()):
            raise unsupported(self, "a sparse embedding", "Build it with sparse=False.")

    def optimized_parameters(self) -> Sequence[Sequence[torch.Tensor]]:
        return getattr(self.optimizer, "fp16_groups", None) or [g["params"] for g in self.optimizer.param_groups]

    def inspect_buffers(self) -> Event | None:
        return self.finding(any(slot.at and slot.parameter.grad is not None for slot in self.slots))

    def gradients(self, slots: Sequence[DeepSpeedSlot]) -> list[Pieces]:
        scale = self.loss_scale()
        return [self.pieces(slot, slot.parameter.grad, scale) for slot in slots]

    def open_gradients(self, slots: Sequence[DeepSpeedSlot]) -> None:
        for slot in slots:
            if slot.parameter.grad is None:
                slot.parameter.grad = torch.zeros_like(slot.parameter)

    def weights(self, slots: Sequence[DeepSpeedSlot]) -> list[Piece]:
        return [Piece(self._master(slot).data, slot.placement) for slot in slots]

    def clear_buffers(self) -> None:
        self.optimizer.zero_grad()

    def clipped_norm(self) -> float | None:
        if self.optimizer is self.ds.basic_optimizer:
            # Under torch_autocast the engine does not learn that the scaler has skipped a step.
            norm = math.nan if self._fp32_norm is None else float(self._fp32_norm)
            return norm if math.isfinite(norm) else None
        if hasattr(self.optimizer, "fp32_groups"):  # The unfused optimizer leaves the loss scale in its norm.
            return float(self.optimizer._global_grad_norm) / self.consumed_scale
        return super().clipped_norm()

    def install(self, listener: Listener) -> None:
        super().install(listener)
        self.hooks.wrap(self.ds, "clip_fp32_gradients", self._clip)

    def parameters_changed(self) -> None:
        """The engine looks at `requires_grad` anew in every reduction."""
        if self.heterogeneous:
            super().parameters_changed()

    def _clip(self, clip: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """The engine's method drops the norm that `clip_grad_norm_` returns.

        So its own code runs here with a copy of its globals, in which that name notes the result. The module, which
        other engines share, stays as it is.
        """
        self._fp32_norm = None
        function: Any = getattr(clip, "__func__", None)
        if (clip_by_norm := getattr(function, "__globals__", {}).get("clip_grad_norm_")) is None:
            return clip(*args, **kwargs)

        def noting(*args: Any, **kwargs: Any) -> Any:
            self._fp32_norm = clip_by_norm(*args, **kwargs)
            return self._fp32_norm

        names = {**function.__globals__, "clip_grad_norm_": noting}
        twin = types.FunctionType(function.__code__, names, None, function.__defaults__, function.__closure__)
        twin.__kwdefaults__ = function.__kwdefaults__
        return twin(self.ds, *args, **kwargs)

    def _master(self, slot: DeepSpeedSlot) -> torch.Tensor:
        optimizer = self.optimizer
        parameter: torch.Tensor = slot.parameter
        if slot.at is None or optimizer is self.ds.basic_optimizer:
            return parameter
        group, position = slot.at
        if hasattr(optimizer, "fp32_groups"):
            return torch.as_tensor(optimizer.fp32_groups[group][position])
        start = self.offset_in(optimizer.fp16_groups_flat[group], slot)
        flat: torch.Tensor = optimizer.fp32_groups_flat[group].data
        return flat[start : start + parameter.numel()].view_as(parameter)


class Bf16Optimizer(_Replicated):
    """Whole fp32 accumulators take the place of `.grad`, and only the master weights are sharded."""

    name = "DeepSpeed BF16_Optimizer"
    optimizer_class = "BF16_Optimizer"
    muon_marker = "_prepare_muon_updates"

    def optimized_parameters(self) -> Sequence[Sequence[torch.Tensor]]:
        require_attributes(self, self.optimizer, "fp32_groups_gradients", "fp32_groups_has_gradients")
        return list(self.optimizer.bf16_groups)

    def inspect_buffers(self) -> Event | None:
        return self.finding(any(map(any, self.optimizer.fp32_groups_has_gradients)))

    def gradients(self, slots: Sequence[DeepSpeedSlot]) -> list[Pieces]:
        buffers = self.optimizer.fp32_groups_gradients
        return [self.pieces(slot, buffers[slot.list_index][slot.position] if slot.at else None, 1.0) for slot in slots]

    def open_gradients(self, slots: Sequence[DeepSpeedSlot]) -> None:
        for slot in slots:  # The engine's norm and clipping pass over parameters that lack this flag.
            self.optimizer.fp32_groups_has_gradients[slot.list_index][slot.position] = True

    def weights(self, slots: Sequence[DeepSpeedSlot]) -> list[Piece]:
        return [self._master(slot) if slot.at else Piece(slot.parameter.data, slot.placement) for slot in slots]

    def clear_buffers(self) -> None:
        self.optimizer.clear_hp_grads()

    def _master(self, slot: DeepSpeedSlot) -> Piece:
        flat = self.optimizer.bf16_groups_flat[slot.list_index]
        master = self.optimizer.fp32_groups_flat_partition[slot.list_index]
        share, offset = slot.share, self.offset_in(flat, slot)
        placement = share.placement.sharded(share.data_axis, chunk=master.numel(), offset=offset)
        return Piece(placement.in_buffer(master.data), placement)

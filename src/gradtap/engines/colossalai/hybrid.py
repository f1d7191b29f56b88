"""`HybridParallelPlugin` without ZeRO: the gradient of each slice is in its `.grad`."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any

import torch

from gradtap import internals
from gradtap.engines.colossalai.engine import Colossal
from gradtap.engines.colossalai.parallel import ColossalSlot, Mesh
from gradtap.engines.events import Event, Listener
from gradtap.engines.receiving import was_assigned
from gradtap.layout.catalog import Slot
from gradtap.layout.pieces import Piece, Pieces


class Hybrid(Colossal):
    """DDP averages over the data-parallel ranks, or in a pipeline the plugin does once the schedule has run."""

    name = "ColossalAI hybrid"

    def __init__(self, model: Any, optimizer: Any) -> None:
        mesh = Mesh((model.dp_group,), model.tp_group)
        super().__init__(model, optimizer, mesh, getattr(optimizer, "mixed_precision", None))
        wrapped = isinstance(model.module, torch.nn.parallel.DistributedDataParallel)
        self._ddp: Any = model.module if wrapped and mesh.data_size > 1 else None
        self._sums = any(slot.partial_over for slot in self.slots)
        self._armed = False
        self._since_forward: set[Slot] = set()

    def inspect_buffers(self) -> Event | None:
        if not self.has_gradients():
            return None
        # A mean of equal values is the same value, so unreduced is a safe guess. For a sum, there is none.
        self.synced = self.mesh.data_size == 1
        self.bare = self.scaling is not None and not self.awaits_unscaling()
        inner = self.optimizer.optim
        # A step in 16 bits takes `.grad` away from the working copies.
        fresh = hasattr(self.optimizer, "mixed_precision") or (
            isinstance(inner, torch.optim.Adam | torch.optim.AdamW) and not inner.state
        )
        return Event.GRADIENT_FOUND if fresh and not self._sums else Event.LEFTOVER_FOUND

    def optimized_parameters(self) -> Iterable[Iterable[torch.Tensor]]:
        working = self.optimizer.get_master_to_working_map() or {}
        return [[working.get(id(p), p) for p in group["params"]] for group in self.optimizer.param_groups]

    def has_gradients(self) -> bool:
        return any(slot.group and slot.parameter.grad is not None for slot in self.slots)

    def gradients(self, slots: Sequence[ColossalSlot]) -> list[Pieces]:
        scale = self.loss_scale()
        return [self._pieces(slot, scale) for slot in slots]

    def open_gradients(self, slots: Sequence[Slot]) -> None:
        for slot in slots:
            if slot.parameter.grad is None:
                slot.parameter.grad = torch.zeros_like(slot.parameter.data)

    def gradients_written(self, slots: Sequence[ColossalSlot]) -> None:
        for slot in slots:  # The engine would find a NaN in the vocabulary's padding, which no edit reaches.
            if slot.parameter.shape != slot.region.region and slot.parameter.grad is not None:
                slot.parameter.grad.data[slot.region.region[0] :] = 0

    def weights(self, slots: Sequence[ColossalSlot]) -> list[Piece]:
        masters = getattr(self.optimizer, "working_to_master_map", {})
        return [_placed(slot, masters.get(slot.parameter, slot.parameter)) for slot in slots]

    def working_copies(self, slots: Sequence[ColossalSlot]) -> list[Pieces]:
        masters = getattr(self.optimizer, "working_to_master_map", {})
        return [(_placed(slot, slot.parameter),) if slot.parameter in masters else () for slot in slots]

    def needs_own_backward(self) -> bool:
        return self.scaling is not None or self._sums

    def undelivered(self) -> list[ColossalSlot]:
        # Without data parallelism, a gradient that late code put into `.grad` is stepped on as it is.
        return [
            slot for slot in self.backward.withheld if self.mesh.data_size > 1 or not was_assigned(slot.parameter.grad)
        ]

    def install(self, listener: Listener) -> None:
        super().install(listener)
        if self.pipelined:
            self.hooks.after(self.model, "sync_dp_grads", self._pipeline_reduced)
        if self._ddp is not None:
            self.hooks.before(self._ddp, internals.Ddp.pre_forward.text, self._forward)

    def _arrived(self, slot: ColossalSlot) -> None:
        super()._arrived(slot)
        # A forward outside no_sync arms DDP for one backward. A second one through the same graph is not reduced.
        if slot in self._since_forward:
            self._armed = False
        self._since_forward.add(slot)
        self.backward_ended()  # This is noted already here, since the script may call a plain `loss.backward()`.

    def backward_ended(self) -> None:
        averaged = self._ddp is None or self._armed
        self.synced = not self.pipelined and averaged and (bool(self.model.require_grad_sync) or not self._sums)

    def _forward(self) -> None:
        if torch.is_grad_enabled():
            self._armed, self._since_forward = self._ddp.require_backward_grad_sync, set()

    def _pipeline_reduced(self) -> None:
        self.synced = True

    def _pieces(self, slot: ColossalSlot, scale: float) -> Pieces:
        if (gradient := slot.parameter.grad) is None:
            return ()
        return (_placed(slot, gradient, scale) if self.synced else slot.local_sum(gradient, self.mesh, scale),)


def _placed(slot: Slot, tensor: torch.Tensor, scale: float = 1.0) -> Piece:
    return Piece(slot.placement.in_region(tensor.data), slot.placement, scale)

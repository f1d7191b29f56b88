"""A script that keeps master weights by itself: it copies the gradients to them, steps them, and copies them back."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch import nn

from gradtap.engines.events import Event, Listener, Phase
from gradtap.engines.pytorch import dtensor
from gradtap.engines.pytorch.engine import TorchEngine
from gradtap.engines.pytorch.marks import Marks
from gradtap.engines.pytorch.slots import DTensorSlot, TorchSlot
from gradtap.engines.refusals import unsupported
from gradtap.engines.scope import Scope
from gradtap.layout.pieces import Piece, Pieces


def masters_of(model: nn.Module, stepped: Iterable[torch.Tensor]) -> dict[int, torch.Tensor]:
    """By the id of each 16-bit parameter, the wider tensor with its values. Nothing, unless all of them pair up."""
    own, masters = {id(p): p for p in model.parameters()}, {}
    strangers = [tensor for tensor in stepped if id(tensor) not in own and tensor.requires_grad]
    free = [p for p in own.values() if p.requires_grad and p.dtype.itemsize < 4]
    for master in strangers:
        at = next((at for at, p in enumerate(free) if _is_copy(master, p)), None)
        if at is None:
            return {}
        masters[id(free.pop(at))] = master
    return masters


def _is_copy(master: torch.Tensor, parameter: torch.Tensor) -> bool:
    wide, narrow = dtensor.local_tensor(master), dtensor.local_tensor(parameter)
    return wide.dtype.itemsize >= 4 and wide.shape == narrow.shape and torch.equal(wide.to(narrow), narrow)


class MasterEngine(TorchEngine):
    """The gradient is the model's until the script has copied it, and the master's from then on."""

    def __init__(self, model: nn.Module, optimizer: Any, scope: Scope, masters: dict[int, torch.Tensor]) -> None:
        self._masters = masters
        self._after_backward: dict[int, Marks] = {}
        """Of each master's gradient, as the last backward found it."""
        self._adds_up = False
        super().__init__([model], optimizer, scope)
        self.name += " with master weights"

    def stepped(self, slot: TorchSlot) -> torch.Tensor:
        return self._masters.get(id(slot.optimized), slot.optimized)

    def gradients(self, slots: Sequence[TorchSlot]) -> list[Pieces]:
        own, unscaled = super().gradients(slots), self._scaling.unscaled_parameters()
        return [
            (_piece(slot, master.grad, 1.0 if id(master) in unscaled else self.loss_scale()),)
            if self._is_copied(master := self.stepped(slot))
            else pieces
            for slot, pieces in zip(slots, own, strict=True)
        ]

    def exposed(self, slots: Sequence[TorchSlot]) -> Callable[[], list[Any]]:
        return list

    def weights(self, slots: Sequence[TorchSlot]) -> list[Piece]:
        return [_piece(slot, self.stepped(slot).detach(), 1.0) for slot in slots]

    def working_copies(self, slots: Sequence[TorchSlot]) -> list[Pieces]:
        return [(*[slot.weight()] * (id(slot.optimized) in self._masters), *slot.working_copies()) for slot in slots]

    def require_readable(self) -> None:
        super().require_readable()
        if self._adds_up:
            setting = "a script that copies gradients to its own master weights between micro-batches"
            raise unsupported(self, setting, "Copy them once, after the step's last backward.")

    def install(self, listener: Listener) -> None:
        super().install(listener)
        if any(map(self._is_copied, self._masters.values())):
            listener.report(Event.GRADIENT_FOUND)

    def step_ended(self) -> None:
        super().step_ended()
        self._adds_up, self._after_backward = False, {}

    def _backward_nears(self) -> None:
        is_further = self.listener.phase is Phase.GRADIENT and bool(self._after_backward)
        self._adds_up |= is_further and any(map(self._is_copied, self._masters.values()))
        self._after_backward = {id(master): Marks([master.grad]) for master in self._masters.values()}
        super()._backward_nears()

    def _was_cleared(self) -> bool:
        return super()._was_cleared() and not any(map(self._is_copied, self._masters.values()))

    def _is_copied(self, master: torch.Tensor) -> bool:
        marks = self._after_backward.get(id(master))
        return master.grad is not None and not (marks and marks.equals(Marks([master.grad])))


def _piece(slot: TorchSlot, tensor: Any, scale: float) -> Piece:
    return slot.piece(tensor, scale) if isinstance(slot, DTensorSlot) else Piece(tensor, slot.placement, scale)

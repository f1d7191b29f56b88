"""Muon under ZeRO-1 and 2 without offload, where the last backward ends by overwriting the gradient with the update.

In all other modes DeepSpeed runs Muon inside the step, and the usual adapter finds the gradient untouched.
"""

from __future__ import annotations

import functools
import inspect
import itertools
from collections.abc import Callable, Sequence
from typing import Any

import torch

from gradtap.engines.base import where
from gradtap.engines.deepspeed.engine import DeepSpeedSlot
from gradtap.engines.deepspeed.zero12 import Zero12
from gradtap.engines.events import Listener
from gradtap.engines.refusals import unsupported
from gradtap.engines.state import Record
from gradtap.errors import PhaseError
from gradtap.layout.pieces import Piece, Pieces

_MOMENTUM = "momentum_buffer"


class Zero12Muon(Zero12):
    """Copies the gradient just before the engine overwrites it, and after an edit has the engine run Muon again.

    Running it again is safe, because the engine commits the momentum only in the step. Putting Muon off until the step
    would spare the copy, but would change what a further backward adds to, and so the training.
    """

    muon_marker = "_muon_staging_momentum"

    def __init__(self, engine: Any) -> None:
        super().__init__(engine)
        trained = [slot for slot in self.slots if slot.at]
        self._groups = {slot.list_index for slot in trained if getattr(slot.parameter, "use_muon", False)}
        self._positions = {id(p): at for some in self.optimizer.params_in_partition for at, p in enumerate(some)}
        self._copies: dict[int, list[torch.Tensor]] = {}
        """By group, the whole gradients of `params_in_partition`, as they were before Muon last ran."""
        self._reruns: dict[int, Callable[[], Any]] = {}
        self._edited: set[int] = set()

    # The gradient

    def require_readable(self) -> None:
        super().require_readable()
        self._require_seen()

    def require_editable(self, slots: Sequence[DeepSpeedSlot]) -> None:
        super().require_editable(slots)
        if self._reruns and not (self.synced or self.optimizer.partition_gradients):
            raise unsupported(
                self,
                "with Muon, an edit between a backward that reduced and a later one that did not",
                "Edit after a backward that reduces, such as the last.",
            )

    def open_gradients(self, slots: Sequence[DeepSpeedSlot]) -> None:
        super().open_gradients(slots)
        self._take_back(slots)

    def wholes(self, slots: Sequence[DeepSpeedSlot], key: str | None = None) -> list[Pieces]:
        if key is None:
            return self._cut_matrices(slots, self._wholes, self.loss_scale())
        return self._cut_matrices(slots, self._momenta) if key == _MOMENTUM else super().wholes(slots, key)

    # The momentum

    def state_records(self) -> list[Record]:
        """The momentum is not laid out as the master weights are, so each matrix gets a record of its own."""
        records = [record for record in super().state_records() if _MOMENTUM not in record.state]
        momenta = {group: self._momenta(group) for group in self._groups}
        slots = [slot for slot in self.slots if slot.at and slot.placement.numel and momenta.get(slot.list_index)]
        for slot, master in zip(slots, self.weights(slots), strict=True):
            whole = momenta[slot.list_index][self._positions[id(slot.parameter)]]
            records.append(Record(master.values, {_MOMENTUM: slot.placement.in_region(whole)}))
        return records

    def state_written(self, slots: Sequence[DeepSpeedSlot], key: str) -> None:
        if key == _MOMENTUM and self.synced:  # Muon has already run on the old momentum.
            self._require_seen()
            self._take_back(slots)

    # The course of a step

    def commit_edits(self) -> None:
        for group in sorted(self._edited):
            self.optimizer.averaged_gradients[group] = self._reruns[group]()

    def install(self, listener: Listener) -> None:
        super().install(listener)
        self.hooks.wrap(self.optimizer, "get_flat_partition", self._run_muon)
        self.hooks.on_removal(self.commit_edits)  # An edit must still take effect after `detach`.

    def drop_gradients(self) -> None:
        super().drop_gradients()
        self._forget()

    def step_ended(self) -> None:
        super().step_ended()
        self._forget()

    def _forget(self) -> None:
        self._copies, self._reruns, self._edited = {}, {}, set()

    def _run_muon(self, flatten: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        group = inspect.signature(flatten).bind(*args, **kwargs).arguments["param_group_idx"]
        if group in self._groups:
            self._copies.pop(group, None)  # This frees the old copy before the new one is made.
            self._copies[group] = [whole.detach().clone() for whole in self.optimizer.all_grad_tensors[group]]
            self._reruns[group] = functools.partial(self._run_muon, flatten, *args, **kwargs)
            self._edited.discard(group)
        return flatten(*args, **kwargs)

    def _require_seen(self) -> None:
        overwritten = {group for group in self._groups if self.optimizer.averaged_gradients.get(group) is not None}
        if overwritten - self._reruns.keys():
            raise PhaseError(
                f"gradtap was attached after Muon had replaced the gradient by its update ({where(self)}). Attach "
                "before backward."
            )

    def _take_back(self, slots: Sequence[DeepSpeedSlot]) -> None:
        """Give the engine its gradient again, for the next run of Muon and for a further backward to add to."""
        for group in {slot.list_index for slot in slots if slot.at}.intersection(self._reruns):
            self.optimizer.all_grad_tensors[group] = self._wholes(group)
            self._copies.pop(group, None)
            self._edited.add(group)

    def _cut_matrices(
        self, slots: Sequence[DeepSpeedSlot], wholes_of: Callable[[int], Sequence[torch.Tensor]], scale: float = 1.0
    ) -> list[Pieces]:
        """Each rank that owns a part of a matrix runs Muon on all of it, and so must learn of the others' edits."""
        wholes = {group: wholes_of(group) for group in self._groups}
        result: list[Pieces] = []
        for slot in slots:
            is_cut = 0 < slot.placement.numel < slot.share.placement.numel
            some = wholes.get(slot.list_index) if is_cut else None
            at = self._positions.get(id(slot.parameter), 0)
            result.append((Piece(some[at], slot.share.placement, scale),) if some else ())
        return result

    def _momenta(self, group: int) -> list[torch.Tensor]:
        """Of the whole of each of `params_in_partition`; none until Muon has run."""
        optimizer, matrices = self.optimizer, self.optimizer.params_in_partition[group]
        flat = optimizer.state.get(optimizer.single_partition_of_fp32_groups[group], {}).get(_MOMENTUM)
        if flat is None:
            return []
        starts = itertools.accumulate((matrix.numel() for matrix in matrices), initial=0)
        return [flat[at : at + matrix.numel()].view_as(matrix) for at, matrix in zip(starts, matrices, strict=False)]

    def _wholes(self, group: int) -> list[torch.Tensor]:
        return self._copies[group] if self.synced and group in self._copies else super()._wholes(group)

    def _fragments(self, group: int) -> dict[int, torch.Tensor]:
        return self._fragments_of_wholes(group) if group in self._groups else super()._fragments(group)

"""`torch.distributed.pipelining`: each rank has the parameters of its own stages."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from typing import Any

import torch.distributed as dist
from torch import nn

from gradtap.engines.pytorch.engine import TorchEngine
from gradtap.errors import BadValueError
from gradtap.layout.catalog import Slot
from gradtap.layout.pieces import Pieces, Reduction


class PipelineEngine(TorchEngine):
    staged = True
    _running = False

    def __init__(self, stages: Sequence[tuple[tuple[int, ...], nn.Module]], optimizer: Any, schedule: Any) -> None:
        """`stages` are this rank's chunks, each with a key that sorts it among those of all ranks."""
        super().__init__([chunk for _, chunk in stages], optimizer)
        self._schedule = schedule
        self.name = "PyTorch pipelining" + ("" if self.name == "PyTorch" else f" with {self.name}")
        owners: dict[str, Slot] = {}
        for (key, _), part in zip(stages, self.parts, strict=True):
            for position, slot in enumerate(part.slots):
                slot.order = (*key, position)
                if owners.setdefault(slot.names[0], slot) is not slot:
                    raise BadValueError(
                        f"two stages have a parameter called {slot.names[0]!r}. Stages must keep the names of the "
                        "unsplit model, as they do if the other stages' layers are deleted from a ModuleDict."
                    )

    @classmethod
    def of_schedule(cls, schedule: Any, optimizer: Any) -> PipelineEngine:
        stages = getattr(schedule, "_stages", None) or [schedule._stage]
        return cls([((stage.stage_index,), stage.submod) for stage in stages], optimizer, schedule)

    @classmethod
    def of_chunks(cls, chunks: Sequence[nn.Module], optimizer: Any) -> PipelineEngine:
        """Without the schedule, stages are taken to be dealt out to the ranks in turn. Only the order rests on it."""
        rank = dist.get_rank() if dist.is_initialized() else 0
        return cls([((index, rank), chunk) for index, chunk in enumerate(chunks)], optimizer, None)

    @property
    def backwards(self) -> int:
        return super().backwards if self._schedule is None else int(self._schedule._n_microbatches)

    def watch_backward(self) -> None:
        super().watch_backward()
        if self._schedule is not None:
            self.hooks.wrap(self._schedule, "step", self._run)

    def reduction(self, slot: Slot) -> Reduction:
        if self._schedule is None:
            raise BadValueError("delivering needs the schedule's scaling. Attach to the schedule, not to its chunks.")
        reduction = super().reduction(slot)
        return dataclasses.replace(reduction, divisor=reduction.divisor * self._micro_batch_divisor())

    def gradients(self, slots: Sequence[Any]) -> list[Pieces]:
        """While the schedule runs, it has yet to divide by the number of micro-batches."""
        found = super().gradients(slots)
        if self._running and (divisor := self._micro_batch_divisor()) != 1:
            return [[dataclasses.replace(piece, scale=piece.scale * divisor) for piece in some] for some in found]
        return found

    def _micro_batch_divisor(self) -> int:
        return int(self._schedule._n_microbatches) if getattr(self._schedule, "scale_grads", False) else 1

    def _run(self, step: Any, *args: Any, **kwargs: Any) -> Any:
        self._running = True
        try:
            return step(*args, **kwargs)
        finally:
            self._running = False

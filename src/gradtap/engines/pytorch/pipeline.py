"""`torch.distributed.pipelining`: each rank has the parameters of its own stages."""

from __future__ import annotations

import dataclasses
import sys
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

from gradtap.engines.events import Event, Listener
from gradtap.engines.hooks import live_instances, subclasses
from gradtap.engines.pytorch import settings
from gradtap.engines.pytorch.engine import TorchEngine
from gradtap.engines.pytorch.marks import Marks
from gradtap.engines.pytorch.slots import TorchSlot
from gradtap.engines.refusals import unsupported
from gradtap.engines.settings import changed_arguments
from gradtap.errors import BadValueError
from gradtap.internals import Schedule
from gradtap.layout.batches import tensors_in
from gradtap.layout.catalog import Slot
from gradtap.layout.pieces import Pieces, Reduction


class PipelineEngine(TorchEngine):
    heterogeneous = pipelined = True
    _running = False

    def __init__(self, stages: Sequence[tuple[tuple[int, ...], nn.Module]], optimizer: Any, schedule: Any) -> None:
        """`stages` are this rank's chunks, each with a key that sorts it among those of all ranks."""
        super().__init__([chunk for _, chunk in stages], optimizer)
        self._given_schedule = schedule is not None
        self._schedule = schedule or _schedule_of([chunk for _, chunk in stages])
        self.name = "PyTorch pipelining" + ("" if self.name == "PyTorch" else f" with {self.name}")
        if self._schedule is not None:
            changed: dict[str, Any] = {}
            for owner in (self._schedule, *stages_of(self._schedule)):
                changed |= changed_arguments([owner], "torch")
            settings.PIPELINE.review(self, changed)
        owners: dict[str, Slot] = {}
        for (key, _), slots in zip(stages, self.slots_by_chunk, strict=True):
            for position, slot in enumerate(slots):
                slot.order = (*key, position)
                if owners.setdefault(slot.names[0], slot) is not slot:
                    raise BadValueError(
                        f"two stages have a parameter called {slot.names[0]!r}. Stages must keep the names of the "
                        "unsplit model, as they do if the other stages' layers are deleted from a ModuleDict."
                    )

    @classmethod
    def of_schedule(cls, schedule: Any, optimizer: Any) -> PipelineEngine:
        return cls([((stage.stage_index,), stage.submod) for stage in stages_of(schedule)], optimizer, schedule)

    @classmethod
    def of_chunks(cls, chunks: Sequence[nn.Module], optimizer: Any) -> PipelineEngine:
        """Without the schedule, stages are taken to be dealt out to the ranks in turn. Only the order rests on it."""
        rank = dist.get_rank() if dist.is_initialized() else 0
        return cls([((index, rank), chunk) for index, chunk in enumerate(chunks)], optimizer, None)

    def install(self, listener: Listener) -> None:
        super().install(listener)
        self.backward.ends_with_autograd, self.backward.offers_arrive = False, True
        if self._schedule is None:
            # Zero-bubble schedules assign what `torch.autograd.grad` returns, so that is all that shows of them.
            self.backward.on_first_offer = self.backward.begin
        else:
            self.backward.fixed_count = int(Schedule.micro_batches(self._schedule))
            self.hooks.wrap(self._schedule, "step", self._run)
            self.hooks.wrap(self._schedule, Schedule.compute_loss.text, self._compute_loss)
            if Schedule.infer_shapes.is_on(self._schedule):
                self.hooks.wrap(self._schedule, Schedule.infer_shapes.text, self._infer_shapes)

    def parameters_changed(self) -> None:
        raise unsupported(self, "freezing or unfreezing parameters of a pipeline", "Detach, and attach again.")

    def reduction(self, slot: TorchSlot) -> Reduction:
        if not self._given_schedule:
            raise BadValueError("delivering needs the schedule's scaling. Attach to the schedule, not to its chunks.")
        reduction = super().reduction(slot)
        return dataclasses.replace(reduction, divisor=reduction.divisor * self._micro_batch_divisor())

    def averaging(self, slot: TorchSlot) -> float:
        if self._schedule is None:
            raise BadValueError("the schedule's scaling is not known. Attach to the schedule, not to its chunks.")
        return super().averaging(slot) * self._micro_batch_divisor()

    def gradients(self, slots: Sequence[TorchSlot]) -> list[Pieces]:
        """While the schedule runs, it has yet to divide by the number of micro-batches."""
        found = super().gradients(slots)
        if self._running and (divisor := self._micro_batch_divisor()) != 1:
            return [[dataclasses.replace(piece, scale=piece.scale * divisor) for piece in some] for some in found]
        return found

    def _micro_batch_divisor(self) -> int:
        return int(Schedule.micro_batches(self._schedule)) if getattr(self._schedule, "scale_grads", False) else 1

    def _infer_shapes(self, initialize: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """The schedule's trial run is no micro-batch, although a loss that calls backward leaves gradients in it."""
        muted, self.backward.muted = self.backward.muted, True
        try:
            return initialize(*args, **kwargs)
        finally:
            self.backward.muted = muted

    def _compute_loss(self, compute: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """A zero-bubble schedule takes the loss's gradient in a backward that reaches no parameter."""
        loss, losses = compute(*args, **kwargs), self.backward.losses
        if losses and self._running and not self.backward.muted and torch.is_grad_enabled():
            losses.is_told = True
            losses.note(tensors_in([loss])[:1])
        return loss

    def _run(self, step: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        if not Schedule.has_backward(self._schedule):
            return self._evaluate(step, *args, **kwargs)

        def run_schedule() -> Any:
            self._running = True
            try:
                return step(*args, **kwargs)
            finally:
                self._running = False

        if self._has_gradient_to_lose() and self._clearing.starts_afresh(is_suspected=False):
            self._report_cleared()
        result = self.backward.run(run_schedule)
        self._clearing.mark()
        return result

    def _evaluate(self, step: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """Some releases end even that by dividing the gradient that they find by the number of micro-batches."""
        gradients = self.exposed(self.slots)
        before, result = Marks(gradients()), step(*args, **kwargs)
        if not before.equals(Marks(gradients())):
            self.listener.report(Event.SETTLED)
        return result


def stages_of(schedule: Any) -> list[Any]:
    return Schedule.stages(schedule) or [Schedule.stage(schedule)]


def _schedule_of(chunks: Sequence[nn.Module]) -> Any:
    """The one schedule that trains these chunks, if it has been built. Only it can tell when backward is over."""
    if (module := sys.modules.get(Schedule.places)) is None:
        return None

    def trains_them(schedule: Any) -> bool:
        built = bool(Schedule.stage(schedule) or Schedule.stages(schedule))
        return (
            built and Schedule.has_backward(schedule) and {stage.submod for stage in stages_of(schedule)} == set(chunks)
        )

    found = live_instances(subclasses(Schedule.base(module)), trains_them)
    return found[0] if len(found) == 1 else None

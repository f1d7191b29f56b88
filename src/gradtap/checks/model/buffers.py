"""Notes on what no optimizer steps: tables that differ between replicas, and buffers that were never filled."""

from __future__ import annotations

from collections.abc import Iterator

import torch
from torch.utils.weak import WeakIdKeyDictionary

from gradtap.checks.model.base import ModelCheck, Trace, TracedStep
from gradtap.findings.finding import Finding
from gradtap.findings.verdict import Verdict
from gradtap.internals import Module
from gradtap.layout.axes import joint_size
from gradtap.layout.names import walk_modules
from gradtap.step.tap import Tap
from gradtap.text import listed
from gradtap.trace.events import Operation, digest, is_plain, values_of


class Buffers(ModelCheck):
    subject = "buffers and frozen parameters"

    def __init__(self, trace: Trace) -> None:
        super().__init__(trace)
        self._digests: dict[str, float] = {}
        self._read = WeakIdKeyDictionary()
        """The constants that operations were given."""

    def after(self, operation: Operation) -> None:
        """A counter is only added to."""
        if operation.name not in ("add", "zero", "copy") and operation.outputs:
            floats = (one for one in operation.inputs if not one.requires_grad and values_of(one) is not None)
            self._read.update((one, None) for one in floats if one.numel() > 1)

    def step_begins(self, tap: Tap) -> None:
        """Vectors are left out: running statistics and counts of tokens are each rank's own."""
        engine, self._digests = tap.engine, {}
        if 1 < joint_size(engine.data_axes) == tap.binding.ranks.size and not engine.heterogeneous:
            frozen = (slot for slot in engine.slots if slot.is_steady and not slot.parameter.requires_grad)
            tables = {slot.names[0]: slot.parameter for slot in frozen if not slot.placement.split_over}
            tables |= {name: buffer for name, buffer, is_saved in _buffers(tap) if is_saved}
            self._digests = {name: digest(one) for name, one in tables.items() if is_plain(one) and one.dim() > 1}

    def share(self) -> dict[str, float]:
        return self._digests

    def judge(self, step: TracedStep) -> None:
        if names := [
            name for name, own in self._digests.items() if any(own != one.get(name, own) for one in step.shared if one)
        ]:
            message = (
                f"the ranks average their gradients as for one model, and hold other values in {listed(names)}. If "
                "forward updates those from the batch, sum over the ranks first. Else load them on all ranks alike."
            )
            self.verdict.note("buffers differ", Finding("replicas", message, names))

    def conclude(self, step: TracedStep, verdict: Verdict) -> None:
        unsaved = ((name, one) for name, one, is_saved in _buffers(step.tap) if not is_saved)
        if names := [name for name, one in unsaved if one in self._read and not one.any()]:
            message = (
                f"forward computes with {listed(names)}, which no checkpoint holds and which are all zeros. After "
                "to_empty(), such a buffer has to be filled again."
            )
            verdict.note("buffers empty", Finding("buffer", message, names))


def _buffers(tap: Tap) -> Iterator[tuple[str, torch.Tensor, bool]]:
    """Each with whether a checkpoint holds it."""
    for prefix, module in (pair for root in tap.engine.all_modules for pair in walk_modules(root)):
        for name, buffer in module.named_buffers(recurse=False):
            yield prefix + name, buffer, name not in Module.unsaved_buffers(module)

"""`stale`: forward used other weights than those that the optimizer steps."""

from __future__ import annotations

import torch

from gradtap.catching import catching
from gradtap.checks.model.base import ModelCheck, Trace, TracedStep
from gradtap.errors import GradtapError
from gradtap.findings.finding import Finding
from gradtap.internals import Autograd
from gradtap.layout.catalog import Slot
from gradtap.layout.names import common_module
from gradtap.layout.pieces import Piece
from gradtap.step.tap import Tap
from gradtap.text import listed
from gradtap.trace.events import Graph, distance, some_of

_ROUNDINGS = 4


class Stale(ModelCheck):
    priority, subject = 30, "stale weights"

    def __init__(self, trace: Trace) -> None:
        super().__init__(trace)
        self._apart: dict[str, float] = {}
        self._stepped_at: dict[Slot, int] = {}
        """The number that autograd's next node had when the parameter was last stepped."""
        self._kept: dict[str, str] = {}
        """By parameter, an operation on it that is older than that."""

    def step_begins(self, tap: Tap) -> None:
        entries = [entry for entry in tap.catalog.trainable if entry.slot]
        with catching(kind=GradtapError):  # The audit says so if they cannot be read.
            for entry, masters, copies in zip(
                entries, tap.weights.pieces(entries), tap.weights.copies(entries), strict=True
            ):
                if error := max((_distance(masters[0], copy) for copy in copies), default=0.0):
                    self._apart[entry.name] = error

    def backward_begins(self, graph: Graph) -> None:
        newest = max(self._stepped_at.values(), default=0)
        for node in graph.nodes if newest and not graph.is_nested else ():
            if (number := Autograd.number(node)()) < newest:
                for leaf in (one.variable for one, _ in node.next_functions if hasattr(one, "variable")):
                    slot = self.tracer.names.slot_of(leaf) or self._slot_of(leaf)
                    if slot and number < self._stepped_at.get(slot, 0):
                        self._kept[slot.names[0]] = node.name()

    def _slot_of(self, leaf: torch.Tensor) -> Slot | None:
        entries = (tap.catalog.get(leaf) for tap in self.tracer.names.taps)
        return next((entry.slot for entry in entries if entry), None)

    def judge(self, step: TracedStep) -> None:
        if step.audited and not step.audited.own.is_skipped and step.audited.is_finite:
            self._stepped_at |= dict.fromkeys(step.tap.engine.slots, Autograd.next_number(torch.autograd)())
        if names := list(self._apart):
            message = (
                f"forward used weights that differ from the masters which the optimizer steps, by up to "
                f"{max(self._apart.values()):.2g} of their norm, in {listed(names)}. The step writes the masters back, "
                "so what was loaded or written is lost. Load the weights before the engine is built, or through it; or "
                "edit them with gradtap's grads.weights."
            )
            self.verdict.find("masters", Finding("stale", message, names, module=common_module(names) or None))
        if names := list(self._kept):
            is_cast = all("ToCopy" in node for node in self._kept.values())
            mend = (
                "Enter autocast anew for each forward, or pass cache_enabled=False."
                if is_cast
                else "Compute it in forward."
            )
            message = (
                f"forward used a {'cast' if is_cast else 'function'} of {listed(names)} that was made before the last "
                f"step, so it does not see what the optimizer has done since. {mend}"
            )
            self.verdict.find("kept", Finding("stale", message, names, module=common_module(names) or None))


def _distance(master: Piece, copy: Piece) -> float:
    """0 if rounding explains it, or if the copy lies in a way that would take communication to compare."""
    place = master.placement
    is_region = copy.placement.flat is None and copy.placement.spans == place.spans
    if not place.numel or not (is_region or copy.placement == place):
        return 0.0
    own = copy.tensor if copy.placement == place else place.in_region(copy.tensor.contiguous())
    wide, narrow = some_of(master.tensor, 4096).cpu(), some_of(own, 4096).cpu()
    error = distance(wide.to(narrow.dtype), narrow) if narrow.is_floating_point() and narrow.itemsize > 1 else 0.0
    return error if error > _ROUNDINGS * torch.finfo(torch.bfloat16).eps else 0.0

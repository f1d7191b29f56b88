"""A note: the loss depends on a trainable parameter that no attached model has, and that nothing updates."""

from __future__ import annotations

from typing import NamedTuple

from torch import nn

from gradtap.checks.model.base import ModelCheck, Trace, TracedStep
from gradtap.engines.pytorch.optimizers import parameters_of
from gradtap.findings.finding import Finding
from gradtap.findings.verdict import Verdict
from gradtap.places import Place, is_engine_calling
from gradtap.text import listed
from gradtap.trace.events import Operation, digest

_KINDS = {
    True: (
        "the model computes with parameters that are not among its own",
        "Keep modules in an nn.ModuleList and not in a list, make none inside forward",
    ),
    False: ("the loss depends on parameters beside the model", "Give them to the optimizer"),
}


class _Stranger(NamedTuple):
    place: Place
    digest: float
    """Of its values when it was first used. A script may update it by hand."""
    is_inside: bool
    """Whether an attached model uses it."""


class Unregistered(ModelCheck):
    subject = "parameters outside the model"

    def __init__(self, trace: Trace) -> None:
        super().__init__(trace)
        self._strangers: dict[nn.Parameter, _Stranger] = {}

    def after(self, operation: Operation) -> None:
        names, running = self.tracer.names, self.tracer.running
        if not any(one.requires_grad for one in operation.outputs):
            return
        for given in operation.inputs:
            is_new = type(given) is nn.Parameter and given.requires_grad and given not in self._strangers
            if is_new and not is_engine_calling() and names.slot_of(given, running) is None:
                is_inside = bool(running) and names.knows(running[0])
                self._strangers[given] = _Stranger(operation.place, digest(given), is_inside)  # type: ignore[index]

    def conclude(self, step: TracedStep, verdict: Verdict) -> None:
        taps = self.tracer.names.taps
        known = {id(p) for tap in taps for one in tap.engine.torch_optimizers() for p in parameters_of(one)}
        known.update(id(slot.parameter) for tap in taps for slot in tap.engine.slots)
        idle = {p: one for p, one in self._strangers.items() if p.grad is not None and id(p) not in known}
        for is_inside, (what, mend) in _KINDS.items():
            if found := {p: one for p, one in idle.items() if one.is_inside == is_inside and digest(p) == one.digest}:
                shapes, place = [list(parameter.shape) for parameter in found], next(iter(found.values())).place
                message = (
                    f"{what}, {place}, of shape {listed(shapes)}. They get a gradient, and no optimizer steps them. "
                    f"{mend}, or freeze them."
                )
                verdict.note(what, Finding("zero", message, **place.fields))

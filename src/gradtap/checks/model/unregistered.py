"""A note: the model computes with a trainable parameter that it has not registered, and that no optimizer steps."""

from __future__ import annotations

from torch import nn

from gradtap.checks.model.base import ModelCheck, Trace, TracedStep
from gradtap.engines.pytorch.optimizers import parameters_of
from gradtap.findings.finding import Finding
from gradtap.findings.verdict import Verdict
from gradtap.places import Place, is_engine_calling
from gradtap.text import listed
from gradtap.trace.events import Operation


class Unregistered(ModelCheck):
    subject = "parameters outside the model"

    def __init__(self, trace: Trace) -> None:
        super().__init__(trace)
        self._strangers: dict[nn.Parameter, Place] = {}

    def after(self, operation: Operation) -> None:
        names, running = self.tracer.names, self.tracer.running
        if not running or not names.knows(running[0]) or not any(one.requires_grad for one in operation.outputs):
            return
        for given in operation.inputs:
            is_new = type(given) is nn.Parameter and given.requires_grad and given not in self._strangers
            if is_new and not is_engine_calling() and names.slot_of(given, running) is None:
                self._strangers[given] = operation.place  # type: ignore[index]

    def conclude(self, step: TracedStep, verdict: Verdict) -> None:
        taps = self.tracer.names.taps
        stepped = {id(p) for tap in taps for one in tap.engine.torch_optimizers() for p in parameters_of(one)}
        idle = {p: place for p, place in self._strangers.items() if p.grad is not None and id(p) not in stepped}
        if idle:
            shapes, place = [list(parameter.shape) for parameter in idle], next(iter(idle.values()))
            message = (
                f"the model computes with parameters that are not among its own, {place}, of shape {listed(shapes)}. "
                "They get a gradient, and no optimizer steps them. Keep modules in an nn.ModuleList and not in a list, "
                "make none inside forward, or freeze them."
            )
            verdict.note("unregistered", Finding("zero", message, **place.fields))

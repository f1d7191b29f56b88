"""`clipping`: a call to clip that reached none of the gradient."""

from __future__ import annotations

from collections.abc import Sequence

import torch

from gradtap.checks.model.base import ModelCheck, Trace, TracedStep
from gradtap.engines import clipping
from gradtap.findings.finding import Finding
from gradtap.findings.verdict import Verdict
from gradtap.places import Place, here
from gradtap.trace.events import Graph, values_of

_SPENT = "A generator such as model.parameters() is spent after one use, so make a list of it."
_CAUSES = {
    "empty": f"is given no parameters. {_SPENT}",
    "no norm": f"is given a total norm of 0, as get_total_norm returns for no tensors. {_SPENT}",
    "late": "comes after the optimizer's step, or before backward. Call it between the two.",
    "no gradient": "is given parameters whose .grad is None. If the engine keeps the gradient elsewhere, as DeepSpeed "
    "and ColossalAI do, use the engine's own clipping, or gradtap's clip_norm_.",
}


class IdleClipping(ModelCheck):
    subject = "calls to clip"

    def __init__(self, trace: Trace) -> None:
        super().__init__(trace)
        self._idle: dict[Place, str] = {}
        self._working: dict[str, Sequence[torch.Tensor]] = {}
        """The lines that have clipped something, with that. One may be in a loop over modules, some of them unused."""
        self._is_spent: dict[str, bool] = {}
        """For those that were called in this step: whether each call has lacked what the line had before."""
        self._consumed: set[int] | None = None
        """The ids of the parameters that were stepped since the last backward. None before the first."""
        clipping.listen(self)

    def backward_begins(self, graph: Graph) -> None:
        self._consumed = set()

    def clipping_begins(self, parameters: Sequence[torch.Tensor], by_norm: bool, norm: object) -> None:
        with self.tracer.excusing(self):
            if parameters and not any(parameter.requires_grad for parameter in parameters):
                return
            line = (place := here()).location
            if cause := self._cause(parameters, norm):
                self._idle.setdefault(place, cause)
            else:
                self._working[line], self._is_spent[line] = parameters, False
            if cause in ("empty", "no norm") and any(one.grad is not None for one in self._working.get(line, ())):
                self._is_spent.setdefault(line, True)

    def _cause(self, parameters: Sequence[torch.Tensor], norm: object) -> str:
        if not parameters:
            return "empty"
        if self._consumed is None or self._consumed.issuperset(map(id, parameters)):
            return "late"
        if not (gradients := [parameter.grad for parameter in parameters if parameter.grad is not None]):
            return "no gradient"
        is_zero = isinstance(norm, torch.Tensor) and (total := values_of(norm)) is not None and not total.any()
        return "no norm" * (is_zero and any(one is not None and bool(one.any()) for one in map(values_of, gradients)))

    def share(self) -> list[str]:
        """A rank may hold no part of what a line clips."""
        is_spent, self._is_spent = self._is_spent, {}
        self._working = {line: given for line, given in self._working.items() if not is_spent.get(line)}
        return sorted(self._working)

    def judge(self, step: TracedStep) -> None:
        if self._consumed is None:  # Backward is replayed from a graph, or is the engine's own.
            self._idle = {place: cause for place, cause in self._idle.items() if cause != "late"}
        else:
            self._consumed.update(id(slot.parameter) for slot in step.tap.engine.slots)

    def conclude(self, step: TracedStep, verdict: Verdict) -> None:
        working = {line for lines in step.shared for line in lines or ()}
        for place, cause in self._idle.items() if step.audited and step.audited.summary.released.any() else ():
            # The parameters of a module that is not used yet have no gradient either.
            if place.location not in working and not (cause == "no gradient" and working):
                message = f"nothing is clipped: the call to clip_grad {place} {_CAUSES[cause]}"
                verdict.find(f"clipping {place}", Finding("clipping", message, **place.fields))

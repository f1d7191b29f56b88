"""`backward`: a compiled graph whose backward is not the derivative of its forward."""

from __future__ import annotations

from collections.abc import Sequence

from gradtap.checks.model.base import TracedStep
from gradtap.checks.model.derivatives import Derivatives
from gradtap.trace.custom_call import CustomCall
from gradtap.trace.events import Operation
from gradtap.trace.functions import COMPILED
from gradtap.trace.slopes import Outcome, Slope


class CompiledDerivatives(Derivatives):
    priority, subject, probes_compiled = 61, "compiled backwards", True

    def is_wanted(self, operation: Operation) -> bool:
        return operation.name == COMPILED

    def title(self, name: str) -> str:
        return "a compiled graph"

    def mend(self, call: CustomCall) -> str:
        return "Try backend='aot_eager' to tell the kernels from the tracing, or another release of torch."

    def tell_of(self, call: CustomCall, slope: Slope, arguments: Sequence[int]) -> None:
        if slope.outcome is Outcome.STEP:
            self._leave_out(call.name, "it makes discrete choices, and so has no steady slope")
        elif slope.outcome is Outcome.WRONG and self.trace.flow.stops_gradient:
            self._leave_out(call.name, "the model stops a gradient on purpose, so that is not its slope")
        else:
            super().tell_of(call, slope, arguments)

    def judge(self, step: TracedStep) -> None:
        self.wants_probe |= self.tracer.compiles
        super().judge(step)

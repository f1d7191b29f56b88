"""A note: a model steps on what another model's backward has left in it, as a discriminator on the generator's."""

from __future__ import annotations

import weakref

from gradtap.checks.model.base import ModelCheck, Trace
from gradtap.engines.events import Phase
from gradtap.findings.finding import Finding
from gradtap.step.tap import Tap
from gradtap.text import listed
from gradtap.trace.events import Graph


class AnothersBackward(ModelCheck):
    """Models that share all their backwards may step at different rates. Here, a later one has reached only this."""

    subject = "what the models' backwards leave in each other"

    def __init__(self, trace: Trace) -> None:
        super().__init__(trace)
        self._left: weakref.WeakKeyDictionary[Tap, tuple[Tap, int, int]] = weakref.WeakKeyDictionary()
        """For each model, the last other that has stepped while it held a gradient, its window, and its backwards."""
        self._before: dict[int, int] = {}
        """By id, each model's count of backwards as the latest began."""

    def backward_begins(self, graph: Graph) -> None:
        if not graph.is_nested:
            self._before = {id(tap): tap.lifecycle.backwards for tap in self.tracer.names.taps}

    def _was_reached(self, tap: Tap) -> bool:
        return tap.lifecycle.backwards > self._before.get(id(tap), 0)

    def step_begins(self, tap: Tap) -> None:
        for waiting in self.tracer.names.taps:
            if waiting.lifecycle.phase is Phase.GRADIENT and self._was_reached(waiting) and self._was_reached(tap):
                self._left[waiting] = tap, waiting.engine.backward.window, waiting.lifecycle.backwards
        other, window, backwards = self._left.pop(tap, (None, None, 0))
        is_kept = window == tap.engine.backward.window and tap.lifecycle.backwards > backwards
        if is_kept and other and other.is_bound and other.lifecycle.phase is Phase.STEPPED:
            names = [slot.names[0] for slot in tap.engine.slots if slot.group]
            message = (
                f"the gradient of {listed(names)} still holds a backward on which another model has stepped, as when "
                "a generator's loss goes through the discriminator. They learn from that loss too. Unless that is "
                "meant, call zero_grad() before their own backward, or freeze them during the other's."
            )
            self.verdict.note("another's backward", Finding("leftover", message, names, step=tap.step))

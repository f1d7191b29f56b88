"""Notes: the same random numbers on all ranks, or at every step."""

from __future__ import annotations

from gradtap.checks.model.base import ModelCheck, Trace, TracedStep
from gradtap.findings.finding import Finding
from gradtap.layout.axes import joint_index
from gradtap.places import Place
from gradtap.step.tap import Tap
from gradtap.text import name_ranks
from gradtap.trace import randomness
from gradtap.trace.events import Operation

_RANDOM = ("dropout", "rand", "bernoulli", "normal", "gumbel", "scaled_dot_product", "multi_head_attention")


class SameRandomness(ModelCheck):
    subject = "random numbers"

    def __init__(self, trace: Trace) -> None:
        super().__init__(trace)
        self._before: list[str] = []
        self._first: tuple[str, str, Place] | None = None
        """The step's first operation that draws: the generator's state before it, its name and its place."""
        self._last_state, self._data_rank = "", 0

    def before(self, operation: Operation) -> None:
        if not self._first and any(word in operation.name for word in _RANDOM):
            self._before = randomness.digests()

    def after(self, operation: Operation) -> None:
        """One number that decides for all ranks, as in LayerDrop, is meant to be the same."""
        before, self._before = self._before, []
        if before and operation.outputs and operation.outputs[0].numel() > 1:
            changed = (old for old, new in zip(before, randomness.digests(), strict=False) if old != new)
            self._first = next(((old, operation.name, operation.place) for old in changed), None)

    def step_begins(self, tap: Tap) -> None:
        self._data_rank = joint_index(tap.engine.data_axes)

    def share(self) -> tuple[int, str] | None:
        return self._first and (self._data_rank, self._first[0])

    def judge(self, step: TracedStep) -> None:
        first, self._first = self._first, None
        if first is None:
            return
        state, name, place = first
        twins = {rank: shared[0] for rank, shared in enumerate(step.shared) if shared and shared[1] == state}
        if len(set(twins.values())) > 1:
            message = (
                f"data-parallel {name_ranks(twins)} draw the same random numbers for {name} {place}. A global batch "
                "sees only as many masks, or as much noise, as one rank's share. Once the model is built, seed each "
                "rank by itself."
            )
            self.verdict.note("same on ranks", Finding("randomness", message, **place.fields))
        if state == self._last_state:
            message = (
                f"each step draws the same random numbers for {name} {place}. Look for a manual_seed inside the loop."
            )
            self.verdict.note("same on steps", Finding("randomness", message, **place.fields))
        self._last_state = state

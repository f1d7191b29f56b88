"""Noticing ranks that each step on their own gradient, also where nothing reads it at the step."""

from __future__ import annotations

import warnings
from collections.abc import Callable

from gradtap.comm.call import Call
from gradtap.engines.base import Engine, where
from gradtap.errors import GradtapError, GradtapWarning
from gradtap.layout.catalog import Slot
from gradtap.places import stack_level
from gradtap.sources.replicas import STEPPING_APART, step_apart


class ReductionCheck:
    """Only the values tell a script that averages by hand from one that forgets to.

    That takes a pass and an agreement. It is done at the 1st, 2nd, 4th and so on of the steps that give cause.
    """

    def __init__(self) -> None:
        self._suspect_steps, self._warned = 0, False
        self.steps_apart = False
        """Whether they did at the last look. Reads before the step then compare the ranks too."""

    def run(self, engine: Engine[Slot], new_call: Callable[[str], Call]) -> None:
        if engine.heterogeneous or not (unreduced := engine.unreduced()):
            self.steps_apart = False
            return
        self._suspect_steps += 1
        if self._suspect_steps.bit_count() != 1:
            return
        try:
            with new_call("the comparison of the ranks' gradients") as call:
                is_apart = step_apart(call, engine, unreduced, engine.gradients(unreduced.slots))
        except GradtapError:  # Whatever stands in the way, the script has not asked for this check.
            return
        self.steps_apart = is_apart()
        if self.steps_apart and not self._warned and not unreduced.method:
            self._warned = True
            message = f"{STEPPING_APART.format(where=where(engine))}: {unreduced.cause}"
            warnings.warn(message, GradtapWarning, stacklevel=stack_level())

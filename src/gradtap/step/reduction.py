"""Warning of ranks that each step on their own gradient, where the engine would have left them one."""

from __future__ import annotations

import warnings
from collections.abc import Callable

from gradtap.comm.call import Call
from gradtap.engines.base import Engine, where
from gradtap.errors import GradtapError, GradtapWarning
from gradtap.kernels.measure import fingerprints
from gradtap.layout.catalog import Slot

_BITS = 62


class ReductionCheck:
    """Only the values tell a script that averages by hand from one that forgets to, so the ranks compare a hash.

    That takes a pass and an agreement. It is done at the 1st, 2nd, 4th and so on of the steps that give cause.
    """

    def __init__(self) -> None:
        self._suspect_steps, self._warned = 0, False

    def run(self, engine: Engine[Slot], new_call: Callable[[str], Call]) -> None:
        if self._warned or engine.heterogeneous or not (cause := engine.unreduced_cause()):
            return
        self._suspect_steps += 1
        if self._suspect_steps.bit_count() == 1 and _ranks_differ(engine, new_call):
            self._warned = True
            warnings.warn(
                f"each rank steps on its own gradient ({where(engine)}), while gradtap shows their mean: {cause}",
                GradtapWarning,
                stacklevel=2,
            )


def _ranks_differ(engine: Engine[Slot], new_call: Callable[[str], Call]) -> bool:
    try:
        with new_call("the comparison of the ranks' gradients") as call:
            pieces = engine.gradients([slot for slot in engine.slots if slot.parameter.requires_grad])
            digest = hash(tuple(fingerprints([some[0].values for some in pieces if some])))
            bits = [bool(digest >> place & 1) for place in range(_BITS)]
            ones, zeros = call.share(bits), call.share(not bit for bit in bits)
    except GradtapError:  # Whatever stands in the way, the script has not asked for this check.
        return False
    return bool(ones.mask & zeros.mask)

"""Whether a backward has brought a gradient to a tensor that is no parameter, as an attack on the input does."""

from __future__ import annotations

import gc

import torch

from gradtap.engines.pytorch.marks import any_nonzero, write_count


class InputGradients:
    """Nothing leads from a parameter's hook to the other leaves of the graph, so each look walks the heap."""

    def __init__(self) -> None:
        self._known = _gradients()

    def are_new(self) -> bool:
        """Since the last look."""
        known, self._known = self._known, _gradients()
        written = (one for key, (one, count) in self._known.items() if key not in known or known[key][1] != count)
        return any(any_nonzero([gradient]) for gradient in written)  # The script may have zeroed the last attack's.


def _gradients() -> dict[int, tuple[torch.Tensor, int]]:
    """Each is held, or the next could take over its id."""
    plain = (found for found in gc.get_objects() if type(found) is torch.Tensor and found.is_leaf)
    return {id(found.grad): (found.grad, write_count(found.grad)) for found in plain if found.grad is not None}

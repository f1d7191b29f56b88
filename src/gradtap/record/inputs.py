"""Whether a backward has brought a gradient to a tensor outside the model, as an attack on the input does."""

from __future__ import annotations

import gc

import torch

from gradtap.engines.pytorch.marks import any_nonzero, write_count


class InputGradients:
    """Nothing leads from a parameter's hook to the other leaves of the graph, so each look walks the heap."""

    def __init__(self) -> None:
        self._lasting = {id(found): found for found in gc.get_objects() if type(found) is torch.nn.Parameter}
        """A parameter that is made during the step is a batch's perturbation."""
        self._known = self._gradients()

    def are_new(self) -> bool:
        """Since the last look."""
        known, self._known = self._known, self._gradients()
        written = (one for key, (one, count) in self._known.items() if key not in known or known[key][1] != count)
        return any(any_nonzero([gradient]) for gradient in written)  # The script may have zeroed the last attack's.

    def _gradients(self) -> dict[int, tuple[torch.Tensor, int]]:
        """Each is held, or the next could take over its id."""
        tensors = (found for found in gc.get_objects() if type(found) in (torch.Tensor, torch.nn.Parameter))
        leaves = (found for found in tensors if id(found) not in self._lasting and found.is_leaf)
        return {id(found.grad): (found.grad, write_count(found.grad)) for found in leaves if found.grad is not None}

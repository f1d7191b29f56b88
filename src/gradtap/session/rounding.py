"""Three probes of one batch. The second shows whether a step repeats, and the third is rounded otherwise."""

from __future__ import annotations

import torch

from gradtap.checks.model.base import ModelCheck, Trace, TracedStep
from gradtap.session.feeding import Feeder, again
from gradtap.trace import randomness
from gradtap.trace.events import ModuleCall, Operation, is_plain

_PRODUCTS = {"linear", "addmm", "matmul", "mm", "bmm", "einsum", "conv1d", "conv2d", "conv3d", "embedding", "lstm"}


class Rounding(ModelCheck):
    """It finds nothing. The recording notes the gradients down, and has their steps skipped."""

    priority, subject, most_probes = 80, "the model's own rounding", 3

    def __init__(self, trace: Trace, feeder: Feeder) -> None:
        super().__init__(trace)
        self._feeder, self.wants_probe = feeder, True
        self._random: dict[int, randomness.State] = {}
        """By micro-batch, as its forward began."""
        self._restored: set[int] = set()

    def module_begins(self, call: ModuleCall) -> None:
        number = len(self._feeder.micro_batches)
        if self.is_probing and self.probes == 1 and number not in self._random:
            self._random[number] = randomness.state()
        elif self.is_probing and self.probes > 1 and number in self._random.keys() - self._restored:
            self._restored.add(number)
            randomness.restore(self._random[number])

    def after(self, operation: Operation) -> None:
        """Each product moves by up to half its last bit. A sum saves nothing for backward."""
        result = operation.result
        if not (self.is_probing and self.probes == 3 and is_plain(result) and result.is_floating_point()):
            return
        if operation.name in _PRODUCTS and not operation.is_custom:
            generator = torch.Generator(result.device).manual_seed(result.numel())
            noise = torch.rand(result.shape, generator=generator, device=result.device).sub_(0.5)
            operation.result = result + (result.detach() * noise * torch.finfo(result.dtype).eps).to(result.dtype)

    def judge(self, step: TracedStep) -> None:
        if self.is_probing:
            feeder, self._restored = self._feeder, set()
            feeder.replace = again(feeder.take(), any_shape=not feeder.uses_outputs) if self.probes < 3 else None

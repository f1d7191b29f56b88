"""One process in fp32 on the CPU, and what its micro-batches tell about a gradient that differs from its own."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence

import torch

from gradtap.errors import BadValueError
from gradtap.findings.finding import Finding
from gradtap.text import listed
from gradtap.verify.comparison import times
from gradtap.verify.plan import Plan
from gradtap.verify.weighting import in_words
from gradtap.verify.workload import Workload

Tensors = Mapping[str, torch.Tensor | None]

_SAMPLE = 1 << 16  # elements of the gradient that the fit looks at, so that its memory does not grow with the model


class Reference:
    def __init__(self, plan: Plan, workload: Workload, beat: Callable[[], None]) -> None:
        self._plan, self._workload, self._beat = plan, workload, beat
        self._model = workload.build()
        self.parameters = {name: p for name, p in self._model.named_parameters() if p.requires_grad}
        self._stride = math.ceil(sum(p.numel() for p in self.parameters.values()) / _SAMPLE) | 1
        with workload.blamed("fails in one process"), torch.no_grad():
            first, second = (float(self._loss(0, 0, 0)) for _ in range(2))
        if not math.isfinite(first):
            raise BadValueError(f"the model's loss is {first} in one process, so there is nothing to compare with.")
        if not math.isclose(first, second, rel_tol=1e-6):
            raise BadValueError(
                f"the model gives the losses {first:.7g} and {second:.7g} for one batch. Turn off what is random in it."
            )

    def follow(self, weights: Tensors) -> None:
        """Take the engine's weights, so that rounding does not build up over the steps."""
        for name, parameter in self.parameters.items():
            if (weight := weights.get(name)) is not None:
                parameter.data.copy_(weight)

    def gradient(self, step: int, gain: float, *, alike: bool = False) -> dict[str, torch.Tensor | None]:
        """Of the whole batch. With `alike`, each micro-batch counts the same, however many labels it has."""
        self._model.zero_grad()
        for _ in self._backwards(step, gain, alike):
            pass
        gradient = {name: p.grad if p.grad is None else p.grad.to_dense() for name, p in self.parameters.items()}
        self._model.zero_grad()
        return gradient

    def sample(self, tensors: Tensors) -> dict[str, torch.Tensor]:
        found = {name: tensors.get(name) for name in self.parameters}
        return {
            name: torch.zeros(math.ceil(self.parameters[name].numel() / self._stride), dtype=torch.float64)
            if tensor is None
            else tensor.to_dense().reshape(-1)[:: self._stride].double()
            for name, tensor in found.items()
        }

    def explain(
        self, step: int, gain: float, seen: Tensors, previous: Tensors | None, names: Sequence[str]
    ) -> Finding | None:
        """Fit `seen`, by least squares, as a weighted sum of each rank's micro-batches and the `previous` gradient.

        Both are samples. Returns None if no such sum fits on `names`.
        """

        def joined(sample: Tensors) -> torch.Tensor:
            return torch.cat([tensor for name in names if (tensor := sample[name]) is not None])

        plan, target, columns = self._plan, joined(seen), []
        terms = plan.accumulation * plan.ranks
        if len(target) < 4 * terms:  # so few values would fit anything
            return None
        for _ in self._backwards(step, gain):
            columns.append(joined(self.sample({name: p.grad for name, p in self.parameters.items()})))
            self._model.zero_grad()
        basis = torch.stack(columns + ([joined(previous)] if previous else []), dim=1)
        fit = torch.linalg.lstsq(basis, target[:, None], driver="gelsd")
        weights = fit.solution[:, 0]
        if fit.rank < terms or (basis @ weights - target).norm() > plan.tolerance * target.norm():
            return None
        closeness = max(2 * plan.tolerance, 0.01)
        if previous and abs(leftover := float(weights[-1])) > closeness:
            share = "" if abs(leftover - 1) < closeness else f"{times(leftover)} "
            return Finding("leftover", f"the gradient still holds {share}that of the step before", names, leftover)
        text = in_words(weights[:terms].view(plan.accumulation, plan.ranks), closeness)
        if text and len(names) < len(self.parameters) / 2:
            text += f", for {listed(names)}"
        return Finding("batches", text, names) if text else None

    def _backwards(self, step: int, gain: float, alike: bool = False) -> Iterator[None]:
        plan = self._plan
        for micro, rank in itertools.product(range(plan.accumulation), range(plan.ranks)):
            with self._workload.blamed("fails in one process"):
                (self._loss(step, micro, rank, alike) * (gain / (plan.accumulation * plan.ranks))).backward()
            self._beat()
            yield

    def _loss(self, step: int, micro: int, rank: int, alike: bool = False) -> torch.Tensor:
        batch = self._workload.batch(step, micro, rank)
        return self._workload.loss(self._model, dict(batch) if alike else batch, torch.device("cpu"))

"""One process in fp32 on the CPU, and what its micro-batches tell about a gradient that differs from its own."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence

import torch

from gradtap.errors import BadValueError
from gradtap.text import listed
from gradtap.verify.comparison import Finding, name_factor, times
from gradtap.verify.plan import Plan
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

    def gradient(self, step: int, gain: float) -> dict[str, torch.Tensor | None]:
        """Of the whole batch."""
        self._model.zero_grad()
        for _ in self._backwards(step, gain):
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
        text = _in_words(weights[:terms].view(plan.accumulation, plan.ranks), closeness)
        if text and len(names) < len(self.parameters) / 2:
            text += f", for {listed(names)}"
        return Finding("batches", text, names) if text else None

    def _backwards(self, step: int, gain: float) -> Iterator[None]:
        plan = self._plan
        for micro, rank in itertools.product(range(plan.accumulation), range(plan.ranks)):
            with self._workload.blamed("fails in one process"):
                (self._loss(step, micro, rank) * (gain / (plan.accumulation * plan.ranks))).backward()
            self._beat()
            yield

    def _loss(self, step: int, micro: int, rank: int) -> torch.Tensor:
        return self._workload.loss(self._model, self._workload.batch(step, micro, rank), torch.device("cpu"))


def _in_words(weights: torch.Tensor, closeness: float) -> str | None:
    """`weights[micro, rank]` says how many times that micro-batch counts. All ones would be right."""
    micros, ranks = weights.shape
    margin = closeness * float(weights.abs().max())
    if (weights - weights.mean()).abs().max() <= margin:
        return None
    if (weights - weights.mean(1, keepdim=True)).abs().max() <= margin:
        return _counting(weights.mean(1).tolist(), ("micro-batch", "micro-batches"), 1, closeness)
    if (weights - weights.mean(0, keepdim=True)).abs().max() <= margin:
        return _counting(weights.mean(0).tolist(), ("rank", "ranks"), 0, closeness)
    cells = [
        f"micro-batch {micro + 1} of rank {rank} counts {_rounded(float(weights[micro, rank]), margin):.3g} times"
        for micro, rank in itertools.product(range(micros), range(ranks))
        if abs(weights[micro, rank] - 1) > margin
    ]
    return listed(cells)


def _counting(weights: list[float], nouns: tuple[str, str], first: int, closeness: float) -> str:
    margin = closeness * max(map(abs, weights))
    counting = {index: weight for index, weight in enumerate(weights, first) if abs(weight) > margin}
    lost = [index for index in range(first, first + len(weights)) if index not in counting]
    factor = sum(counting.values()) / len(counting)
    if any(abs(weight - factor) > margin for weight in counting.values()):
        each = listed([f"{_rounded(weight, margin):.3g}" for weight in weights], 16)
        return f"the {nouns[1]} count {each} times, and not once each"

    def some(indices: list[int], verbs: tuple[str, str]) -> str:
        many = len(indices) > 1
        numbers = f"{indices[0]} to {indices[-1]}" if indices[2:] and indices[-1] - indices[0] < len(indices) else ""
        return f"{nouns[many]} {numbers or listed(list(map(str, indices)))} of {len(weights)} {verbs[many]}"

    few = len(counting) <= len(lost)
    text = f"only {some(list(counting), ('counts', 'count'))}" if few else some(lost, ("is lost", "are lost"))
    if abs(factor - 1) > closeness:
        text += f", {'at' if few else 'and the others count at'} {times(name_factor(factor, (), closeness)[0])} the "
        text += "right weight"
    return text


def _rounded(weight: float, margin: float) -> float:
    return round(weight) if abs(weight - round(weight)) <= margin / 2 else weight

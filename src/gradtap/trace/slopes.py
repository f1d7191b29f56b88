"""Holding what a backward returned against the slope of its forward, by central differences on the recorded inputs."""

from __future__ import annotations

import contextlib
import enum
import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch

from gradtap.catching import catching
from gradtap.errors import UnsupportedError
from gradtap.internals import Dispatch
from gradtap.trace import randomness
from gradtap.trace.events import Operation, distance, is_plain, some_of, values_of

# By how much each value is moved, relative to itself. A step that is too small shows rounding, and a large one curves.
_STEPS, _STEPS_IN_16_BITS = (3e-3, 7e-4, 2e-4, 1.2e-2, 5e-2), (5e-2, 1.2e-1, 2e-2)
_TOLERANCE, _TOLERANCE_IN_16_BITS = 7e-3, 4e-2
_FIRST_DIRECTIONS, _DIRECTIONS = 3, 10
_CLEAR = 4
"""How many times the disagreement between two steps an error must be."""


COMMUNICATES = "it communicates, so one rank cannot replay it"


class Outcome(enum.Enum):
    RIGHT = enum.auto()
    WRONG = enum.auto()
    STEP = enum.auto()
    """The forward has no slope to speak of, as with rounding."""
    NOISY = enum.auto()


class Slope(NamedTuple):
    outcome: Outcome
    error: float = 0.0
    """Relative to the gradient's norm."""


class _Alone(Dispatch.module().TorchDispatchMode):  # type: ignore[misc]
    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if "c10d" in getattr(func, "namespace", ""):
            raise UnsupportedError(COMMUNICATES)
        return func(*args, **(kwargs or {}))


class Replay:
    """One call, with its inputs, random state and autocast. It is made before the call, and used in its backward."""

    def __init__(self, operation: Operation) -> None:
        self._function = operation.function.apply if operation.is_custom else operation.function  # type: ignore[attr-defined]
        self._kwargs, self._random = operation.kwargs, randomness.state()
        self._needs_gradient = [isinstance(one, torch.Tensor) and one.requires_grad for one in operation.args]
        # The forward may write to an activation. A weight it leaves alone, and the engine gathers it again.
        self.args = [_copy(one) if is_plain(one) and not _is_weight(one) else one for one in operation.args]
        self._device = next(one.device for one in operation.inputs if one.requires_grad)
        kind = self._device.type
        self._autocast = torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else None
        self._samples: list[torch.Tensor | None] = []
        self._wide: torch.dtype | None = None
        self._incoming: Mapping[int, torch.Tensor] = {}

    def note_result(self, outputs: Sequence[Any]) -> None:
        self._samples = [None if (values := values_of(one)) is None else some_of(values) for one in outputs]

    def prepare(self, incoming: Sequence[torch.Tensor | None], *, may_widen: bool) -> None:
        """Find the widest format in which it gives its result again. Kernels are often written for one alone."""
        self._incoming = {
            at: one for at, one in enumerate(incoming) if one is not None and self._samples[at] is not None
        }
        if not self._incoming:
            raise UnsupportedError("its results are no plain tensors")
        for self._wide in (torch.float64, torch.float32) * may_widen:
            with catching():  # A kernel refuses a format with an error of any kind.
                if self._repeats():
                    return
        self._wide = None
        if not self._repeats():
            raise UnsupportedError("it gives another result when it is called again with the same inputs")

    def differentiate(self, positions: Sequence[int]) -> dict[int, torch.Tensor]:
        """From now on it stands for its own backward, as under `create_graph`. Returns the gradients of that."""
        function, incoming = self._function, self._incoming

        def backward(*args: Any, **kwargs: Any) -> Sequence[torch.Tensor]:
            results = results_of(function(*args, **kwargs))
            outputs = [results[at] for at in incoming]
            given = [one.to(output.dtype) for one, output in zip(incoming.values(), outputs, strict=True)]
            return torch.autograd.grad(outputs, [args[at] for at in positions], given, create_graph=True)

        with self._as_recorded():
            args = self._with_gradients(self._widened_args())
            first, generator = backward(*args, **self._kwargs), torch.Generator(self._device).manual_seed(0)
            weights = [torch.randn(one.shape, generator=generator, device=one.device).to(one.dtype) for one in first]
            inputs = [args[at] for at in positions]
            terms = [(one * weight).sum() for one, weight in zip(first, weights, strict=True)]
            # The inputs are added times zero, since a backward that keeps no graph would leave none.
            second = torch.autograd.grad(torch.stack(terms + [one.sum() * 0 for one in inputs]).sum(), inputs)
        self._function, self._incoming = backward, dict(enumerate(weights))
        return dict(zip(positions, second, strict=True))

    def communicates(self, incoming: Sequence[torch.Tensor | None]) -> bool:
        """Whether its backward does, as where tensor parallelism sums an input's gradient over the ranks."""
        errors: list[Exception] = []
        with catching(errors.append), self._as_recorded():
            args = self._with_gradients(self._widened_args())
            outputs = zip(results_of(self._function(*args, **self._kwargs)), incoming, strict=False)
            total = sum((one * given).sum() for one, given in outputs if given is not None)
            torch.autograd.grad(total, list(itertools.compress(args, self._needs_gradient)), allow_unused=True)  # type: ignore[arg-type]
        return any(str(error).startswith(COMMUNICATES) for error in errors)

    @property
    def is_coarse(self) -> bool:
        given: list[Any] = [*self.args, *self._samples]
        tensors = (one for one in given if is_plain(one) and one.is_floating_point())
        return bool(self._autocast) or any(one.itemsize < 4 for one in tensors)

    def judge(self, gradients: Mapping[int, torch.Tensor]) -> Slope:
        """`gradients` are what backward gave for some arguments, by their positions. Those are moved together."""
        tolerance = _TOLERANCE_IN_16_BITS if self.is_coarse else _TOLERANCE
        steps = _STEPS_IN_16_BITS if self.is_coarse and not self._wide else _STEPS
        measured: dict[float, torch.Tensor] = {}
        for step in steps:
            measured[step] = torch.tensor([self._measure(gradients, step, n) for n in range(_FIRST_DIRECTIONS)])
            if max(_errors(measured[step])) < tolerance / 5:
                return Slope(Outcome.RIGHT)
            more = [self._measure(gradients, step, n) for n in range(_FIRST_DIRECTIONS, _DIRECTIONS)]
            measured[step] = torch.cat([measured[step], torch.tensor(more)])
            if max(_errors(measured[step])) < tolerance:
                return Slope(Outcome.RIGHT)
        if self._is_step(gradients):
            return Slope(Outcome.STEP)
        return _conclude([measured[step] for step in sorted(steps)], tolerance)

    def _measure(self, gradients: Mapping[int, torch.Tensor], step: float, number: int) -> tuple[float, float, float]:
        """The slope, what backward makes of it, and the size to expect of it. Direction 0 is along the gradient."""
        moved = claimed = squares = 0.0
        for sign in 1, -1:
            args = self._moved(gradients, sign * step, number)
            for at, gradient in gradients.items():
                claimed += sign * _dot(gradient, args[at] - self.args[at].to(args[at].dtype))
                squares += 0 if sign < 0 else _dot(scaled := gradient * self.args[at], scaled)
            moved += sign * sum(_dot(self._incoming[at], output) for at, output in self._run(args).items())
        return moved / (2 * step), claimed / (2 * step), math.sqrt(squares)

    def _moved(self, gradients: Mapping[int, torch.Tensor], step: float, number: int) -> list[Any]:
        args = self._widened_args()
        for at, gradient in gradients.items():
            values, generator = args[at], torch.Generator(gradient.device).manual_seed(number * len(args) + at)
            if number:
                change = torch.randn(values.shape, generator=generator, device=values.device)
                if values.dim() > 1 and values.shape[-1] == values.shape[-2] and torch.allclose(values, values.mT):
                    change = (change + change.mT) / math.sqrt(2)  # It may be defined for symmetric matrices alone.
            else:
                change = torch.where(gradient < 0, -1, 1) * values.sign()
            args[at] = _copy(values).add_(values.nan_to_num(0, 0, 0) * change * step)
        return args

    def _is_step(self, gradients: Mapping[int, torch.Tensor]) -> bool:
        """A smooth function moves in proportion to its input. Rounding jumps, or stays."""
        start, changes = self._run(self._widened_args()), []
        if any(_has_few_levels(output, self.args[at]) for output in start.values() for at in gradients):
            return True
        for step in 5e-2, 1e-2:
            outputs = self._run(self._moved(gradients, step, 1))
            changes.append(
                torch.cat([some_of(outputs[at].float() - start[at].float(), 1 << 14) / step for at in start])
            )
        return not changes[1].nan_to_num(0, 0, 0).any() or distance(*changes) > 0.6

    def _repeats(self) -> bool:
        outputs, limit = self._run(self._widened_args()), 5e-2 if self.is_coarse else 1e-3
        is_wide = self._wide is None or all(output.itemsize >= 4 for output in outputs.values())
        return is_wide and all(distance(some_of(outputs[at]), self._samples[at]) < limit for at in outputs)  # type: ignore[arg-type]

    def _widened_args(self) -> list[Any]:
        return [self._widened(one) for one in self.args]

    def _widened(self, value: Any) -> Any:
        if not is_plain(value):
            return value
        is_narrow = self._wide and value.is_floating_point() and 1 < value.itemsize < self._wide.itemsize
        return value.detach().to(self._wide) if is_narrow else value.detach() if _is_weight(value) else _copy(value)

    def _with_gradients(self, args: Sequence[Any]) -> list[Any]:
        return [_with_gradient(one) if needs else one for one, needs in zip(args, self._needs_gradient, strict=True)]

    def _run(self, args: Sequence[Any]) -> dict[int, torch.Tensor]:
        with self._as_recorded():
            outputs = results_of(self._function(*self._with_gradients(args), **self._kwargs))
        return {at: outputs[at].detach() for at in self._incoming}

    @contextlib.contextmanager
    def _as_recorded(self) -> Iterator[None]:
        is_on = bool(self._autocast) and not self._wide
        autocast = torch.autocast(self._device.type, self._autocast, is_on, cache_enabled=False)
        with randomness.replaying(self._random), autocast, torch.enable_grad(), _Alone():
            yield


def results_of(returned: Any) -> Sequence[Any]:
    """As autograd numbers them. A function may return one, or several."""
    return returned if isinstance(returned, list | tuple) else [returned]


def _has_few_levels(output: torch.Tensor, given: torch.Tensor) -> bool:
    """As a sign has that is multiplied by a mean. Small moves change only that mean, and smoothly."""
    if output.shape != given.shape:
        return False
    output, given = (one.detach().flatten()[: 1 << 14].float() for one in (output, given))
    return 0 < 4 * len(output[output != 0].unique()) <= len(given[output != 0].unique())


def _errors(measured: torch.Tensor, other: torch.Tensor | None = None) -> tuple[float, float]:
    """Along the gradient, and in random directions: how far the slopes lie from backward's, or from other slopes."""
    slopes, claimed, sizes = measured.double().unbind(1)
    errors = slopes - claimed if other is None else (slopes - claimed) - (other[:, 0] - other[:, 1])
    size = max(float(sizes[0]), float(slopes[1:].square().mean().sqrt()), 1e-300)
    along = float(errors[0].abs()) / max(abs(float(slopes[0])), abs(float(claimed[0])), size)
    across = float(errors[1:].square().mean().sqrt()) / size
    return (along, across) if math.isfinite(along + across) else (math.inf, math.inf)


def _conclude(measured: Sequence[torch.Tensor], tolerance: float) -> Slope:
    """Each kind of direction is judged at the two steps that agree best. A slope of 0 is lost in rounding."""
    pairs = [pair for pair in itertools.pairwise(measured) if all(one[:, 0].all() for one in pair)]
    found, is_along_right = [], False
    for kind in (0, 1) if pairs else ():
        best = min(pairs, key=lambda pair: _errors(*pair)[kind])
        error = min(_errors(one)[kind] for one in best)
        is_along_right |= not kind and error < tolerance
        if math.isfinite(error) and error > max(tolerance, _CLEAR * _errors(*best)[kind]):
            found.append(Slope(Outcome.WRONG, error))
    return max(found, key=lambda slope: slope.error, default=Slope(Outcome.RIGHT if is_along_right else Outcome.NOISY))


def _dot(a: torch.Tensor, b: torch.Tensor) -> float:
    wide = torch.promote_types(b.dtype, torch.float32)
    return float((a.to(wide) * b).nan_to_num_(0, 0, 0).sum(dtype=torch.float64)) if not b.isnan().all() else math.nan


def _copy(tensor: torch.Tensor) -> torch.Tensor:
    """With the same strides, on which compiled code insists. An expanded tensor cannot have them."""
    if 0 in tensor.stride():
        return tensor.detach().clone()
    return tensor.new_empty_strided(tensor.shape, tensor.stride()).copy_(tensor.detach())


def _with_gradient(tensor: torch.Tensor) -> torch.Tensor:
    """A leaf could not be written to."""
    return _Alias.apply(tensor, torch.empty(0, requires_grad=True))  # type: ignore[no-any-return]


class _Alias(torch.autograd.Function):
    @staticmethod
    def forward(_: Any, tensor: torch.Tensor, __: torch.Tensor) -> torch.Tensor:
        return tensor.data


def _is_weight(tensor: torch.Tensor) -> bool:
    return isinstance(tensor, torch.nn.Parameter)

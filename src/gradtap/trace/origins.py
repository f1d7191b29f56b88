"""Where a NaN or an infinity began. A result takes over the origin of its input, or else it is one."""

from __future__ import annotations

import contextlib
import dataclasses
import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch.autograd.function import BackwardCFunction
from torch.utils.weak import WeakIdKeyDictionary

from gradtap.engines.leaves import NO_TASK, current_node, current_task
from gradtap.internals import Autograd
from gradtap.places import Place, is_engine_calling
from gradtap.trace.events import Graph, Observer, Operation, values_of
from gradtap.trace.tracer import Tracer

_UNINITIALISED = ("empty", "new_empty", "resize")
_PLACE = "gradtap"
_ABSURD = 2.0**64


@dataclass(frozen=True)
class Origin:
    operation: str
    place: Place
    is_nan: bool
    micro_batch: int
    sample: int | None = None
    inputs: str = ""
    """What the operation was given, in words."""
    is_backward: bool = False
    is_given: bool = False
    """Whether the operation did not make it, but found it in a weight, a buffer or the batch."""
    weight: str = ""
    may_be_overflow: bool = True
    is_mask: bool = False
    """Whether it is an infinity that the script has written itself."""


class Origins(Observer):
    def __init__(self, tracer: Tracer) -> None:
        self._tracer, self._known = tracer, WeakIdKeyDictionary()
        self._of_nodes: dict[Any, Origin] = {}
        self._hooks: list[Any] = []
        self.of_loss: Origin | None = None
        """Of the first loss in this step that is not finite."""
        self.of_gradient: Origin | None = None
        """A parameter's, or one that a stage sends back."""
        self._of_input: Origin | None = None
        """Of another leaf's gradient, which checkpointing or the script may hand to a further backward."""
        self._input_task = NO_TASK
        self._leaf: Any = None
        self.is_held = False
        """Whether the gradient is that of an attached model, and no hook has made it finite."""
        self.of_last_scalar: Origin | None = None
        """Of the last single number that backward could be called on."""
        self.error: Exception | None = None

    def failed(self, error: Exception) -> None:
        self.error = error

    def step_ended(self) -> None:
        self.of_loss = self.of_gradient = self.of_last_scalar = self._of_input = None

    def after(self, operation: Operation) -> None:
        if operation.name.startswith(_UNINITIALISED) or not operation.outputs:
            return
        if not operation.is_custom and is_engine_calling():  # Its buffers hold anything, and its loss scale overflows.
            if origin := next(filter(None, map(self._known.get, operation.inputs)), None):
                for output in operation.outputs:
                    self._known[output] = origin
            return
        for output in operation.outputs:
            node: Any = operation.node or output.grad_fn
            if node is not None:
                node.metadata.setdefault(_PLACE, (operation.name, operation.place))
            if (values := values_of(output)) is None or _is_finite(values):
                self._known.pop(output, None)
            elif not operation.is_custom or output not in self._known:
                self._known[output] = self._origin_of(operation, values)
            if node is not None and not output.dim():
                self.of_last_scalar = self._known.get(output)

    def _origin_of(self, operation: Operation, result: torch.Tensor) -> Origin:
        is_nan, index = _first_bad(result)
        sample = self._tracer.sample_at(result.shape, index)
        own = Origin(operation.name, operation.place, is_nan, self._tracer.micro_batch, sample)
        is_written = any(one is operation.result for one in operation.inputs) or operation.name == "setitem"
        given = operation.inputs[is_written:]
        found: list[Origin | None] = [self._known.get(one) for one in operation.inputs[:is_written]]
        found += [self._known.get(one) or self._as_given(one, own) for one in given]
        if blamed := [origin for origin in found if origin and not origin.is_mask]:
            return max(blamed, key=lambda origin: origin.is_nan)
        numbers = [one for one in (*operation.args, *operation.kwargs.values()) if isinstance(one, float)]
        is_mask = not is_nan and (any(found) or not all(map(math.isfinite, numbers)) or not operation.inputs)
        inputs = _describe(map(values_of, given), result.shape, index)
        return dataclasses.replace(own, inputs=inputs, is_mask=is_mask)

    def _as_given(self, tensor: torch.Tensor, user: Origin) -> Origin | None:
        if (values := values_of(tensor)) is None or _is_finite(values):
            return None
        (is_nan, index), slot = _first_bad(values), self._tracer.names.slot_of(tensor)
        return dataclasses.replace(
            user,
            is_nan=is_nan,
            is_given=True,
            weight=slot.names[0] if slot else "",
            sample=None if slot else self._tracer.sample_at(values.shape, index),
            inputs=f"{float(values[index])} at {list(index)} of a tensor of shape {list(values.shape)}",
            is_mask=not (is_nan or slot) and float(values[index]) < 0,
        )

    def backward_begins(self, graph: Graph) -> None:
        if not self._tracer.has_seen_forward:
            return
        if losses := [root for root in graph.roots if root.numel() == 1]:
            self._of_input = None
        self.of_loss = self.of_loss or next(filter(None, map(self._known.get, losses)), None)
        for node, later in () if self.of_loss or self.of_gradient else graph.nodes.items():
            if node.next_functions:  # An operation may have several nodes, of which only the last is known.
                node.metadata.setdefault(_PLACE, later.metadata[_PLACE] if later else ("", Place()))
                self._hooks.append(node.register_hook(self._node_ran))

    def backward_ended(self) -> None:
        leaf, self._leaf = self._leaf, None
        if leaf is not None and leaf.grad is not None and (values := values_of(leaf.grad)) is not None:
            self.is_held &= not _is_finite(values)
        self._of_nodes.clear()
        while self._hooks:
            self._hooks.pop().remove()

    def _node_ran(self, results: Sequence[Any], given: Sequence[Any]) -> None:
        with self._tracer.excusing(self):
            node = current_node()
            for (earlier, _), values in zip(node.next_functions, map(values_of, results), strict=False):
                if earlier is None or values is None or self.of_gradient or _is_finite(values):
                    continue
                origin = self._of_nodes.get(node) or self._origin_in_backward(node, values, given)
                if not origin.may_be_overflow and _overflows_too(values, given):
                    origin = dataclasses.replace(origin, may_be_overflow=True)  # The first may yet be masked.
                if earlier.next_functions:
                    met = self._of_nodes.get(earlier, origin)
                    self._of_nodes[earlier] = max(met, origin, key=lambda one: one.may_be_overflow)
                else:
                    self._reached(getattr(earlier, "variable", None), origin)

    def _reached(self, leaf: Any, origin: Origin) -> None:
        engines = [tap.engine for tap in self._tracer.names.taps]
        is_shown = leaf is not None and self._tracer.names.slot_of(leaf) is not None  # as FSDP2's unsharded one is
        self.is_held = is_shown or any(slot.parameter is leaf for engine in engines for slot in engine.slots)
        if self.is_held or isinstance(leaf, torch.nn.Parameter) or any(engine.pipelined for engine in engines):
            self.of_gradient, self._leaf = origin, leaf
        else:
            self._of_input, self._input_task = origin, current_task()

    def _origin_in_backward(self, node: Any, result: torch.Tensor, given: Sequence[Any]) -> Origin:
        incoming = [values for values in map(values_of, given) if values is not None]
        is_inherited, is_custom = not all(map(_is_finite, incoming)), isinstance(node, BackwardCFunction)
        if self._of_input and (is_inherited or (is_custom and self._input_task != current_task())):
            return self._of_input
        (name, place), (is_nan, index) = node.metadata[_PLACE], _first_bad(result)
        words = [f"a gradient of {_describe(incoming[:1], result.shape, index)}"] if incoming else []
        operands = list[torch.Tensor | None](incoming)
        for saved, noun in ("self", "an input"), ("other", "a second input"), ("result", "a result"):
            with contextlib.suppress(RuntimeError):  # Checkpointing gives a tensor out only once.
                if isinstance(tensor := Autograd.saved(node, saved), torch.Tensor):
                    operands.append(values_of(tensor))
                    words.append(f"{noun} of {_describe(operands[-1:], result.shape, index)}")
        # No loss scale takes an operation out of fp32's range, unless it is absurd or there is fp16 inside.
        is_large = is_custom or any(one is not None and (one.abs() > _ABSURD).any() for one in operands)
        is_narrow = any(one.dtype is torch.float16 for one in (result, *incoming))
        return Origin(
            f"{name} ({node.name()})" if name else node.name(),
            *(place, is_nan, self._tracer.micro_batch, self._tracer.sample_at(result.shape, index)),
            inputs=" and ".join(words),
            is_backward=True,
            may_be_overflow=is_narrow or (is_large and not is_nan) or is_inherited,
        )


def _is_finite(values: torch.Tensor) -> bool:
    """A sum is the quickest look, but may overflow by itself."""
    return math.isfinite(values.sum()) or bool(values.isfinite().all())


def _overflows_too(result: torch.Tensor, given: Sequence[Any]) -> bool:
    """Whether a narrowing to fp16 has left more values that are not finite than it got."""
    wider = [one for one in map(values_of, given) if one is not None and one.dtype is not torch.float16]
    alike = (one for one in wider if one.shape == result.shape)
    return result.dtype is torch.float16 and any(result.isfinite().sum() < one.isfinite().sum() for one in alike)


def _first_bad(values: torch.Tensor) -> tuple[bool, tuple[int, ...]]:
    """Whether there is a NaN, and the index of the first one, or else of the first infinity."""
    is_nan = bool((bad := values.isnan()).any())
    first = (bad if is_nan else values.isinf()).flatten().byte().argmax().cpu()
    return is_nan, tuple(map(int, torch.unravel_index(first, values.shape)))


def _describe(tensors: Iterable[torch.Tensor | None], shape: torch.Size, index: tuple[int, ...]) -> str:
    """The values that made one element, where the shapes tell them; else their range."""

    def describe(values: torch.Tensor) -> str:
        sizes = zip(reversed(values.shape), reversed(shape), strict=False)
        if values.dim() <= len(shape) and all(own in (1, size) for own, size in sizes):
            return f"{float(values.expand(shape)[index]):.4g}"
        return f"values from {float(values.min()):.4g} to {float(values.max()):.4g}"

    return " and ".join(describe(values) for values in tensors if values is not None)

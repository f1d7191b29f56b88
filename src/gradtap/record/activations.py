"""Measuring what some modules return, and its gradient, by sample. Nothing here waits for the device."""

from __future__ import annotations

import fnmatch
import functools
import itertools
import weakref
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import nn

from gradtap import cuda
from gradtap.catching import catching
from gradtap.engines.backward import inside_backward
from gradtap.engines.base import Engine
from gradtap.engines.hooks import Hooks
from gradtap.engines.losses import Pass
from gradtap.engines.pytorch import dtensor
from gradtap.errors import BadValueError
from gradtap.internals import Core, map_only
from gradtap.layout.batches import is_time_first, sample_dim, takes_time_first, tensors_in
from gradtap.layout.catalog import Entry
from gradtap.layout.names import layer_of, walk_modules

_MOST_CALLS = 1 << 16
"""In one step. A script may run any number of forwards that no step follows."""

_OUTSIDE_CUDA_GRAPHS = [tag for name, tag in torch.Tag.__members__.items() if name == "cudagraph_unsafe"]
"""A replay would not call the operators. Where torch has no such tag, their operand on the host keeps them out."""

_is_transforming = Core.is_transforming(Core.module())


class Measured(NamedTuple):
    """One output, or its gradient."""

    row: int
    micro_batch: int
    is_gradient: bool
    numel: int
    figures: torch.Tensor
    """The norm of each sample, or of the whole if the samples cannot be told. Then, of an output, its two extremes."""
    has_samples: bool


def module_names(entries: Sequence[Entry], wanted: Sequence[str]) -> list[str]:
    """With no patterns, those that `by="layer"` gives. They come from the parameters, so all stages have the same."""
    if not wanted:
        return list(dict.fromkeys(layer_of(entry.name) for entry in entries if "." in entry.name))
    paths = (itertools.accumulate(name.split(".")[:-1], "{}.{}".format) for entry in entries for name in entry.names)
    names = list(dict.fromkeys(itertools.chain.from_iterable(paths)))
    for pattern in wanted:
        if not fnmatch.filter(names, pattern):
            raise BadValueError(
                f"activations={pattern!r} matches no module that holds parameters. A glob covers the whole name, as "
                f"in '*.mlp'. The modules begin with {', '.join(map(repr, names[:4]))}."
            )
    return [name for name in names if any(fnmatch.fnmatchcase(name, pattern) for pattern in wanted)]


class Activations:
    def __init__(self, engine: Engine[Any], entries: Sequence[Entry], names: Sequence[str], hooks: Hooks) -> None:
        self.names, self.is_on, self.batch_size = names, True, 0
        self.order: dict[int, None] = {}
        """The rows of this rank's modules, in the order in which they have first returned."""
        self._engine, self._is_time_first = engine, False
        self._measured: list[tuple[Measured, Pass | None]] = []
        self._counts: Counter[tuple[int, bool]] = Counter()
        self._number = next(_numbers)
        _by_number[self._number] = self
        torch.compiler.assume_constant_result(_is_called_by_export)  # Not on import, since this imports the compiler.
        modules = modules_by_name(engine, entries)
        self.has_modules = not modules.keys().isdisjoint(names)
        for row, name in enumerate(names):
            for module in modules.get(name, ()):
                key = torch.tensor([self._number, row], device="cpu")  # A number would be compiled in, for each block.
                hooks.after_forward(module, functools.partial(self._returned, row, key))
        for module in (one for root in engine.all_modules for one in root.modules() if takes_time_first(one)):
            hooks.before_forward(module, self._sequence_begins)

    def take(self) -> list[Measured]:
        """Only now is it known which of autograd's passes have gone into the gradient."""
        measured, self._measured, self._counts = self._measured, [], Counter()
        losses = self._engine.backward.losses
        return [
            one._replace(micro_batch=its.micro_batch) if its else one
            for one, its in measured
            if its is None or (losses and its.part_of is losses.values)
        ]

    def _sequence_begins(self, args: Any, kwargs: Any) -> None:
        self._is_time_first |= is_time_first(tensors_in([args, kwargs]), self.batch_size)

    def _returned(self, row: int, key: torch.Tensor, result: Any) -> Any:
        found = [one for one in tensors_in([result]) if one.is_floating_point() and one.dim()]
        if not found or _is_exporting():
            return result
        output = found[0]
        if torch.compiler.is_dynamo_compiling():
            is_measured = torch.is_grad_enabled() and type(output) is torch.Tensor
            return _replaced(result, output, torch.ops.gradtap.output(output, key)) if is_measured else result
        self.order.setdefault(row)  # Also without a graph, which is how reentrant checkpointing runs first.
        if not (self.is_on and torch.is_grad_enabled()) or cuda.is_capturing() or _is_transforming():
            return result
        with catching():
            measured = self._measure(row, output, is_gradient=False)
            if output.requires_grad:  # It counts once backward comes by, and so only once if it is recomputed.
                output.register_hook(functools.partial(_arrived, weakref.ref(self), row, measured))
            elif measured and not inside_backward():
                self._add(measured)
        return result

    def _measure(self, row: int, tensor: torch.Tensor, *, is_gradient: bool) -> Measured | None:
        values = dtensor.local_tensor(tensor)
        if not values.numel() or any(placement.is_partial() for placement in getattr(tensor, "placements", ())):
            return None
        dim = None if self._is_time_first else sample_dim(values.shape, self.batch_size)
        by_sample = values[None] if dim is None else values.movedim(dim, 0).unflatten(0, (self.batch_size, -1))
        wide = torch.promote_types(values.dtype, torch.float32)
        figures = torch.linalg.vector_norm(by_sample, dim=tuple(range(1, by_sample.dim())), dtype=wide)
        if not is_gradient:
            figures = torch.cat([figures, torch.stack(torch.aminmax(values))])
        return Measured(row, 0, is_gradient, values.numel(), figures, dim is not None)

    def _add(self, measured: Measured | None) -> None:
        if measured is None or len(self._measured) >= _MOST_CALLS:
            return
        backward, key, its = self._engine.backward, (measured.row, measured.is_gradient), None
        if self._engine.pipelined or backward.losses is None:
            micro_batch, self._counts[key] = self._counts[key], self._counts[key] + 1
        elif inside_backward():
            micro_batch, its = max(len(backward.losses.values) - 1, 0), backward.losses.running()
        else:
            micro_batch = len(backward.losses.values)
        if not backward.muted:
            self._measured.append((measured._replace(micro_batch=micro_batch), its))


def _is_exporting() -> bool:
    """An export does without Dynamo unless it is strict, and only then is there no other sign of it."""
    if torch.compiler.is_dynamo_compiling():
        return _is_called_by_export()
    return torch.compiler.is_compiling() or torch.jit.is_tracing()


def _is_called_by_export() -> bool:
    """Dynamo calls this, and does not trace it. Before torch 2.13 it would take `is_exporting()` to be always true."""
    return hasattr(torch.compiler, "is_exporting") and torch.compiler.is_exporting()


def _arrived(reference: Callable[[], Activations | None], row: int, output: Measured | None, gradient: Any) -> None:
    if not torch.compiler.is_dynamo_compiling() and (activations := reference()) and gradient is not None:
        with catching():
            activations._add(output)
            activations._add(activations._measure(row, gradient, is_gradient=True))


def modules_by_name(engine: Engine[Any], entries: Sequence[Entry]) -> dict[str, set[nn.Module]]:
    """A stage numbers its own layers from 0, so a module is found by going up from its parameters."""
    outermost: dict[tuple[int, str], nn.Module] = {}
    paths: dict[nn.Module, tuple[int, list[str]]] = {}
    for chunk, root in enumerate(engine.all_modules):
        for prefix, module in walk_modules(root):
            outermost.setdefault((chunk, prefix[:-1]), module)
            paths.setdefault(module, (chunk, prefix.split(".")[:-1]))
    found: dict[str, set[nn.Module]] = {}
    for slot in filter(None, (entry.slot for entry in entries)):
        for name, site in itertools.product(slot.names, slot.sites):
            (chunk, local), parts = paths.get(site.module, (0, [])), name.split(".")[:-1]
            for up in range(min(len(local), len(parts)) if _is_named(local, parts, len(slot.sites) > 1) else 0):
                module = outermost[chunk, ".".join(local[: len(local) - up])]
                found.setdefault(".".join(parts[: len(parts) - up]), set()).add(module)
    return found


def _is_named(local: Sequence[str], parts: Sequence[str], is_shared: bool) -> bool:
    """A tied weight has names for other modules too, and on the last stage it goes by the embedding's."""
    pairs = list(zip(reversed(local), reversed(parts), strict=False))
    return all(a == b for a, b in pairs) if is_shared else all(a == b or a.isdigit() for a, b in pairs[:1])


def _replaced(result: Any, old: torch.Tensor, new: torch.Tensor) -> Any:
    return new if result is old else map_only(torch.Tensor, lambda one: new if one is old else one, result)


def _in_graph(tensor: torch.Tensor, key: torch.Tensor, *, is_gradient: bool) -> torch.Tensor:
    """An operator is opaque to the compiler, which keeps it because the graph goes on from its copy."""
    number, row = key.tolist()
    activations = _by_number.get(number)
    if activations:
        activations.order.setdefault(row)
    if activations and activations.is_on and is_gradient == inside_backward() and not cuda.is_capturing():
        with catching():
            activations._add(activations._measure(row, tensor, is_gradient=is_gradient))
    return tensor.clone()


_numbers, _by_number = itertools.count(), weakref.WeakValueDictionary[int, Activations]()
_operators = torch.library.Library("gradtap", "FRAGMENT")
for _name in "output", "gradient":
    _operators.define(f"{_name}(Tensor tensor, Tensor key) -> Tensor", tags=_OUTSIDE_CUDA_GRAPHS)
    _operators.impl(_name, functools.partial(_in_graph, is_gradient=_name == "gradient"), "CompositeExplicitAutograd")
    torch.library.register_fake(f"gradtap::{_name}", lambda tensor, key: torch.empty_like(tensor), lib=_operators)
torch.library.register_autograd(
    "gradtap::output",
    lambda context, gradient: (torch.ops.gradtap.gradient(gradient, *context.saved_tensors), None),
    setup_context=lambda ctx, inputs, output: ctx.save_for_backward(inputs[1]),
    lib=_operators,
)

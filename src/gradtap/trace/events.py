"""What an observer is told."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import nn

from gradtap.internals import DTensor
from gradtap.layout.batches import tensors_in
from gradtap.places import Place, here

LOSSES = ("_loss", "cross_entropy", "with_logits", "kl_div")
"""How the names of torch's losses end."""


@dataclass(eq=False)
class Invocation:
    """An observer may replace its arguments before it runs, and its result afterwards."""

    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    module_name: str
    result: Any = field(default=None, init=False)

    @functools.cached_property
    def place(self) -> Place:
        """It must first be asked for while the call is under way."""
        return here(self.module_name)

    @functools.cached_property
    def inputs(self) -> list[torch.Tensor]:
        return tensors_in((self.args, self.kwargs))

    @functools.cached_property
    def outputs(self) -> list[torch.Tensor]:
        return tensors_in((self.result,))

    def argument(self, position: int, name: str, default: Any = None) -> Any:
        return self.args[position] if position < len(self.args) else self.kwargs.get(name, default)


@dataclass(eq=False)
class ModuleCall(Invocation):
    module: nn.Module
    depth: int
    """How many other modules' calls it is inside."""


@dataclass(eq=False)
class Operation(Invocation):
    """A call of one of torch's functions, or the forward of a custom `autograd.Function`."""

    name: str
    """`add` for `torch.add`, `add_`, `__radd__` and their like."""
    function: Callable[..., Any]
    is_custom: bool = False
    node: Any = None
    """Of a custom function that autograd records: what will run its backward. Its outputs get that only later."""
    awaits_context: bool = False
    """Of one that has a `setup_context`: whether autograd records it shows only after its forward."""


@dataclass(eq=False)
class Graph:
    """That of a backward which is about to run."""

    roots: Sequence[torch.Tensor]
    is_nested: bool
    """Whether it runs inside another, as under reentrant checkpointing."""

    @functools.cached_property
    def nodes(self) -> dict[Any, Any]:
        """Each node, after one that hands it a gradient, and with that one."""
        found = dict.fromkeys(root.grad_fn for root in self.roots if root.grad_fn)
        for node in (queue := list(found)):
            for earlier, _ in node.next_functions:
                if earlier is not None and earlier not in found:
                    found[earlier] = node
                    queue.append(earlier)
        return found

    @property
    def leaves(self) -> dict[int, int]:
        """For the id of each tensor that it accumulates into, the place of that among the nodes."""
        return {id(node.variable): at for at, node in enumerate(self.nodes) if hasattr(node, "variable")}

    def around(self, node: Any) -> dict[Any, list[bool]]:
        """The nodes from which a gradient gets past this one to what lies before it, and by which of their edges."""
        before = {node}
        for one in (queue := [node]):
            queue += (found := {earlier for earlier, _ in one.next_functions if earlier} - before)
            before |= found
        later = (one for one in self.nodes if one not in before)
        edges = {one: [to in before and to is not node for to, _ in one.next_functions] for one in later}
        return {one: some for one, some in edges.items() if any(some)}

    def depending_on(self, source: Any) -> set[Any]:
        """The nodes whose gradient goes on to this one, and itself."""
        users: dict[Any, list[Any]] = {}
        for node in self.nodes:
            for earlier, _ in node.next_functions:
                users.setdefault(earlier, []).append(node)
        found = {source}
        for node in (queue := [source]):
            queue += [user for user in users.get(node, ()) if user not in found]
            found.update(users.get(node, ()))
        return found


class Observer:
    """Its errors never reach the script. After the first it is told nothing more."""

    def module_begins(self, call: ModuleCall) -> None:
        """Also inside backward, where a module is recomputed."""

    def module_ended(self, call: ModuleCall) -> None: ...

    def before(self, operation: Operation) -> None:
        """From the first call of a module until the next backward."""

    def after(self, operation: Operation) -> None: ...

    def backward_begins(self, graph: Graph) -> None: ...

    def backward_ended(self) -> None: ...

    def failed(self, error: Exception) -> None: ...


def values_of(tensor: torch.Tensor | None) -> torch.Tensor | None:
    """This rank's floats, if they can be read. An engine frees what it has gathered, and leaves the tensor."""
    local: Any = getattr(tensor, DTensor.local.text, tensor)
    if not is_plain(local) or not local.is_floating_point() or local.itemsize < 2 or not local.numel():
        return None
    with contextlib.suppress(RuntimeError):  # Recomputation may leave a placeholder, whose address cannot be taken.
        return local.detach() if (storage := local.untyped_storage()).nbytes() and storage.data_ptr() else None
    return None


def is_plain(value: object) -> bool:
    tensor: Any = value
    is_dense = type(tensor) in (torch.Tensor, nn.Parameter) and tensor.layout is torch.strided
    return is_dense and not tensor.is_meta and not tensor.is_nested


def some_of(values: torch.Tensor, count: int = 256) -> torch.Tensor:
    """A copy of a few values from all over the tensor."""
    size = values.numel()
    places = torch.arange(min(count, size), device=values.device) * (size // count | 1) % size
    return values.take(places) if size > count else values.flatten().clone()


def distance(values: torch.Tensor, reference: torch.Tensor) -> float:
    """Relative to the larger of the two. A mask's infinities do not count."""
    a, b = (tensor.double().nan_to_num(0, 0, 0) for tensor in (values, reference))
    return float((a - b).norm() / torch.maximum(a.norm(), b.norm()).clamp(min=1e-300))


def digest(tensor: torch.Tensor) -> float:
    """One number that depends on the values and on their order."""
    local: torch.Tensor = getattr(tensor, DTensor.local.text, tensor).detach()
    if not is_plain(local) or not local.numel() or local.is_complex() or not local.untyped_storage().nbytes():
        return 0.0
    values = some_of(local, 1 << 16).cpu().double().nan_to_num(1, 2, 3)
    return float(values.dot(torch.arange(len(values), dtype=torch.float64, device="cpu").sin_().add_(1.5)))

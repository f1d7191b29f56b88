"""Which code measures which tensors: the CPU's, a Triton kernel, or torch's own operations on an accelerator."""

from __future__ import annotations

import operator
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Literal, NamedTuple

import torch

from gradtap import waiting
from gradtap.internals import Tensor
from gradtap.kernels import fused
from gradtap.kernels.blocks import Tensors, in_memory_order, moved, numbers_on

Route = Callable[..., torch.Tensor]
"""Takes tensors, and perhaps a second operand for each. Returns an fp64 column for each, on their device."""

_IS_ON_HOST = operator.attrgetter("is_cpu")
_DTYPE, _DEVICE = operator.attrgetter("dtype"), operator.attrgetter("device")
_IS_ZERO_TENSOR = Tensor.is_zero_tensor(torch.Tensor)
_KIND = operator.attrgetter("device", "dtype", "__class__")


class Routes(NamedTuple):
    """The ways to one kind of figures. All but `on_host` are given tensors of one device and dtype."""

    name: str
    """That of the function in `fused.launch`."""
    on_host: Route
    on_accelerator: Route
    """The kernel has to agree with this before it is used."""
    second: Literal["tensors", "scales"] | None = None

    def columns(self, device: torch.device, tensors: Tensors, *others: Sequence[Any]) -> torch.Tensor:
        """One table on `device`, with a column for each tensor. The host does not wait for it."""
        if all(map(_IS_ON_HOST, tensors)) and not (tensors and fused.may_serve(tensors[0])):
            return moved(self.on_host(tensors, *others), device)
        operands = [tensors, *others]
        if all(map(_are_alike, self._tensors_among(operands))):
            return moved(self._measure(operands), device)
        if self.second != "tensors":
            operands[0] = list(map(in_memory_order, tensors))
        groups: dict[object, list[int]] = defaultdict(list)
        for at, kind in enumerate(zip(*map(_kinds, self._tensors_among(operands)), strict=True)):
            groups[kind].append(at)
        parts = [self._measure([[some[at] for at in group] for some in operands]) for group in groups.values()]
        table = torch.cat([moved(part, device) for part in parts], dim=1)
        order = numbers_on(device, [at for group in groups.values() for at in group], torch.int64)
        return torch.empty_like(table).index_copy_(1, order, table)

    def _tensors_among(self, operands: Sequence[Sequence[Any]]) -> Sequence[Tensors]:
        return operands if self.second == "tensors" else operands[:1]

    def _measure(self, operands: Sequence[Sequence[Any]]) -> torch.Tensor:
        """Within each operand the tensors are of one kind, so the first stands for all."""
        firsts = [some[0] for some in self._tensors_among(operands)]
        device, dtypes = firsts[0].device, tuple(tensor.dtype for tensor in firsts)
        suits = all(fused.may_serve(one) and one.is_contiguous() and one.device == device for one in firsts)
        if suits and fused.has_passed(self.name, device, dtypes, lambda: self._check(device, dtypes)):
            return self._kernel()(*operands)
        return (self.on_host if firsts[0].is_cpu else self.on_accelerator)(*operands)

    def _kernel(self) -> Route:
        kernel: Route = getattr(fused.launchers(), self.name)
        return kernel

    def _check(self, device: torch.device, dtypes: Sequence[torch.dtype]) -> None:
        operands: list[Sequence[Any]] = [fused.samples(device, dtype, shift) for shift, dtype in enumerate(dtypes)]
        if self.second == "scales":
            operands.append([1.0 + at for at in range(len(operands[0]))])
        fused.require_close(self._kernel()(*operands), self.on_accelerator(*operands))


def _are_alike(tensors: Tensors) -> bool:
    """That is the rule, and far quicker to confirm than to find by grouping."""
    views = type, _DTYPE, _DEVICE, _IS_ZERO_TENSOR
    return all(len(set(map(view, tensors))) == 1 for view in views) and all(map(torch.Tensor.is_contiguous, tensors))


def _kinds(tensors: Tensors) -> Iterator[object]:
    return zip(
        map(_KIND, tensors), map(torch.Tensor.is_contiguous, tensors), map(_IS_ZERO_TENSOR, tensors), strict=True
    )


def may_read(tensor: torch.Tensor) -> bool:
    """Whether this thread may look at its values now."""
    return _IS_ON_HOST(tensor) or not waiting.is_forbidden()

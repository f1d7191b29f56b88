"""The plain parameters that `materialize` shows. Code may keep them, as an optimizer keeps its parameters."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch import nn

from gradtap.errors import PhaseError
from gradtap.internals import Core
from gradtap.layout.catalog import Entry

# What stays true of a stand-in between blocks. An optimizer asks for these when it is built or loads its state.
_FACTS = {
    *(getattr(torch.Tensor, name).__get__ for name in ("shape", "ndim", "dtype", "device", "layout", "is_cuda")),
    *(getattr(torch.Tensor, name).__get__ for name in ("requires_grad", "is_leaf", "retains_grad")),
    *(getattr(torch.Tensor, name) for name in ("size", "dim", "numel", "is_floating_point", "is_complex", "__hash__")),
}


class Expired(nn.Parameter):
    """A stand-in outside its block. Its values would be stale and a write would be lost, so any use of them raises."""

    @classmethod
    def __torch_function__(
        cls, func: Callable[..., Any], types: object, args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        if func not in _FACTS:
            raise PhaseError(
                "this parameter is a stand-in from an earlier materialize() block, and has values only inside a block "
                "that selects it. Move this code into one. To keep the values, take p.detach().clone() in the block."
            )
        with Core.without_subclasses(Core.module())():
            return func(*args, **(kwargs or {}))

    def __repr__(self) -> str:  # type: ignore[override]
        return f"<stand-in of shape {tuple(self.shape)}, outside materialize()>"


class StandIns:
    """Each parameter has the same stand-in in every block. Between blocks it holds no memory."""

    def __init__(self) -> None:
        self._made: dict[object, nn.Parameter] = {}

    @contextlib.contextmanager
    def showing(self, weights: Mapping[Entry, torch.Tensor]) -> Iterator[dict[Entry, nn.Parameter]]:
        parameters = {entry: self._revived(entry.name, weight) for entry, weight in weights.items()}
        try:
            yield parameters
        finally:
            for parameter in parameters.values():
                _expire(parameter)

    def _revived(self, name: str, weight: torch.Tensor) -> nn.Parameter:
        key = name, weight.shape, weight.dtype, weight.device, weight.is_inference()
        if (known := self._made.get(key)) is None:
            known = self._made[key] = nn.Parameter(weight)
        else:
            known.__class__ = nn.Parameter
            known.data = weight
            known.requires_grad_(True)
        return known


def _expire(parameter: nn.Parameter) -> None:
    parameter.grad = None
    # Code that goes around `__torch_function__`, such as a backward after the block, finds NaN.
    with torch.inference_mode(parameter.is_inference()):
        parameter.data = parameter.data.new_full((), math.nan).expand(parameter.shape)
    parameter.__class__ = Expired

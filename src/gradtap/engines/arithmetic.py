"""The least precise arithmetic that went into a gradient, which says how far two runs may differ by rounding."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import nn

from gradtap.catching import catching
from gradtap.engines.inplace import plain_buffer
from gradtap.engines.losses import running_backward
from gradtap.internals import Autograd, Convolution

_VALUES = (256,) * 8 + (64,) * 56
"""How many are kept of each of the first gradients. A small model has few, and in a large one the head comes first."""

_ENOUGH_DISTINCT = 16

_CANCELLED = 1e-5
"""A gradient this small beside another may be what is left of terms that cancel, as for the bias of attention's keys.
That has few digits in any arithmetic."""


class Arithmetic:
    """Autocast leaves no mark on a model, but it does on autograd's graph.

    A compiled or recomputed part hides its graph. There it shows that a weight's gradient was widened from 16 bits.
    """

    def __init__(self) -> None:
        self._dtypes: set[torch.dtype] = set()
        self._samples: list[torch.Tensor] = []
        self._count, self._largest = 0, 0.0

    @property
    def wants_more(self) -> bool:
        return self._count < len(_VALUES)

    @property
    def is_known(self) -> bool:
        return bool(self._dtypes)

    def note(self, gradient: torch.Tensor | None) -> None:
        """Given what autograd offers. It does not wait for the device."""
        if gradient is None or torch.compiler.is_compiling():
            return
        if not self._dtypes:
            with catching():
                self._dtypes.update(_dtypes_in_graph(running_backward()[0]))
        self._dtypes.add(gradient.dtype)
        if (plain := plain_buffer(gradient)) is not None and plain.numel() >= _ENOUGH_DISTINCT:
            if not plain.untyped_storage().nbytes():  # An engine's own hook has moved it, and freed this.
                return
            size, self._count = _VALUES[self._count], self._count + 1
            rows = plain.detach()[: -(-size * len(plain) // plain.numel())]
            self._samples.append(rows.flatten()[:size].clone())

    def precision(self, model: nn.Module, device: torch.device, dtypes: Iterable[torch.dtype], is_scaled: bool) -> str:
        """ "bf16", "fp16", "tf32" or "fp32". `dtypes` are those of the weights."""
        samples, self._samples = [_distinct(one) for one in self._samples], []  # That waits for the device.
        sizes = [float(values.abs().max()) if len(values) else 0.0 for values in samples]
        self._largest = max([self._largest, *sizes])
        for values, size in zip(samples, sizes, strict=True):
            if size > _CANCELLED * self._largest:
                self._dtypes.add(_narrowest(values))
        found = {*dtypes, *self._dtypes}
        if torch.bfloat16 in found:
            return "bf16"
        if torch.float16 in found or is_scaled:
            return "fp16"
        return "tf32" if device.type == "cuda" and _allows_tf32(model) else "fp32"


def _dtypes_in_graph(roots: Iterable[Any]) -> Iterator[torch.dtype]:
    nodes = [root.grad_fn for root in roots if isinstance(root, torch.Tensor) and root.grad_fn]
    seen = set(nodes)
    while nodes:
        node = nodes.pop()
        yield from (gradient.dtype for gradient in Autograd.gradients_taken(node))
        nodes += (earlier := {one for one, _ in node.next_functions if one and one not in seen})
        seen |= earlier


def _distinct(sample: torch.Tensor) -> torch.Tensor:
    values = sample.float().cpu()
    distinct: torch.Tensor = values[values.isfinite()].unique()
    return distinct


def _narrowest(values: torch.Tensor) -> torch.dtype:
    """Made-up data gives round gradients in any arithmetic, but not many different ones in all the last bits."""
    if len(values) < _ENOUGH_DISTINCT or torch.equal(values, values.round()):
        return torch.float32
    for dtype in torch.bfloat16, torch.float16:
        if torch.equal(values.to(dtype).float(), values):
            # Rounding leaves finer digits in smaller values. Exact multiples of 1/64, say, have the same in all.
            top = values.abs().max().log2().floor().exp2()
            has_smaller = (values.abs() < top).sum() >= _ENOUGH_DISTINCT // 2
            spacing = torch.finfo(dtype).eps * top * (1 if has_smaller else 2)
            return dtype if values.remainder(spacing).any() else torch.float32
    return torch.float32


def _allows_tf32(model: nn.Module) -> bool:
    """Products use it only if they are told to, and cuDNN's layers unless they are told not to."""
    backends: Any = torch.backends
    kinds = Convolution.base(nn.modules.conv), nn.RNNBase
    if hasattr(backends, "fp32_precision"):  # With this newer way to say it, reading the older one may raise.
        products, layers = (one.fp32_precision == "tf32" for one in (backends.cuda.matmul, backends.cudnn.conv))
    else:
        products, layers = backends.cuda.matmul.allow_tf32, backends.cudnn.allow_tf32
    return bool(products or (layers and any(isinstance(module, kinds) for module in model.modules())))

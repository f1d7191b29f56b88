"""Turning dropout off in a whole process, so that two runs compute the same function."""

from __future__ import annotations

import functools
import weakref
from typing import Any

import torch
from torch import nn

from gradtap.internals import Dropout, Torch

_FUNCTIONS = ("dropout", "feature_dropout", "alpha_dropout", "feature_alpha_dropout")

_done: weakref.WeakSet[nn.Module] = weakref.WeakSet()


def turn_off(module: nn.Module, *_: object) -> None:
    """Fused kernels and stochastic depth take their rates from the modules, so those are changed too."""
    _turn_off_functions()
    if module in _done:
        return
    _done.add(module)
    for inner in module.modules():
        if isinstance(inner, Dropout.base(nn.modules.dropout)) or type(inner).__name__ == "StochasticDepth":
            inner.p = 0.0  # type: ignore[assignment]
        for name, value in vars(inner).items():
            if "drop" in name.lower() and isinstance(value, float) and 0 < value < 1:
                setattr(inner, name, 0.0)


@functools.cache
def _turn_off_functions() -> None:
    """`torch.nn.functional` looks these up at each call, so it does not matter how a script has imported its own."""
    for name in (name + suffix for name in _FUNCTIONS for suffix in ("", "_")):
        for home in (torch, Torch.functions(torch)):
            setattr(home, name, lambda input, *_, **__: input)
    attention = nn.functional.scaled_dot_product_attention

    @functools.wraps(attention)
    def without_dropout(*args: Any, **kwargs: Any) -> torch.Tensor:
        kwargs.pop("dropout_p", None)
        if len(args) > 4:
            args = (*args[:4], 0.0, *args[5:])
        return attention(*args, **kwargs)

    nn.functional.scaled_dot_product_attention = without_dropout

"""Checks of what users pass. They run inside a call, so a bad argument on one rank is raised on all."""

from __future__ import annotations

import math
import numbers
import os
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

import torch

from gradtap.errors import BadValueError
from gradtap.layout.catalog import Entry

T = TypeVar("T")


def shown(value: object) -> str:
    """An argument in words that are the same on all ranks if it is. A tensor is never formatted."""
    if isinstance(value, numbers.Real):
        return f"{float(value):.12g}"
    return repr(value)[:200] if isinstance(value, str | None) else "..."


def number(value: object, what: str) -> float:
    if isinstance(value, numbers.Real) or (isinstance(value, torch.Tensor) and value.numel() == 1):
        plain = isinstance(value, torch.Tensor) and not hasattr(value, "device_mesh")
        return float(_with_storage(value, what) if plain else value)  # type: ignore[arg-type]
    raise BadValueError(f"{what} must be a number, not {type(value).__name__}.")


def limit(value: object, what: str) -> float:
    if not (result := number(value, what)) >= 0:
        raise BadValueError(f"{what} must be zero or more, not {result}.")
    return result


def positive(value: object, what: str) -> float:
    if not 0 < (result := number(value, what)) < math.inf:
        raise BadValueError(f"{what} must be a positive number, not {result}.")
    return result


def integer(value: object, what: str, least: float = -math.inf, most: float = math.inf) -> int:
    if isinstance(value, bool) or not isinstance(value, numbers.Integral) or not least <= int(value) <= most:
        bounds = f" from {least}" * (least > -math.inf) + f" to {most:,}" * (most < math.inf)
        raise BadValueError(f"{what} must be a whole number{bounds}, not {value!r}.")
    return int(value)


def order(value: object) -> float:
    if not (result := math.inf if value == "inf" else number(value, "ord")) > 0:
        raise BadValueError(f"ord must be positive, such as 1, 2 or math.inf, not {result}.")
    return result


def factor(entry: Entry, value: object) -> float:
    return number(value, f"the factor for {entry.name!r}")


def device(value: Any) -> torch.device:
    try:
        return torch.empty(0, device=value).device
    except (AssertionError, RuntimeError, TypeError) as error:
        raise BadValueError(f"device={value!r} cannot be used: {str(error).splitlines()[0]}") from error


def path(value: object) -> str | os.PathLike[str]:
    if not isinstance(value, str | os.PathLike):
        raise BadValueError(f"expected the path of a file, not {type(value).__name__}.")
    return value


def by_entry(mapping: object, find: Callable[[Any], Entry], check: Callable[[Entry, Any], T]) -> dict[Entry, T]:
    """A mapping by name or parameter, checked, and in the model's order whatever order it came in."""
    if not isinstance(mapping, Mapping):
        raise BadValueError(f"expected a dict by name or parameter, not {type(mapping).__name__}.")
    given: dict[Entry, Any] = {}
    for key, value in mapping.items():
        entry = find(key)
        if given.setdefault(entry, value) is not value:
            raise BadValueError(f"{' and '.join(map(repr, entry.names))} is given twice, with different values.")
    return {entry: check(entry, given[entry]) for entry in sorted(given, key=lambda entry: entry.index)}


def tensor(entry: Entry, value: object) -> torch.Tensor:
    if not isinstance(value, torch.Tensor):
        raise BadValueError(f"the value for {entry.name!r} must be a tensor, not {type(value).__name__}.")
    if hasattr(value, "device_mesh"):
        raise BadValueError(f"the value for {entry.name!r} is a DTensor. Pass its full_tensor().")
    if value.is_complex() or value.is_meta:
        raise BadValueError(f"the value for {entry.name!r} must hold real numbers; it is complex or on 'meta'.")
    return _with_storage(value, f"the value for {entry.name!r}").to_dense()


def _with_storage(value: torch.Tensor, what: str) -> torch.Tensor:
    """Gemini and FSDP free a parameter's storage and leave its shape. Reading that would crash the process."""
    if value.layout == torch.strided and value.numel() and not value.data.untyped_storage().nbytes():
        raise BadValueError(f"{what} has no storage, since its engine has sharded it. Pass grads.weights[...] instead.")
    return value.detach()


def whole(entry: Entry, value: object) -> torch.Tensor:
    if (result := tensor(entry, value)).shape != entry.shape:
        raise BadValueError(
            f"{entry.name!r} has the shape {entry.shape}, but its value has {tuple(result.shape)}. Pass the full "
            "tensor, as the unwrapped model would have it, on every rank."
        )
    return result


def local(entry: Entry, value: object, shape: tuple[int, ...]) -> torch.Tensor:
    if (result := tensor(entry, value)).shape != shape:
        raise BadValueError(
            f"on this rank, autograd gives {entry.name!r} a gradient of shape {shape}, but the delivered one has "
            f"{tuple(result.shape)}. Deliver the local gradient, neither reduced nor sharded."
        )
    return result


def mask(entry: Entry, value: object) -> torch.Tensor:
    result = tensor(entry, torch.tensor(value) if isinstance(value, bool) else value)
    sizes = zip(reversed(result.shape), reversed(entry.shape), strict=False)
    if result.dim() > len(entry.shape) or any(size not in (1, full) for size, full in sizes):
        raise BadValueError(
            f"a mask of shape {tuple(result.shape)} does not broadcast to {entry.name!r}, of shape {entry.shape}. "
            "To select rows, pass mask[:, None]."
        )
    return result

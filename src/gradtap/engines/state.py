"""Finding a parameter's part of an optimizer's state, whatever the engine.

An optimizer keeps its state by the tensors that it steps, and those hold the master weights: one for one, or many in a
flat buffer. So a parameter's state lies in a state tensor where its master weight lies in the stepped one.
"""

from __future__ import annotations

import bisect
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import torch

from gradtap.internals import DTensor


class Record(NamedTuple):
    """A tensor that an optimizer steps, and what the optimizer remembers of it."""

    stepped: torch.Tensor
    state: Mapping[str, Any]


class Unplaceable(Exception):
    """The state does not hold one plain value for each element of a parameter. The message says what it is."""


def records_of(optimizers: Iterable[Any]) -> list[Record]:
    """A record for each tensor of some torch optimizers. It is empty until the tensor is first stepped."""
    found: dict[int, Record] = {}
    for optimizer in optimizers:
        # ZeRO-3 takes its tensors out of the groups between steps, so the state is searched as well.
        for stepped, state in optimizer.state.items():
            if isinstance(stepped, torch.Tensor) and isinstance(state, Mapping) and state:
                found[id(stepped)] = Record(stepped, state)
        for group in optimizer.param_groups:
            found.update({id(stepped): Record(stepped, {}) for stepped in group["params"] if id(stepped) not in found})
    return list(found.values())


def per_element_keys(records: Iterable[Record]) -> list[str]:
    """The keys under which some tensor has state of its own shape. For a scalar parameter, any number has that."""
    of_tensors, of_scalars, numbers = set[str](), set[str](), {"step"}
    for stepped, state in records:
        for key, value in state.items():
            if (shape := getattr(value, "shape", None)) == stepped.shape and isinstance(key, str):
                (of_tensors if shape else of_scalars).add(key)
            elif shape == ():
                numbers.add(key)
    return sorted(of_tensors | (of_scalars - numbers))


class StateFinder:
    """Finds the state under one key by the address of a master weight. It is valid while the optimizer is at rest."""

    def __init__(self, records: Iterable[Record], key: str) -> None:
        self._key = key
        by_address: dict[int, tuple[Record, torch.Tensor]] = {}
        self._ambiguous: set[int] = set()
        for record in records:
            if (local := _local(record.stepped)).numel():
                if (start := local.data_ptr()) in by_address and by_address[start][0].state and record.state:
                    self._ambiguous.add(start)
                if record.state or start not in by_address:
                    by_address[start] = record, local
        self._starts = sorted(by_address)
        self._records = [by_address[start] for start in self._starts]
        self._checked: dict[int, torch.Tensor | None] = {}

    def steps(self, master: torch.Tensor) -> bool:
        """Whether a master weight that is not empty lies in one of the stepped tensors."""
        return self._locate(master) is not None

    def find(self, master: torch.Tensor) -> torch.Tensor | None:
        """A view of the state, in the shape of a master weight that is not empty. None if there is no such state."""
        if (found := self._locate(master)) is None:
            return None
        at, offset = found
        if self._starts[at] in self._ambiguous:
            raise Unplaceable("kept twice, for two parameters that share their memory")
        record, stepped = self._records[at]
        if at not in self._checked:
            self._checked[at] = self._values(record, stepped)
        if (values := self._checked[at]) is None or (offset == 0 and master.shape == stepped.shape):
            return values
        if not (values.is_contiguous() and stepped.is_contiguous()):
            raise Unplaceable("laid out otherwise than the weights")
        return values.as_strided(master.shape, master.stride(), values.storage_offset() + offset)

    def _locate(self, master: torch.Tensor) -> tuple[int, int] | None:
        """The position of the tensor that holds `master`, and the number of elements that come before it there."""
        address = master.data_ptr()
        if (at := bisect.bisect_right(self._starts, address) - 1) < 0:
            return None
        stepped = self._records[at][1]
        offset = (address - self._starts[at]) // stepped.element_size()
        return (at, offset) if offset + master.numel() <= stepped.numel() and master.dtype is stepped.dtype else None

    def _values(self, record: Record, stepped: torch.Tensor) -> torch.Tensor | None:
        value, shape = record.state.get(self._key), record.stepped.shape
        if value is None:
            # Adafactor has a full second moment for vectors, and only factors of one for matrices.
            factors = [key for key, other in record.state.items() if _has_other_shape(other, shape)]
            if factors and len(shape) > 1:
                raise Unplaceable(f"missing, where the optimizer keeps {', '.join(map(repr, factors))} in other shapes")
            return None
        if not isinstance(value, torch.Tensor) or self._key == "step" or (shape and not value.shape):
            raise Unplaceable("not kept for each element")
        local = _local(value)
        if value.shape != shape or local.shape != stepped.shape or _splits(value) != _splits(record.stepped):
            raise Unplaceable(f"factored or rearranged, with the shape {tuple(value.shape)} for {tuple(shape)} weights")
        if _is_encoded(local, stepped):
            raise Unplaceable(f"quantized or scaled, as a {type(local).__name__} of {local.dtype}")
        if not local.untyped_storage().nbytes():
            raise Unplaceable("swapped out of memory")
        return local.detach() if local.requires_grad else local


def _local(tensor: torch.Tensor) -> torch.Tensor:
    return getattr(tensor, DTensor.local.text, tensor)


def _splits(tensor: torch.Tensor) -> object:
    return getattr(tensor, "placements", None)


def _has_other_shape(value: object, shape: torch.Size) -> bool:
    return isinstance(value, torch.Tensor) and value.dim() > 0 and value.shape not in (shape, (1,))


def _is_encoded(values: torch.Tensor, stepped: torch.Tensor) -> bool:
    """bitsandbytes keeps bytes, torchao a subclass that poses as floats, and Transformer Engine fp16 with a scale."""
    poses = type(values).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__ or values.layout != torch.strided
    plain_dtypes = (torch.float32, torch.float64, torch.bfloat16, stepped.dtype)
    return poses or values.dtype not in plain_dtypes

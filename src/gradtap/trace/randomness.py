"""The state of the default generators: torch's, unless it says otherwise."""

from __future__ import annotations

import contextlib
import ctypes
import hashlib
import pickle
import random
import sys
from collections.abc import Iterator

import torch

State = list[torch.Tensor]


def state() -> State:
    """The host's, and that of this process's GPU."""
    return [torch.get_rng_state(), *([torch.cuda.get_rng_state()] if torch.cuda.is_initialized() else ())]


def restore(saved: State) -> None:
    torch.set_rng_state(saved[0])
    for own in saved[1:]:
        torch.cuda.set_rng_state(own)


@contextlib.contextmanager
def replaying(saved: State) -> Iterator[None]:
    present = state()
    restore(saved)
    try:
        yield
    finally:
        restore(present)


def digests() -> list[str]:
    return list(map(_digest, state()))


def all_digests() -> dict[str, str]:
    """By library, with Python's and NumPy's."""
    states = {"random": random.getstate()}
    if numpy := sys.modules.get("numpy.random"):
        states["numpy"] = numpy.get_state(legacy=False)
    return {"torch": "".join(digests()), **{name: _hashed(pickle.dumps(one)) for name, one in states.items()}}


def has_drawn_since(earlier: list[str]) -> bool:
    """Seeding draws nothing. DeepSpeed's pipelines can do it for each layer."""
    devices = "cpu", "cuda"
    seeded = (_digest(torch.Generator(device).manual_seed(torch.initial_seed()).get_state()) for device in devices)
    return any(now not in others for now, *others in zip(digests(), earlier, seeded, strict=False))


def _digest(part: torch.Tensor) -> str:
    return _hashed(ctypes.string_at(part.data_ptr(), part.nbytes))


def _hashed(data: bytes) -> str:
    return hashlib.blake2b(data, digest_size=8).hexdigest()

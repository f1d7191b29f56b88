"""Counts the collectives that really reach the process group."""

import contextlib
from dataclasses import dataclass, field

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from gradtap.comm import piggyback


@dataclass
class Traffic:
    names: list[str] = field(default_factory=list)
    nbytes: int = 0
    """The size of each collective's largest tensor, summed."""


@contextlib.contextmanager
def without_piggybacking():
    """Figures go by all-reduce, as they do on GPUs or on many ranks, however few they are."""
    before, piggyback.STORE_BYTES = piggyback.STORE_BYTES, 0
    try:
        yield
    finally:
        piggyback.STORE_BYTES = before


@contextlib.contextmanager
def traffic():
    seen = Traffic()

    class Counting(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            if "c10d" in func.namespace:
                seen.names.append(func.__name__.split(".")[0])
                seen.nbytes += max((t.nbytes for t in tree_leaves(args) if isinstance(t, torch.Tensor)), default=0)
            return func(*args, **(kwargs or {}))

    with Counting():
        yield seen

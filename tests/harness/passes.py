"""How many bytes torch's operations would move on a GPU, counted on "meta" tensors.

Those have no values, so whatever would wait for one, as `item()` does, raises.
"""

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from gradtap import waiting
from gradtap.kernels import histogram, measure
from gradtap.kernels.sketch import Term, sketches
from gradtap.layout.pieces import Piece
from gradtap.layout.placement import Placement

META = torch.device("meta")
_OVERWRITING = {"copy_", "fill_", "zero_"}


class Moved(TorchDispatchMode):
    """Each operation reads all its inputs and writes all its outputs, with no credit for a cache."""

    def __init__(self):
        super().__init__()
        self.bytes = self.operations = 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        kwargs, name = kwargs or {}, function.overloadpacket.__name__
        result = function(*args, **kwargs)
        if function.is_view or "empty" in name or not (written := _size(result)):
            return result
        if name == "_to_copy" and args[0].is_cpu:
            assert kwargs.get("non_blocking"), "a blocking copy to the device is a synchronisation"
        read = [args[1:] if name in _OVERWRITING else args, [value for key, value in kwargs.items() if key != "out"]]
        if name == "index_select":  # It reads only what it selects.
            read = [args[1:], result]
        self.bytes += (0 if name.startswith("new_") else _size(read)) + written
        self.operations += 1
        if name in ("sum", "linalg_vector_norm") and (dtype := kwargs.get("dtype") or result.dtype) != args[0].dtype:
            # On CUDA a reduction first makes a converted copy, unless it only widens 16 bits to fp32.
            is_fused = args[0].dtype in (torch.float16, torch.bfloat16) and dtype == torch.float32
            self.bytes += 0 if is_fused else 2 * args[0].numel() * dtype.itemsize
        return result


def _size(tree):
    tensors = [leaf for leaf in tree_leaves(tree) if isinstance(leaf, torch.Tensor) and leaf.is_meta]
    return sum(min(tensor.nbytes, tensor.untyped_storage().nbytes()) for tensor in tensors)


def _sketch(tensors):
    terms = [Term(0, str(at), Piece(tensor, Placement(tuple(tensor.shape)))) for at, tensor in enumerate(tensors)]
    return sketches(terms, 1, 64, 0, META)


# For each call, how many operands it reads, and its local work.
CALLS = {
    "norms()": (1, lambda tensors: measure.squares(tensors, META)),
    "stats(), watch": (1, lambda tensors: measure.moments(tensors, META)),
    "histograms()": (1, lambda tensors: histogram.histograms(tensors, [1.0] * len(tensors), META)),
    "dots()": (2, lambda tensors: measure.products(tensors, tensors, META)),
    "sketch(64)": (1, _sketch),
}


def passes(call, tensors):
    """The bytes that a call moves over those of its operands, and its number of operations on the device."""
    operands, work = CALLS[call]
    with Moved() as moved, waiting.forbidden():
        work(tensors)
    return moved.bytes / (operands * sum(tensor.nbytes for tensor in tensors)), moved.operations

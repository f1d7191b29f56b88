"""Counting magnitudes by their leading bits. Read as integers, floats that are not negative keep their order."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

import torch

from gradtap.kernels.blocks import blocks, moved, scratch
from gradtap.layout.pieces import Piece

DIGIT_BITS = 16
DIGITS = 1 << DIGIT_BITS
INTEGERS = {torch.float32: torch.int32, torch.float64: torch.int64}


def count_digits(
    pieces: Iterable[Piece], dtype: torch.dtype, shift: int, prefixes: Sequence[int], device: torch.device
) -> torch.Tensor:
    """A row for each prefix: among the magnitudes whose bits begin with it, how many have each digit at `shift`.

    The magnitudes are without the pieces' scale, in `dtype`. Every NaN has the highest digit. No synchronisation.
    """
    integer = INTEGERS[dtype]
    by_scale: dict[float, list[torch.Tensor]] = {}
    for piece in pieces:
        by_scale.setdefault(piece.scale, []).append(piece.values)
    counts = torch.zeros(len(prefixes), DIGITS, dtype=torch.int64, device=device)
    for scale, tensors in by_scale.items():
        for block in blocks(tensors):
            values = block.flat(dtype)
            magnitudes = torch.abs(values, out=scratch(len(values), dtype, values.device, 1))
            bits = (magnitudes if scale == 1 else magnitudes.div_(scale)).view(integer)
            if shift + DIGIT_BITS == 8 * dtype.itemsize:
                bits.masked_fill_(magnitudes.isnan(), torch.iinfo(integer).max)
            bits.bitwise_right_shift_(shift)
            for row, prefix in zip(counts, prefixes, strict=True):
                digits = torch.sub(bits, (prefix << DIGIT_BITS) - 1, out=scratch(len(bits), integer, bits.device, 2))
                # What has another prefix goes to one of two more bins, at the ends.
                row += moved(_counted(digits.clamp_(0, DIGITS + 1))[1:-1], device)
    return counts


def _counted(bins: torch.Tensor) -> torch.Tensor:
    if bins.is_cpu:
        return torch.bincount(bins, minlength=DIGITS + 2)
    # On an accelerator, bincount waits for the host to learn the largest bin.
    ones = torch.ones((), dtype=torch.int64, device=bins.device).expand(len(bins))
    return ones.new_zeros(DIGITS + 2).index_add_(0, bins, ones)

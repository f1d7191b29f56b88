"""Gaussian noise that depends on a key and each element's position in the full parameter, and on nothing else."""

from __future__ import annotations

import math

import torch

from gradtap.kernels.positions import located, random_words
from gradtap.layout.pieces import Piece


def add_noise(piece: Piece, std: float, key: int) -> None:
    """Add to a reduced piece in place, a block at a time."""
    for mine, place in located(piece.values, piece.placement):
        words = random_words(_positions(place, mine.device), key)
        # The top 53 bits give a number strictly between -1 and 1, and the inverse of erf makes that normal.
        normal = words.bitwise_right_shift_(11).double().add_(0.5).mul_(2.0**-52).erfinv_()
        mine.copy_(normal.mul_(math.sqrt(2) * std * piece.scale).add_(mine))


def _positions(place: torch.Tensor, device: torch.device) -> torch.Tensor:
    positions = torch.full((), int(place.storage_offset()), dtype=torch.int64, device=device)
    for size, stride in zip(place.shape, place.stride(), strict=True):
        positions = positions[..., None] + torch.arange(size, device=device).mul_(stride)
    return positions

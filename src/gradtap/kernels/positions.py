"""Randomness that depends on an element's position in the full parameter, and so not on which rank holds it."""

from __future__ import annotations

import hashlib
from collections.abc import Iterator

import torch

from gradtap.kernels.blocks import block_size, scratch
from gradtap.layout.placement import Placement

# The constants of SplitMix64 (Steele, Lea and Flood, 2014), as signed integers.
SPLITMIX = _GAMMA, _FIRST, _SECOND = -0x61C8864680B583EB, -0x40A7B892E31B1A47, -0x6B2FB644ECCEEE15


def key_of(*parts: object) -> int:
    """62 bits that stand for the parts, in every process. Python's own hash of a string does not."""
    digest = hashlib.blake2b("\0".join(map(str, parts)).encode(errors="replace"), digest_size=8).digest()
    return int.from_bytes(digest, "little") >> 2


def random_words(positions: torch.Tensor, key: int) -> torch.Tensor:
    """64 random bits for each position, computed in place. No generator is involved, so the user's is left alone."""
    words = positions.mul_(_GAMMA).add_(key)
    for shift, factor in ((30, _FIRST), (27, _SECOND), (31, 1)):
        words.bitwise_xor_((words >> shift).bitwise_and_((1 << (64 - shift)) - 1)).mul_(factor)
    return words


def random_word(position: int, key: int) -> int:
    """The same bits as `random_words` gives one position, as an unsigned number."""
    word = (position * _GAMMA + key) % 2**64
    for shift, factor in ((30, _FIRST), (27, _SECOND), (31, 1)):
        word = (word ^ word >> shift) * factor % 2**64
    return word


def located(values: torch.Tensor, placement: Placement) -> Iterator[tuple[torch.Tensor, torch.Tensor]]:
    """Views that cover a local tensor, each with a view on "meta" whose offset and strides are its place in the full
    parameter. The stretch that one of them spans there fits the scratch space."""
    local = values.view(-1) if placement.flat and values.dim() != 1 else values
    for mine, place in placement.pairs(local, torch.empty(placement.shape, device="meta")):
        yield from _narrowed(mine, place)


def runs(values: torch.Tensor, placement: Placement) -> Iterator[tuple[int, torch.Tensor]]:
    """Flat tensors for consecutive positions, each with its first. They have zeros where this rank holds nothing,
    and are valid until the next one comes."""
    if placement.spans is None and (values.dim() == 1 or values.is_contiguous()):
        yield placement.start, values if values.dim() == 1 else values.view(-1)
        return
    for mine, place in located(values, placement):
        if place.is_contiguous() and mine.is_contiguous():
            yield int(place.storage_offset()), mine.view(-1)
        else:
            room = scratch(_extent(place), mine.dtype, mine.device, 0).zero_()
            room.as_strided(place.shape, place.stride()).copy_(mine)
            yield int(place.storage_offset()), room


def _extent(place: torch.Tensor) -> int:
    return 1 + sum((size - 1) * stride for size, stride in zip(place.shape, place.stride(), strict=True))


def _narrowed(mine: torch.Tensor, place: torch.Tensor) -> Iterator[tuple[torch.Tensor, torch.Tensor]]:
    limit = block_size(mine)
    if _extent(place) <= limit:
        yield mine, place
        return
    rows = limit // place.stride(0)
    for pair in zip(*(view.split(rows) if rows else view.unbind() for view in (mine, place)), strict=True):
        yield from _narrowed(*pair)

"""The sketch of local pieces against its definition, element by element."""

import pytest
import torch

from gradtap.kernels import sketch
from gradtap.kernels.positions import key_of, random_word, random_words
from gradtap.layout.axes import Axis
from gradtap.layout.pieces import Piece
from gradtap.layout.placement import Placement
from tests.harness.ranks import device, on_ranks


def sketch_of(pieces, size, seed=3):
    return sketch.sketches([sketch.Term(0, "weight", piece) for piece in pieces], 1, size, seed, device())[0]


def whole(tensor):
    return [Piece(tensor, Placement(tuple(tensor.shape)))]


def by_definition(tensor, size, seed=3):
    table = sketch.tables(size, seed, device(), torch.float64)
    positions, area = torch.arange(tensor.numel(), device=device()), table.height * table.width
    words = [random_word(tile, key_of("weight", seed)) for tile in range(tensor.numel() // area + 1)]
    draws = torch.tensor([[word // 2 % table.stretches, word % 2 * 2 - 1] for word in words], device=device())
    offsets, signs = draws[positions // area].T
    signed = tensor.double().flatten() * table.signs[positions % area] * signs
    return signed.new_zeros(size).index_add_(0, table.counters[offsets + positions % table.width], signed)


@pytest.mark.parametrize("as_on_an_accelerator", [False, True])
@pytest.mark.parametrize("size", [64, 1000])
@on_ranks(0)
def test_any_cut_gives_the_sketch_of_the_whole(size, as_on_an_accelerator, monkeypatch):
    if as_on_an_accelerator:
        monkeypatch.setattr(sketch, "add_run", sketch.add_on_accelerator)
    for dtype in torch.float32, torch.bfloat16, torch.float64:
        full = torch.randn(901, 603, device=device()).to(dtype)
        expected, axes = by_definition(full, size), [Axis("any", (0, 1, 2), index) for index in range(3)]
        start = Placement(tuple(full.shape))
        columns = [start.sliced(1, [(201 * axis.index, 201 * (axis.index + 1))], axis) for axis in axes]
        uneven = [start.sharded(axis, chunk=422_000, offset=421_500) for axis in axes]
        for cut in [start], [start.sharded(axis) for axis in axes], columns, uneven:
            found = sketch_of([Piece(place.take(full) * 4, place, 4.0) for place in cut], size)
            assert float((found - expected).norm()) < (1e-14 if dtype is torch.float64 else 3e-7) * expected.norm()


@on_ranks(0)
def test_a_sketch_that_is_finished_later_is_of_the_values_as_they_were():
    for dtype in torch.float32, torch.bfloat16:
        tensors = [torch.randn(count, device=device()).to(dtype) for count in (300_000, 2000, 7, 0)]
        expected = [by_definition(tensor, 64) for tensor in tensors]
        begun = [sketch.begin_sketch("weight", *whole(tensor), 64, 3) for tensor in tensors]
        for tensor in tensors:
            tensor.zero_()
        for finish, right in zip(begun, expected, strict=True):
            assert float((finish() - right).norm()) <= 3e-7 * right.norm()


@on_ranks(0)
def test_a_constant_tensor_keeps_its_norm():
    """Signs that were shared along a row or a column would be off by about 100% here."""
    for size, error in (64, 0.6), (4096, 0.1):
        squares = [sketch_of(whole(torch.ones(300, 1000, device=device())), size, s).square().sum() for s in range(8)]
        assert torch.stack(squares).tolist() == pytest.approx([300_000] * 8, rel=error)


@on_ranks(0)
def test_a_first_sketch_in_inference_mode_leaves_later_ones_working():
    values = torch.randn(3000, device=device())
    with torch.inference_mode():
        first = sketch_of(whole(values), 64)
    torch.testing.assert_close(sketch_of(whole(values), 64), first)


def test_one_random_word_is_the_same_as_many():
    key = key_of("any")
    assert [word % 2**64 for word in random_words(torch.arange(9), key).tolist()] == [
        random_word(at, key) for at in range(9)
    ]

"""The placement arithmetic, against plain indexing of a tensor of positions."""

import math

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from gradtap.layout.axes import Axis
from gradtap.layout.placement import Placement, chunk_span, fused_spans

pytestmark = pytest.mark.quick
seeded = settings(derandomize=True, database=None, deadline=None, max_examples=200)

shapes = st.lists(st.integers(0, 7), max_size=3).map(tuple)


def axis(size, index):
    return Axis("some", tuple(range(size)), index)


@st.composite
def nests(draw):
    """A shape, and every rank's placement under nested splits, with the positions that it should hold."""
    shape = draw(shapes)
    ranks = [(Placement(shape), torch.arange(math.prod(shape)).view(shape))]
    for _ in range(draw(st.integers(0, 2)) if shape else 0):
        dim, parts, sections = draw(st.integers(0, len(shape) - 1)), draw(st.integers(1, 3)), draw(st.integers(1, 3))
        cut = []
        for placement, positions in ranks:
            sizes = [len(part) for part in torch.arange(positions.shape[dim]).tensor_split(sections)]
            for index in range(parts):
                chunks = [
                    [*section.chunk(parts, dim), *[section.narrow(dim, 0, 0)] * parts]
                    for section in positions.split(sizes, dim)
                ]
                expected = torch.cat([some[index] for some in chunks], dim)
                cut.append((placement.sliced(dim, fused_spans(sizes, parts, index), axis(parts, index)), expected))
        ranks = cut
    if draw(st.booleans()):
        parts, offset, spare = draw(st.integers(1, 4)), draw(st.integers(0, 20)), draw(st.integers(1, 5))
        cut = []
        for placement, positions in ranks:
            chunk = (offset + positions.numel()) // parts + spare
            buffer = torch.full((parts * chunk,), -1)
            buffer[offset : offset + positions.numel()] = positions.flatten()
            for index, mine in enumerate(buffer.view(parts, chunk)):
                sharded = placement.sharded(axis(parts, index), chunk=chunk, offset=offset)
                assert torch.equal(sharded.in_buffer(mine), mine[mine >= 0])
                assert (index in sharded.owners) == bool((mine >= 0).any())
                assert dict(sharded.shares).get(index, 0) == sharded.numel
                cut.append((sharded, mine[mine >= 0]))
        ranks = cut
    return shape, ranks


@seeded
@given(nests())
def test_take_gives_the_ranks_elements(nest):
    shape, ranks = nest
    positions = torch.arange(math.prod(shape)).view(shape)
    strided = torch.stack([positions, positions], -1)[..., 0]
    for placement, expected in ranks:
        assert placement.local_shape == expected.shape
        assert torch.equal(placement.take(positions), expected)
        assert torch.equal(placement.take(strided), expected)


@seeded
@given(nests())
def test_the_pieces_tile_the_whole(nest):
    shape, ranks = nest
    whole = torch.full(shape, -1)
    for placement, expected in ranks:
        placement.put(expected, whole)
    assert sum(placement.numel for placement, _ in ranks) == whole.numel()
    assert torch.equal(whole.flatten(), torch.arange(whole.numel()))


def test_padding_past_the_end_is_dropped():
    vocabulary = [Placement((70, 3)).sliced(0, [chunk_span(128, 4, index)], axis(4, index)) for index in range(4)]
    assert [placement.region for placement in vocabulary] == [(32, 3), (32, 3), (6, 3), (0, 3)]
    assert vocabulary[2].in_region(torch.zeros(32, 3)).shape == (6, 3)


def test_the_description_does_not_grow_with_the_ranks():
    small, large = (
        Placement((4096, 4096)).sliced(0, [(0, 512)], axis(8, 0)).sharded(axis(parts, 0)) for parts in (8, 1024)
    )
    assert len(repr(large)) <= len(repr(small)) + 3

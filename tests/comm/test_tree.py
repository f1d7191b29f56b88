"""The background watch's connections, among more ranks than a test can fork: threads, with real sockets and a store."""

import concurrent.futures
import socket

import psutil
import pytest
import torch.distributed as dist

from gradtap import RankMismatchError
from gradtap.comm import tree
from tests.harness.ranks import on_ranks


def add(parts):
    return b"%d" % sum(map(int, parts))


def on_all(trees, action):
    with concurrent.futures.ThreadPoolExecutor(len(trees)) as pool:
        return list(pool.map(action, trees))


def trees_of(size):
    store = dist.HashStore()
    return [tree.Tree(store, rank, size) for rank in range(size)]


@on_ranks(0)
def test_each_rank_has_few_connections_and_hears_of_any_that_ends():
    before, trees = psutil.Process().num_fds(), trees_of(100)
    assert on_all(trees, lambda one: one.combine(b"2", add)) == [b"200"] * 100
    assert psutil.Process().num_fds() - before == 2 * 99
    trees.pop(57).close()

    def fails(one):
        with pytest.raises(RankMismatchError, match="has ended its watch"):
            one.combine(b"2", add)

    on_all(trees, fails)
    assert psutil.Process().num_fds() == before


@on_ranks(0)
def test_a_link_that_cannot_be_made_goes_through_the_store_with_any_size():
    trees, connect, refusals = trees_of(12), socket.create_connection, [ConnectionRefusedError(), TimeoutError()]

    def some_fail(*arguments):
        try:
            raise refusals.pop()
        except IndexError:
            return connect(*arguments)

    socket.create_connection = some_fail
    assert on_all(trees, lambda one: one.combine(b"x" * 300_000, b"".join)) == [b"x" * 3_600_000] * 12
    assert refusals == []


@on_ranks(0)
def test_a_rank_that_comes_late_is_named_and_then_taken_in():
    tree.CONNECTING, trees = 0.2, trees_of(2)
    for _ in range(2):
        with pytest.raises(RankMismatchError, match=r"rank 1 did not begin this watch within 0\.2 s"):
            trees[0].combine(b"1", add)

    def until_it_works(one):
        while True:
            try:
                return one.combine(b"1", add)
            except RankMismatchError as error:
                assert "did not begin" in str(error)

    assert on_all(trees, until_it_works) == [b"2", b"2"]

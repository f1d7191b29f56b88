"""What the agreement asks of the store, counted."""

import warnings

import pytest

from gradtap.comm import agreement
from gradtap.comm.proposals import Proposal
from tests.comm.simulated import NEVER, World, together, watch
from tests.harness.ranks import on_ranks

NORMS = Proposal("norms(ord=2)", "attachment 1, 100 steps after attaching", "0" * 16, masks=["-0x1", "0x0"])


@on_ranks(0)
def test_a_call_that_all_make():
    world, calls = World(4), 5
    together(lambda rank: [world.channels[rank].agree(NORMS, NEVER) for _ in range(calls)], range(4))
    # Each rank takes four operations, the last one a fifth, and three delete an earlier round.
    assert sum(connection.operations.total() for connection in world.connections) <= calls * (4 * 4 + 1 + 3)


@pytest.mark.parametrize("late", ["one", "every other"])
@on_ranks(0)
def test_the_load_is_linear_while_ranks_are_late(late):
    agreement.WARN_AFTER = 0.1

    def load_of_a_rank(size):
        """Through the warning, the time-out and the next call. How often a rank polls depends on the clock."""
        world = World(size)
        present = range(1, size) if late == "one" else range(1, size, 2)
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            failures = world.call(dict.fromkeys(present, NORMS), 1.0)
        assert all("not joined by rank" in failure for failure in failures)
        assert any("has waited 0.1 s for rank" in str(warning.message) for warning in caught)
        assert world.call(dict.fromkeys(range(size), NORMS)) == [""] * size
        counters = [(connection.operations, connection.nbytes) for connection in world.connections]
        return [sum(each.total() - each["check"] for each in kind) / size for kind in zip(*counters, strict=True)]

    (few_operations, few_bytes), (operations, nbytes) = load_of_a_rank(8), load_of_a_rank(48)
    assert operations < 1.5 * few_operations and nbytes < 1.5 * few_bytes


@on_ranks(0)
def test_calls_that_were_given_up_leave_no_proposals_and_later_no_keys():
    world = World(3)

    def meet():
        for _ in range(2):
            assert world.call(dict.fromkeys(range(3), NORMS)) == [""] * 3
        return world.server.store.num_keys()

    keys = meet()
    for step in range(20):
        for rank in (0, 1):
            assert world.failure(rank, watch(step)._replace(payloads=["0" * 9999]), 0.01)
    assert world.server.store.num_keys() <= keys + 2 * 20  # With its proposals, a round would have three.
    assert meet() == keys

"""Ranks that are late, leave calls out or give them up come back into step, and no call meets another step's."""

import random
import threading
import time
import warnings

import pytest

from gradtap.comm import agreement
from gradtap.comm.clock import Time
from gradtap.comm.proposals import Proposal
from gradtap.errors import GradtapWarning, RankMismatchError
from tests.comm.simulated import NEVER, World, at, together, watch
from tests.harness.ranks import on_ranks


@on_ranks(0)
def test_a_rank_that_is_behind_a_call_that_was_given_up_fails_at_once():
    world = World(3)
    assert all(world.call({0: at(5), 2: at(5)}, 0.01))
    for proposal in (at(3), at(4, "stats()")):
        assert "other ranks are already 5 steps after attaching" in world.failure(1, proposal)
    assert "given it up" in world.failure(1, watch(4))
    assert world.call(dict.fromkeys(range(3), at(6))) == [""] * 3


@on_ranks(0)
def test_calls_of_different_steps_fail_at_once_on_all_ranks():
    world = World(2)
    for failure in world.call({0: at(3), 1: at(4)}):
        assert "3 steps after attaching); rank 1: norms() (attachment 1, 4 steps" in failure
    assert all(world.call({0: watch(4), 1: watch(5)}))
    assert "given it up" in world.failure(0, watch(5))
    assert world.call({0: watch(6), 1: watch(6)}) == ["", ""]


@on_ranks(0)
def test_a_lone_call_does_not_fail_the_same_call_of_all_in_that_step():
    world = World(2)
    assert "not joined by rank 1 within 0.01 s" in world.failure(0, at(0), 0.01)
    with world.waiting(1, at(0)) as second:
        assert world.failure(0, at(0)) == ""
    assert second == [""]


@on_ranks(0)
def test_an_optional_call_is_silent_and_a_late_rank_learns_at_once_that_it_was_given_up():
    world, agreement.WARN_AFTER = World(3), 0.01
    warnings.simplefilter("error", GradtapWarning)
    assert "not joined by ranks 1, 2" in world.failure(0, watch(0), 0.05)
    for rank in (1, 2):
        assert "given it up" in world.failure(rank, watch(0))
    with world.waiting(0, watch(1)) as first, world.waiting(1, watch(1)) as second:
        assert world.failure(2, watch(1)) == ""
    assert first == second == [""]


@on_ranks(0)
def test_optional_calls_do_not_wait_for_a_rank_that_stays_away():
    world = World(3)
    assert all(world.call({0: watch(2), 1: watch(2)}, 0.05))
    for step in range(3, 9):
        assert all(world.call({0: watch(step), 1: watch(step)}))
    with world.waiting(2, watch(9, missed=7)) as third:
        verdicts = together(lambda rank: world.channels[rank].agree(watch(9), NEVER), range(2))
    assert third == [""] and [(verdict.mismatch, verdict.steps) for verdict in verdicts] == [("", 9)] * 2


@on_ranks(0)
def test_an_optional_call_never_fails_another():
    world = World(3)
    with world.waiting(1, at(1)) as second:
        assert "not joined by rank 2" in world.failure(0, watch(0), 0.01)
        with world.waiting(2, at(1)) as third:
            assert "different calls" in world.failure(0, watch(1))
            assert world.failure(0, at(1)) == ""
    assert second == third == [""]


@on_ranks(0)
def test_only_ranks_at_one_position_are_told_the_highest_count():
    world = World(2)

    def verdicts(*proposals):
        return together(lambda rank: world.channels[rank].agree(proposals[rank], NEVER), range(2))

    assert [(verdict.mismatch, verdict.steps) for verdict in verdicts(at(7), at(7, missed=3))] == [("", 7)] * 2
    # The rank that has left steps out is also a step further, so nothing says how far the counts are apart.
    for verdict in verdicts(at(8), at(9, missed=3)):
        assert verdict.steps == 0 and "different calls" in verdict.mismatch


@on_ranks(0)
def test_a_monitor_of_one_model_leaves_that_of_another_alone():
    world = World(2)
    assert world.failure(0, watch(9), 0.01) and world.failure(1, watch(9))
    other = Proposal("watch()", "attachment 2", time=Time("attachment 2", 0, 1, 0), optional=True)
    assert world.call({0: other, 1: other}) == ["", ""]


@on_ranks(0)
def test_a_warning_that_is_an_error_leaves_no_proposal_behind():
    world, agreement.WARN_AFTER = World(2), 0.01
    with warnings.catch_warnings(), pytest.raises(GradtapWarning):
        warnings.simplefilter("error")
        world.failure(0, at(0))
    assert "not joined by rank 0" in world.failure(1, at(0), 0.005)
    agreement.WARN_AFTER = NEVER
    assert world.call({0: at(0), 1: at(0)}) == ["", ""]


@pytest.mark.parametrize("seeds", [range(8), pytest.param(range(8, 300), marks=pytest.mark.long)], ids=["few", "many"])
@on_ranks(0)
def test_any_pattern_of_late_ranks_and_missing_calls(seeds):
    size, steps, agreement.WARN_AFTER = 3, 8, NEVER
    world, ended = World(size), threading.Barrier(size)

    def body(rank, seed, collective):
        draw = random.Random(seed * size + rank)
        for step in range(seed * (steps + 1), seed * (steps + 1) + steps):
            collective()
            for request in ("watch()", "norms()", "norms()", "stats()"):
                time.sleep(draw.choice([0] * 15 + [0.02]))
                if draw.random() < 0.85:
                    proposal = at(step, request, payloads=[f"{request} {step}"], optional=request == "watch()")
                    try:
                        verdict = world.channels[rank].agree(proposal, draw.choice([0.001, 0.01, 0.02]))
                    except RankMismatchError:
                        continue
                    if not verdict.mismatch:
                        assert verdict.payloads == [[*proposal.payloads] * size] and verdict.steps == step
                        yield proposal
        ended.wait()
        assert world.failure(rank, at(step + 1)) == ""

    met = 0
    for seed in seeds:
        collective = threading.Barrier(size).wait if seed % 2 else lambda: None
        succeeded = together(lambda rank, s=seed, c=collective: list(body(rank, s, c)), range(size))
        assert succeeded == succeeded[:1] * size, seed
        met += len(succeeded[0])
    assert met

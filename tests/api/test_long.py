"""Long runs grow neither memory nor open files."""

import gc

import psutil
import pytest

import gradtap
from tests.harness.ranks import on_ranks
from tests.harness.run import Run
from tests.setups import named

pytestmark = [pytest.mark.long, pytest.mark.parametrize("engine", ["fsdp2", "zero2"])]


def assert_steady(action, rounds):
    def usage(count):
        for _ in range(count):
            action()
        gc.collect()
        return psutil.Process().memory_info().rss, psutil.Process().num_fds(), len(gc.get_objects())

    before, after = usage(rounds // 10), usage(rounds)
    memory, files, objects = (late - early for early, late in zip(before, after, strict=True))
    assert memory < 4e6 and files == 0 and objects < rounds / 2, (memory, files, objects)


def train(job):
    job.backward(job.batch((0, 0, job.data_rank)), last=True)
    job.step()


def warm_up(job):
    """Without gradtap too, the process grows by a few megabytes over its first steps."""
    for _ in range(400):
        train(job)


@on_ranks(2, limit=900)
def test_two_thousand_watched_steps(engine, tmp_path):
    run = Run(named(engine), accumulation=1, keep=True)
    gradtap.watch(run.grads, tmp_path, histograms=True, ratios=True)
    warm_up(run.job)
    assert_steady(lambda: train(run.job), 2000)
    assert run.grads.step == 2600


@on_ranks(2, limit=900)
def test_two_hundred_attachments(engine):
    run = Run(named(engine), accumulation=1, attach=False)

    def once():
        grads = run.attach(keep=True)
        train(run.job)
        assert grads.norm() > 0
        grads.detach()

    warm_up(run.job)
    assert_steady(once, 200)

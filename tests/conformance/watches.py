"""`watch`, in the foreground and in the background, and `guard`, against the calls. They join test_reads.py."""

import contextlib
import math
import tempfile
from pathlib import Path

import pytest
import torch.distributed as dist

import gradtap
from gradtap import waiting
from tests.harness.waits import NUMBERS, waits
from tests.monitor.common import read_log


class Watches:
    def __init__(self, grads):
        self._home, self._norms = tempfile.TemporaryDirectory(), []
        self._folders = [Path(self._home.name, name) for name in ("foreground", "background")]
        self._handles = [gradtap.watch(grads, self._folders[1], updates=True, background=True)]
        self._handles.append(grads.before_step(lambda _: None))  # Or the background would get the others' figures.
        self._handles.append(gradtap.watch(grads, self._folders[0], updates=True))
        self._guard = gradtap.guard(grads)
        self._handles.append(self._guard)
        self._handles.append(grads.before_step(lambda grads: self._norms.append(grads.norms())))
        # A CPU's own kernels do look at values. What an adapter asks of its engine must not.
        self._stack = contextlib.ExitStack()
        counts = waits(NUMBERS, lambda module: waiting.is_forbidden() and module != "gradtap.kernels.measure")
        self._waits = self._stack.enter_context(counts)

    def check(self, run, before):
        """`before` are the weights that the last step began with."""
        for handle in self._handles:
            handle.remove()
        self._stack.close()
        assert self._waits == set()
        totals = [math.hypot(*norms.values()) for norms in self._norms]
        assert self._guard._history.applied == pytest.approx(totals, rel=run.tolerance) and not self._guard.skipped
        if not dist.is_initialized() or dist.get_rank() == 0:
            for folder in self._folders:
                records = read_log(folder).records
                assert [record.step for record in records] == list(range(run.steps)), folder.name
                for record, norms in zip(records, self._norms, strict=True):
                    assert record.clip == 1, (folder.name, record.clip)
                    logged = dict(zip(record.names, record.norms, strict=True))
                    assert logged == pytest.approx(norms, rel=run.tolerance), folder.name
                moved = [float((run.weights[name] - old).norm() / old.norm()) for name, old in before.items()]
                assert list(records[-1].updates) == pytest.approx(moved, rel=1e-4), folder.name
        self._home.cleanup()

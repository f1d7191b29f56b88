"""`watch`, in the foreground and in the background, against the calls. It joins the run of test_reads.py."""

import contextlib
import tempfile
from pathlib import Path

import pytest
import torch.distributed as dist

import gradtap
from gradtap import waiting
from gradtap.monitor.log import read_log
from tests.harness.waits import NUMBERS, waits


class Watches:
    def __init__(self, grads):
        self._home, self._norms = tempfile.TemporaryDirectory(), []
        self._folders = [Path(self._home.name, name) for name in ("foreground", "background")]
        self._handles = [gradtap.watch(grads, folder, background=bool(at)) for at, folder in enumerate(self._folders)]
        self._handles.append(grads.before_step(lambda grads: self._norms.append(grads.norms())))
        # A CPU's own kernels do look at values. What an adapter asks of its engine must not.
        self._stack = contextlib.ExitStack()
        counts = waits(NUMBERS, lambda module: waiting.is_forbidden() and module != "gradtap.kernels.measure")
        self._waits = self._stack.enter_context(counts)

    def check(self, run):
        for handle in self._handles:
            handle.remove()
        self._stack.close()
        assert self._waits == set()
        if not dist.is_initialized() or dist.get_rank() == 0:
            for folder in self._folders:
                records = read_log(folder).records
                assert [record.step for record in records] == list(range(run.steps)), folder.name
                for record, norms in zip(records, self._norms, strict=True):
                    assert record.clip == 1, (folder.name, record.clip)
                    logged = dict(zip(record.names, record.norms, strict=True))
                    assert logged == pytest.approx(norms, rel=run.tolerance), folder.name
        self._home.cleanup()

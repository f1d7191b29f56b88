"""`watch`, in the foreground and in the background, and `guard`, against the calls. They join test_reads.py."""

import contextlib
import functools
import math
import tempfile
from collections import defaultdict
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

import gradtap
from gradtap import waiting
from gradtap.layout.batches import tensors_in
from gradtap.layout.names import layer_of
from tests.harness.waits import NUMBERS, waits
from tests.monitor.common import read_log


class ReferenceActivations:
    """What each layer of the one process returns, and its gradient, by step."""

    def __init__(self, run):
        self._seen = defaultdict(lambda: ([], []))
        for name in {layer_of(name) for name in run.parameters if "." in name}:
            run.model.get_submodule(name).register_forward_hook(functools.partial(self._note, run, name))

    def _note(self, run, name, _, __, result):
        if not run.is_reference_training:
            return
        output, (outputs, gradients) = tensors_in([result])[0], self._seen[run.steps, name]
        outputs.append(output.detach().flatten().clone())
        if output.requires_grad:
            output.register_hook(lambda gradient: gradients.append(gradient.flatten().clone()))

    def check(self, record, tolerance):
        names = {name for step, name in self._seen if step == record.step}
        assert names and record.activations.keys() >= names
        for name in names:
            outputs, gradients = map(torch.cat, self._seen[record.step, name])
            expected = [
                float(one)
                for one in (outputs.square().mean().sqrt(), outputs.abs().max(), gradients.square().mean().sqrt())
            ]
            assert list(record.activations[name]) == pytest.approx(expected, rel=tolerance), (
                name,
                record.step,
                record.activations[name],
                expected,
            )


class Watches:
    def __init__(self, run):
        grads, self._activations = run.grads, ReferenceActivations(run)
        self._home, self._norms = tempfile.TemporaryDirectory(), []
        self._folders = [Path(self._home.name, name) for name in ("foreground", "background")]
        self._handles = [gradtap.watch(grads, self._folders[1], updates=True, activations=True, background=True)]
        self._handles.append(grads.before_step(lambda _: None))  # Or the background would get the others' figures.
        self._handles.append(gradtap.watch(grads, self._folders[0], updates=True, activations=True))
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
                    if record.loss is not None or "loss" not in run.setup.lacks:
                        assert record.loss == pytest.approx(run.reference_losses[record.step], rel=run.tolerance), (
                            record.loss,
                            run.reference_losses,
                        )
                    assert record.lr
                    self._activations.check(record, max(run.tolerance, 1e-4))
                moved = [float((run.weights[name] - old).norm() / old.norm()) for name, old in before.items()]
                assert list(records[-1].updates) == pytest.approx(moved, rel=1e-4), folder.name
        self._home.cleanup()

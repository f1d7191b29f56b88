"""What the conformance suite leaves out of Muon, Ulysses and AutoEP."""

import deepspeed
import pytest
import torch
import torch.distributed as dist
from deepspeed.moe.layer import MoE
from torch import nn

import gradtap
from tests.engines.test_deepspeed import ManualBoundary, Unmanaged
from tests.harness.clipping import LIMIT, check_clipping, reported
from tests.harness.faults import engine_fault
from tests.harness.ranks import on_ranks, run_on_ranks
from tests.harness.run import Run, assert_all_close
from tests.monitor.common import strict_lines
from tests.setups import deepspeed_autoep, deepspeed_muon, deepspeed_ulysses
from tests.setups.deepspeed import make_config
from tests.setups.deepspeed import setup as make_setup
from tests.setups.deepspeed_muon import Muon, muon
from tests.setups.deepspeed_parallel import moe_optimizer
from tests.setups.deepspeed_ulysses import PARTS, Ulysses

MODULES = deepspeed_muon, deepspeed_ulysses, deepspeed_autoep
CHOSEN = "ds-muon-zero1", "ds-muon-zero3", "ds-ulysses-zero1-mpu", "ds-autoep2-zero2"


@pytest.mark.parametrize(
    "setup", [setup for module in MODULES for setup in module.SETUPS if setup.name in CHOSEN], ids=str
)
def test_hooks_watch_and_clipping(setup, tmp_path):
    def body():
        run, expected = Run(setup, accumulation=2, clip=LIMIT, keep=True), []
        gradtap.watch(run.grads, tmp_path)
        handle = run.grads.before_step(lambda grads: (run.check_gradients(), expected.append(run.expected())))
        for _ in range(2):
            run.step()
            assert_all_close(run.grads.gather(), expected[-1], run.tolerance)
        handle.remove()
        for line, gradients in zip(strict_lines(tmp_path)[1:], expected, strict=True) if dist.get_rank() == 0 else ():
            norms = {name: float(gradient.norm()) for name, gradient in gradients.items()}
            assert {name: row["norm"] for name, row in line["stats"].items()} == pytest.approx(norms, rel=run.tolerance)
        if isinstance(run.job, Muon):
            assert reported(run) is None, "it clips the update"
        else:
            run.grads.detach()
            run.attach()
            check_clipping(run)

    run_on_ranks(body, setup.ranks)


class ManualMuon(Muon, ManualBoundary):
    pass


class UnmanagedMuon(Muon, Unmanaged):
    pass


def muon_run(stage, job, **options):
    return Run(make_setup("", stage, job=job), accumulation=1, **options)


@on_ranks(2)
def test_muon_and_a_backward_after_the_last():
    """The engine adds that one to what Muon has left in the buffer. Looking does not mend this, and an edit does."""
    weights = []
    for attached in (False, True):
        run = muon_run(2, ManualMuon, attach=attached)
        for micro in range(2):
            run.backward(micro, last=True)
            assert not attached or run.grads.norm() > 0
        run.job.step()
        weights.append(run.attach().weights.gather())
    assert all(torch.equal(weights[0][name], weights[1][name]) for name in weights[0])

    for stage in (1, 2):
        run = muon_run(stage, ManualMuon)
        run.backward(0, last=True)
        run.grads.scale_(1.0)
        run.backward(1, last=False)
        run.check_gradients()
        if stage == 1:
            with pytest.raises(gradtap.UnsupportedError, match="Edit after a backward that reduces"):
                run.grads.zero_()
        run.step(after=run.check_gradients)


@engine_fault(reason="DeepSpeed ZeRO-1 and 2 with Muon: the last backward spoils the sum")
@on_ranks(1)
def test_muon_adds_a_backward_after_the_last_to_the_gradient():
    run = muon_run(2, ManualMuon)
    run.backward(0, last=True)
    run.backward(1, last=True)
    run.check_gradients()


@on_ranks(2)
def test_muon_and_edits_at_unusual_moments():
    def mask_one_row(grads):
        name, mask = "blocks.0.down.weight", torch.arange(7).view(7, 1) > 0
        grads.mask_({name: mask})
        run.parameters[name].grad *= mask
        run.follow_gradients()

    run = muon_run(2, UnmanagedMuon)  # Here it is `step` that runs Muon, before the hooks.
    run.grads.before_step(mask_one_row)
    run.step()

    run = Run(muon("", 1), accumulation=1)
    run.backward(0)
    run.match_absence()
    mask_one_row(run.grads)
    run.grads.detach()
    run.job.step()
    run.attach()
    run.finish()


@on_ranks(3)
def test_an_edit_of_the_momentum_reaches_the_update():
    """Before backward, and after it, when the engine has already run Muon on the old momentum."""

    def reverse_rows():
        momentum = run.grads.state("momentum_buffer")
        assert_all_close(momentum.gather(), {name: run.optimizer.momenta.get(name) for name in run.parameters}, 1e-6)
        momentum.transform_(lambda name, value: value.flip(0)).scale_(2.0)
        for buffer in run.optimizer.momenta.values():
            buffer.copy_(2 * buffer.flip(0))

    for stage in (2, 3):
        run = Run(muon("", stage), accumulation=1)
        run.step()
        reverse_rows()
        run.step(after=reverse_rows)
        run.step()


class MeanOnEachRank(Ulysses):
    def loss(self, model, batch):
        return super().loss(model, batch) * (PARTS if model is self.model else 1)


@on_ranks(2)
def test_ulysses_shows_the_sum_along_the_sequence():
    run = Run(make_setup("", 2, job=MeanOnEachRank), accumulation=1)
    run.backward(0)
    expected = {name: gradient if gradient is None else PARTS * gradient for name, gradient in run.expected().items()}
    assert_all_close(run.grads.gather(), expected, run.tolerance)

    model = nn.Sequential(nn.Linear(4, 4), MoE(4, nn.Linear(4, 4), 2))
    config = make_config(run.recipe, 0)
    engine = deepspeed.initialize(
        model=model, optimizer=moe_optimizer(model, run.recipe), config=config, mesh_param=(1, 2)
    )[0]
    with pytest.raises(gradtap.UnsupportedError, match=r"Ulysses together with .*experts.*ZeRO alone"):
        gradtap.attach(engine)

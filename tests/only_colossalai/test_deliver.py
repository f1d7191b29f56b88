"""Delivering where no layer can withhold its gradient: Gemini fails on None, and the split layers are the engine's."""

import pytest
import torch

import gradtap
from tests.harness.job import LOSS_SCALE
from tests.harness.ranks import run_on_ranks
from tests.harness.run import Run
from tests.setups import named


@pytest.mark.parametrize("name", ["gemini", "hybrid-tp-zero2", "hybrid-pp-tp"])
def test_delivered_slices_are_averaged_and_added(name):
    setup = named(name)

    def body():
        run = Run(setup, accumulation=1)
        job, grads = run.job, run.grads
        # The slices of the late gradient come from the engine's own slices of the weights.
        values = {name: p.detach().clone() / 10 for name, p in run.parameters.items()}
        whole = setup.name == "gemini"
        mine = {name.removeprefix("module."): p for name, p in job.named_parameters() if p.requires_grad}
        tied = ("transformer.wte.weight", "lm_head.weight") if setup.pipeline else ()
        share = (job.data_rank + 1) / ((job.data_size + 1) / 2) * (1 if setup.precision == "fp32" else LOSS_SCALE)
        late = {
            p: ((values[name] if whole else p.data / 10) * share).to(p.device, p.dtype)
            for name, p in mine.items()
            if name not in tied
        }

        def deliver():
            grads.deliver(late)
            with grads.delivering():
                for parameter, gradient in late.items():
                    parameter.grad = gradient
            for name, parameter in run.parameters.items():
                parameter.grad += 0 if name in tied else 2 * values[name]
            for name in mine.keys() & tied:
                with pytest.raises(gradtap.UnsupportedError, match="other stages"):
                    grads.deliver({name: torch.zeros_like(mine[name])})
            run.check_gradients()

        run.step(after=deliver)

    run_on_ranks(body, setup.ranks)

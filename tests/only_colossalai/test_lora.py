"""LoRA, where most parameters are frozen."""

import contextlib
import io
import re
from functools import partial

import pytest
import torch
from colossalai.nn.optimizer import HybridAdam
from peft import LoraConfig, get_peft_model

from examples import colossalai_lora
from tests.harness.job import Setup
from tests.harness.model import ADAM, make_model
from tests.harness.ranks import on_ranks, run_on_ranks
from tests.harness.run import Run
from tests.setups.colossalai import Ddp, Gemini, Zero


class Lora:
    """The optimizer is given the frozen parameters too; the conformance suite leaves them out."""

    def config(self):
        return LoraConfig(r=3, target_modules=["up", "down"], init_lora_weights=False)

    def reference_model(self):
        return get_peft_model(make_model(self.recipe), self.config())

    def make_model(self):
        if not self.plugin.support_lora():
            return self.reference_model()
        return self.booster.enable_lora(make_model(self.recipe), lora_config=self.config())

    def make_optimizer(self, model, kind=HybridAdam):
        groups = [[p for name, p in model.named_parameters() if (".down." in name) == side] for side in (False, True)]
        return kind([{"params": groups[0]}, {"params": groups[1], "lr": 0.05}], **ADAM)

    def reference_optimizer(self, model):
        return self.make_optimizer(model, torch.optim.AdamW)


@pytest.mark.parametrize(
    ("job", "options", "engine", "precision"),
    [
        (Zero, {"stage": 2, "precision": "fp32"}, "ColossalAI ZeRO-2", "fp32"),
        (Gemini, {"precision": "fp16"}, "ColossalAI Gemini", "fp16"),
        (Ddp, {}, "ColossalAI DDP", "fp32"),
    ],
    ids=["zero2", "gemini", "ddp"],
)
@on_ranks()
def test_lora_with_frozen_parameters_in_the_optimizer(job, options, engine, precision):
    setup = Setup("lora", partial(type("Job", (Lora, job), {}), **options), engine, precision)
    run = Run(setup, accumulation=1, unused=False, clip=0.05)
    grads = run.grads
    assert grads.names == list(run.parameters)
    assert len(grads.names) == 12  # PEFT takes the model's own lora_a and lora_b for adapters too

    def after():
        run.check_gradients()
        assert grads["base_model.model.embed.weight"] is None
        assert {name: stat.numel for name, stat in grads.stats(by="group").items()} == {"group 0": 200, "group 1": 120}
        grads.select("*lora_B*").scale_(4.0)
        for name, parameter in run.parameters.items():
            parameter.grad *= 4 if "lora_B" in name else 1

    for _ in range(2):
        run.step(after=after)


@pytest.mark.parametrize("plugin", colossalai_lora.PLUGINS)
def test_example_prints_each_gradient_in_its_full_shape(plugin):
    def body():
        with contextlib.redirect_stdout(io.StringIO()) as printed:
            colossalai_lora.train(plugin)
        model = colossalai_lora.make_model()
        tokens = torch.cat([colossalai_lora.tokens_for(rank) for rank in range(3)])
        model(input_ids=tokens, labels=tokens).loss.backward()
        trained = [(name, p.grad) for name, p in model.named_parameters() if p.requires_grad]
        return printed.getvalue(), [(name, str(tuple(grad.shape)), float(grad.norm())) for name, grad in trained]

    (printed, expected), *_ = run_on_ranks(body)
    rows = re.findall(r"^(\S+)  shape (\(.*\))  norm (\S+)$", printed, re.MULTILINE)
    assert len(rows) == 8
    assert [row[:2] for row in rows] == [row[:2] for row in expected]
    assert [float(row[2]) for row in rows] == pytest.approx([row[2] for row in expected], rel=1e-2)

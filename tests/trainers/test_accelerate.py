"""`attach(model, optimizer)` on what Accelerate's `prepare` returned."""

import pytest
import torch

import gradtap
from tests.harness.ranks import on_ranks, run_on_ranks
from tests.trainers.hugging_face import make_accelerator
from tests.trainers.script import DDP_FP16, FSDP1, FSDP2, ONE, ZERO2, Engine, Script
from tests.trainers.task import CLIP, Model, loader, optimizer_for


@pytest.mark.parametrize("engine", [ONE, DDP_FP16, FSDP1, FSDP2, ZERO2], ids=str)
def test_hooks_see_and_edit_the_gradient_once_a_real_step(engine, tmp_path):
    def body():
        accelerator, model = make_accelerator(engine), Model()
        model, optimizer, batches = accelerator.prepare(model, optimizer_for(model), loader())
        script = Script(engine, tmp_path, clip=CLIP if engine.is_deepspeed else 0)
        script.add_to(gradtap.attach(model, optimizer))
        for batch in batches:
            with accelerator.accumulate(model):
                accelerator.backward(model(**batch)["loss"])
                optimizer.step()
                optimizer.zero_grad()
        script.check()

    run_on_ranks(body, engine.ranks)


@on_ranks(0)
def test_a_second_scaler_is_refused():
    accelerator, model = make_accelerator(Engine("one", "PyTorch", 0, "fp16")), Model()
    model, optimizer = accelerator.prepare(model, optimizer_for(model))
    with pytest.raises(ValueError, match="without scaler="):
        gradtap.attach(model, optimizer, scaler=torch.amp.GradScaler("cpu"))
    assert "PyTorch" in repr(gradtap.attach(model, optimizer, scaler=accelerator.scaler))

"""`gradtap check` and the estimate, on ColossalAI's plugins."""

import pytest
import torch
from torch import nn
from torch.nn.functional import cross_entropy

from tests.cli import forked
from tests.cli.trials import assert_estimate_holds, assert_passes, checked, command, messages
from tests.harness.model import Recipe
from tests.setups.colossalai import Gemini


@pytest.mark.parametrize(
    "flags",
    [
        "colossalai-ddp",
        "colossalai-zero1 --ranks 3",
        "colossalai-zero2 --precision fp16 --offload",
        "gemini --ranks 3",
        "gemini --offload --accumulation 1",
    ],
)
def test_the_plugin_passes(flags):
    assert_passes(checked("--engine", *flags.split()), "ColossalAI" if "ddp" not in flags else "")


def test_gemini_does_not_clip_in_bf16_when_the_optimizer_is_on_the_host():
    (message,) = messages(checked("--engine", "gemini", "--precision", "bf16", "--offload"))
    assert message.endswith("the gradient was not clipped")


@pytest.mark.parametrize(("shift", "expected"), [(1, []), (2, ["labels"])])
def test_a_next_token_loss_is_recognised_under_gemini(shift, expected):
    class Predicting(Gemini):
        def make_model(self):
            return nn.Sequential(nn.Embedding(20, 5), nn.Linear(5, 20, bias=False))

    def script():
        job = Predicting(Recipe(), precision="bf16")
        torch.manual_seed(job.data_rank)
        for text in torch.randint(20, (10, 4, 12)):
            scores = job.model(text)[:, :-shift].float()
            job.booster.backward(cross_entropy(scores.flatten(0, 1), text[:, shift:].flatten()), job.optimizer)
            job.step()

    result = forked.checked(script)
    assert forked.kinds(result) == expected and ("no prediction sees its target" in result.trial.passed) == (shift == 1)


def small_chunks(plan):
    """As for the built-in model. Gemini would not shard one that fills none of its usual chunks."""
    plan.model = None


@pytest.mark.parametrize(
    ("engine", "accumulation"), [("colossalai-zero1", 2), ("colossalai-zero2", 2), ("gemini", 1), ("gemini", 2)]
)
def test_the_formula_gives_the_measured_state(engine, accumulation):
    assert_estimate_holds(engine, "bf16", accumulation, small_chunks)


def test_without_a_gpu_the_command_says_so():
    status, out, err = command("check", "--engine", "gemini", "--ranks", 1, CUDA_VISIBLE_DEVICES="")
    assert (status, out) == (2, "")
    assert err.endswith("gradtap check: ColossalAI needs a GPU for each rank, so gemini cannot run here.\n")

"""`gradtap check` and the estimate, on ColossalAI's plugins."""

import pytest

import tests.setups.colossalai  # noqa: F401 - puts the stand-ins for a GPU in place
from tests.cli.trials import assert_estimate_holds, assert_passes, checked, command, messages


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

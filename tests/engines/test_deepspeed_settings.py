"""No setting of the installed DeepSpeed is taken to be harmless just because nobody has looked at it."""

import ast
import types
import warnings
from pathlib import Path

import pytest
import torch
from deepspeed.runtime.config import DeepSpeedConfig
from torch import nn

import gradtap
from gradtap.engines.deepspeed.settings import SECTIONS, review
from tests.engines.test_deepspeed import initialize, read_and_edit, runs
from tests.harness.deepspeed_settings import check_classes
from tests.harness.ranks import on_ranks
from tests.harness.run import saved_precision
from tests.setups.deepspeed import FP32_SUMS

ADAM = {"optimizer": {"type": "Adam", "params": {"torch_adam": True}}}


def test_every_setting_is_in_one_class():
    check_classes()


@on_ranks(1)
def test_a_setting_that_is_in_no_class_is_named_unless_it_is_at_its_default():
    zero = SECTIONS[0].settings
    object.__setattr__(zero, "harmless", zero.harmless.replace("reduce_scatter", ""))  # in this process alone
    for config, message in (
        ({"zero": {"reduce_scatter": False}}, 'reduce_scatter.? in "zero_optimization"'),
        ({"gradient_dropout": 0.5}, "gradient_dropout.? in the config"),
        ({"data_types": {"moment_dtype": "bf16"}}, 'moment_dtype.? in "data_types"'),
    ):
        with pytest.warns(gradtap.GradtapWarning, match=f"does not know what .?{message}"):
            assert gradtap.attach(initialize(nn.Linear(2, 2), 1, **ADAM, **config)).names == ["weight", "bias"]
    warnings.simplefilter("error", gradtap.GradtapWarning)
    quiet = {"zero": {"reduce_scatter": True}, "_comment": "a note", "gradient_dropout": {"enabled": False}}
    gradtap.attach(initialize(nn.Linear(2, 2), 1, **ADAM, **quiet))


@on_ranks(2)
def test_a_reduction_in_16_bits_is_part_of_the_precision(tmp_path):
    modes = (2, {"communication_data_type": "bf16"}), 2
    assert [saved_precision(run.job, tmp_path) for run in runs(*modes, recipe={"accumulation": 1}, attach=False)] == [
        "bf16",
        "fp32",
    ]


@pytest.mark.long
@on_ranks(2)
def test_followed_settings_that_no_set_up_has():
    at_once = {"bf16": {"enabled": True, "immediate_grad_update": True}, "engine": "DeepSpeed BF16_Optimizer"}
    retained = {"offload": True, "zero": {"retain_gpu_grad_partition_until_step": True}}
    for run in runs(
        (1, {**at_once, **FP32_SUMS}),
        (2, {**retained, **FP32_SUMS}),
        (2, {"zero": {"parameter_alignment": True}}),
        (3, {"data_types": {"keep_in_fp32_modules": ["gain"]}}),
        precision="bf16",
        recipe={"accumulation": 2, "clip": 0.05},
    ):
        read_and_edit(run)
    assert run.job.model.module.gain.dtype == torch.float32


OFFLOAD = {"stage": 3, "offload_optimizer": {"device": "cpu"}}


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"zero_optimization": {**OFFLOAD, "zenflow": {}}}, r"\(zenflow\).*Remove it"),
        ({"zero_optimization": {**OFFLOAD, "reflow": {}}, "bf16": {"enabled": True}}, r"\(reflow\).*Remove it"),
        ({"compile": {"deepcompile": True}}, r"\(deepcompile\).*Set it to false"),
        ({"expert_parallel": {"enabled": True, "deferred_dw_flush_period": 2}}, "flush_period.*Set it to 1"),
        ({"expert_parallel": {"enabled": True, "overlap_weight_grad": True}}, "overlap_weight_grad.*Set it to false"),
    ],
)
def test_refused_settings(config, message):
    """An engine with one of these needs a GPU or compiled kernels, so DeepSpeed only parses the config here."""
    with pytest.raises(gradtap.UnsupportedError, match=message):
        review(types.SimpleNamespace(name="DeepSpeed", version="0"), DeepSpeedConfig({"train_batch_size": 1, **config}))


@pytest.mark.parametrize("adapter", ["deepspeed", "colossalai"])
def test_every_refusal_gives_a_way_forward(adapter):
    calls = [
        (path.name, node.lineno, len(node.args))
        for path in (Path(gradtap.__file__).parent / "engines" / adapter).glob("*.py")
        for node in ast.walk(ast.parse(path.read_text()))
        if isinstance(node, ast.Call) and getattr(node.func, "id", None) == "unsupported"
    ]
    assert calls and [call for call in calls if call[2] < 3] == []

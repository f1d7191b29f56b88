"""No setting of the installed ColossalAI is taken to be harmless just because nobody has looked at it."""

import warnings

import pytest
import torch
from colossalai.booster.plugin import hybrid_parallel_plugin as hybrid
from colossalai.booster.plugin import low_level_zero_plugin as zero
from colossalai.zero import GeminiDDP, GeminiOptimizer

import gradtap
from gradtap.engines.colossalai.settings import SETTINGS
from gradtap.engines.settings import arguments_of
from tests.harness.model import Recipe
from tests.harness.ranks import on_ranks
from tests.harness.run import saved_precision
from tests.setups.colossalai import GeminiPlugin, TorchDDPPlugin, Zero

PLUGINS = zero.LowLevelZeroPlugin, GeminiPlugin, hybrid.HybridParallelPlugin, TorchDDPPlugin
MODELS = zero.LowLevelZeroModel, GeminiDDP, hybrid.HybridParallelModule, hybrid.ShardConfig, hybrid.PipelineStageManager
OPTIMIZERS = (
    GeminiOptimizer,
    hybrid.HybridParallelNaiveOptimizer,
    hybrid.HybridParallelAMPOptimizer,
    hybrid.HybridParallelZeroOptimizer,
    zero.LowLevelZeroOptimizer,
)


def test_every_setting_is_in_one_class():
    for cls in (*PLUGINS, *MODELS, *OPTIMIZERS):
        assert arguments_of(cls, "colossalai") and SETTINGS.unclassified(arguments_of(cls, "colossalai")) == [], cls
    names = [*SETTINGS.followed.split(), *SETTINGS.harmless.split(), *SETTINGS.refused]
    assert len(names) == len(set(names))


@on_ranks(1)
def test_a_setting_that_is_in_no_class_is_named_unless_it_is_at_its_default():
    object.__setattr__(SETTINGS, "followed", SETTINGS.followed.replace("cpu_offload", ""))  # in this process alone
    with pytest.warns(gradtap.GradtapWarning, match="does not know what .?cpu_offload.? in the plugin"):
        Zero(Recipe(), stage=1, cpu_offload=True).attach()
    warnings.simplefilter("error", gradtap.GradtapWarning)
    Zero(Recipe(), stage=1).attach()


@on_ranks(2)
def test_a_reduction_in_16_bits_is_part_of_the_precision(tmp_path):
    for dtype, precision in (torch.bfloat16, "bf16"), (None, "fp32"):
        job = Zero(Recipe(accumulation=1), stage=2, precision="fp32", communication_dtype=dtype)
        assert saved_precision(job, tmp_path) == precision

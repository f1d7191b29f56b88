"""Megatron's settings and marks are all known. tests/only_new_megatron runs these on the newest release too."""

import dataclasses
import inspect
import re
import sys
import warnings

import pytest

import gradtap
from gradtap.engines.hooks import subclasses
from gradtap.engines.megatron import model, settings
from tests.harness.model import Recipe
from tests.harness.ranks import on_ranks
from tests.setups.megatron import DistributedDataParallelConfig, Gpt, OptimizerConfig, TransformerConfig

CONFIGS = [TransformerConfig, DistributedDataParallelConfig, OptimizerConfig]


@pytest.mark.parametrize(
    ("known", "config"), list(zip(settings.ALL, CONFIGS, strict=True)), ids=[c.__name__ for c in CONFIGS]
)
def test_each_setting_is_in_one_class(known, config):
    # Torch's FSDP2 is refused as a whole, with its configuration.
    kinds = [kind for kind in subclasses(config) if not kind.__name__.startswith("Torch")]
    fields = set().union(*map(settings.own_fields, kinds))
    assert len(fields) > 20
    assert known.unclassified(sorted(fields)) == []
    listed = [*known.followed.split(), *known.harmless.split(), *known.refused]
    assert len(listed) == len(set(listed))


def test_each_mark_that_finalizing_reads_is_known():
    finalizing = inspect.getsource(sys.modules["megatron.core.distributed.finalize_model_grads"])
    marks = set(re.findall(r"getattr\(\s*param,\s*['\"](\w+)", finalizing))
    assert "sequence_parallel" in marks
    # The last one belongs to generalized tensor parallelism, which is refused by its setting.
    known = {*re.findall(r'"(\w+)"', inspect.getsource(model)), "is_gtp_weight_remat"}
    assert marks <= known


@on_ranks(1)
def test_unknown_settings_warn_and_refused_ones_say_what_to_do():
    job = Gpt(Recipe(sizes=(12, 8, 6)))
    for known, config in zip(settings.ALL, (job.config, job.model.ddp_config, job.optimizer.config), strict=True):
        for name in settings.own_fields(type(config)).intersection(known.refused):
            with pytest.MonkeyPatch.context() as patch:
                patch.setattr(config, name, 2)
                with pytest.raises(gradtap.UnsupportedError, match=rf"\({name}\) is not supported\. \w.*\.$"):
                    job.attach()

    later = dataclasses.make_dataclass("Later", [("twist", int, 0)], bases=(TransformerConfig,))
    job.config.__class__, job.config.twist = later, 1
    with warnings.catch_warnings():
        warnings.simplefilter("error", gradtap.GradtapWarning)
        job.attach().detach()  # a field that a framework has added
        later.__module__, job.config.twist = TransformerConfig.__module__, 0
        job.attach().detach()  # a field of a later release, at its default
    job.config.twist = 1
    with pytest.warns(gradtap.GradtapWarning, match="does not know what twist in TransformerConfig does"):
        job.attach()

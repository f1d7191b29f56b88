"""Every setting of PyTorch's engines is classified, and one that is not gets a warning."""

import ast
import dataclasses
import inspect
import warnings
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.distributed import fsdp, pipelining
from torch.distributed._composable import replicate
from torch.distributed._composable.replicate_with_fsdp import replicate as replicate_with_fsdp
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp._fully_shard._fsdp_param_group import FSDPParamGroup
from torch.nn.parallel import DistributedDataParallel
from torch.nn.parallel.distributed import _MixedPrecision

import gradtap
from gradtap.engines.hooks import subclasses
from gradtap.engines.pytorch import settings
from gradtap.engines.settings import arguments_of
from tests.harness.ranks import on_ranks


def fields(*classes):
    return [field.name for cls in classes for field in dataclasses.fields(cls)]


def test_the_installed_torch_has_no_unclassified_setting():
    policies = fsdp.MixedPrecisionPolicy, *subclasses(fsdp.OffloadPolicy), fsdp.DataParallelMeshDims
    runners = subclasses(pipelining.schedules._PipelineSchedule) + subclasses(pipelining.stage._PipelineStageBase)
    found = {
        "DDP": [*arguments_of(DistributedDataParallel, "torch")],
        "FSDP1": [*arguments_of(fsdp.FullyShardedDataParallel, "torch"), *fields(fsdp.MixedPrecision, fsdp.CPUOffload)],
        "FSDP2": [
            *(name for wrap in (fsdp.fully_shard, replicate_with_fsdp) for name in inspect.signature(wrap).parameters),
            *(name for name in vars(fsdp.FSDPModule) if name.startswith("set_")),
            *settings.switches_of(FSDPParamGroup),
            *fields(*policies),
        ],
        "PIPELINE": [name for runner in runners for name in arguments_of(runner, "torch")],
    }
    assert {kind: getattr(settings, kind).unclassified(names) for kind, names in found.items()} == {
        k: [] for k in found
    }
    every = {name for names in found.values() for name in names}
    assert every >= {"static_graph", "use_orig_params", "dp_mesh_dims", "reduce_grads", "scale_grads", "dw_builder"}


def fsdp1(on):
    return fsdp.FullyShardedDataParallel(nn.Linear(2, 2), device_id=torch.device("cpu"), forward_prefetch=on)


def fsdp2(on):
    model = fsdp.fully_shard(nn.Linear(2, 2), mesh=init_device_mesh("cpu", (1,)))
    model.set_unshard_in_backward(not on)
    return model


def fsdp2_policy(on):
    policy = fsdp.MixedPrecisionPolicy(cast_forward_inputs=not on)
    return fsdp.fully_shard(nn.Linear(2, 2), mesh=init_device_mesh("cpu", (1,)), mp_policy=policy)


def schedule(on):
    stage = pipelining.PipelineStage(nn.Linear(2, 2), 0, 1, torch.device("cpu"))
    return pipelining.ScheduleGPipe(stage, 2, nn.MSELoss(), output_merge_spec=(None,) if on else None)


@on_ranks(1)
def test_a_setting_that_is_unknown_and_changed_gets_a_warning():
    """Each is taken off its list, as if it had come with a later release."""
    for kind, name, build in [
        ("DDP", "batched_grad_copy", lambda on: DistributedDataParallel(nn.Linear(2, 2), batched_grad_copy=on)),
        ("DDP", "init_sync", lambda on: replicate(nn.Linear(2, 2), init_sync=not on)),
        ("FSDP1", "forward_prefetch", fsdp1),
        ("FSDP2", "unshard_in_backward", fsdp2),
        ("FSDP2", "cast_forward_inputs", fsdp2_policy),
        ("PIPELINE", "output_merge_spec", schedule),
    ]:
        warnings.simplefilter("error", gradtap.GradtapWarning)
        gradtap.attach(build(True))
        known = getattr(settings, kind)
        setattr(settings, kind, dataclasses.replace(known, harmless=" ".join(set(known.harmless.split()) - {name})))
        gradtap.attach(build(False))
        with pytest.warns(gradtap.GradtapWarning, match=f"does not know what '?{name}'? in"):
            gradtap.attach(build(True))
        setattr(settings, kind, known)

    with pytest.raises(gradtap.UnsupportedError, match=r"mixed_precision.*Use torch\.autocast"):
        gradtap.attach(replicate(nn.Linear(2, 2), mixed_precision=_MixedPrecision(torch.bfloat16)))


def test_every_refusal_gives_a_way_forward():
    trees = {path.name: ast.parse(path.read_text()) for path in Path(settings.__file__).parent.glob("*.py")}
    calls = [(name, node) for name, tree in trees.items() for node in ast.walk(tree) if isinstance(node, ast.Call)]
    refusals = [(name, call) for name, call in calls if getattr(call.func, "id", "") == "unsupported"]
    assert refusals and [(name, call.lineno) for name, call in refusals if len(call.args) < 3] == []

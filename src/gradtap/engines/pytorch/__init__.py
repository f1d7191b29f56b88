"""PyTorch's own engines: one process, DDP, FSDP, tensor parallelism and pipelining, in any combination.

They all leave the step to a torch optimizer, so one adapter serves them. What differs is where each parameter's
gradient lies, and that is a kind of slot.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from torch import nn

from gradtap.engines.pytorch import members
from gradtap.engines.pytorch.engine import TorchEngine
from gradtap.engines.pytorch.masters import MasterEngine, masters_of
from gradtap.engines.pytorch.optimizers import listed, parameters_of
from gradtap.engines.pytorch.pipeline import PipelineEngine
from gradtap.engines.scope import Scope
from gradtap.errors import BadValueError
from gradtap.internals import Schedule
from gradtap.layout.names import derives_from


def adapt(model: Any, optimizer: Any, scope: Scope) -> TorchEngine | None:
    if isinstance(model, nn.Module):
        return _covering(model, model, optimizer, scope)
    if isinstance(model, Mapping):
        if not model and optimizer is None:
            raise BadValueError("the dict of models is empty. Pass the modules by name, or the optimizer.")
        root = members.Members(named := members.given(model))
        engine = _covering(next(iter(named.values()), root), root, optimizer, scope)
        engine.given = model
        engine.members = {key: id(member) for key, member in named.items()}
        return engine
    if derives_from(model, Schedule.base.text):
        return PipelineEngine.of_schedule(model, optimizer)
    if isinstance(model, list | tuple) and model and all(isinstance(chunk, nn.Module) for chunk in model):
        return PipelineEngine.of_chunks(model, optimizer)
    return None


def _covering(first: nn.Module, root: nn.Module, optimizer: Any, scope: Scope) -> TorchEngine:
    """The engine for `root`, and for all else that the optimizer steps."""
    masters = masters_of(root, (p for one in listed(optimizer) for p in parameters_of(one)))
    engine = MasterEngine(root, optimizer, scope, masters) if masters else TorchEngine([root], optimizer, scope)
    if outside := engine.outside():
        whole = members.Members({"": root})
        whole.add_module("optimizer", members.Members(members.holding(outside)))
        engine = TorchEngine([whole], optimizer, scope)
    engine.model, engine.given, engine.covers_optimizers = first, first, True
    return engine

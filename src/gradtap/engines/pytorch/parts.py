"""Taking a model apart by the wrappers that reduce its gradients. One model may have several, of any kinds."""

from __future__ import annotations

import functools
import sys
from collections.abc import Mapping, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

from gradtap import internals
from gradtap.engines.pytorch import dtensor, meshes
from gradtap.engines.pytorch.ddp import FLATTENED_DTENSOR, Ddp, NoWrapper, Replicate
from gradtap.engines.pytorch.fsdp1 import Fsdp1
from gradtap.engines.pytorch.fsdp2 import Fsdp2
from gradtap.engines.pytorch.slots import DTensorSlot, Part, TorchSlot, identity
from gradtap.engines.refusals import Named, unsupported
from gradtap.engines.wrappers import is_wrapper
from gradtap.errors import BadValueError
from gradtap.layout.axes import joint_size
from gradtap.layout.names import Found, derives_from, find_parameters
from gradtap.layout.placement import Placement

# Marks that other engines leave on a parameter of which this rank has only a share.
_FOREIGN_MARKS = ("ds_id", FLATTENED_DTENSOR, "_is_sharded", internals.Fsdp1.flattened.text, "main_grad", "dist_layout")


class Unwrapped(Part):
    """The parameters that no data-parallel wrapper manages."""

    def __init__(self, wrappers: Sequence[Part]) -> None:
        super().__init__()
        self._widest = max(wrappers, key=lambda wrapper: joint_size(wrapper.data_axes), default=None)

    def slot_for(self, found: Found, spans: Sequence[Any]) -> TorchSlot:
        if dtensor.is_dtensor(found.parameter):
            return DTensorSlot(*identity(found), dtensor.layout(found.parameter, spans).placement, spans=spans)
        axes = max(meshes.axes_outside(None, spans), self._widest.data_axes if self._widest else (), key=joint_size)
        return TorchSlot(*identity(found), Placement(tuple(found.parameter.shape)).replicated(*axes))

    def parameters_changed(self, engine: Named) -> None:
        if self._widest is None or joint_size(self._widest.data_axes) == 1:
            return
        for slot in self.slots:
            # An expert that only one rank holds needs no reduction.
            if slot.parameter.requires_grad and slot.placement.replicas > 1:
                raise self._widest.left_out(engine, slot)


def take_apart(model: nn.Module, engine: Named, group: dist.ProcessGroup | None) -> tuple[list[Part], list[TorchSlot]]:
    """The model's parts, and the slots of them all in the order of `named_parameters()`."""
    wrappers = _wrappers(model, engine)
    found = find_parameters(model, functools.partial(_real_parameters, wrappers))
    if lazy := [item.names[0] for item in found if nn.parameter.is_lazy(item.parameter)]:
        raise BadValueError(f"{lazy[0]!r} is lazy, and has no shape yet. Run one forward before attaching.")
    spans = meshes.largest_meshes(item.parameter for item in found)
    rest = Unwrapped(wrappers)
    rest.name = "" if wrappers else "PyTorch tensor parallelism" if spans else "PyTorch"
    if group and group.size() > 1 and (loose := _outside_wrappers(model, found, wrappers, spans, group)):
        wrappers.append(NoWrapper(group, loose, engine))
        rest.name = ""
    parts, slots = [*wrappers, rest], []
    for item in found:
        part = next((wrapper for wrapper in wrappers if wrapper.manages(item.parameter)), rest)
        if not isinstance(part, Fsdp1 | Fsdp2):
            _refuse_foreign(item, engine)
        slots.append(slot := part.slot_for(item, spans))
        part.slots.append(slot)
    return parts, slots


def _outside_wrappers(
    model: nn.Module, found: Sequence[Found], wrappers: Sequence[Part], spans: Sequence[Any], group: dist.ProcessGroup
) -> list[torch.Tensor]:
    """They are data-parallel replicas, unless the ranks are arranged in some other way too."""
    if not wrappers:
        return [] if spans else [item.parameter for item in found]
    if max(joint_size(wrapper.data_axes) for wrapper in wrappers) != group.size():
        return []
    inside = {inner for module in model.modules() if is_wrapper(module) for inner in module.modules()}
    loose = [item.parameter for item in found if inside.isdisjoint(site.module for site in item.sites)]
    loose = [parameter for parameter in loose if not dtensor.is_dtensor(parameter)]
    return loose if any(parameter.requires_grad for parameter in loose) else []


def _wrappers(model: nn.Module, engine: Named) -> list[Part]:
    """In the order in which they get to claim a parameter: FSDP first, and an inner DDP before an outer one."""
    modules = list(model.modules())
    wrappers: list[Part] = []
    if sharded := [module for module in modules if derives_from(module, "FSDPModule")]:
        wrappers.append(Fsdp2(sharded, engine))
    flattened = [module for module in modules if derives_from(module, "FullyShardedDataParallel")]
    if flattened and internals.Fsdp1.manages_module.text not in vars(model):
        wrappers.append(Fsdp1(flattened, engine))
    if not wrappers and any(map(internals.Fsdp1.manages_module, modules)):
        raise BadValueError("this module is part of a model under FSDP. Attach to the root, then use select(module).")
    composable = sys.modules.get(internals.Replicate.places.partition(":")[0])
    for module in reversed(modules):
        if isinstance(module, nn.parallel.DistributedDataParallel):
            wrappers.append(Ddp.around(module, engine))
        elif composable and isinstance(module, composable.DDP):
            wrappers.append(Replicate.of(composable.replicate.state(module), engine))
    return wrappers


def _real_parameters(wrappers: Sequence[Part], module: nn.Module) -> Mapping[str, torch.Tensor | None]:
    shown: Mapping[str, torch.Tensor | None] = internals.Module.parameters(module)
    for wrapper in wrappers:
        shown = wrapper.behind(module, shown)
    return shown


def _refuse_foreign(found: Found, engine: Named) -> None:
    if mark := next((mark for mark in _FOREIGN_MARKS if hasattr(found.parameter, mark)), None):
        raise unsupported(
            engine,
            f"a parameter that another engine manages ({found.names[0]!r} has .{mark})",
            "Pass the model and the optimizer as that engine returned them.",
        )

"""How pipeline stages, experts and AutoTP divide the model among the ranks."""

from __future__ import annotations

from typing import Any

import torch.distributed as dist

from gradtap.engines.deepspeed.autoep import place_stacks
from gradtap.engines.deepspeed.autotp import is_tensor_parallel, place_slice
from gradtap.engines.deepspeed.share import Share
from gradtap.engines.refusals import Named, unsupported
from gradtap.layout.axes import Axis
from gradtap.layout.names import derives_from, find_parameters, walk_modules
from gradtap.layout.placement import Placement


def find_shares(adapter: Named, engine: Any, data_group: dist.ProcessGroup) -> list[Share]:
    """This rank's parameters, in the order of its own module. All but the experts are reduced over `data_group`."""
    shares = []
    for found in find_parameters(engine.module):
        shape = tuple(getattr(found.parameter, "ds_shape", found.parameter.shape))
        names, sites = tuple(found.names), tuple(found.sites)
        shares.append(Share(names, names[0], found.parameter, sites, Placement(shape), data_group))
    _place_slices(adapter, engine, shares)
    if engine.has_moe_layers:
        _place_experts(engine, shares)
        place_stacks(adapter, engine, shares)
    if engine.pipeline_parallelism:
        _place_stages(adapter, engine.module, shares)
    return shares


def _place_slices(adapter: Named, engine: Any, shares: list[Share]) -> None:
    size = engine.grid.get_slice_parallel_world_size() if engine.pipeline_parallelism else engine.mp_world_size
    layers = [module for module in engine.module.modules() if is_tensor_parallel(module)]
    if size == 1 and all(getattr(layer, "world_size", 1) == 1 for layer in layers):
        return
    if size == 1:
        raise unsupported(
            adapter,
            "AutoTP's layers in an engine that knows nothing of them",
            "Set tensor_parallel.autotp_size in its config.",
        )
    if not layers:
        raise unsupported(
            adapter,
            "tensor parallelism through mpu=, whose slices DeepSpeed keeps no record of,",
            "Let AutoTP cut the model, with tensor_parallel.autotp_size, or train with Megatron Core.",
        )
    if engine.pipeline_parallelism or engine.has_moe_layers:
        raise unsupported(
            adapter, "AutoTP together with pipeline stages or experts", "Set tensor_parallel.autotp_size to 1."
        )
    group = engine.mpu.get_model_parallel_group()
    for share in shares:
        share.placement = place_slice(adapter, share, group)


def _place_experts(engine: Any, shares: list[Share]) -> None:
    """Every rank numbers its experts from 0. The model with `ep_size=1` has them in the order of the ranks."""
    layers: dict[str, Any] = {
        f"{prefix}deepspeed_moe.experts.deepspeed_experts.": module
        for prefix, module in walk_modules(engine.module)
        if hasattr(module, "deepspeed_moe")
    }
    is_split = any(layer.ep_size > 1 for layer in layers.values())
    starts: dict[str, int] = {}
    for position, share in enumerate(shares):
        order: tuple[int, ...] = (position,)
        names = list(share.names)
        for at, name in enumerate(share.names):
            if prefix := next(filter(name.startswith, layers), None):
                layer = layers[prefix]
                local, rest = name.removeprefix(prefix).split(".", 1)
                rank = engine.expert_parallel_group[layer.expert_group_name].rank()
                expert = rank * layer.num_local_experts + int(local)
                names[at] = f"{prefix}{expert}.{rest}"
                share.data_group = engine.expert_data_parallel_group[layer.expert_group_name]
                if at == 0:
                    order = (starts.setdefault(prefix, position), expert, position)
        share.names, share.order = tuple(names), order if is_split else ()


def _place_stages(adapter: Named, module: Any, shares: list[Share]) -> None:
    """Stages keep the unsplit module's names: "tied_modules.KEY", which come first, and the layers' numbers."""
    if derives_from(module, "DualPipeVModule"):
        raise unsupported(adapter, "the DualPipeV schedule", "Use a plain PipelineModule.")
    if module.num_stages == 1:
        return
    keys = [getattr(spec, "key", None) for spec in module._layer_specs]
    summed = {id(weight) for weight, _ in module.get_tied_weights_and_groups()}
    for position, share in enumerate(shares):
        first, *path = share.local_name.split(".")
        if first.isdigit():
            share.order = (1, int(first), *(share.order or (position,)))
            continue
        if first != "tied_modules":
            raise unsupported(
                adapter, f"{share.local_name!r}, a parameter outside the pipeline's layers,", "Move it into a layer."
            )
        share.order = (0, keys.index(path[0]), *(share.order or (position,)))
        group = module.tied_comms[path[0]]["group"]
        if group.size() > 1 and share.parameter.requires_grad and id(share.parameter) not in summed:
            raise unsupported(
                adapter,
                f"{share.local_name!r}, which each stage of the tied layer trains on its own,",
                f"Add {'.'.join(path[1:])!r} to the TiedLayerSpec's tied_weight_attr, or freeze it.",
            )
        share.stages = Axis.of("pipeline", group)
        share.placement = share.placement.replicated(share.stages)

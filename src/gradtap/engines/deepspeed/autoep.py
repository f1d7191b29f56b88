"""AutoEP, which stacks a layer's experts in three tensors and gives each rank a range of their first dimension."""

from __future__ import annotations

from typing import Any

from gradtap.engines.deepspeed.share import Share
from gradtap.engines.refusals import Named, unknown_release, unsupported
from gradtap.internals import Module
from gradtap.layout.axes import Axis
from gradtap.layout.names import derives_from
from gradtap.layout.placement import Placement

# AutoEP writes this on each stack for its universal checkpoints.
_RECORD = "ds_autoep_uc_meta"


def place_stacks(adapter: Named, engine: Any, shares: list[Share]) -> None:
    layers = [module for module in engine.module.modules() if derives_from(module, "AutoEPMoELayer")]
    if layers and engine.pipeline_parallelism:
        raise unsupported(adapter, "AutoEP inside a pipeline", "Use deepspeed.moe.layer.MoE there.")
    stacks = {id(parameter) for layer in layers for parameter in Module.parameters(layer.experts).values()}
    for share in shares:
        parameter: Any = share.parameter
        if id(parameter) not in stacks:
            continue
        if (record := getattr(parameter, _RECORD, None)) is None:
            raise unknown_release(adapter, f"a record of which experts {share.local_name!r} holds")
        held, axis = record["local_experts"], Axis.of("expert", engine.expert_parallel_group[parameter.group_name])
        is_range = held == list(range(held[0], held[-1] + 1))
        spans = [(held[0], held[-1] + 1)] if is_range else [(expert, expert + 1) for expert in held]
        share.placement = Placement(tuple(record["logical_shape"])).sliced(0, spans, axis)
        share.data_group = engine.expert_data_parallel_group[parameter.group_name]

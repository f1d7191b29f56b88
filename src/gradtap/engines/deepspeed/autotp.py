"""AutoTP's slices, as it records them on each parameter for its universal checkpoints."""

from __future__ import annotations

from typing import Any

import torch.distributed as dist

from gradtap.engines.deepspeed.share import Share
from gradtap.engines.refusals import Named, unknown_release, unsupported
from gradtap.layout.axes import Axis
from gradtap.layout.names import derives_from
from gradtap.layout.placement import Placement

_RECORD = "ds_autotp_universal_checkpoint_meta"
_LEAVE_WHOLE = 'Give it the partition_type "skip" in partition_config.'

# The record is not enough: the layers for GPT-2's Conv1D inherit one that leaves out their transposition.
_KNOWN_LAYERS = frozenset(
    {
        "LinearLayer",
        "LinearAllreduce",
        "SubParamLinearLayer",
        "GateUpPack_LinearLayer",
        "fused_LinearLayer",
        "VocabParallelLinear",
        "VocabParallelEmbedding",
    }
)


def is_tensor_parallel(module: object) -> bool:
    return derives_from(module, "TensorParallel_Layer", "TensorParallelConv2d")


def place_slice(adapter: Named, share: Share, group: dist.ProcessGroup) -> Placement:
    """What this rank of the tensor-parallel `group` holds of the parameter."""
    layers = {type(site.module).__name__ for site in share.sites if is_tensor_parallel(site.module)}
    record: dict[str, Any] | None = getattr(share.parameter, _RECORD, None)
    if layers and record is None:
        raise unknown_release(adapter, f"a record of how AutoTP cut {share.local_name!r}")
    if unknown := layers - _KNOWN_LAYERS:
        raise unsupported(adapter, f"AutoTP's {min(unknown)}, which holds {share.local_name!r},", _LEAVE_WHOLE)
    if hasattr(share.parameter, "_ds_replicated_kv_reducer"):
        raise unsupported(
            adapter,
            f"AutoTP with key and value heads that are replicated inside {share.local_name!r}",
            "Choose an autotp_size that divides the number of key and value heads.",
        )
    if record is None or record["replicated"]:
        return share.placement.replicated(Axis.of("tensor", group))

    shape, dim = tuple(record["original_shape"]), record["partition_dim"]
    # For each of the fused sections, such as Q, K and V, the width that each rank has of it.
    sections = record.get("sub_param_shard_widths") or [record.get("partition_sizes")]
    if layers and tuple(record["logical_shape"]) == shape and all(sections):
        spans, offset = [], 0
        for widths in sections:
            start = offset + sum(widths[: group.rank()])
            spans.append((start, start + widths[group.rank()]))
            offset += sum(widths)
        placement = Placement(shape).sliced(dim, spans, Axis.of("tensor", group))
        if placement.region == share.placement.shape:
            return placement
    raise unsupported(adapter, f"the way that AutoTP cut {share.local_name!r}", _LEAVE_WHOLE)

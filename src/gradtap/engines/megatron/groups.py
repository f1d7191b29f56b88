"""The process groups of a model chunk."""

from __future__ import annotations

import sys
from dataclasses import dataclass
from typing import Any

import torch.distributed as dist

from gradtap.layout.names import walk_modules


@dataclass(frozen=True)
class Groups:
    data: dist.ProcessGroup
    """The ranks that average a dense gradient. They include the context-parallel ones."""
    samples: dist.ProcessGroup
    """Those of them that see other samples."""
    context: dist.ProcessGroup | None
    """Those that see other parts of the same samples."""
    expert_data: dist.ProcessGroup | None
    """The ranks that hold the same experts."""
    tensor: dist.ProcessGroup
    pipeline: dist.ProcessGroup
    embedding: dist.ProcessGroup | None
    """The stages that each hold a copy of the word embedding."""

    @classmethod
    def of(cls, chunk: Any) -> Groups:
        data, by_context = _find(chunk, "dp_cp"), chunk.config.context_parallel_size > 1
        return cls(
            data=data,
            samples=_find(chunk, "dp") if by_context else data,
            context=_find(chunk, "cp") if by_context else None,
            expert_data=_find(chunk, "expt_dp"),
            tensor=_find(chunk, "tp"),
            pipeline=_find(chunk, "pp"),
            embedding=_find(chunk, "embd"),
        )


def unwrapped(chunk: Any) -> Any:
    return [module for prefix, module in walk_modules(chunk) if not prefix][-1]


def _find(chunk: Any, name: str) -> Any:
    """DDP keeps most of the groups, FSDP fewer, and only Megatron's own models keep a collection of them all."""
    if hasattr(chunk, f"{name}_group"):
        return getattr(chunk, f"{name}_group")
    if (index := getattr(chunk, "megatron_fsdp_dist_index", None)) and name in ("dp_cp", "expt_dp"):
        return index.get_dp_group(is_expert_parallel=name == "expt_dp")
    if name in getattr(own := getattr(unwrapped(chunk), "pg_collection", None), "__dict__", ()):
        return getattr(own, name)
    collection = sys.modules["megatron.core.process_groups_config"].ProcessGroupCollection
    return getattr(collection.use_mpu_process_groups(required_pgs=[name]), name)

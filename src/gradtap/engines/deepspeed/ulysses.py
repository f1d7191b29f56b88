"""Ulysses, under which the ranks that share a sample each take a part of its sequence.

ZeRO shards and reduces over all of those ranks and the data-parallel ones together. It sums along the sequence, and
divides by the number of data-parallel ranks alone.
"""

from __future__ import annotations

import re
from typing import Any

from gradtap.engines.refusals import Named, unsupported
from gradtap.layout.axes import ALONE, Axis

# In 0.17.6 the sum along the sequence is missing with a mesh, and under ZeRO-3 with `reduce_scatter`.
_OLDEST = (0, 20, 3)


def sequence_axis(adapter: Named, engine: Any) -> Axis:
    if getattr(engine, "sequence_parallel_size", 1) == 1:
        return ALONE
    if tuple(map(int, re.findall(r"\d+", adapter.version)[:3])) < _OLDEST:
        oldest = ".".join(map(str, _OLDEST))
        raise unsupported(adapter, "in this release, Ulysses sequence parallelism", f"Upgrade to {oldest} or later.")
    if engine.pipeline_parallelism or engine.has_moe_layers or engine.mp_world_size > 1:
        raise unsupported(
            adapter,
            "Ulysses together with pipeline stages, experts or tensor parallelism",
            "Use it with ZeRO alone, or set the sequence-parallel size to 1.",
        )
    sequence, everyone = Axis.of("sequence", engine.seq_parallel_group), Axis.of("data", engine.seq_data_parallel_group)
    first = everyone.index - sequence.index
    if first % sequence.size or everyone.ranks[first : first + sequence.size] != sequence.ranks:
        raise unsupported(
            adapter,
            "a sequence-parallel group that is not a block of neighbours among the ranks that ZeRO reduces over",
            "Pass mesh_param=, or DeepSpeed's own parallel_state_sp as mpu=, and not both.",
        )
    return sequence


def sample_axis(engine: Any, sequence: Axis) -> Axis:
    """The ranks that have the same part of other samples. With `parallel_state_sp` they have no process group."""
    if engine.data_parallel_group is not None:
        return Axis.of("data", engine.data_parallel_group)
    everyone = Axis.of("data", engine.seq_data_parallel_group)
    return Axis("data", everyone.ranks[sequence.index :: sequence.size], everyone.index // sequence.size)

"""What the adapter refuses, beyond single settings and single parameters."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from gradtap.engines.megatron import settings
from gradtap.engines.megatron.groups import Groups
from gradtap.engines.megatron.optimizers import inner_optimizers, layer_wise_optimizers
from gradtap.engines.refusals import Named, unsupported
from gradtap.errors import BadValueError
from gradtap.layout.names import derives_from

_OPTIMIZERS = ("FP32Optimizer", "Float16OptimizerWithFloat16Params", "DistributedOptimizer")
_OWN_OPTIMIZER = "Pass the optimizer that get_megatron_optimizer makes."

# With these, the parts of a gated projection lie in another order, or a layer hides how it is sliced.
_WITHOUT_TENSOR_PARALLELISM = (
    "moe_mlp_glu_interleave_size",
    "moe_shared_expert_glu_interleave_size",
    "use_grouped_gemm_for_dense_mlp",
    "use_grouped_gemm_for_shared_expert",
)


def is_fsdp(chunk: Any) -> bool:
    return derives_from(chunk.module, "MegatronFSDP")


def require_supported(engine: Named, chunks: Sequence[Any], optimizer: Any) -> None:
    if any(derives_from(chunk, "MegatronFSDP") for chunk in chunks):
        mend = "Wrap the model in megatron.core.distributed.FullyShardedDataParallel, or use torch's fully_shard."
        raise unsupported(engine, "Megatron-FSDP's own fully_shard", mend)
    if optimizer is None:
        raise BadValueError("gradtap needs the optimizer to know where a step begins: attach(model, optimizer).")
    if not derives_from(optimizer, "MegatronOptimizer"):
        given = optimizer if isinstance(optimizer, list | tuple) else [optimizer]
        kinds = " and ".join(type(one).__name__ for one in given if not derives_from(one, "MegatronOptimizer"))
        raise unsupported(engine, f"an optimizer of type {kinds or type(optimizer).__name__}", _OWN_OPTIMIZER)
    if not chunks or not all(derives_from(chunk, "_BaseDataParallel") for chunk in chunks):
        raise BadValueError(
            "with a Megatron optimizer, pass the model in Megatron's DistributedDataParallel or "
            "FullyShardedDataParallel, or a list of such chunks."
        )
    for chunk in chunks:
        _require_supported_wrapper(engine, chunk)
    config = chunks[0].config
    configs = [each for chunk in chunks for each in (chunk.config, chunk.ddp_config)]
    settings.review(engine, [*configs, *(getattr(inner, "config", None) for inner in inner_optimizers(optimizer))])
    _require_supported_splits(engine, config, Groups.of(chunks[0]))
    if len(chunks) != (expected := config.virtual_pipeline_model_parallel_size or 1):
        raise BadValueError(f"this rank has {expected} model chunks, and attach got {len(chunks)}. Pass them all.")
    _require_supported_optimizer(engine, optimizer, chunks[0].ddp_config)


def _require_supported_wrapper(engine: Named, chunk: Any) -> None:
    if derives_from(chunk, "DistributedDataParallel"):
        return
    if not is_fsdp(chunk):
        mend = "Use its DistributedDataParallel, or its FullyShardedDataParallel with megatron_fsdp_version=1."
        raise unsupported(engine, f"Megatron's {type(chunk).__name__}", mend)
    config = chunk.ddp_config
    for name in ("data_parallel_sharding_strategy", "expert_data_parallel_sharding_strategy"):
        if (strategy := getattr(config, name, None)) not in (None, "optim_grads", "optim_grads_params"):
            mend = 'Set it to "optim_grads" or "optim_grads_params". For less sharding, use DistributedDataParallel.'
            raise unsupported(engine, f"Megatron-FSDP with {name}={strategy!r}", mend)
    if chunk.config.pipeline_model_parallel_size > 1:
        raise unsupported(engine, "Megatron-FSDP in a pipeline", "Use DistributedDataParallel there.")
    if config.outer_dp_sharding_strategy != "no_shard":
        raise unsupported(engine, "sharding across HSDP's replicas", 'Set outer_dp_sharding_strategy="no_shard".')


def _require_supported_splits(engine: Named, config: Any, groups: Groups) -> None:
    if isinstance(groups.pipeline, list):
        raise unsupported(engine, "a rank in several pipelines", "Give the model a single pipeline group.")
    if getattr(config, "moe_shortcut_connection", False) and groups.pipeline.size() > 1:
        what = "a pipeline with moe_shortcut_connection, which pairs layers and so hides their numbers,"
        raise unsupported(engine, what, "Switch it off, or set pipeline_model_parallel_size=1.")
    if max(groups.tensor.size(), config.expert_tensor_parallel_size or 1) > 1:
        for name in _WITHOUT_TENSOR_PARALLELISM:
            if getattr(config, name, None):
                raise unsupported(engine, f"tensor parallelism with {name}", "Switch one of the two off.")


def _require_supported_optimizer(engine: Named, optimizer: Any, ddp_config: Any) -> None:
    layer_wise = layer_wise_optimizers(optimizer)
    if ddp_config.overlap_param_gather and any(getattr(link, "param_layout", "") == "compact" for link in layer_wise):
        what = "overlap_param_gather with the compact layout, which gathers weights in the gradient's buffer,"
        raise unsupported(engine, what, 'Set layer_wise_param_layout="padded".')
    whole = [inner for link in layer_wise for inner in link.chained_optimizers]
    for inner in inner_optimizers(optimizer):
        if not derives_from(inner, *_OPTIMIZERS):
            raise unsupported(engine, f"an optimizer of type {type(inner).__name__}", _OWN_OPTIMIZER)
        is_sharded = ddp_config.use_distributed_optimizer or ddp_config.use_megatron_fsdp
        if inner not in whole and derives_from(inner, "DistributedOptimizer") != is_sharded:
            raise unsupported(
                engine, "use_distributed_optimizer in only one of DDP and the optimizer", "Set it in both."
            )

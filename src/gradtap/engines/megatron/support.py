"""What the adapter refuses."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from gradtap.engines.refusals import Named, unsupported
from gradtap.errors import BadValueError
from gradtap.layout.names import derives_from

# Settings that are refused when they are on, in the model's configuration and in the optimizer's.
_MODEL_SETTINGS = {
    "num_moe_experts": "a mixture of experts",
    "mtp_num_layers": "multi-token prediction",
    "has_cond_embedder": "an embedder that all stages share",
    "fp8": "FP8",
    "fp4": "FP4",
    "use_kitchen": "Kitchen",
}
_OPTIMIZER_SETTINGS = {
    "use_precision_aware_optimizer": "the precision-aware optimizer",
    "optimizer_cpu_offload": "offloading the optimizer",
    "reuse_grad_buf_for_mxfp8_param_ag": "gathering weights in the gradient's buffer",
}
_OPTIMIZERS = ("FP32Optimizer", "Float16OptimizerWithFloat16Params", "DistributedOptimizer")


def inner_optimizers(optimizer: Any) -> list[Any]:
    """The optimizers that do the work, without the chains around them and the stubs of frozen stages."""
    if derives_from(optimizer, "ChainedOptimizer"):
        return [found for link in optimizer.chained_optimizers for found in inner_optimizers(link)]
    return [] if optimizer.is_stub_optimizer else [optimizer]


def require_supported(engine: Named, chunks: Sequence[Any], optimizer: Any) -> None:
    if optimizer is None:
        raise BadValueError("gradtap needs the optimizer to know where a step begins: attach(model, optimizer).")
    if not derives_from(optimizer, "MegatronOptimizer") or derives_from(optimizer, "LayerWiseDistributedOptimizer"):
        mend = "Pass an Adam or SGD from get_megatron_optimizer."
        raise unsupported(engine, f"an optimizer of type {type(optimizer).__name__}", mend)
    if any(derives_from(chunk, "FullyShardedDataParallel", "TorchFullyShardedDataParallel") for chunk in chunks):
        raise unsupported(engine, "Megatron's FSDP", "Use its DDP, with the distributed optimizer.")
    if not chunks or not all(derives_from(chunk, "_BaseDataParallel") for chunk in chunks):
        raise BadValueError(
            "with a Megatron optimizer, pass the model in Megatron's DistributedDataParallel, or a list of such chunks."
        )
    for chunk in chunks:
        _require_supported_chunk(engine, chunk)
    config = chunks[0].config
    if len(chunks) != (expected := config.virtual_pipeline_model_parallel_size or 1):
        raise BadValueError(f"this rank has {expected} model chunks, and attach got {len(chunks)}. Pass them all.")
    for inner in inner_optimizers(optimizer):
        if not derives_from(inner, *_OPTIMIZERS):
            raise unsupported(engine, f"an optimizer of type {type(inner).__name__}")
        _refuse_settings(engine, inner.config, _OPTIMIZER_SETTINGS)
        if derives_from(inner, "DistributedOptimizer") != chunks[0].ddp_config.use_distributed_optimizer:
            raise unsupported(
                engine, "use_distributed_optimizer in only one of DDP and the optimizer", "Set it in both."
            )


def _require_supported_chunk(engine: Named, chunk: Any) -> None:
    config = chunk.config
    _refuse_settings(engine, config, _MODEL_SETTINGS)
    if chunk.expert_parallel_buffers:
        raise unsupported(engine, "expert parallelism")
    if config.context_parallel_size > 1:
        raise unsupported(engine, "context parallelism")
    if getattr(config, "cuda_graph_impl", "none") != "none":
        raise unsupported(engine, "CUDA graphs, whose replays run no hooks,", 'Set cuda_graph_impl="none".')
    if chunk.tp_group.size() > 1 and any(derives_from(m, "MambaMixer", "GatedDeltaNet") for m in chunk.modules()):
        raise unsupported(engine, "tensor parallelism in Mamba or gated delta net layers")
    if isinstance(chunk.pp_group, list):
        raise unsupported(engine, "a rank in several pipelines")


def _refuse_settings(engine: Named, config: Any, settings: dict[str, str]) -> None:
    for setting, meaning in settings.items():
        if getattr(config, setting, None):
            raise unsupported(engine, f"{meaning} ({setting})")

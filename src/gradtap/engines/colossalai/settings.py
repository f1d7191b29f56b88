"""Every argument of the supported plugins and of the objects that they build, by what it means for the gradient.

Neither the model nor the optimizer knows its plugin, so a setting is looked up where the plugin has passed it on.
"""

from __future__ import annotations

import dataclasses
from typing import Any

from gradtap.engines.refusals import Named
from gradtap.engines.settings import Settings, changed_arguments, changed_fields

SETTINGS = Settings(
    "the plugin",
    followed="""
        module model optim optimizer precision mixed_precision forced_dtype master_weights initial_scale max_norm
        clip_grad_norm stage zero_stage partition_grad overlap_communication overlap_allgather cpu_offload
        pg_to_param_list dp_process_group dp_group zero_group extra_dp_group extra_dp_size use_ddp ddp_config
        tp_size tp_group tp_process_group tensor_parallel_process_group enable_tensor_parallelism custom_policy
        shard_config make_vocab_size_divisible_by enable_sequence_parallelism sequence_parallelism_mode
        enable_all_optimization sp_size sp_group sequence_parallel_process_group ep_group moe_dp_group pp_size pp_style
        pp_process_group use_pipeline pipeline_stage_manager enable_interleave num_model_chunks num_layers_per_stage
        chunk_config_dict placement_policy enable_gradient_accumulation max_prefetch shard_param_frac
        offload_optim_frac offload_param_frac""",
    harmless="""
        min_scale max_scale growth_factor backoff_factor growth_interval hysteresis norm_type verbose cast_inputs
        force_outputs_fp32 communication_dtype reduce_bucket_size reduce_bucket_size_in_m zero_bucket_size_in_m
        bucket_cap_mb ddp_bucket_cap_mb broadcast_buffers find_unused_parameters check_reduction
        gradient_as_bucket_view static_graph backward_context param_info params_info chunk_init_device pin_memory
        search_range_m hidden_dim min_chunk_size_m memstats strict_ddp_mode scatter_after_inference
        warmup_non_model_data_ratio steady_cuda_cap_ratio gpu_margin_mem_ratio enable_async_reduce
        enable_fused_normalization enable_flash_attention enable_jit_fused parallel_output gradient_checkpoint_config
        extra_kwargs pg_mesh sp_axis pipeline_axis inner_ring_size dp_outside num_microbatches microbatch_size
        scheduler_nodes enable_metadata_cache overlap_p2p""",
    refused={
        "use_fp8": ("computing in fp8", "Set it to False."),
        "fp8_communication": ("communicating in fp8", "Set it to False."),
        "use_zbv": ('pp_style="zbv"', 'Use "1f1b" or "interleaved".'),
    },
)


def review(adapter: Named, model: Any, optimizer: Any) -> None:
    """Refuse what cannot be followed, and warn of what nobody has looked at."""
    changed: dict[str, Any] = {}
    for built in (model, optimizer, getattr(model, "shard_config", None), getattr(model, "stage_manager", None)):
        if dataclasses.is_dataclass(built):
            changed |= changed_fields(built)
        elif built is not None:
            changed |= changed_arguments([built], "colossalai")
    SETTINGS.review(adapter, changed)

"""Every setting in the config of the tested releases, by what it means for the gradient.

A section that has no table here, such as "tensorboard", is of one class as a whole.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping
from typing import Any, NamedTuple

from gradtap.engines.refusals import Named
from gradtap.engines.settings import Settings, changed_fields

# `gradtap check` tells these kinds of top-level keys apart too.
OUTPUTS = "tensorboard wandb comet csv_monitor flops_profiler autotuning"
MODEL = """
    activation_checkpointing pipeline tensor_parallel expert_parallel weight_quantization
    use_data_before_expert_parallelism seq_parallel_communication_data_type"""
BATCHES = "data_efficiency curriculum_learning dataloader_drop_last"
STORAGE = "checkpoint aio hybrid_engine"
RETIRED = """
    nebula compression_training quantize_training eigenvalue sparse_attention elasticity graph_harvesting
    progressive_layer_drop"""

TOP = Settings(
    "the config",
    followed=f"""{MODEL}
        zero_optimization fp16 bf16 bfloat16 torch_autocast data_types amp optimizer gradient_clipping compile
        gradient_accumulation_steps managed_gradient_accumulation gradient_allreduce_op sparse_gradients
        sequence_parallel_size data_parallel_size""",
    harmless=f"""{OUTPUTS} {BATCHES} {STORAGE} {RETIRED}
        train_batch_size train_micro_batch_size_per_gpu scheduler communication_data_type prescale_gradients
        gradient_predivide_factor zero_allow_untested_optimizer zero_force_ds_cpu_optimizer disable_allgather
        disable_python_gc steps_per_print wall_clock_breakdown memory_breakdown dump_state comms_logger timers
        log_level deterministic_mode quantization datastates_ckpt vocabulary_size seq_parallel_comm_data_type
        hifloat8 low_precision""",
)

_PLAIN_OFFLOAD = "Remove it; offload_optimizer alone is supported."
_SWAPPING = "nvme_path buffer_count pin_memory"

_ZERO = Settings(
    '"zero_optimization"',
    followed="""
        stage overlap_comm contiguous_gradients round_robin_gradients parameter_alignment sub_group_size offload_param
        offload_optimizer cpu_offload cpu_offload_param retain_gpu_grad_partition_until_step zero_hpz_partition_size
        zero_quantized_gradients zeropp_loco_param zero_quantized_nontrainable_weights mics_shard_size
        param_persistence_threshold model_persistence_threshold""",
    harmless="""
        reduce_scatter reduce_bucket_size use_multi_rank_bucket_allreduce allgather_partitions allgather_bucket_size
        allgather_sequential use_all_reduce_for_fetch_params prefetch_bucket_size max_live_parameters
        max_reuse_distance module_granularity_threshold leaf_module zero_quantized_weights memory_efficient_linear
        override_module_apply mics_hierarchical_params_gather cpu_offload_use_pin_memory compute_grad_norm
        ignore_unused_parameters legacy_stage1 save_muon_momentum_buffer_in_memory load_from_fp32_weights
        elastic_checkpoint pipeline_loading_checkpoint gather_16bit_weights_on_model_save
        stage3_gather_fp16_weights_on_model_save log_trace_cache_warnings enable_sanity_checks""",
    refused={
        "zenflow": ("ZenFlow, which puts off the update of most weights,", _PLAIN_OFFLOAD),
        "reflow": ("Reflow, whose optimizer steps during backward,", _PLAIN_OFFLOAD),
    },
)
_OFFLOAD_PARAM = Settings('"offload_param"', followed="device", harmless=f"{_SWAPPING} buffer_size max_in_cpu")
_OFFLOAD_OPTIMIZER = Settings(
    '"offload_optimizer"',
    followed="device ratio super_offload",
    harmless=f"{_SWAPPING} pipeline_read pipeline_write fast_init cpuadam_cores_perc",
)
_FP16 = Settings(
    '"fp16"',
    followed="enabled loss_scale initial_scale_power fp16_master_weights_and_grads",
    harmless="auto_cast loss_scale_window hysteresis consecutive_hysteresis min_loss_scale",
)
_BF16 = Settings(
    '"bf16"',
    followed="enabled immediate_grad_update bf16_master_weights_and_grads",
    harmless="check_grad_overflow bf16_optimizer_states",
)
_AUTOCAST = Settings('"torch_autocast"', followed="enabled dtype", harmless="lower_precision_safe_modules")
_DATA_TYPES = Settings(
    '"data_types"', followed="grad_accum_dtype param_dtype keep_in_fp32_modules", harmless="buffer_dtype"
)
_PIPELINE = Settings(
    '"pipeline"',
    harmless="""
        stages partition seed_layers activation_checkpoint_interval use_reentrant pipe_partitioned grad_partitioned""",
)
_TENSOR = Settings(
    '"tensor_parallel"',
    followed="""
        autotp_size tensor_parallel partition_config preset_model injection_policy_tuple vocab_parallel_lm_head
        vocab_parallel_embedding""",
    harmless="dtype tp_overlap_comm vocab_parallel_ce_backend keep_module_on_host replace_with_kernel_inject",
)
_EXPERT = Settings(
    '"expert_parallel"',
    followed="enabled autoep_size",
    # These choose the layers, the routing and the kernels. Autograd hands over the same tensors under all of them.
    harmless="""
        preset_model moe_layer_pattern expert_pattern router_pattern expert_w1 expert_w2 expert_w3 num_experts_attr
        top_k_attr has_shared_experts shared_experts_pattern shared_experts_gate_pattern expert_activation top_k
        route_norm route_scale routed_scaling_factor score_apply score_func num_expert_groups num_limited_groups
        load_balance_coeff validate_folding_routing async_split_plan use_grouped_mm disable_triton_grouped_mm
        combine_impl row_weighting_impl gate_up_impl skip_recompute_combine comm_backend comm_num_sm comm_qp_margin
        comm_max_tokens_per_rank deferred_dw_rows_per_expert""",
    refused={
        "expert_tensor_parallel_size": ("cutting each expert further", "Set it to 1."),
        "deferred_dw_flush_period": ("holding the experts' gradients back for several backwards", "Set it to 1."),
        "overlap_weight_grad": ("computing the experts' gradients inside DeepEP's backward", "Set it to false."),
    },
)
_COMPILE = Settings(
    '"compile"',
    # All but the first take effect under DeepCompile alone.
    harmless="""
        autoep_non_moe passes free_activation free_activation_threshold offload_activation
        offload_activation_pin_memory offload_opt_states offload_parameters double_buffer symmetric_memory debug_log
        sync_before_reduce sync_after_reduce sync_before_allgather sync_after_allgather keep_int_input_tensors
        keep_all_input_tensors""",
    refused={"deepcompile": ("DeepCompile", "Set it to false; engine.compile() then uses plain torch.compile.")},
)


class Section(NamedTuple):
    key: str
    """Where users write it in the config."""
    attribute: str
    """Where `DeepSpeedConfig` has it with its defaults, if the release parses it into an object."""
    settings: Settings

    def parsed(self, config: Any) -> Any:
        for name in self.attribute.split("."):
            config = getattr(config, name, None)
        return config


SECTIONS = (
    Section("zero_optimization", "zero_config", _ZERO),
    Section("offload_param", "zero_config.offload_param", _OFFLOAD_PARAM),
    Section("offload_optimizer", "zero_config.offload_optimizer", _OFFLOAD_OPTIMIZER),
    Section("fp16", "float16_config", _FP16),
    Section("bf16", "bfloat16_config", _BF16),
    Section("torch_autocast", "", _AUTOCAST),
    Section("data_types", "", _DATA_TYPES),
    Section("pipeline", "", _PIPELINE),
    Section("tensor_parallel", "tensor_parallel_config", _TENSOR),
    Section("expert_parallel", "expert_parallel_config", _EXPERT),
    Section("compile", "compile_config", _COMPILE),
)


def review(adapter: Named, config: Any) -> None:
    """Refuse what cannot be followed, and warn of what nobody has looked at. `config` is the `DeepSpeedConfig`."""
    TOP.review(adapter, _written(config._param_dict))
    for section in SECTIONS:
        parsed = section.parsed(config)
        if parsed is None:
            section.settings.review(adapter, _written(config._param_dict.get(section.key)))
        elif getattr(parsed, "enabled", True):
            section.settings.review(adapter, _changed(parsed))


def is_comment(key: str) -> bool:
    """JSON has no comments, so people write them as keys such as `_comment`."""
    return not key[:1].isalpha() or "comment" in key.lower()


def _written(values: object) -> dict[str, Any]:
    """Where DeepSpeed tells no defaults, whatever the user has written counts, but for a section that is off."""
    if not isinstance(values, Mapping) or _is_off(values):
        return {}
    return {key: value for key, value in values.items() if not is_comment(str(key)) and not _is_off(value)}


def _is_off(value: object) -> bool:
    return isinstance(value, Mapping) and value.get("enabled") is False


def _changed(parsed: Any) -> dict[str, Any]:
    if dataclasses.is_dataclass(parsed):
        return {name: value for name, value in changed_fields(parsed).items() if not name.startswith("_")}
    # Reading a deprecated field through its attribute would make pydantic warn.
    fields, values = type(parsed).model_fields, vars(parsed)
    defaults = {name: field.get_default(call_default_factory=True) for name, field in fields.items()}
    return {name: values[name] for name, default in defaults.items() if values[name] != default}

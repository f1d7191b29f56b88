"""The fields of Megatron's configurations, from 0.16.1 to 0.21.0, by what they mean to the adapter.

A setting is harmless if it only changes what forward computes, how the optimizer uses the gradient, or how fast either
runs. So is one that tunes a feature which is refused. support.py and numbering.py refuse some values of those that
are followed.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Iterable
from typing import Any

from gradtap.engines.refusals import Named
from gradtap.engines.settings import Settings, changed_fields
from gradtap.layout.names import derives_from

_UNQUANTIZED = "Switch it off while you look, and train in bf16."
_SPEED_ONLY = "Switch it off while you look: that costs speed or memory, and trains the same model."
_ORDINARY_STATE = "Switch it off while you look. If memory is short, use the distributed optimizer or Megatron-FSDP."

MODEL = Settings(
    "TransformerConfig",
    refused={
        **dict.fromkeys(("fp8", "fp8_param"), ("FP8", _UNQUANTIZED)),
        **dict.fromkeys(("fp4", "fp4_param"), ("FP4", _UNQUANTIZED)),
        "use_kitchen": ("Kitchen", _UNQUANTIZED),
        "quant_recipe": ("quantizing single layers", _UNQUANTIZED),
        **dict.fromkeys(
            ("cuda_graph_impl", "enable_cuda_graph", "external_cuda_graph"),
            ("CUDA graphs, whose replays run no hooks,", 'Switch them off: cuda_graph_impl="none".'),
        ),
        **dict.fromkeys(
            ("gtp_weight_remat_size", "expert_gtp_weight_remat_size"),
            ("generalized tensor parallelism", "Shard the weights with Megatron-FSDP in its place."),
        ),
        **dict.fromkeys(
            ("dynamic_context_parallel", "hybrid_context_parallel"),
            ("context parallelism whose groups change", "Use a fixed context_parallel_size."),
        ),
        "moe_megakernel_backend": ("a kernel that takes over the experts' weights", _SPEED_ONLY),
        "moe_virtual_expert_load_balance": ("copying experts between ranks", _SPEED_ONLY),
        "overlap_moe_expert_parallel_comm": ("a schedule that runs backward layer by layer", _SPEED_ONLY),
        "overlap_dispatch_backward_with_experts_wgrad": ("computing the experts' gradients on the side", _SPEED_ONLY),
        "mtp_loss_early_backward": ("a backward inside forward", _SPEED_ONLY),
        "mtp_standalone": (
            "multi-token prediction on a stage of its own",
            "Put it on the stage of the loss in pipeline_model_parallel_layout.",
        ),
    },
    followed="""
        account_for_embedding_in_pipeline_split account_for_loss_in_pipeline_split bf16 calculate_per_token_loss
        context_parallel_size defer_embedding_wgrad_compute delay_wgrad_compute enable_mhc_connections
        experimental_attention_variant expert_model_parallel_size expert_tensor_parallel_num_weight_shards
        expert_tensor_parallel_size finalize_model_grads_func fp16 gated_linear_unit grad_scale_func grad_sync_func
        gradient_accumulation_fusion is_hybrid_model moe_grouped_gemm moe_mlp_glu_interleave_size
        moe_shared_expert_glu_interleave_size moe_shortcut_connection moe_single_grouped_bias moe_single_grouped_weight
        moe_use_legacy_grouped_gemm mtp_detach_heads mtp_num_layers no_sync_func num_layers_in_first_pipeline_stage
        num_layers_in_last_pipeline_stage num_moe_experts param_sync_func params_dtype perform_initialization
        pipeline_model_parallel_layout pipeline_model_parallel_size qk_layernorm sequence_parallel softmax_type
        tensor_model_parallel_size tensor_parallel_num_sequence_shards tensor_parallel_num_weight_shards
        use_grouped_gemm_for_dense_mlp use_grouped_gemm_for_shared_expert virtual_pipeline_model_parallel_size
        wide_residual
    """,
    harmless="""
        _cpu_offloading_context activation_func activation_func_clamp_value activation_func_fp8_input_store
        activation_func_tanh_clamp_scale activation_func_tanh_clamp_scale_linear activation_offload_fraction
        add_bias_linear add_qkv_bias apply_query_key_layer_scaling apply_residual_connection_post_layernorm
        apply_rope_fusion async_tensor_model_parallel_allreduce attention_backend attention_cp_layout attention_dropout
        attention_latent_norm_epsilon attention_output_gate attention_softmax_in_fp32 attn_logit_softcapping
        autocast_dtype barrier_with_L1_time batch_invariant_backend batch_invariant_collective batch_invariant_mode
        batch_invariant_peer_tp_size batch_p2p_comm batch_p2p_sync beta_fast beta_slow bias_activation_fusion
        bias_dropout_fusion cache_mla_latents clone_scatter_output_in_embedding compress_ratio config_logger_dir
        cp_comm_type cpu_offloading cpu_offloading_activations cpu_offloading_double_buffering cpu_offloading_num_layers
        cpu_offloading_retain_pinned_cpu_buffers cpu_offloading_weights cross_entropy_fusion_impl
        cross_entropy_loss_fusion cross_entropy_mxfp8_grad csa_compress_ratios csa_compress_rotary_base csa_dense_mode
        csa_window_size cuda_graph_modules cuda_graph_pair_hybrid_layers cuda_graph_retain_backward_graph
        cuda_graph_scope cuda_graph_thd_max_packed_sequences cuda_graph_use_single_mempool cuda_graph_warmup_steps
        deallocate_pipeline_outputs delay_offload_until_cuda_graph delta_offload_bytes_across_pp_ranks
        deterministic_mode disable_bf16_reduced_precision_matmul disable_parameter_transpose_cache
        distribute_saved_activations dsa_fwd_use_dense_attn dsa_indexer_head_dim dsa_indexer_k_norm_epsilon
        dsa_indexer_k_norm_fp32 dsa_indexer_kpool dsa_indexer_kpool_always_select_tail
        dsa_indexer_kpool_use_quantization dsa_indexer_loss_coeff dsa_indexer_mode dsa_indexer_n_heads
        dsa_indexer_qk_proj_use_quantization dsa_indexer_rope_interleaved dsa_indexer_rotate_activation
        dsa_indexer_scoring_relu dsa_indexer_skip_topk_offset dsa_indexer_topk dsa_indexer_topk_freq
        dsa_indexer_use_sparse_loss dsa_indexer_weights_proj_output_dtype dsa_indexer_weights_proj_use_quantization
        dsa_kernel_backend dsa_reset_indexer_on_load embedding_init_method embedding_init_method_std enable_autocast
        ep_overlap_early_attn_memory_release experimental_attention_variant_loss_scale_func ffn_hidden_size
        fine_grained_activation_offloading fine_grained_offloading_buffer_size_gib
        fine_grained_offloading_max_inflight_offloads first_last_layers_bf16 flash_attention_version flash_decode
        fp32_residual_connection fp4_quantizer_factory fp4_recipe fp4_recipe_attrs fp8_amax_compute_algo
        fp8_amax_history_len fp8_dot_product_attention fp8_interval fp8_margin fp8_multi_head_attention fp8_output_proj
        fp8_quantizer_factory fp8_recipe fp8_recipe_attrs fp8_wgrad freeze_base_model_for_mtp fused_residual_rmsnorm
        fused_single_qkv_rope gdn_conv_pad_alignment gdn_gated_output_norm_fusion gdn_kernel_backend
        gdn_pre_gated_delta_rule_fusion gdp_cutedsl_kernel gdp_g_clamp_value gdp_num_chunk_states_to_recompute
        gdp_num_householder glu_linear_offset gtp_expert_remat_nccl_ub gtp_remat_nccl_ub gtp_remat_opt_in_modules
        hash_moe_vocab_size hetereogenous_dist_checkpoint heterogeneous_block_specs
        heterogeneous_layers_config_encoded_json heterogeneous_layers_config_path hidden_dropout hidden_size
        hierarchical_context_parallel_sizes high_priority_a2a_comm_stream inference_cuda_graph_scope
        inference_disable_triton_nvls_kernels inference_flashinfer_mxfp8_token_capacity inference_fuse_tp_communication
        inference_grouped_gemm_backend inference_moe_disable_fused_quant_kernels inference_moe_nvfp4_recipe
        inference_moe_router_backend inference_moe_token_dispatcher_type inference_rng_tracker inference_sampling_seed
        init_method init_method_std init_model_with_meta_device kda_disable_fp8 kda_lower_bound kda_safe_gate
        kda_two_stage_gates keep_mtp_in_bf16 kitchen_attention_backend kv_channels kv_lora_rank layernorm_epsilon
        layernorm_zero_centered_gamma linear_attention_freq linear_conv_kernel_dim linear_cp_layout linear_cp_mode
        linear_key_head_dim linear_num_key_heads linear_num_value_heads linear_value_head_dim log_max_attention_logit
        mamba_head_dim mamba_kernel_backend mamba_num_groups mamba_num_heads mamba_state_dim
        mamba_training_ssm_states_dtype masked_softmax_fusion max_seq_length_per_sample max_seqlen_per_dp_cp_rank
        memory_efficient_layer_norm mhc_fused_backend mhc_init_gating_factor mhc_keep_mappings_in_fp32
        mhc_learned_output_contract mhc_norm_eps_inside_sqrt mhc_num_residual_streams
        mhc_recompute_attn_cuda_graph_split mhc_recompute_layer_num mhc_sinkhorn_iterations
        microbatch_group_size_per_vp_stage min_dynamic_context_parallel_size min_offloaded_tensor_size
        mla_down_proj_fusion mla_proj_use_quantization mlp_chunks_for_prefill mlp_chunks_for_training
        moe_apply_probs_on_input moe_aux_loss_coeff moe_combine_bwd_dtype moe_deepep_num_sms moe_dispatch_fwd_dtype
        moe_enable_deepep moe_enable_routing_replay moe_ep_invariant_combine moe_expert_capacity_factor
        moe_expert_rank_capacity_factor moe_extended_tp moe_ffn_hidden_size moe_flex_dispatcher_backend
        moe_flex_dispatcher_num_sms moe_grad_scale_func moe_hybridep_num_blocks_permute
        moe_hybridep_num_blocks_unpermute moe_hybridep_num_sms moe_hybridep_num_sms_preprocessing
        moe_hybridep_pad_uneven_dispatch_inputs moe_hybridep_routing_map_mode moe_input_jitter_eps moe_latent_size
        moe_layer_freq moe_layer_recompute moe_megakernel_backend_config moe_ncclep_zero_copy moe_num_hash_layers
        moe_pad_expert_input_to_capacity moe_pad_experts_for_cuda_graph_inference moe_paged_stash
        moe_paged_stash_buffer_size_factor_cpu moe_paged_stash_buffer_size_factor_cuda moe_paged_stash_page_size
        moe_per_layer_logging moe_permute_fusion moe_permute_fusion_into_hybridep moe_router_aux_loss_fusion
        moe_router_bias_update_rate moe_router_dtype moe_router_enable_expert_bias moe_router_force_biased
        moe_router_force_load_balancing moe_router_fusion moe_router_group_topk moe_router_load_balancing_type
        moe_router_num_groups moe_router_padding_for_fp8 moe_router_padding_for_quantization moe_router_pre_softmax
        moe_router_qb_num_bins moe_router_quantile_balancing_ema moe_router_quantile_balancing_estimation_scope
        moe_router_score_function moe_router_skip_muon moe_router_topk moe_router_topk_limited_devices
        moe_router_topk_scaling_factor moe_shared_expert_gate moe_shared_expert_intermediate_size
        moe_shared_expert_overlap moe_shortcut_disable_mtp moe_shortcut_parallel moe_shortcut_post_norm
        moe_token_dispatcher_type moe_token_drop_policy moe_token_dropping moe_training_matches_inference
        moe_use_grouped_tensor moe_use_norm_before_up_proj moe_z_loss_coeff mrope_section mscale mscale_all_dim
        mtp_ce_loss_weight mtp_grad_scale_func mtp_hsm mtp_hybrid_override_pattern mtp_kd_logit_temperature
        mtp_kd_loss_scale mtp_kl_loss_weight mtp_loss_scaling_factor mtp_normalize_loss_by_main_tokens
        mtp_use_repeated_layer multi_latent_attention mup_attn_scale_power mup_base_head_dim mup_base_hidden_size
        mup_embedding_mult mup_output_mult mup_width_mult nccl_all_reduce_for_prefill no_rope_freq normalization
        num_attention_heads num_layers num_layers_at_end_in_bf16 num_layers_at_start_in_bf16
        num_microbatches_with_partial_activation_checkpoints num_query_groups offload_modules
        original_max_position_embeddings output_layer_init_method output_projection_groups output_projection_lora_rank
        overlap_p2p_comm overlap_p2p_comm_warmup_flush pad_packed_seq_alignment per_block_parameters persist_layer_norm
        pipeline_dtype pipeline_model_parallel_comm_backend q_lora_rank qk_clip qk_clip_alpha qk_clip_threshold
        qk_head_dim qk_l2_norm qk_pos_emb_head_dim recompute_granularity recompute_method recompute_modules
        recompute_num_layers residual_stream_recompute_num_layers rmsnorm_impl rope_type rotary_base rotary_interleaved
        rotary_percent rotary_scaling_factor sequence_packing_scheduler softmax_scale symmetric_ar_type test_mode timers
        tp_comm_atomic_ag tp_comm_atomic_rs tp_comm_bootstrap_backend tp_comm_bulk_dgrad tp_comm_bulk_wgrad
        tp_comm_overlap tp_comm_overlap_ag tp_comm_overlap_disable_fc1 tp_comm_overlap_disable_qkv tp_comm_overlap_rs
        tp_comm_overlap_rs_dgrad tp_comm_split_ag tp_comm_split_rs tp_only_amax_red transformer_impl
        use_cpu_initialization use_fused_mhc use_fused_mla_kv_rope_quant use_fused_mla_q_uproj
        use_fused_weighted_squared_relu use_inference_optimized_layers use_kitchen_attention use_mamba_mem_eff_path
        use_mup use_ring_exchange_p2p use_te_activation_func use_te_rng_tracker use_transformer_engine_op_fuser
        v_head_dim variable_seq_lengths wgrad_deferral_limit window_attn_skip_freq window_size
    """,
)

DATA_PARALLEL = Settings(
    "DistributedDataParallelConfig",
    refused={
        "fp8_param_gather": ("FP8", _UNQUANTIZED),
        "fp4_param_gather": ("FP4", _UNQUANTIZED),
        "reuse_grad_buf_for_mxfp8_param_ag": ("gathering weights in the gradient's buffer", _UNQUANTIZED),
        "megatron_fsdp_cuda_graph_mode": ("CUDA graphs, whose replays run no hooks,", _SPEED_ONLY),
        "megatron_fsdp_use_decoupled_grad": ("the precision-aware optimizer", _ORDINARY_STATE),
    },
    followed="""
        average_in_collective bucket_size data_parallel_sharding_strategy delay_wgrad_compute
        expert_data_parallel_sharding_strategy expert_num_distributed_optimizer_instances
        expert_outer_dp_sharding_strategy fsdp_double_buffer grad_buffer_offload grad_reduce_in_fp32
        megatron_fsdp_main_grads_dtype megatron_fsdp_main_params_dtype megatron_fsdp_version num_buckets
        num_distributed_optimizer_instances outer_dp_sharding_strategy overlap_grad_reduce overlap_param_gather
        pad_buckets_for_high_nccl_busbw param_name_patterns_for_fp32_local_accumulation preserve_fp32_weights
        reduce_scatter_with_fp32_accumulation use_custom_fsdp use_distributed_optimizer use_megatron_fsdp
    """,
    harmless="""
        _bucket_size_resolved align_param_gather check_for_large_grads check_for_nan_in_grad
        disable_symmetric_registration fsdp_all_gather_in_start_param_sync fsdp_db_use_persist_buf_on_alloc_fail
        fsdp_manual_registration gradient_reduce_div_fusion gtp_remat_reduce_scatter_with_fp32_accumulation
        hfsdp_param_gather_overlap keep_fp8_transpose_cache megatron_fsdp_enable_fine_grained_param_gather
        megatron_fsdp_grad_comm_dtype megatron_fsdp_max_pool_double_buffer megatron_fsdp_padded_shards nccl_ub
        overlap_outer_communication suggested_communication_unit_size
    """,
)

OPTIMIZER = Settings(
    "OptimizerConfig",
    refused={
        "use_precision_aware_optimizer": ("the precision-aware optimizer", _ORDINARY_STATE),
        "optimizer_cpu_offload": ("offloading the optimizer", _ORDINARY_STATE),
        "reuse_grad_buf_for_mxfp8_param_ag": ("gathering weights in the gradient's buffer", _UNQUANTIZED),
        "optimizer_cuda_graph": ("CUDA graphs, whose replays run no hooks,", _SPEED_ONLY),
    },
    followed="""
        bf16 clip_grad dsa_indexer_clip_grad fp16 grad_norm_skip_threshold hysteresis initial_loss_scale
        layer_wise_param_layout loss_scale loss_scale_window min_loss_scale optimizer overlap_param_gather
        overlap_param_gather_with_optimizer_step params_dtype use_distributed_optimizer
        use_layer_wise_distributed_optimizer
    """,
    harmless="""
        adam_beta1 adam_beta2 adam_eps adaptive_muon_beta2 adaptive_muon_eps adaptive_muon_moment2_method
        apply_wd_to_qk_layernorm barrier_with_L1_time config_logger_dir decoupled_lr decoupled_min_lr
        decoupled_weight_decay embedding_min_norm exp_avg_dtype exp_avg_sq_dtype fp8_recipe lion_beta1 lion_beta2
        log_num_zeros_in_grad lr main_grads_dtype main_params_dtype min_lr muon_coefficient_type muon_concurrent_groups
        muon_extra_scale_factor muon_fp32_matmul_prec muon_momentum muon_nesterov muon_ns_batch_size muon_num_ns_steps
        muon_scalar_optimizer muon_scale_mode muon_split_mla_qkv muon_split_qkv muon_split_qkv_per_head muon_tp_mode
        muon_use_nesterov muon_use_syrk optimizer_offload_fraction overlap_cpu_optimizer_d2h_h2d pin_cpu_grads
        pin_cpu_params rmsnorm_weight_decay_mult sgd_momentum soap_shampoo_beta soap_use_kl_shampoo
        store_param_remainders timers use_torch_optimizer_for_cpu_offload weight_decay
    """,
)

ALL = (MODEL, DATA_PARALLEL, OPTIMIZER)


def review(engine: Named, configs: Iterable[Any]) -> None:
    """Refuse or warn, once for each kind of configuration."""
    configs = list(configs)
    for settings in ALL:
        changed: dict[str, Any] = {}
        for config in configs:
            if derives_from(config, settings.owner):
                own = own_fields(type(config))
                changed |= {name: value for name, value in changed_fields(config).items() if name in own}
        settings.review(engine, changed)


def own_fields(config: type) -> set[str]:
    """Frameworks built on Megatron Core add fields in subclasses. It knows nothing of those, so they are left out."""
    bases = (cls for cls in config.__mro__ if cls.__module__.startswith("megatron.core."))
    return {field.name for cls in bases if dataclasses.is_dataclass(cls) for field in dataclasses.fields(cls)}

"""What each setting of PyTorch's engines does to the gradient. A test holds these lists against the installed torch."""

from __future__ import annotations

import ast
import functools
import inspect
import textwrap
from typing import Any

from gradtap.engines.settings import Settings

DDP = Settings(
    "DistributedDataParallel",
    followed="module process_group device_mesh gradient_as_bucket_view find_unused_parameters static_graph",
    harmless="""
        device_id device_ids output_device dim broadcast_buffers forward_sync_buffers init_sync check_reduction
        bucket_cap_mb bucket_cap_mb_list batched_grad_copy skip_all_reduce_unused_params param_to_hook_all_reduce
        lazy_bucket_allocation
    """,
    refused={
        "mixed_precision": ("DDP's own mixed precision", "Use torch.autocast."),
        "delay_all_reduce_named_params": ("a delayed all-reduce", "Let DDP reduce these parameters with the others."),
    },
)

FSDP1 = Settings(
    "FullyShardedDataParallel",
    followed="""
        module process_group device_mesh sharding_strategy auto_wrap_policy use_orig_params device_id ignored_modules
        ignored_states cpu_offload offload_params mixed_precision param_dtype reduce_dtype keep_low_precision_grads
    """,
    harmless="""
        backward_prefetch forward_prefetch limit_all_gathers param_init_fn sync_module_states buffer_dtype
        cast_forward_inputs cast_root_forward_inputs _module_classes_to_ignore
    """,
)

# The arguments of `fully_shard` and the fields of its policies; then the module's setters and what they set.
FSDP2 = Settings(
    "fully_shard",
    followed="""
        module mesh dp_mesh_dims shard replicate shard_placement_fn ignored_params reshard_after_forward
        mp_policy param_dtype reduce_dtype offload_policy pin_memory param_dtype_override_fn

        set_requires_gradient_sync reduce_grads set_requires_all_reduce all_reduce_grads set_is_last_backward
        set_gradient_divide_factor gradient_divide_factor set_reduce_scatter_divide_factor reduce_scatter_divide_factor
        set_force_sum_reduction_for_comms force_sum_reduction_for_comms set_all_reduce_hook set_custom_reduce_scatter
        set_reshard_after_forward set_reshard_after_backward reshard_after_backward
        set_reduce_scatter_unused_params reduce_scatter_unused_params
        set_manual_backward_finalization set_custom_all_reduce set_reduce_scatter_input_fn
    """,
    harmless="""
        output_dtype cast_forward_inputs

        set_modules_to_forward_prefetch set_modules_to_backward_prefetch set_post_optim_event set_custom_all_gather
        set_unshard_in_backward unshard_in_backward unshard_async_op set_separate_reduce_scatter_group
        set_reduce_scatter_max_input_buffers reduce_scatter_max_input_buffers set_symm_mem_for_comm
        set_allocate_memory_from_process_group_for_comm allocate_memory_from_process_group
        set_keep_unsharded_storage set_unshard_in_current_stream
    """,
)

PIPELINE = Settings(
    "the schedule or its stages",
    followed="stage stages n_microbatches loss_fn scale_grads submodule stage_index num_stages dw_builder",
    harmless="""
        args_chunk_spec kwargs_chunk_spec output_merge_spec use_full_backward backward_requires_autograd defer_pp_recv
        device group get_mesh input_args output_args input_grads output_grads stage_module pipe_info
        max_active_stages unshard_lookahead defer_reduce_grad_wait max_outstanding_sends
    """,
)


@functools.cache
def switches_of(cls: type) -> dict[str, Any]:
    """The public attributes that a constructor sets to constants. That is where FSDP2 keeps its setters' defaults."""
    try:
        tree = ast.parse(textwrap.dedent(inspect.getsource(vars(cls)["__init__"])))
    except (KeyError, OSError):  # A frozen application has no source.
        return {}
    found = {}
    for node in ast.walk(tree):
        if isinstance(node, ast.Assign | ast.AnnAssign) and isinstance(node.value, ast.Constant):
            for target in node.targets if isinstance(node, ast.Assign) else [node.target]:
                if isinstance(target, ast.Attribute) and not target.attr.startswith("_"):
                    found[target.attr] = node.value.value
    return found

"""Every private name of torch that gradtap uses, by the class or module that has it.

`Tensor.version(tensor)` reads `tensor._version`. tests/core/test_internals.py holds this table against the installed
torch, and so says which names a new release has moved. It also finds any that is used without being listed here.
"""

from __future__ import annotations

import functools
import importlib
import operator
from typing import Any, ClassVar

_REQUIRED: Any = object()
_FSDP2 = "torch.distributed.fsdp._fully_shard"


class Name(functools.partial[Any]):
    """Reads a private attribute. It is a `partial` because some are read for each parameter in every step.

    With a `default`, not every object or release has it. `since` is the first release that does.
    """

    text: str
    since: str

    def __new__(cls, text: str, default: Any = _REQUIRED, *, since: str = "0") -> Name:
        read: Any = operator.attrgetter(text) if default is _REQUIRED else lambda owner: getattr(owner, text, default)
        name = super().__new__(cls, read)
        name.text, name.since = text, since
        return name

    def set(self, owner: object, value: object) -> None:
        setattr(owner, self.text, value)

    def is_on(self, owner: object) -> bool:
        return hasattr(owner, self.text)


class Owner:
    """A class or a module of torch's."""

    places: ClassVar[str]
    """`module` or `module:Class`. Names may be in any of several, which are separated by white space."""
    public: ClassVar[str] = ""
    """Of a private class: the attributes without an underscore, which the adapters use as they are."""
    since: ClassVar[str] = "0"

    @classmethod
    def module(cls) -> Any:
        return importlib.import_module(cls.places.split()[0].partition(":")[0])


class Tensor(Owner):
    places = "torch:Tensor"
    version = Name("_version")
    is_view = Name("_is_view")
    sparse_values = Name("_values")
    hooks = Name("_backward_hooks")
    post_accumulate_hooks = Name("_post_accumulate_grad_hooks")
    is_zero_tensor = Name("_is_zerotensor")
    base = Name("_base")


class Torch(Owner):
    places = "torch"
    functions = Name("_VF")
    foreach_norm = Name("_foreach_norm")


class Core(Owner):
    places = "torch._C"
    current_task = Name("_current_graph_task_id")
    current_node = Name("_current_autograd_node")
    will_execute = Name("_will_engine_execute_node")
    has_storage = Name("_has_storage")
    untracked_views = Name("_AutoDispatchBelowADInplaceOrView", None, since="2.6")
    without_subclasses = Name("DisableTorchFunctionSubclass")
    without_overrides = Name("DisableTorchFunction")
    without_dispatch_modes = Name("_DisableTorchDispatch")
    is_transforming = Name("_are_functorch_transforms_active")


class Autograd(Owner):
    places = "torch.autograd torch.autograd.graph:Node torch.autograd.function:FunctionMeta torch._C:_FunctionBase"
    run_backward = Name("_engine_run_backward")
    next_number = Name("_get_sequence_nr")
    number = Name("_sequence_nr")
    function = Name("_forward_cls")
    gradients_taken = Name("_input_metadata")

    @staticmethod
    def saved(node: object, argument: str) -> Any:
        """What one of torch's own nodes has kept of an argument, if anything."""
        return getattr(node, f"_saved_{argument}", None)


class Dispatch(Owner):
    places, public = "torch.utils._python_dispatch", "TorchDispatchMode"


class Variable(Owner):
    places = "torch.autograd:Variable"
    engine = Name("_execution_engine")


class CompiledAutograd(Owner):
    places = "torch._dynamo.compiled_autograd"
    is_running = Name("in_compiled_autograd_region", False)


class Compiler(Owner):
    places = "torch._dynamo"


class Frames(Owner):
    places = "torch._dynamo.eval_frame"
    choose_compiler = Name("_callback_from_stance", None, since="2.6")


class Pytree(Owner):
    places = "torch.utils._pytree"
    leaves = Name("tree_leaves")
    map_only = Name("tree_map_only")


class Module(Owner):
    places = "torch.nn:Module"
    parameters = Name("_parameters")
    modules = Name("_modules")
    apply = Name("_apply")
    load = Name("_load_from_state_dict")
    compiled_call = Name("_compiled_call_impl", None)
    unsaved_buffers = Name("_non_persistent_buffers_set", ())
    hooks = Name("_forward_hooks")
    pre_hooks = Name("_forward_pre_hooks")
    named_pre_hooks = Name("_forward_pre_hooks_with_kwargs")


class LoaderIterator(Owner):
    places = "torch.utils.data.dataloader"
    cls = Name("_BaseDataLoaderIter")
    next_index = Name("_next_index")
    sampler = Name("_sampler_iter")
    dataset = Name("_dataset")


class BatchNorm(Owner):
    places = "torch.nn.modules.batchnorm"
    base = Name("_BatchNorm")


class Convolution(Owner):
    places = "torch.nn.modules.conv"
    base = Name("_ConvNd")


class Dropout(Owner):
    places = "torch.nn.modules.dropout"
    base = Name("_DropoutNd")


class Checkpoint(Owner):
    places = "torch.distributed.checkpoint.state_dict"
    create_state = Name("_init_optim_state")


class Clipping(Owner):
    places = "torch.nn.utils.clip_grad"
    with_norm = Name("_clip_grads_with_norm_", None, since="2.6")


class Wrapped(Owner):
    """The children under which wrappers keep a module."""

    places = """
        torch._dynamo.eval_frame:OptimizedModule torch.distributed.fsdp._common_utils
        torch.distributed.algorithms._checkpoint.checkpoint_wrapper
    """
    compiled = Name("_orig_mod")
    sharded = Name("_fsdp_wrapped_module")
    checkpointed = Name("_checkpoint_wrapped_module")


class Optimizer(Owner):
    places = "torch.optim:Optimizer"
    pre_hooks = Name("_optimizer_step_pre_hooks")


class Overrides(Owner):
    places = "torch.overrides"
    current_mode = Name("_get_current_function_mode")
    modes = Name("_get_current_function_mode_stack")
    push = Name("_push_mode")
    pop = Name("_pop_mode")


class Scaler(Owner):
    places = "torch.amp:GradScaler"
    scale = Name("_scale", None)
    states = Name("_per_optimizer_states")
    growth_tracker = Name("_growth_tracker")


class C10d(Owner):
    places = "torch.distributed.distributed_c10d torch.distributed:ProcessGroup"
    store_of = Name("_get_process_group_store")
    default_timeout = Name("_get_default_timeout")
    count_collectives = Name("_get_sequence_number_for_group")


class DTensor(Owner):
    places = "torch.distributed.tensor:DTensor"
    local = Name("_local_tensor")
    spec = Name("_spec", None)


class TensorParallel(Owner):
    places = "torch.distributed.tensor.parallel.ddp"
    flattened = Name("_st_info")


class Mesh(Owner):
    places = "torch.distributed.device_mesh:DeviceMesh"
    root = Name("_get_root_mesh", None, since="2.10")


class Ddp(Owner):
    places = """
        torch.nn.parallel:DistributedDataParallel torch.distributed:Reducer torch.distributed.algorithms.join:Joinable
    """
    parameters = Name("_module_parameters")
    delayed = Name("_delay_all_reduce_params")
    comm_hooks = Name("_comm_hooks", ())
    uses_python_reducer = Name("_use_python_reducer", False)
    pre_forward = Name("_pre_forward")
    check_finalized = Name("_check_reducer_finalized")
    logging_data = Name("_get_ddp_logging_data")
    empty_buckets = Name("_get_zeros_like_grad_buckets")
    join_config = Name("_join_config", None)


class Replicate(Owner):
    places = "torch.distributed._composable.replicate:_ReplicateState"
    public = "has_initialized lazy_init"
    ddp = Name("_ddp")
    arguments = Name("_init_args")
    options = Name("_init_kwargs")


class Redundancy(Owner):
    places = "torch.distributed.optim:ZeroRedundancyOptimizer"
    owners = Name("_param_to_rank")
    steps_in_backward = Name("_overlap_with_ddp", False)


class Fsdp1(Owner):
    """The wrapper, and the marks that it leaves on modules and parameters."""

    places = """
        torch.distributed.fsdp._init_utils torch.distributed.fsdp._common_utils torch.distributed.fsdp._runtime_utils
        torch.distributed.fsdp.fully_sharded_data_parallel
        torch.distributed.fsdp._dynamo_utils torch.distributed.optim.apply_optimizer_in_backward
    """
    handle = Name("_handle")
    flat = Name("_flat_param")
    flattened = Name("_fsdp_flattened")
    inter_node_group = Name("_inter_node_pg")
    comm_hook = Name("_comm_hook")
    comm_hook_state = Name("_comm_hook_state")
    syncs = Name("_sync_gradients")
    manages_module = Name("_is_fsdp_managed_module", False)
    steps_in_backward = Name("_in_backward_optimizers")


class Flat(Owner):
    """FSDP1's flat parameter, and its handle."""

    places = "torch.distributed.fsdp._flat_param"
    is_flat = Name("_is_flat_param", False)
    originals = Name("_params")
    names = Name("_fqns")
    shapes = Name("_shapes")
    strides = Name("_strides", (), since="2.6")
    infos = Name("_param_infos")
    ties = Name("_shared_param_infos")
    extensions = Name("_param_extensions")
    padded_sizes = Name("_numels_with_padding")
    is_padding = Name("_is_padding_mask")
    lacks_gradient = Name("_is_grad_none_mask")
    sharded_size = Name("_sharded_size")
    local_shard = Name("_local_shard", None)
    gathered = Name("_full_param_padded", None)
    gathered_in_full_precision = Name("_full_prec_full_param_padded", None)
    host_gradient = Name("_cpu_grad", None)
    saved_gradient = Name("_saved_grad_shard", None)
    is_past_backward = Name("_post_backward_called")
    training_state = Name("_training_state")
    use_unsharded_views = Name("_use_unsharded_views")
    skipped_sharded_views = Name("_skipped_use_sharded_views")


class Fsdp2(Owner):
    places, since = f"{_FSDP2}._fully_shard:FSDPModule {_FSDP2}._fsdp_state:FSDPState", "2.6"
    state = Name("_get_fsdp_state")
    groups = Name("_fsdp_param_groups", None, since="2.12")
    only_group = Name("_fsdp_param_group")


class EarlyFsdp2(Owner):
    places, public = "torch.distributed._composable.fsdp", "fully_shard MixedPrecisionPolicy"


class Fsdp2Group(Owner):
    places, since = f"{_FSDP2}._fsdp_param_group:FSDPParamGroup", "2.6"
    public = """
        fsdp_params mesh_info offload_policy device_handle reduce_grads all_reduce_grads pre_forward pre_backward
        post_backward
    """
    reduced_event = Name("_post_reduce_event")
    partial_output = Name("_partial_reduce_output")
    partial_layout = Name("_partial_reduce_output_layout", None, since="2.16")
    all_reduce_hook = Name("_all_reduce_hook", None, since="2.7")
    all_reduce = Name("_all_reduce_comm", None, since="2.16")
    reduce_scatter = Name("_reduce_scatter_comm", None, since="2.9")
    copy_in = Name("_prepare_reduce_scatter_inputs", None, since="2.16")


class Fsdp2Parameter(Owner):
    places, since = f"{_FSDP2}._fsdp_param:FSDPParam", "2.6"
    public = """
        sharded_param sharded_state mesh_info post_forward_mesh_info mp_policy fsdp_placement grad_offload_event
        padded_sharded_param_size unsharded_accumulated_grad
    """
    unsharded = Name("_unsharded_param", None)
    module_info = Name("_module_info")
    unsharded_shape = Name("_orig_size")
    unsharded_spec = Name("_unsharded_dtensor_spec", None, since="2.12")
    gradient_placements = Name("_spmd_grad_placements", None, since="2.14")
    sharded_spec = Name("_sharding_spec")
    after_forward = Name("_sharded_post_forward_param", None)
    after_forward_data = Name("_sharded_post_forward_param_data")


class Scheduler(Owner):
    places = "torch.optim.lr_scheduler:SequentialLR"
    parts = Name("_schedulers")


class Schedule(Owner):
    places = "torch.distributed.pipelining.schedules"
    base = Name("_PipelineSchedule")
    stage = Name("_stage", None)
    stages = Name("_stages", None)
    micro_batches = Name("_n_microbatches")
    has_backward = Name("_has_backward")
    compute_loss = Name("_compute_loss")
    infer_shapes = Name("_initialize_pp_stages", since="2.12")


leaves_of, map_only = Pytree.leaves(Pytree.module()), Pytree.map_only(Pytree.module())

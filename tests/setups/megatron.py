"""Megatron Core: the harness's model under its DDP, and its own GPT under tensor and pipeline parallelism."""

import contextlib
from functools import partial

import torch
import torch.distributed.checkpoint as dcp
from torch import nn

import gradtap
from tests.cpu.megatron import do_without_transformer_engine, install
from tests.harness.job import LOSS_SCALE, Job, Setup
from tests.harness.model import ADAM, Block, make_batch, make_model
from tests.harness.ranks import GPU, device
from tests.setups import megatron_reference as reference

if GPU:
    do_without_transformer_engine()
else:
    install()

from megatron.core import dist_checkpointing, parallel_state
from megatron.core.distributed import DistributedDataParallel, DistributedDataParallelConfig, finalize_model_grads
from megatron.core.distributed.fsdp.mcore_fsdp_adapter import FullyShardedDataParallel
from megatron.core.distributed.fsdp.src.megatron_fsdp.uneven_dtensor import preprocess_state_dict_for_uneven_dtensor
from megatron.core.models.gpt import GPTModel
from megatron.core.models.gpt.gpt_layer_specs import get_gpt_layer_local_spec
from megatron.core.optimizer import OptimizerConfig, ParamKey, get_megatron_optimizer
from megatron.core.pipeline_parallel import get_forward_backward_func
from megatron.core.tensor_parallel.random import initialize_rng_tracker
from megatron.core.transformer import TransformerConfig
from megatron.core.transformer.fsdp_dtensor_checkpoint import handle_fp8_extra_state_case
from megatron.core.transformer.module import Float16Module
from megatron.core.transformer.transformer_block import TransformerBlockSubmodules, get_num_layers_to_build
from megatron.core.transformer.transformer_layer import TransformerLayer
from megatron.core.transformer.utils import sharded_state_dict_default
from megatron.core.utils import unwrap_model

from tests.cpu import fused_adam

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}


class Megatron(Job):
    """Data parallelism alone, which takes any module."""

    def __init__(
        self, recipe, precision="fp32", distributed=False, finalize="backward", ddp=(), optimizer=(), **settings
    ):
        """`finalize` says whether `finalize_model_grads` follows the last "backward" or precedes the "step"."""
        super().__init__(recipe)
        self.finalize, half = finalize, {"fp16": precision == "fp16", "bf16": precision == "bf16"}
        self.config = config = self.make_config(params_dtype=DTYPES[precision], **half, **settings)
        if not parallel_state.model_parallel_is_initialized():
            parallel_state.initialize_model_parallel(
                config.tensor_model_parallel_size,
                config.pipeline_model_parallel_size,
                config.virtual_pipeline_model_parallel_size,
                context_parallel_size=config.context_parallel_size,
                expert_model_parallel_size=config.expert_model_parallel_size,
                expert_tensor_parallel_size=config.expert_tensor_parallel_size,
                num_distributed_optimizer_instances=dict(ddp).get("num_distributed_optimizer_instances", 1),
            )
        initialize_rng_tracker(inference_rng_tracker=True)  # there is no dropout, so it needs no state
        self.data_rank = parallel_state.get_data_parallel_rank()
        self.data_size = parallel_state.get_data_parallel_world_size()
        ddp_config = DistributedDataParallelConfig(use_distributed_optimizer=distributed, bucket_size=200, **dict(ddp))
        modules = [module.to(device()) for module in self.make_chunks()]
        modules = [Float16Module(config, module) if precision != "fp32" else module for module in modules]
        self.chunks = [self.wrap(module, ddp_config) for module in modules]
        self.model = self.chunks[0]
        self.optimizer = self.make_optimizer(use_distributed_optimizer=distributed, **half, **dict(optimizer))
        for chunk in self.chunks:
            chunk.zero_grad_buffer()

    def wrap(self, module, ddp_config):
        if not ddp_config.use_megatron_fsdp:
            return DistributedDataParallel(self.config, ddp_config, module)
        chunk = FullyShardedDataParallel(self.config, ddp_config, module, [Block, TransformerLayer], device=device())
        with chunk.no_sync():  # until it has left this once, as each schedule does, it knows of no last micro-batch
            pass
        return chunk

    def make_config(self, **settings):
        return TransformerConfig(num_layers=1, hidden_size=4, num_attention_heads=1, **settings)

    def make_chunks(self):
        return [make_model(self.recipe)]

    def make_optimizer(self, **settings):
        config = OptimizerConfig(
            lr=ADAM["lr"],
            adam_eps=ADAM["eps"],
            adam_beta1=ADAM["betas"][0],
            adam_beta2=ADAM["betas"][1],
            weight_decay=0.0,
            clip_grad=self.recipe.clip,
            initial_loss_scale=LOSS_SCALE,
            hysteresis=1,
            **settings,
        )
        if self.recipe.fused_adam:
            fused_adam.install()
        biases = {ParamKey(name="*bias"): {"max_lr": 0.05}} if self.recipe.groups == 2 else {}
        optimizer = get_megatron_optimizer(config, self.chunks, biases)
        for group in optimizer.param_groups:
            group["lr"] = group["max_lr"]
        return optimizer

    def attach(self, **options):
        return gradtap.attach(self.chunks if len(self.chunks) > 1 else self.model, self.optimizer, **options)

    def named_parameters(self):
        return [(f"{at}.{name}", p) for at, chunk in enumerate(self.chunks) for name, p in chunk.named_parameters()]

    def backward(self, batch, last):
        with contextlib.nullcontext() if last else self.model.no_sync():
            loss = self.loss(self.model, batch)
            self.optimizer.scale_loss(loss / self.recipe.accumulation).backward()
        if last and self.finalize == "backward":
            finalize_model_grads(self.chunks)
        return loss

    def own_gradients(self):
        if type(self) is not Megatron or self.finalize != "backward" or self.model.ddp_config.use_distributed_optimizer:
            return {}
        scale, parameters = float(self.optimizer.get_loss_scale()), self.model.module.module.named_parameters()
        return {name: p.main_grad.float() / scale for name, p in parameters if p.requires_grad}

    def step(self):
        if self.finalize == "step":
            finalize_model_grads(self.chunks)
        self.outcome = self.optimizer.step()
        self.optimizer.zero_grad()
        for chunk in self.chunks:
            chunk.zero_grad_buffer()

    def save(self, folder, sharding="dp_reshardable"):
        if self.model.ddp_config.use_megatron_fsdp:
            dcp.save(self._dtensors(), checkpoint_id=folder)
        else:
            dist_checkpointing.save(self._sharded_state(sharding), folder)

    @torch.no_grad()
    def load(self, folder, sharding="dp_reshardable"):
        if self.model.ddp_config.use_megatron_fsdp:
            dcp.load(state := self._dtensors(is_loading=True), checkpoint_id=folder)
        else:
            state = dist_checkpointing.load(self._sharded_state(sharding, is_loading=True), folder)
        for at, chunk in enumerate(self.chunks):
            chunk.load_state_dict(state[f"model{at}"])
        self.optimizer.load_state_dict(state["optimizer"])

    def _dtensors(self, is_loading=False):
        state = {"model0": self.model.state_dict_for_save_checkpoint()}
        metadata = {"distrib_optim_sharding_type": "fsdp_dtensor"}
        state["optimizer"] = self.optimizer.sharded_state_dict(state, is_loading=is_loading, metadata=metadata)
        handle_fp8_extra_state_case(state["model0"])
        return preprocess_state_dict_for_uneven_dtensor(state)

    def _sharded_state(self, sharding, is_loading=False):
        group = parallel_state.get_data_parallel_group(with_context_parallel=True)
        metadata = {"distrib_optim_sharding_type": sharding, "chained_optim_avoid_prefix": True, "dp_cp_group": group}
        state = {
            f"model{at}": sharded_state_dict_default(unwrap_model(chunk), metadata=metadata)
            for at, chunk in enumerate(self.chunks)
        }
        return state | {"optimizer": self.optimizer.sharded_state_dict(state, is_loading=is_loading, metadata=metadata)}


class Norm(nn.RMSNorm):
    """Without Apex or Transformer Engine, Megatron has no norm for sequence parallelism. Theirs carry this mark."""

    def __init__(self, config, hidden_size, eps=reference.EPSILON):
        super().__init__(hidden_size, eps)
        for parameter in self.parameters():
            parameter.sequence_parallel = config.sequence_parallel


class Gpt(Megatron):
    def __init__(self, recipe, tensor=1, stages=1, virtual=None, tied=True, **options):
        self.tied, self.layers = tied, stages * (virtual or 1)
        sizes = {"tensor_model_parallel_size": tensor, "pipeline_model_parallel_size": stages}
        super().__init__(recipe, virtual_pipeline_model_parallel_size=virtual, **sizes, **options)
        self.config.grad_scale_func = self.optimizer.scale_loss
        self.config.finalize_model_grads_func = finalize_model_grads if self.finalize == "backward" else None
        no_sync = [chunk.no_sync for chunk in self.chunks]
        self.config.no_sync_func = no_sync if virtual else no_sync[0]

    def make_config(self, **settings):
        return TransformerConfig(
            num_layers=self.layers,
            hidden_size=self.recipe.sizes[1],
            ffn_hidden_size=self.recipe.sizes[2],
            num_attention_heads=reference.HEADS,
            num_query_groups=reference.QUERY_GROUPS,
            kv_channels=reference.HEAD_WIDTH,
            qk_layernorm=True,
            layernorm_epsilon=reference.EPSILON,
            gated_linear_unit=True,
            activation_func=nn.functional.silu,
            hidden_dropout=0.0,
            attention_dropout=0.0,
            use_cpu_initialization=True,
            pipeline_dtype=settings["params_dtype"],
            **settings,
        )

    def make_chunks(self):
        count, plain = self.config.virtual_pipeline_model_parallel_size, self.reference_model()
        return [self._load(self.make_stage(stage), plain) for stage in (range(count) if count else [None])]

    def reference_model(self):
        return reference.Gpt(self.recipe, self.layers, self.tied)

    def batch(self, key):
        return make_batch(self.recipe, key, reference.LENGTH)

    def loss(self, model, batch):
        return self.token_losses(model, batch).mean() if model is self.model else super().loss(model, batch)

    def token_losses(self, chunk, batch):
        tokens, targets = (tensor.to(device()) for tensor in batch)
        positions = torch.arange(reference.LENGTH, device=device()).expand_as(tokens)
        return chunk(tokens, positions, None, labels=targets)

    def window(self, batches):
        def summarize(losses):
            if self.config.calculate_per_token_loss:
                return losses.sum(), torch.tensor(losses.numel(), dtype=torch.int), losses.detach().mean()
            return losses.mean(), losses.detach().mean()

        losses = get_forward_backward_func()(
            forward_step_func=lambda data, chunk: (self.token_losses(chunk, next(data)), summarize),
            data_iterator=[iter(batches) for _ in self.chunks],
            model=self.chunks,
            num_microbatches=len(batches),
            seq_length=reference.LENGTH,
            micro_batch_size=2,
        )
        return sum(losses) if losses else None

    def layer_spec(self, **options):
        layer = get_gpt_layer_local_spec(qk_layernorm=True, **options)
        parts = layer.submodules
        parts.input_layernorm = parts.pre_mlp_layernorm = Norm
        parts.self_attention.submodules.q_layernorm = parts.self_attention.submodules.k_layernorm = Norm
        return layer

    def make_stage(self, virtual_stage, **options):
        count = get_num_layers_to_build(self.config, virtual_stage)
        return GPTModel(
            self.config,
            TransformerBlockSubmodules([self.layer_spec()] * count, Norm),
            self.recipe.sizes[0],
            reference.LENGTH,
            pre_process=parallel_state.is_pipeline_first_stage(ignore_virtual=False, vp_stage=virtual_stage),
            post_process=parallel_state.is_pipeline_last_stage(ignore_virtual=False, vp_stage=virtual_stage),
            share_embeddings_and_output_weights=self.tied,
            vp_stage=virtual_stage,
            **options,
        )

    def plain_name(self, stage, name):
        """What the plain model calls a stage's parameter. Each stage has one layer."""
        return name.replace("decoder.layers.0.", f"decoder.layers.{stage.decoder.layers[0].layer_number - 1}.")

    def _load(self, stage, plain):
        """Give a stage its slices of the plain model's weights."""
        for name, parameter in stage.named_parameters():
            whole = plain.get_parameter(self.plain_name(stage, name))
            group = (
                parallel_state.get_expert_tensor_parallel_group()
                if ".experts." in name
                else parallel_state.get_tensor_model_parallel_group()
            )
            parameter.requires_grad_(whole.requires_grad)
            for dim in (dim for dim in range(whole.dim()) if whole.shape[dim] != parameter.shape[dim]):
                halves = whole.chunk(2 if "linear_fc1" in name else 1, dim)
                whole = torch.cat([half.chunk(group.size(), dim)[group.rank()] for half in halves], dim)
            parameter.data.copy_(whole)
        return stage


GPT = {"sizes": (12, 8, 6), "frozen": ("decoder.layers.0.self_attention.linear_proj.weight",)}
OVERLAP = {"overlap_grad_reduce": True, "overlap_param_gather": True}
UNREDUCED = {"reduced", "local"}  # where the tests look before finalize_model_grads
# Its checkpoints stack each parameter of all layers, and 0.16.1 mixes up groups that differ in max_lr alone.
RESUMABLE = {"fused_adam": True, "frozen": (), "groups": 1}


def net(name, precision="fp32", *, kind=Megatron, ranks=3, depth=0, lacks=(), recipe=(), **options):
    job = partial(kind, precision=precision, **options)
    lacks = frozenset({"late-attach", *lacks})
    return Setup(
        name, job, "Megatron Core", precision, ranks, depth, lacks=lacks, recipe=dict(recipe), resumable=RESUMABLE
    )


def gpt(name, precision="fp32", *, kind=Gpt, ranks=4, depth=0, lacks=(), faults=(), recipe=(), **options):
    job, pipeline = partial(kind, precision=precision, **options), options.get("stages", 1) > 1
    lacks = frozenset({"late-attach", "checkpointing", "late", "net", *lacks})
    traits = {"lacks": lacks, "faults": dict(faults), "recipe": GPT | dict(recipe), "resumable": RESUMABLE}
    return Setup(name, job, "Megatron Core", precision, ranks, depth, pipeline, **traits)


SETUPS = [
    net("megatron-ddp-fp16", "fp16", ddp={"average_in_collective": True}),
    net("megatron-distributed", distributed=True, depth=2),
    net("megatron-distributed-fp16", "fp16", distributed=True, ddp={"grad_reduce_in_fp32": True}),
    net("megatron-instances-bf16", "bf16", ranks=4, distributed=True, ddp={"num_distributed_optimizer_instances": 2}),
    gpt("megatron-sequence-data", tensor=2, sequence_parallel=True, tied=False),
    gpt(
        "megatron-sequence-overlap",
        tensor=2,
        sequence_parallel=True,
        distributed=True,
        ddp=OVERLAP,
        finalize="step",
        lacks=UNREDUCED,
    ),
    gpt("megatron-pipeline", ranks=2, stages=2, depth=1),
    gpt("megatron-pipeline-tensor-bf16", "bf16", stages=2, tensor=2, ddp={"grad_reduce_in_fp32": True}),
    gpt("megatron-virtual-data", stages=2, virtual=2, distributed=True, recipe={"accumulation": 2}),
]

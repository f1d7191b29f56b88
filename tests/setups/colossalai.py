"""ColossalAI's plugins."""

import contextlib
import importlib
import logging
from functools import partial

import torch
import torch._dynamo  # optimizers import it on first use, which would cost every forked rank a second
import torch.distributed as dist
from colossalai.accelerator import set_accelerator
from colossalai.booster import Booster
from colossalai.booster.plugin import GeminiPlugin, HybridParallelPlugin, LowLevelZeroPlugin, TorchDDPPlugin
from colossalai.nn.optimizer import HybridAdam
from colossalai.shardformer.policies.base_policy import Policy
from transformers import GPT2Config, GPT2LMHeadModel, LlamaConfig, LlamaForCausalLM

from tests.cpu.colossalai import install
from tests.harness.job import LOSS_SCALE, Job, Setup
from tests.harness.model import make_batch, make_model, make_optimizer
from tests.harness.ranks import GPU, device

if GPU:
    set_accelerator("cuda")  # it saw none on import
else:
    install()
logging.getLogger("colossalai").disabled = True
for family in ("gpt2", "llama"):  # or each forked rank would
    importlib.import_module(f"colossalai.shardformer.policies.{family}")

SCALING = {"initial_scale": LOSS_SCALE, "hysteresis": 1}
DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}

_PLUGINS = []  # a plugin destroys its process groups when it is collected, which ranks do at different times


class Boosted(Job):
    """Takes a plugin's own options. For another model, override `make_model` and `make_optimizer`."""

    mixed_precision = None

    def __init__(self, recipe, no_sync=False, **options):
        super().__init__(recipe)
        self.no_sync = no_sync
        if not options.get("master_weights", True):
            self.master_dtype = DTYPES[options["precision"]]
        self.plugin = self.make_plugin(**options)
        _PLUGINS.append(self.plugin)
        self.booster = Booster(plugin=self.plugin, mixed_precision=self.mixed_precision)
        model = self.make_model()
        self.model, self.optimizer, *_ = self.booster.boost(model, self.make_optimizer(model))

    def make_plugin(self, **options):
        raise NotImplementedError

    def make_model(self):
        return make_model(self.recipe)

    def make_optimizer(self, model):
        return make_optimizer(model, self.recipe)

    def syncing(self, last):
        return (
            self.booster.no_sync(self.model, self.optimizer) if self.no_sync and not last else contextlib.nullcontext()
        )

    def backward(self, batch, last):
        with self.syncing(last):
            loss = self.loss(self.model, batch)
            self.booster.backward(loss / self.recipe.accumulation, self.optimizer)
        return loss

    def step(self):
        self.optimizer.step()
        self.optimizer.zero_grad()

    def save(self, folder):
        self.booster.save_model(self.model, str(folder / "model"), shard=True)
        # The booster cannot load a sharded one through its own wrapper for fp16.
        self.booster.save_optimizer(self.optimizer, str(folder / "optimizer"), shard=not self.mixed_precision)
        dist.barrier()

    def load(self, folder):
        self.booster.load_model(self.model, str(folder / "model"), strict=False)  # Gemini rejects a tied weight
        self.booster.load_optimizer(self.optimizer, str(folder / "optimizer"))


class Zero(Boosted):
    def make_plugin(self, **options):
        plugin = LowLevelZeroPlugin(max_norm=self.recipe.clip, **{**SCALING, **options})
        plugin.zero_optim_kwargs["reduce_bucket_size"] = 100  # its own argument counts in millions
        return plugin

    def own_gradients(self):
        scale = getattr(self.optimizer.mixed_precision_mixin, "loss_scale", 1)
        found = {
            name: self.optimizer.get_param_grad(p)
            for name, p in self.model.unwrap().named_parameters()
            if p.requires_grad
        }
        return {name: grad.float() / float(scale) for name, grad in found.items() if grad is not None}


class Gemini(Boosted):
    """Its optimizer must be one of ColossalAI's, such as `HybridAdam`."""

    def make_plugin(self, gathered=False, chunk=120, **options):
        ranks = dist.get_world_size() // options.get("extra_dp_size", 1)
        chunks = {ranks: {"chunk_size": chunk, "keep_gathered": gathered}}
        return GeminiPlugin(chunks, max_norm=self.recipe.clip, **{**SCALING, **options})

    def make_optimizer(self, model):
        return make_optimizer(model, self.recipe, HybridAdam)


class Ddp(Boosted):
    def __init__(self, recipe, amp=False):
        self.mixed_precision = "fp16" if amp else None
        super().__init__(recipe, no_sync=not amp)  # the plugin's no_sync does not see through the wrapper for fp16
        if amp:  # the booster's own scaler is for CUDA alone
            self.optimizer.scaler = torch.amp.GradScaler(device().type, init_scale=LOSS_SCALE)

    def make_plugin(self):
        return TorchDDPPlugin(find_unused_parameters=self.recipe.unused)

    def step(self):
        if self.recipe.clip:
            self.optimizer.clip_grad_by_norm(self.recipe.clip)
        super().step()


class Unsplit(Policy):
    """Leaves a model as it is."""

    def config_sanity_check(self): ...

    def preprocess(self):
        return self.model

    postprocess = preprocess

    def module_policy(self):
        return {}


class Hybrid(Boosted):
    def make_plugin(self, tp_size=1, pp_size=1, **options):
        options = {"max_norm": self.recipe.clip, "num_microbatches": self.recipe.accumulation, **SCALING, **options}
        plugin = HybridParallelPlugin(tp_size, pp_size, find_unused_parameters=self.recipe.unused, **options)
        self.data_rank, self.data_size = plugin.dp_group.rank(), plugin.dp_group.size()
        return plugin


class Language(Hybrid):
    """A Transformers model, for which ColossalAI has a policy. Its vocabulary of 70 is padded to 128."""

    def __init__(self, recipe, family="gpt2", layers=2, **options):
        self.family, self.layers = family, layers
        super().__init__(recipe, **options)

    def make_model(self):
        torch.manual_seed(self.recipe.seed)
        shared = {"vocab_size": self.recipe.sizes[0], "hidden_size": 12, "num_attention_heads": 2, "use_cache": False}
        shared |= {"num_hidden_layers": self.layers, "max_position_embeddings": 7, "initializer_range": 0.2}
        if self.family == "llama":
            return LlamaForCausalLM(LlamaConfig(intermediate_size=10, attn_implementation="eager", **shared))
        dropouts = dict.fromkeys(("resid_pdrop", "embd_pdrop", "attn_pdrop"), 0.0)
        return GPT2LMHeadModel(GPT2Config(n_inner=10, attn_implementation="eager", **dropouts, **shared))

    def reference_model(self):
        return self.make_model()

    def batch(self, key):
        return make_batch(self.recipe, key, length=6)

    def inputs(self, batches, target):
        tokens, labels = (torch.cat(column).to(target) for column in zip(*batches, strict=True))
        return {"input_ids": tokens, "attention_mask": torch.ones_like(tokens), "labels": labels}

    def loss(self, model, batch):
        return model(**self.inputs([batch], device() if model is self.model else "cpu")).loss

    def window(self, batches):
        data = iter([self.inputs(batches, device())])
        return self.booster.execute_pipeline(data, self.model, lambda output, _: output.loss, self.optimizer)["loss"]


def zero(name, stage, precision="fp32", *, depth=0, ranks=3, lacks=(), **options):
    job = partial(Zero, stage=stage, precision=precision, **options)
    engine = f"ColossalAI ZeRO-{stage}"
    facts = {"lacks": frozenset(lacks), "loses_masters": precision != "fp32" and options.get("master_weights", True)}
    return Setup(f"colossal-zero{stage}{name}", job, engine, precision, ranks, depth, **facts)


def gemini(name, precision="fp16", *, depth=0, ranks=3, accumulate=False, faults=(), **options):
    job = partial(Gemini, precision=precision, enable_gradient_accumulation=accumulate, **options)
    # Its backward fails on a parameter that gets no gradient, or gets None.
    lacks = frozenset({"late"} if accumulate else {"late", "between", "second"})
    recipe = {"unused": False} if accumulate else {"unused": False, "accumulation": 1}
    facts = {"lacks": lacks, "faults": dict(faults), "recipe": recipe}
    facts["loses_masters"] = options.get("master_weights", True) and not options.get("gathered")
    return Setup(f"gemini{name}", job, "ColossalAI Gemini", precision, ranks, depth, **facts)


LANGUAGE = {"sizes": (70, 0, 0), "unused": False}
NOT_NET = frozenset({"net", "late", "checkpointing"})


UNPADDED = {"sizes": (128, 7, 13)}  # The hybrid plugin's checkpoints fail on a padded vocabulary.


def hybrid(name, precision="fp32", *, depth=0, ranks=4, faults=(), lacks=(), recipe=(), **options):
    stage, pipeline = options.get("zero_stage", 0), "pp_size" in options
    engine = f"ColossalAI hybrid ZeRO-{stage}" if stage else "ColossalAI hybrid"
    # A schedule wants a micro-batch for each stage.
    recipe = {**LANGUAGE, **({"accumulation": 2} if pipeline else {}), **dict(recipe)}
    facts = {"pipeline": pipeline, "lacks": NOT_NET | set(lacks), "faults": dict(faults), "recipe": recipe}
    facts["loses_masters"] = precision != "fp32"
    job = partial(Language, precision=precision, **options)
    return Setup(f"hybrid-{name}", job, engine, precision, ranks, depth, resumable=UNPADDED, **facts)


FUSED_NORM = {"clipping": "HybridParallelPlugin: clipping takes the slices of a fused weight for replicas"}
NO_CLIPPING = {"clip": 0.0}
SEQUENCE = {"enable_sequence_parallelism": True, "sequence_parallelism_mode": "split_gather"}
# With overlap the schedule drops the handle of its last send, and gloo may then never deliver it.
INTERLEAVED = {"pp_style": "interleaved", "num_model_chunks": 2, "overlap_p2p": False}
STAYS_NAN = {"overflow": "Gemini with accumulation: after an overflow, the next step adds to the spoilt gradient"}
OVERWEIGHTS = {"accumulation": "Gemini with keep_gathered: earlier micro-batches count once for each rank"}
MISPLACED = {
    "evaluation": (
        "Gemini with the optimizer on the host: a forward before the step fails an assertion",
        'assert self.device_type == "cpu"',
    )
}
UNRESTORED = {"resume": "Gemini with accumulation and the optimizer on the host: a resume gives other weights"}
UNCLIPPED = {"clipping": "Gemini in bf16: HybridAdam's path for the host ignores max_norm"}
OFFLOAD = {"offload_optim_frac": 1.0, "offload_param_frac": 1.0}

SETUPS = [
    zero("", 1, depth=1, no_sync=True),
    zero("-bf16-no-master", 1, "bf16", master_weights=False, overlap_communication=False),
    zero("-fp16-offload", 1, "fp16", cpu_offload=True, overlap_communication=False, no_sync=True),
    zero("", 2, depth=2),
    zero("-fp16-overlap-gather", 2, "fp16", overlap_allgather=True),
    zero("-bf16-extra-dp", 2, "bf16", ranks=4, extra_dp_size=2, cpu_offload=True),
    gemini("", depth=1),
    gemini("-gathered", gathered=True),
    gemini("-offload", **OFFLOAD),
    gemini("-accumulate", depth=1, accumulate=True, faults=STAYS_NAN | MISPLACED | UNRESTORED, offload_optim_frac=1.0),
    gemini("-accumulate-gathered", accumulate=True, gathered=True, faults=STAYS_NAN | OVERWEIGHTS),
    gemini("-no-master-extra-dp", ranks=4, master_weights=False, extra_dp_size=2),
    gemini("-bf16", "bf16", faults=() if GPU else UNCLIPPED),
    Setup("colossal-ddp", Ddp, "ColossalAI DDP", depth=0),
    Setup("colossal-ddp-fp16", partial(Ddp, amp=True), "ColossalAI DDP", "fp16", depth=0),
    Setup(
        "hybrid-dp",
        partial(Hybrid, precision="fp32", custom_policy=Unsplit(), no_sync=True),
        "ColossalAI hybrid",
        resumable=UNPADDED,
    ),
    hybrid("tp-fused", ranks=2, tp_size=2, faults=FUSED_NORM),
    hybrid("tp-dp-sequence", "fp16", tp_size=2, no_sync=True, family="llama", lacks={"late-attach"}, **SEQUENCE),
    hybrid("tp-zero2", "fp16", tp_size=2, zero_stage=2, recipe=NO_CLIPPING),
    hybrid("tp-zero1-sequence", "bf16", tp_size=2, zero_stage=1, no_sync=True, family="llama", **SEQUENCE),
    hybrid("pp-tp", pp_size=2, tp_size=2, recipe=NO_CLIPPING, lacks={"late-attach"}),
    hybrid("pp-zero1", "fp16", pp_size=2, zero_stage=1),
    hybrid("pp-interleaved", ranks=2, pp_size=2, layers=4, family="llama", **INTERLEAVED),
]

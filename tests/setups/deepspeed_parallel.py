"""DeepSpeed's pipeline, tensor and expert parallelism, and hpZ."""

import torch
import torch.distributed as dist
from deepspeed.moe.layer import MoE
from deepspeed.moe.utils import split_params_into_different_moe_groups_for_optimizer
from deepspeed.pipe import LayerSpec, PipelineModule, TiedLayerSpec
from torch import nn

from tests.harness.model import ADAM, Block, LateLinear, loss_of, make_model, parameter_groups
from tests.setups.deepspeed import FP32_SUMS, DeepSpeed, setup

EXPERTS = 4


class Expert(nn.Module):
    def __init__(self, width, late):
        super().__init__()
        self.up = nn.Linear(width, 3)
        self.down = (LateLinear if late else nn.Linear)(3, width)

    def forward(self, x):
        return self.down(torch.tanh(self.up(x)))


class Mixture(nn.Module):
    """Every token goes to every expert, so that rounding cannot change the routing."""

    def __init__(self, width, late, ep_size):
        super().__init__()
        self.moe = MoE(width, Expert(width, late), EXPERTS, ep_size, k=EXPERTS, min_capacity=0, use_rts=False)
        self.norm = nn.LayerNorm(width)
        everyone = [Expert(width, late) for _ in range(EXPERTS)]
        mine = everyone[dist.get_rank() % ep_size * EXPERTS // ep_size :]
        for expert, initial in zip(self.moe.deepspeed_moe.experts.deepspeed_experts, mine, strict=False):
            expert.load_state_dict(initial.state_dict())

    def forward(self, x):
        return x + self.moe(self.norm(x))[0]


def moe_optimizer(model, recipe):
    groups = [{**group, "name": str(at)} for at, group in enumerate(parameter_groups(model.named_parameters(), recipe))]
    return torch.optim.AdamW(split_params_into_different_moe_groups_for_optimizer(groups), **ADAM)


class Experts(DeepSpeed):
    def make_model(self, ep_size=2):
        model = make_model(self.recipe)
        model.blocks[1] = Mixture(self.recipe.sizes[1], self.recipe.late, ep_size)
        return model

    def make_optimizer(self, model):
        return moe_optimizer(model, self.recipe)

    def reference_model(self):
        return self.make_model(ep_size=1)


class Pipeline(DeepSpeed):
    """A block for each stage, between an embedding and a head that are tied."""

    def __init__(self, recipe, stages=2, ep_size=None, **options):
        self.stages, self.ep_size = stages, ep_size
        super().__init__(recipe, **options)

    def layers(self, ep_size):
        vocabulary, width, hidden = self.recipe.sizes
        block = (Mixture, width, self.recipe.late, ep_size) if ep_size else (Block, width, hidden, self.recipe.late)
        return [
            TiedLayerSpec("embed", nn.Embedding, vocabulary, width),
            *(LayerSpec(*block) for _ in range(self.stages)),
            TiedLayerSpec("embed", nn.Embedding, vocabulary, width, forward_fn=lambda embed, x: x @ embed.weight.T / 2),
        ]

    def make_model(self, unsplit=False):
        layers = self.layers(1 if unsplit and self.ep_size else self.ep_size)
        stages = 1 if unsplit else self.stages
        model = PipelineModule(layers, stages, loss_fn=loss_of, seed_layers=True, partition_method="uniform")
        for name, parameter in model.named_parameters():
            parameter.requires_grad_(name != "1.up.weight")
        return model

    def make_optimizer(self, model):
        return moe_optimizer(model, self.recipe) if self.ep_size else super().make_optimizer(model)

    def reference_model(self):
        return self.make_model(unsplit=True).cpu()

    def window(self, batches):
        return self.model.train_batch(iter(batches))


def autotp(size, *specs):
    partitions = {"use_default_specs": False, "layer_specs": list(specs)}
    return {"tensor_parallel": {"autotp_size": size, "tp": {"tp_grain_size": 1}, "partition_config": partitions}}


AUTOTP = autotp(
    2,
    {"patterns": [r".*\.(up|lora_b)\.weight$"], "partition_type": "column"},
    {"patterns": [r".*\.down\.weight$"], "partition_type": "row"},
)


def pipeline(name, stage, precision="fp32", lacks=(), **options):
    lacks = frozenset({"net", "checkpointing", *lacks})
    return setup(name, stage, precision, job=Pipeline, pipeline=True, opaque=True, lacks=lacks, **options)


def experts(name, stage, precision="fp32", lacks=(), **options):
    return setup(name, stage, precision, job=Experts, lacks=frozenset({"net", *lacks}), **options)


def sliced(name, stage, **options):
    return setup(name, stage, lacks=frozenset({"net", "late"}), **AUTOTP, **options)


BF16_OPTIMIZER = {"engine": "DeepSpeed BF16_Optimizer", **FP32_SUMS}
TIED_TWICE = {
    "clipping": "DeepSpeed's pipeline in fp32 without ZeRO: the clipped norm counts a tied weight once a stage"
}

# Small buckets are the data-parallel set-ups' business. On four ranks they would only cost time.
BUCKETS = {"reduce_bucket_size": 1000, "allgather_bucket_size": 1000, "sub_group_size": 1000}
HPZ = {"zero_init": True, "zero": {**BUCKETS, "zero_hpz_partition_size": 2}}

SETUPS = [
    pipeline("ds-pipe2", 0, ranks=2, faults=TIED_TWICE),
    pipeline("ds-pipe3", 0, stages=3, ranks=3, recipe={"clip": 0.0}, lacks={"late"}),  # its last stage has no block
    pipeline("ds-pipe2-zero1", 1, ranks=4, depth=1),
    pipeline("ds-pipe2-bf16-optimizer", 1, "bf16", ranks=4, **BF16_OPTIMIZER),
    pipeline("ds-pipe2-moe2-zero1", 1, ep_size=2, ranks=4),
    sliced("ds-autotp2", 0, ranks=2),
    sliced("ds-autotp2-zero2", 2, ranks=4, zero=BUCKETS),
    sliced("ds-autotp2-zero3", 3, ranks=4, zero=BUCKETS),
    experts("ds-moe2", 0, ranks=2, lacks={"late-attach"}),
    experts("ds-moe2-zero2", 2, ranks=4, depth=1, zero=BUCKETS),
    experts("ds-moe2-bf16-optimizer", 1, "bf16", ranks=4, lacks={"late-attach"}, **BF16_OPTIMIZER),
    setup("ds-hpz2", 3, ranks=4, lacks=frozenset({"net", "rebuild"}), **HPZ),
]

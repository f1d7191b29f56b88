"""DeepSpeed's Ulysses: two ranks share each sample, and each has half of its sequence."""

import torch
import torch.distributed as dist
from deepspeed.runtime.sequence_parallel import parallel_state_sp
from deepspeed.sequence.layer import DistributedAttention
from torch import nn

from tests.harness.model import make_batch, make_model
from tests.setups.deepspeed import DeepSpeed, setup
from tests.setups.deepspeed_parallel import BUCKETS

PARTS, HEADS, HEAD_WIDTH = 2, 2, 3


def attend(query, key, value):
    """Each has the shape (batch, sequence, head, width)."""
    heads_first = (part.transpose(1, 2) for part in (query, key, value))
    return nn.functional.scaled_dot_product_attention(*heads_first, is_causal=True).transpose(1, 2).contiguous()


class Attention(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.qkv = nn.Linear(width, 3 * HEADS * HEAD_WIDTH, bias=False)
        self.out = nn.Linear(HEADS * HEAD_WIDTH, width)
        self.group = None

    def forward(self, x):
        parts = [part.contiguous() for part in self.qkv(x).unflatten(-1, (3, HEADS, HEAD_WIDTH)).unbind(2)]
        mixed = DistributedAttention(attend, self.group, 2, 1)(*parts, 0) if self.group else attend(*parts)
        return x + self.out(mixed.flatten(2))


class Ulysses(DeepSpeed):
    """The ranks come as a mesh, or as the `mpu` that Transformers and Accelerate pass."""

    def __init__(self, recipe, mpu=False, **options):
        self.mpu = mpu
        super().__init__(recipe, **options)
        self.model.module.blocks[1].group = self.model.seq_parallel_group

    def make_model(self):
        model = make_model(self.recipe)
        model.blocks[1] = Attention(self.recipe.sizes[1])
        return model

    reference_model = make_model

    def arguments(self, model):
        if not self.mpu:
            return {**super().arguments(model), "mesh_param": (dist.get_world_size() // PARTS, PARTS)}
        if parallel_state_sp._SEQUENCE_PARALLEL_GROUP is None:
            parallel_state_sp.initialize_sequence_parallel(PARTS)
        return {**super().arguments(model), "mpu": parallel_state_sp}

    def data_position(self):
        return dist.get_rank() // PARTS, dist.get_world_size() // PARTS

    def batch(self, key):
        return make_batch(self.recipe, key, length=6)

    def loss(self, model, batch):
        """The engine sums along the sequence, so each rank's loss is its share of the mean over all tokens."""
        if model is not self.model:
            return super().loss(model, batch)
        return super().loss(model, [torch.chunk(part, PARTS, 1)[dist.get_rank() % PARTS] for part in batch]) / PARTS


def ulysses(name, stage, precision="fp32", lacks=(), **options):
    options = {"zero": BUCKETS, "depth": -1, **options}
    return setup(name, stage, precision, job=Ulysses, lacks=frozenset({"net", *lacks}), **options)


SETUPS = [
    ulysses("ds-ulysses-zero1-mpu", 1, ranks=4, mpu=True, depth=0),
    ulysses("ds-ulysses-zero3", 3, ranks=2),
    ulysses("ds-ulysses-zero0", 0, ranks=2, lacks={"late-attach"}),
    ulysses("ds-ulysses-zero2-fp16", 2, "fp16", ranks=4),
]

"""A tiny language model and its data, so that each script can be about its loop. Nothing here knows of gradtap."""

import os
import sys

import torch
import torch.distributed as dist
from torch import nn

VOCABULARY, WIDTH, LENGTH, BATCH, STEPS = 50, 16, 12, 12, 8


def start():
    """Returns whether to run without the fault. Every script also runs on one process, with plain `python`."""
    if "RANK" not in os.environ and not dist.is_initialized():
        dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    elif not dist.is_initialized():
        dist.init_process_group("gloo")
    torch.manual_seed(0)
    return "--sound" in sys.argv


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.drop = nn.LayerNorm(WIDTH), nn.Dropout(0.0)
        self.up, self.down = nn.Linear(WIDTH, 2 * WIDTH), nn.Linear(2 * WIDTH, WIDTH)

    def forward(self, x):
        return x + self.drop(self.down(self.up(self.norm(x)).tanh()))


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding(VOCABULARY, WIDTH)
        self.blocks = nn.Sequential(Block(), Block())
        self.head = nn.Linear(WIDTH, VOCABULARY)

    def forward(self, tokens):
        return self.head(self.blocks(self.embed(tokens)))


class Decoder(Model):
    """Each position sees those before it, unless `causal` is False."""

    def __init__(self, causal=True):
        super().__init__()
        self.causal, self.qkv = causal, nn.Linear(WIDTH, 3 * WIDTH)

    def forward(self, tokens):
        x = self.embed(tokens)
        x = x + nn.functional.scaled_dot_product_attention(*self.qkv(x).chunk(3, -1), is_causal=self.causal)
        return self.head(self.blocks(x))


def train(model, loss, optimizer=None):
    """`loss` is given this rank's tokens and labels."""
    optimizer = optimizer or adamw(model.parameters())
    for batch in batches():
        loss(*mine(batch)).backward()
        optimizer.step()
        optimizer.zero_grad()


def adamw(parameters):
    return torch.optim.AdamW(parameters, lr=1e-3)


def batches(ragged=False):
    """The tokens and the labels of each step, for all ranks together. Ragged labels are padded with -100."""
    generator = torch.Generator().manual_seed(1)
    for _ in range(STEPS):
        tokens, labels = torch.randint(VOCABULARY, (2, BATCH, LENGTH), generator=generator)
        lengths = torch.randint(1, LENGTH + 1, (BATCH, 1), generator=generator)
        yield tokens, labels.masked_fill(ragged & (torch.arange(LENGTH) >= lengths), -100)


def mine(batch):
    """This rank's samples."""
    return [tensor.chunk(dist.get_world_size())[dist.get_rank()] for tensor in batch]


def micro_batches(batch, count):
    return list(zip(*(tensor.chunk(count) for tensor in batch), strict=True))


def accumulation():
    """Three micro-batches on each of several ranks. One process takes the whole batch at once."""
    return 3 if dist.get_world_size() > 1 else 1


def loss_of(model, batch, reduction="mean"):
    tokens, labels = batch
    return nn.functional.cross_entropy(model(tokens).float().flatten(0, 1), labels.flatten(), reduction=reduction)


def deepspeed_engine(model, stage, **config):
    """DeepSpeed on a CPU, with nothing that it would have to compile."""
    import deepspeed

    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False
    deepspeed.get_accelerator().is_fp16_supported = lambda: True
    zero = {"stage": stage, "reduce_bucket_size": 500, "allgather_bucket_size": 500, **config.pop("zero", {})}
    config |= {"train_micro_batch_size_per_gpu": 2, "zero_optimization": zero, "zero_force_ds_cpu_optimizer": False}
    return deepspeed.initialize(model=model, optimizer=adamw(model.parameters()), config=config)[0]

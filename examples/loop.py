"""The part of a training script that depends on the engine, so that the examples can be about the rest.

Run an example from the repository's root:

    torchrun --standalone --nproc-per-node 2 -m examples.pcgrad --engine zero3
"""

import argparse
import logging
import os
import warnings

import torch
import torch.distributed as dist
from torch import nn

import gradtap

ENGINES = ("single", "ddp", "fsdp1", "fsdp2", "zero2", "zero3", "colossalai")


class Loop:
    """A model under an engine, with gradtap attached as `grads`."""

    def __init__(self, model, engine, *, blocks=(), keep=False, optimizer=torch.optim.AdamW, **settings):
        """`blocks` are the modules that FSDP2 gathers one at a time; `settings` are the optimizer's."""
        self.engine = engine
        self.rank, self.size = (0, 1) if engine == "single" else (dist.get_rank(), dist.get_world_size())
        on_gpu = dist.is_initialized() and dist.get_backend() == "nccl"
        self.device = torch.device("cuda", torch.cuda.current_device()) if on_gpu else torch.device("cpu")
        self.model = self._shard(model.to(self.device), blocks)
        trainable = [p for p in self.model.parameters() if p.requires_grad]
        self.optimizer = optimizer(trainable, **{"weight_decay": 0.0, **settings})
        if engine.startswith("zero"):
            self.model, self.optimizer, _, _ = _deepspeed(self.model, self.optimizer, int(engine[-1]), on_gpu)
        elif engine == "colossalai":
            from colossalai.booster import Booster
            from colossalai.booster.plugin import LowLevelZeroPlugin

            booster = Booster(plugin=LowLevelZeroPlugin(stage=2, precision="fp32"))
            self.model, self.optimizer, *_ = booster.boost(self.model, self.optimizer)
        self.grads = gradtap.attach(self.model, self.optimizer, keep=keep)

    def mine(self, batch):
        """This rank's rows of a batch."""
        return batch.chunk(self.size)[self.rank].to(self.device)

    def backward(self, loss):
        if self.engine.startswith("zero"):
            self.model.backward(loss)
        elif self.engine == "colossalai":
            self.optimizer.backward(loss)
        else:
            loss.backward()

    def step(self):
        if self.engine.startswith("zero"):
            self.model.step()
        else:
            self.optimizer.step()
            self.optimizer.zero_grad()

    def run_backward(self, step):
        """Forward and backward on this rank's rows of a step's batch."""
        tokens = self.mine(tokens_for(step))
        self.backward(cross_entropy(self.model(tokens), tokens))

    def say(self, *text):
        if self.rank == 0:
            print(*text, flush=True)

    def _shard(self, model, blocks):
        if self.engine == "ddp":
            return nn.parallel.DistributedDataParallel(model)
        if self.engine == "fsdp1":
            from torch.distributed.fsdp import FullyShardedDataParallel

            return FullyShardedDataParallel(model, use_orig_params=True, device_id=self.device)
        if self.engine == "fsdp2":
            from torch.distributed.device_mesh import init_device_mesh
            from torch.distributed.fsdp import fully_shard

            mesh = init_device_mesh(self.device.type, (self.size,))
            for module in (*blocks, model):
                fully_shard(module, mesh=mesh)
        return model


def _deepspeed(model, optimizer, stage, on_gpu):
    if not on_gpu:
        os.environ["DS_ACCELERATOR"] = "cpu"
    import deepspeed

    deepspeed.utils.logger.setLevel(logging.ERROR)
    warnings.filterwarnings("ignore", "`torch.distributed.* is deprecated")  # DeepSpeed's calls, on every step
    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False  # on a CPU it would be compiled first
    config = {
        "train_micro_batch_size_per_gpu": 1,
        "gradient_clipping": 0.0,
        "zero_allow_untested_optimizer": True,  # such as SGD
        "zero_optimization": {"stage": stage, "reduce_bucket_size": 1_000_000},
    }
    return deepspeed.initialize(model=model, optimizer=optimizer, config=config)


def tiny_model(vocabulary=24):
    torch.manual_seed(0)
    layers = {"embed": nn.Embedding(vocabulary, 14), "hidden": nn.Linear(14, 19), "act": nn.Tanh()}
    model = nn.Sequential()
    for name, layer in {**layers, "head": nn.Linear(19, vocabulary)}.items():
        model.add_module(name, layer)
    return model


def tokens_for(step, vocabulary=24):
    """A step's whole batch. Its 12 rows divide evenly over 1 to 4 ranks."""
    return torch.randint(vocabulary, (12, 8), generator=torch.Generator().manual_seed(step))


def cross_entropy(logits, targets):
    return nn.functional.cross_entropy(logits.flatten(0, -2), targets.flatten())


def launch(train, description):
    """Call `train(engine)` on the ranks that torchrun started, on GPUs if each can have one."""
    parser = argparse.ArgumentParser(description=description, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--engine", choices=ENGINES, default="fsdp2" if "RANK" in os.environ else "single")
    engine = parser.parse_args().engine
    if engine == "single":
        train(engine)
        return
    if "RANK" not in os.environ:
        parser.error(f"--engine {engine} needs ranks: start this with torchrun")
    on_gpu = torch.cuda.device_count() >= int(os.environ["LOCAL_WORLD_SIZE"])
    if on_gpu:
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    dist.init_process_group("nccl" if on_gpu else "gloo")
    train(engine)
    dist.barrier()
    dist.destroy_process_group()

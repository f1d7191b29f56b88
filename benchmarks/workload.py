"""The model and the engines that the benchmarks share."""

import argparse
import logging
import os
import statistics
import sys
import time
from dataclasses import dataclass

import torch
import torch.distributed as dist

import gradtap
from tests.harness.gpus import take_gpu

GPU = "--gpu" in sys.argv
TOKENS = 256


def start(description, engines=(), repeats=21):
    """Join the ranks that torchrun started, and return the command's arguments."""
    parser = argparse.ArgumentParser(description=description, formatter_class=argparse.RawDescriptionHelpFormatter)
    if engines:
        parser.add_argument("engines", nargs="*", default=engines, help="zero2, zero3, fsdp2, fsdp1 or colossalai")
        parser.add_argument("--gpu", action="store_true", help="on GPUs, with NCCL")
        parser.add_argument("--repeats", type=int, default=repeats)
    arguments = parser.parse_args()
    torch.set_num_threads(1)
    if GPU:
        take_gpu(int(os.environ["LOCAL_RANK"]), int(os.environ["LOCAL_WORLD_SIZE"]))
    else:
        os.environ["DS_ACCELERATOR"] = "cpu"
    dist.init_process_group("nccl" if GPU else "gloo")
    return arguments


def device():
    return torch.device("cuda", torch.cuda.current_device()) if GPU else torch.device("cpu")


def llama(lora=False, layers=24, width=384, hidden=1024):
    """By default 44M parameters in 219 tensors; with LoRA, 336 trainable tensors."""
    from transformers import LlamaConfig, LlamaForCausalLM

    torch.manual_seed(0)
    config = LlamaConfig(
        hidden_size=width,
        intermediate_size=hidden,
        num_hidden_layers=layers,
        num_attention_heads=6,
        num_key_value_heads=2,
        vocab_size=8192,
        use_cache=False,
    )
    model = LlamaForCausalLM(config)
    if lora:
        from peft import LoraConfig, get_peft_model

        # B does not start at zero here, so that A has a gradient, as it has from the second step on.
        model = get_peft_model(model, LoraConfig(r=8, target_modules="all-linear", init_lora_weights=False))
    return model


@dataclass
class Loop:
    model: object
    optimizer: object
    engine: str
    tokens: int = TOKENS

    @property
    def parameters(self):
        return [p for p in self.model.parameters() if p.requires_grad]

    def attach(self, **options):
        return gradtap.attach(self.model, self.optimizer, **options)

    def backward(self):
        rank, world = (dist.get_rank(), dist.get_world_size()) if dist.is_initialized() else (0, 1)
        tokens = torch.randint(8192, (world, 1, self.tokens), device=device())[rank]  # The ranks have the same seed.
        loss = self.model(input_ids=tokens, labels=tokens).loss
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


def wrap(model, engine, bf16=False):
    def optimizer_for(model):
        return torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], lr=1e-5)

    blocks = [module for module in model.modules() if type(module).__name__ == "LlamaDecoderLayer"]
    if engine == "ddp":
        return Loop(torch.nn.parallel.DistributedDataParallel(model.to(device())), optimizer_for(model), engine)
    if engine == "fsdp2":
        from torch.distributed.fsdp import fully_shard

        for module in (*blocks, model.bfloat16() if bf16 else model):
            fully_shard(module)
        return Loop(model, optimizer_for(model), engine)
    if engine == "fsdp1":
        from torch.distributed.fsdp import FullyShardedDataParallel
        from torch.distributed.fsdp.wrap import ModuleWrapPolicy

        policy = ModuleWrapPolicy([type(blocks[0])])
        model = FullyShardedDataParallel(model, auto_wrap_policy=policy, use_orig_params=True, device_id=device())
        return Loop(model, optimizer_for(model), engine)
    if engine == "colossalai":
        if not GPU:
            from tests.cpu.colossalai import install

            install()
        from colossalai.booster import Booster
        from colossalai.booster.plugin import LowLevelZeroPlugin

        booster = Booster(plugin=LowLevelZeroPlugin(stage=2, precision="fp32"))
        return Loop(*booster.boost(model, optimizer_for(model))[:2], engine)

    import deepspeed

    deepspeed.utils.logger.setLevel(logging.ERROR)
    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False  # both sides go through torch's process group
    config = {
        "train_micro_batch_size_per_gpu": 1,
        "bf16": {"enabled": bf16},
        "zero_optimization": {"stage": int(engine[-1]), "reduce_bucket_size": 5_000_000},
    }
    return Loop(deepspeed.initialize(model=model, optimizer=optimizer_for(model), config=config)[0], None, engine)


def medians(calls, repeats):
    """Milliseconds for each call, on the slowest rank. The calls take turns, so that drift hits them alike."""
    times = {name: [] for name in calls}
    for _ in range(repeats + 1):
        for name, call in calls.items():
            dist.barrier()
            began = time.perf_counter()
            result = call()
            if GPU:
                torch.cuda.synchronize()
            times[name].append(time.perf_counter() - began)
            del result
    slowest = torch.tensor(list(times.values()), dtype=torch.float64, device=device())
    dist.all_reduce(slowest, dist.ReduceOp.MAX)
    return {name: 1e3 * statistics.median(row[1:]) for name, row in zip(times, slowest.tolist(), strict=True)}


def say(*cells, header=False):
    """A row of a Markdown table, on rank 0."""
    if not dist.is_initialized() or dist.get_rank() == 0:
        print("| " + " | ".join(map(str, cells)) + " |" + ("\n" + "|---" * len(cells) + "|") * header, flush=True)

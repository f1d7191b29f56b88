"""Training as it is written for GPUs, with nothing of gradtap: `python -m tests.gpu.scripts MODEL [options]`."""

import argparse
import os

import torch
import torch.distributed as dist
from torch import nn
from torch.nn import functional


class Block(nn.Module):
    def __init__(self, width, is_causal):
        super().__init__()
        self.is_causal, self.first, self.second = is_causal, nn.LayerNorm(width), nn.LayerNorm(width)
        self.qkv, self.out = nn.Linear(width, 3 * width), nn.Linear(width, width)
        self.mlp = nn.Sequential(nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width), nn.Dropout(0.1))

    def forward(self, x):
        heads = self.qkv(self.first(x)).unflatten(-1, (3, 4, -1)).permute(2, 0, 3, 1, 4)
        mixed = functional.scaled_dot_product_attention(*heads, dropout_p=0.1, is_causal=self.is_causal)
        x = x + self.out(mixed.transpose(1, 2).flatten(2))
        return x + self.mlp(self.second(x))


class Recurrent(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.lstm = nn.LSTM(width, width, 2, batch_first=True, dropout=0.1)

    def forward(self, x):
        return self.lstm(x)[0]


def language_model(name, fault):
    layers = [Recurrent(256)] if name == "lstm" else [Block(256, fault != "leak") for _ in range(3)]
    return nn.Sequential(nn.Embedding(512, 256), *layers, nn.LayerNorm(256), nn.Linear(256, 512))


def vision_model():
    torch.backends.cudnn.benchmark = True
    stages = [(nn.Conv2d(a, b, 3, 2, 1), nn.GroupNorm(4, b), nn.ReLU(inplace=True)) for a, b in ((3, 32), (32, 64))]
    layers = *stages[0], *stages[1], nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(64, 10)
    return nn.Sequential(*layers).to(memory_format=torch.channels_last)


def batch_of(name, step):
    generator = torch.Generator().manual_seed(step)
    if name == "vision":
        return torch.randn(16, 3, 32, 32, generator=generator), torch.randint(10, (16,), generator=generator)
    tokens = torch.randint(512, (16, 129), generator=generator)
    return tokens[:, :-1], tokens[:, 1:]


def train(name, precision="fp32", accumulation=1, compiled=None, fault=None, checkpoint=None, resumes=False):
    rank, ranks = (dist.get_rank(), dist.get_world_size()) if dist.is_initialized() else (0, 1)
    torch.manual_seed(0)
    torch.set_float32_matmul_precision("high" if precision == "tf32" else "highest")
    bare = model = (vision_model() if name == "vision" else language_model(name, fault)).cuda()
    torch.manual_seed(1 + rank)
    optimizer = torch.optim.AdamW(model.parameters(), 1e-4, fused=True)
    scaler, first = torch.amp.GradScaler(init_scale=1024.0, enabled=precision == "fp16"), 0
    saved, path = {"model": bare, "optimizer": optimizer, "scaler": scaler}, f"{checkpoint}-{rank}.pt"
    if resumes:
        state, first = torch.load(path), 2
        for key, part in saved.items():
            part.load_state_dict(state[key])
        if fault != "random":
            torch.cuda.set_rng_state(state["random"])
    model = nn.parallel.DistributedDataParallel(model) if ranks > 1 else model
    model = torch.compile(model, mode=compiled) if compiled else model
    dtype = {"fp16": torch.float16, "bf16": torch.bfloat16}.get(precision)
    for step in range(first, 12):
        own = [part.chunk(ranks)[rank].contiguous().pin_memory() for part in batch_of(name, step)]
        for inputs, labels in zip(*(part.cuda(non_blocking=True).chunk(accumulation) for part in own), strict=True):
            with torch.autocast("cuda", dtype, enabled=dtype is not None):
                loss = functional.cross_entropy(model(inputs).flatten(0, -2), labels.flatten())
            scaler.scale(loss / (1 if fault == "factor" else accumulation)).backward()
        scaler.unscale_(optimizer)
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        scaler.step(optimizer)
        scaler.update()
        if fault != "leftover":
            optimizer.zero_grad()
        if checkpoint and step == 1:
            state = {key: part.state_dict() for key, part in saved.items()}
            torch.save(state | {"random": torch.cuda.get_rng_state()}, path)


def replay(captured, warm_up):
    """`captured` is "model", "backward" or "step": how much of the loop is in CUDA graphs."""
    torch.manual_seed(0)
    model, batch = language_model("gpt", None).cuda(), [part.cuda() for part in batch_of("gpt", 0)]
    optimizer = torch.optim.AdamW(model.parameters(), 1e-4, capturable=True)

    def backward():
        optimizer.zero_grad()
        functional.cross_entropy(model(batch[0]).flatten(0, 1), batch[1].flatten()).backward()

    def step():
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()

    parts, graph = [backward, step], torch.cuda.CUDAGraph()
    torch.cuda.synchronize()
    torch.cuda.set_stream(torch.cuda.Stream())
    for number in range(12):
        if number == warm_up and captured == "model":
            torch.cuda.make_graphed_callables(model, (batch[0],))
        elif number == warm_up:
            optimizer.zero_grad()
            with torch.cuda.graph(graph):
                for part in parts[: (count := 1 + (captured == "step"))]:
                    part()
            parts[:count] = [graph.replay]
        for own, new in zip(batch, batch_of("gpt", number), strict=True):
            own.copy_(new)
        for part in parts:
            part()


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    for option in "name", "--precision", "--compiled", "--fault":
        parser.add_argument(option)
    parser.add_argument("--accumulation", type=int, default=1)
    if "RANK" in os.environ:
        dist.init_process_group("nccl")
    train(**vars(parser.parse_args()))

"""A Llama on FSDP2, with Muon, AdamW and its own clipping. It knows nothing of gradtap, and one of its batches is bad.

gradtap run --watch runs/muon -- torchrun --standalone --nproc-per-node 2 examples/muon_fsdp2.py
gradtap report runs/muon
"""

import os
from pydoc_data.topics import topics

import torch
import torch.distributed as dist
from torch.distributed.fsdp import fully_shard
from transformers import LlamaConfig, LlamaForCausalLM

STEPS, ACCUMULATION, ROWS, LENGTH = 24, 2, 4, 64
MAX_NORM, BAD_STEP = 0.5, 18


def batches(device):
    """This rank's share of Python's reference manual, as bytes. At one step the loader hands out only padding."""
    text = torch.tensor(list(" ".join(" ".join(topics.values()).split()).encode()))
    generator = torch.Generator().manual_seed(dist.get_rank())
    for step in range(STEPS):
        starts = torch.randint(len(text) - LENGTH, (ACCUMULATION, ROWS, 1), generator=generator)
        tokens = text[starts + torch.arange(LENGTH)].to(device)
        yield torch.zeros_like(tokens) if step == BAD_STEP else tokens


def train(device="cpu"):
    """Returns the norm of each step, from before the clipping."""
    torch.manual_seed(0)
    sizes = {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 2, "num_attention_heads": 4}
    model = LlamaForCausalLM(LlamaConfig(vocab_size=256, use_cache=False, **sizes)).to(device)
    for unit in (*model.model.layers, model):
        fully_shard(unit)
    matrices = {name: p for name, p in model.named_parameters() if p.dim() == 2 and ".layers." in name}
    rest = [p for name, p in model.named_parameters() if name not in matrices]
    optimizers = [torch.optim.Muon(matrices.values(), lr=0.02), torch.optim.AdamW(rest, lr=3e-3)]

    norms = []
    for step, micro_batches in enumerate(batches(device)):
        for tokens in micro_batches:
            loss = model(input_ids=tokens, labels=tokens).loss
            (loss / ACCUMULATION).backward()
        norms.append(torch.nn.utils.clip_grad_norm_(model.parameters(), MAX_NORM).full_tensor().item())
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()
        if dist.get_rank() == 0:
            print(f"step {step:2}  loss {loss.item():.3f}  gradient norm {norms[-1]:.6f}")
    return norms


if __name__ == "__main__":
    if torch.cuda.is_available():
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    dist.init_process_group("nccl" if torch.cuda.is_available() else "gloo")
    train("cuda" if torch.cuda.is_available() else "cpu")
    dist.barrier()
    dist.destroy_process_group()

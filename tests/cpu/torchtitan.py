"""What torchtitan needs to train on a CPU. Import this first. All of its own code that runs is unmodified."""

import os
import types

os.environ["TORCHDYNAMO_DISABLE"] = "1"  # torchtitan compiles its attention and masks, whatever the config says.

import torch
import torch.distributed as dist
from torch.distributed.fsdp._fully_shard import _fsdp_collectives
from torch.nn.attention import flex_attention as flex


def attention(query, key, value, *, block_mask, scale, enable_gqa, **_):
    """Flex attention has no backward on a CPU."""
    mask = flex.create_mask(block_mask.mask_mod, len(query), 1, query.shape[2], key.shape[2], query.device)
    options = {"scale": scale, "enable_gqa": enable_gqa}
    return torch.nn.functional.scaled_dot_product_attention(query, key, value, mask, **options), flex.AuxOutput()


def all_to_all(outputs, inputs, group):
    """Gloo takes parts of uneven sizes only as one tensor."""
    sizes, joined = [len(part) for part in outputs], torch.cat(outputs)
    dist.all_to_all_single(joined, torch.cat(inputs), sizes, [len(part) for part in inputs], group)
    torch._foreach_copy_(outputs, joined.split(sizes))


dist.all_to_all = all_to_all
torch._utils._get_available_device_type = lambda: "cpu"
torch.cpu.get_device_name = lambda device: "CPU"
torch.cpu.get_device_properties = lambda device: types.SimpleNamespace(total_memory=1 << 30)
torch.cpu.memory_stats = lambda device: {}
torch.cpu.reset_peak_memory_stats = torch.cpu.empty_cache = lambda: None
flex.flex_attention = attention

barrier, divide_factors = dist.barrier, _fsdp_collectives._get_gradient_divide_factors
dist.barrier = lambda group=None, device_ids=None: barrier(group)
# Gloo has no PREMUL_SUM, so FSDP always sums and then divides.
_fsdp_collectives._get_gradient_divide_factors = lambda *arguments: divide_factors(*arguments[:5], True)

"""What torchtitan needs to train on a CPU. Import this first. All of its own code that runs is unmodified."""

import os
import sys
import types
from unittest import mock

os.environ["TORCHDYNAMO_DISABLE"] = "1"  # torchtitan compiles its attention and masks, whatever the config says.

import torch
import torch.distributed as dist
from torch.distributed.fsdp._fully_shard import _fsdp_collectives
from torch.distributed.pipelining import schedules
from torch.nn.attention import flex_attention as flex


def attention(query, key, value, *, block_mask, scale, enable_gqa, **_):
    """Flex attention has no backward on a CPU."""
    mask = flex.create_mask(block_mask.mask_mod, len(query), 1, query.shape[2], key.shape[2], query.device)
    options = {"scale": scale, "enable_gqa": enable_gqa}
    return torch.nn.functional.scaled_dot_product_attention(query, key, value, mask, **options), flex.AuxOutput()


def split_already(self, _, given):
    """`step` takes arguments that it does not know for the model's, and passes them here."""

    def with_targets(args, kwargs, _, *rest, **options):
        return type(self)._step_microbatches(self, args, kwargs, given["target_mbs"], *rest, **options)

    self._step_microbatches = with_targets
    return given["arg_mbs"] or [()] * len(given["kwarg_mbs"]), given["kwarg_mbs"]


torch._utils._get_available_device_type = lambda: "cpu"
torch.cpu.get_device_name = lambda device: "CPU"
torch.cpu.get_device_properties = lambda device: types.SimpleNamespace(total_memory=1 << 30)
torch.cpu.memory_stats = lambda device: {}
torch.cpu.reset_peak_memory_stats = torch.cpu.empty_cache = lambda: None
flex.flex_attention = attention
# These Triton kernels are imported by every model, and called only by a dispatcher that is not in use.
sys.modules["torchtitan.distributed.minimal_async_ep.kernels"] = mock.NonCallableMock()

barrier, divide_factors = dist.barrier, _fsdp_collectives._get_gradient_divide_factors
dist.barrier = lambda group=None, device_ids=None: barrier(group)
# Gloo has no PREMUL_SUM, so FSDP always sums and then divides.
_fsdp_collectives._get_gradient_divide_factors = lambda *arguments: divide_factors(*arguments[:5], True)

# torchtitan 0.3.0 also uses two calls of a later torch: this one, and a schedule's `step` on ready micro-batches.
dist.set_timeout = dist.distributed_c10d._set_pg_timeout
schedules._PipelineSchedule._split_inputs = split_already

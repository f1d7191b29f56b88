"""Megatron Core names CUDA outright wherever it makes a tensor. Here torch takes that name to mean the CPU."""

import contextlib
import functools
import importlib.util
import sys

import torch
import torch._dynamo  # it lists torch's functions on import, and must find the real ones
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh


def install():
    """Call it before Megatron is imported. It changes torch for the whole process."""
    if hasattr(torch.tensor, "__wrapped__"):
        return
    for name in ("tensor", "zeros", "ones"):
        setattr(torch, name, _without_cuda(getattr(torch, name)))
    torch.Tensor.cuda = lambda tensor, *args, **kwargs: tensor
    torch.Tensor.type = functools.partialmethod(_type_as_on_cuda, torch.Tensor.type)
    torch.cuda.current_device = lambda: torch.device("cpu")
    torch.cuda.synchronize = lambda device=None: None
    torch.cuda.Stream = torch.cuda.Event = torch.cuda.current_stream = _Stream
    torch.cuda.stream = contextlib.nullcontext
    torch.cuda.is_current_stream_capturing = lambda: False
    torch.cuda.get_rng_state, torch.cuda.set_rng_state = torch.get_rng_state, torch.set_rng_state
    torch._dynamo.config.disable = True  # Megatron compiles its small functions, which takes minutes on a CPU
    DeviceMesh.from_group = staticmethod(_mesh_on_cpu(DeviceMesh.from_group))
    dist.all_to_all_single = _with_plain_sizes(dist.all_to_all_single)
    dist.all_gather = _with_uneven_sizes(dist.all_gather)
    if importlib.util.find_spec("emerging_optimizers"):
        # 0.21.0 offers Muon only if it also finds SOAP, under a name that emerging-optimizers 0.3.0 does not have.
        sys.modules["emerging_optimizers.legacy_soap"] = importlib.import_module("emerging_optimizers.soap")
    _module("distributed.fsdp.src.megatron_fsdp.megatron_fsdp").torch = _TorchOnCpu()
    do_without_transformer_engine()


def do_without_transformer_engine():
    """One release or the other then leaves these undefined or None, and uses them all the same, on a GPU too."""
    _module("transformer.moe.moe_utils").te_general_gemm = None
    _module("transformer.multi_token_prediction").is_inference_column_parallel_linear = lambda layer: False
    _module("distributed.fsdp.mcore_fsdp_adapter").TELinear = ()


def _module(name):
    return importlib.import_module(f"megatron.core.{name}")


def _without_cuda(factory):
    @functools.wraps(factory)
    def make(*args, device=None, **kwargs):
        return factory(*args, device="cpu" if device == "cuda" else device, **kwargs)

    return make


def _type_as_on_cuda(tensor, real, *args, **kwargs):
    """The optimizers tell 16-bit parameters from others by names such as "torch.cuda.HalfTensor"."""
    result = real(tensor, *args, **kwargs)
    return f"torch.cuda.{result.rpartition('.')[2]}" if isinstance(result, str) else result


def _mesh_on_cpu(from_group):
    return lambda groups, device_type, **options: from_group(groups, "cpu", **options)


def _with_plain_sizes(all_to_all):
    """The dispatcher turns its split sizes into numbers as it takes them off the GPU, so here they stay tensors."""

    def exchange(output, tensor, output_split_sizes=None, input_split_sizes=None, **options):
        sizes = [None if some is None else list(map(int, some)) for some in (output_split_sizes, input_split_sizes)]
        return all_to_all(output, tensor, *sizes, **options)

    return exchange


def _with_uneven_sizes(all_gather):
    """NCCL gathers tensors of different sizes, and gloo does not."""

    def gather(outputs, tensor, group=None, async_op=False):
        if len({output.numel() for output in outputs}) == 1:
            return all_gather(outputs, tensor, group, async_op)
        outputs[dist.get_rank(group)].copy_(tensor)
        for rank, output in enumerate(outputs):
            dist.broadcast(output, group=group, group_src=rank)

    return gather


class _TorchOnCpu:
    """Megatron-FSDP builds the name of its device from the number of the current GPU."""

    def __getattr__(self, name):
        return (lambda _: torch.device("cpu")) if name == "device" else getattr(torch, name)


class _Stream:
    """A stream, or an event. Work on a CPU is over when its call returns, so there is nothing to wait for."""

    def __init__(self, device=None):
        pass

    def wait(self, other=None):
        pass

    wait_stream = wait_event = synchronize = record = wait

    def record_event(self):
        return self

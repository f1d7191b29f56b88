"""Lets ColossalAI run on a CPU with gloo. Only devices are stood in for: its own code runs as it is.

The accelerator is `cpu:0` and the host is `cpu`. They are one memory, but Gemini tells them apart, so that its chunks
really go through its offloading code.
"""

import contextlib
import functools
import importlib
import types

import torch

ACCELERATOR = torch.device("cpu", 0)


def _nothing(*args, **kwargs):
    return None


def _stream(*args, **kwargs):
    """On a CPU all work is done by the time that a call returns, so there is nothing to wait for."""
    return types.SimpleNamespace(wait_stream=_nothing, synchronize=_nothing)


class _Claimed:
    """The accelerator, claiming the device type that Gemini's chunks insist on."""

    type = "cuda"

    def __eq__(self, other):
        return other is self or other == ACCELERATOR


def _claimed(value):
    return _Claimed() if isinstance(value, torch.device) and value == ACCELERATOR else value


def _claiming(method):
    @functools.wraps(method)
    def call(*args, **kwargs):
        return method(*map(_claimed, args), **kwargs)

    return call


class _Unpinned(types.ModuleType):
    """`torch`, for a module that allocates pinned memory, which takes a GPU driver."""

    def __getattr__(self, name):
        return getattr(torch, name)

    @staticmethod
    def empty(*size, **options):
        return torch.empty(*size, **{**options, "pin_memory": False})


@functools.cache
def install():
    """Call it before anything is boosted. Gemini also needs the kernel that `build_cpu_adam` compiles."""
    from colossalai import accelerator
    from colossalai.kernel.kernel_loader import CPUAdamLoader
    from colossalai.zero.gemini.chunk import Chunk, ChunkManager

    device = accelerator.CpuAccelerator()
    vars(device).update(
        _name="cuda",  # ZeRO refuses to start on anything else
        get_current_device=lambda: ACCELERATOR,
        device_count=lambda: 1,
        set_device=_nothing,
        synchronize=_nothing,
        Stream=_stream,
        current_stream=_stream,
        stream=contextlib.nullcontext,
        manual_seed=torch.manual_seed,
        get_rng_state=lambda device=None: torch.get_rng_state(),
        set_rng_state=lambda state, device=None: torch.set_rng_state(state),
        autocast=functools.partial(torch.autocast, "cpu", torch.float16),
    )
    accelerator.set_accelerator(device)

    # Where ColossalAI goes to CUDA or Ascend without asking its accelerator.
    torch.Tensor.cuda = lambda tensor, *args, **kwargs: tensor
    torch.Tensor.record_stream = torch.cuda.set_device = _nothing
    torch.distributed.is_hccl_available = lambda: False

    Chunk.shard_move, ChunkManager.move_chunk = _claiming(Chunk.shard_move), _claiming(ChunkManager.move_chunk)
    Chunk.shard_device = property(
        lambda chunk: _claimed(vars(chunk)["shard_device"]), lambda chunk, to: vars(chunk).update(shard_device=to)
    )
    importlib.import_module(Chunk.__module__).torch = _Unpinned("torch")
    CPUAdamLoader.load = lambda loader: importlib.import_module("cpu_adam_x86")

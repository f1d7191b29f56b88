"""FSDP1's offload pins host memory and waits for a stream. Without an accelerator there is neither."""

import torch


def allow_offload():
    """Call it on a rank, not in the test's own process: it changes torch for good."""
    torch.Tensor.pin_memory = lambda tensor, *args, **kwargs: tensor
    torch.cpu.Stream.synchronize = lambda stream: None

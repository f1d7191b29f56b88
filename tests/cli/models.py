"""Factories for --model."""

import signal
import threading

import torch
import torch.distributed as dist
from torch import nn

from gradtap.sample.model import Model, make_batch


def regression():
    """Float inputs, dropout, batch norm, a layer that is never used, and a loss outside the model."""

    class Net(nn.Module):
        def __init__(self):
            super().__init__()
            self.body = nn.Sequential(nn.Linear(5, 9), nn.Dropout(0.5), nn.BatchNorm1d(9), nn.Tanh(), nn.Linear(9, 1))
            self.unused = nn.Linear(3, 3)

        def forward(self, x):
            return self.body(x)

    def loss(model, batch):
        return (model(batch[0]).float() - batch[1]).square().mean()

    return Net(), lambda size: (torch.randn(4 * size, 5), torch.randn(4 * size, 1)), loss


def wide():
    """Many equal layers, so that any one of them is a small part of the whole."""
    model = nn.Sequential(*(nn.Linear(96, 96, bias=False) for _ in range(48)))
    for layer in model:
        nn.init.orthogonal_(layer.weight)
    return model, lambda size: torch.randn(size, 96), lambda model, batch: model(batch).float().square().mean()


def mt5():
    from transformers import MT5Config, MT5ForConditionalGeneration

    return MT5ForConditionalGeneration(MT5Config(vocab_size=50, d_model=16, d_kv=4, d_ff=24, num_layers=1, num_heads=2))


def llama():
    from transformers import LlamaConfig, LlamaForCausalLM

    sizes = {"hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 1, "num_attention_heads": 2}
    return LlamaForCausalLM(LlamaConfig(vocab_size=50, **sizes))


def without_data():
    return nn.Linear(2, 2)


def without_loss():
    return nn.Linear(2, 2), lambda size: torch.randn(size, 2)


def random_inside():
    return nn.Linear(2, 2), lambda size: torch.randn(size, 2), lambda model, x: (model(x) * torch.rand(2)).sum()


def wrong_batch():
    return Model(), lambda size: {"tokens": torch.zeros(size)}


def _upon_forward(action):
    """The reference runs on the first rank alone, so on the second this happens inside the engine."""
    model = Model()
    model.register_forward_pre_hook(lambda module, _: action(module) if dist.get_rank() == 1 else None)
    return model, make_batch


def raising():
    def fail(_):
        raise RuntimeError("the kernel is missing\nand here is much more about it")

    return _upon_forward(fail)


def segfaulting():
    return _upon_forward(lambda _: signal.raise_signal(signal.SIGSEGV))


def hanging():
    return _upon_forward(lambda _: threading.Event().wait())


def telling_timeouts():
    """Fails with the time limits, in days, of the world and of a group that is made as an engine would make it."""

    def tell(_):
        groups = dist.group.WORLD, dist.new_group([1], use_local_synchronization=True)
        raise RuntimeError([group._get_backend(torch.device("cpu")).options._timeout.days for group in groups])

    return _upon_forward(tell)


def too_large_for_fsdp2():
    return _upon_forward(lambda module: torch.empty(1 << 60, dtype=torch.uint8) if hasattr(module, "unshard") else None)

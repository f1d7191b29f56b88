"""Another package adds an adapter by an entry point. This one is the example in docs/adding-an-engine.md."""

import sys

import pytest
import torch
import torch.distributed as dist

import gradtap
from gradtap.engines import detect
from tests.harness.ranks import on_ranks
from tests.monitor.common import read_log, tiny_model

ENGINE = """
import torch.distributed as dist

class Trainer:
    '''It keeps the averaged gradients in buffers of its own.'''

    def __init__(self, model):
        self.model, self.buffers = model, {}

    def backward(self, loss):
        loss.backward()
        for name, parameter in self.model.named_parameters():
            self.buffers[name], parameter.grad = parameter.grad / dist.get_world_size(), None
            dist.all_reduce(self.buffers[name])

    def step(self):
        for name, parameter in self.model.named_parameters():
            parameter.data -= self.buffers.pop(name)
"""

ADAPTER = """
import torch.distributed as dist
import tiny_engine
from gradtap.engines.base import Engine
from gradtap.layout.axes import Axis
from gradtap.layout.catalog import Slot
from gradtap.layout.names import find_parameters
from gradtap.layout.pieces import Piece
from gradtap.layout.placement import Placement

def adapt(model, optimizer):
    return Tiny(model) if isinstance(model, tiny_engine.Trainer) else None

class Tiny(Engine):
    name, version = "Tiny", "1.0"

    def __init__(self, trainer):
        super().__init__()
        self.trainer, self.model, self.optimizers = trainer, trainer.model, (trainer,)
        self.device, data = next(self.model.parameters()).device, Axis.of("data", dist.group.WORLD)
        self.slots = [
            Slot(tuple(one.names), one.parameter, tuple(one.sites), Placement(one.parameter.shape).replicated(data))
            for one in find_parameters(self.model)
        ]

    def gradients(self, slots):
        return [[Piece(self.trainer.buffers[slot.names[0]], slot.placement)] for slot in slots]

    def weights(self, slots):
        return [Piece(slot.parameter.detach(), slot.placement) for slot in slots]

    def drop_gradients(self):
        self.trainer.buffers.clear()

    def install(self, listener):
        super().install(listener)
        self.hooks.wrap(self.trainer, "backward", self.backward.run)
        self.hooks.wrap(self.trainer, "step", listener.run_step)
"""


@on_ranks(2)
def test_four_methods_give_reads_edits_skips_and_a_watch(tmp_path):
    (site := tmp_path / str(dist.get_rank()) / "tiny-1.0.dist-info").mkdir(parents=True)
    (site / "METADATA").write_text("Name: tiny\nVersion: 1.0\n")
    (site / "entry_points.txt").write_text("[gradtap.adapters]\ntiny_engine = tiny_adapter\nunused = missing\n")
    (site.parent / "tiny_engine.py").write_text(ENGINE)
    (site.parent / "tiny_adapter.py").write_text(ADAPTER)
    sys.path.append(str(site.parent))
    detect.adapters.cache_clear()
    trainer, reference, batch = __import__("tiny_engine").Trainer(tiny_model()), tiny_model(), torch.randn(8, 4)
    grads = gradtap.attach(trainer)
    gradtap.watch(grads, tmp_path / "log")
    audit = gradtap.audit(grads)
    reference(batch).square().mean().backward()
    for skips in True, False:
        trainer.backward(trainer.model(batch.chunk(2)[dist.get_rank()]).square().mean())
        torch.testing.assert_close(grads.gather(), {name: p.grad for name, p in reference.named_parameters()})
        with pytest.raises(gradtap.UnsupportedError, match=r"Tiny.*late gradient"):
            grads.deliver({"0.bias": torch.ones(8)})
        grads.skip_step() if skips else grads.scale_(0.5)
        trainer.step()
    torch.testing.assert_close(grads.weights.gather(), {n: p - p.grad / 2 for n, p in reference.named_parameters()})
    assert "the sum of the contributions" in " ".join(audit.unchecked) and "Error" not in str(audit.unchecked)
    dist.barrier()
    assert [record.skipped for record in read_log(tmp_path / "log").records] == ["skip_step", ""]

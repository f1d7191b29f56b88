"""TorchScript, which the newest torch no longer offers, under `check` and beside a watch."""

import sys

import torch

import gradtap
from gradtap import cli
from tests.harness.ranks import on_ranks
from tests.monitor.common import Loop, read_log

SCRIPT = """
import torch

torch.jit.save(torch.jit.trace(torch.nn.ReLU(), torch.ones(1)), "traced.pt")
assert torch.jit.load("traced.pt")(-torch.ones(1)) == 0
torch.jit.trace(torch.nn.ReLU(), torch.ones(1))._save_for_lite_interpreter("traced.pt")
torch.jit.script(torch.nn.ReLU())._save_for_lite_interpreter("traced.pt")
model = torch.nn.Linear(4, 4)
optimizer = torch.optim.SGD(model.parameters(), 0.1)
for _ in range(10):
    model(torch.randn(3, 4)).square().mean().backward()
    optimizer.step()
    optimizer.zero_grad()
"""


def test_the_script_loads_what_it_saved_and_the_old_file_stays(tmp_path, monkeypatch):
    (tmp_path / "traced.pt").write_text("precious")
    monkeypatch.chdir(tmp_path)
    assert cli.main(["check", "--", sys.executable, "-c", SCRIPT]) == 0
    assert {path.name: path.read_text() for path in tmp_path.iterdir()} == {"traced.pt": "precious"}


@on_ranks(0)
def test_a_watched_model_can_be_scripted_and_the_watch_goes_on(tmp_path):
    loop, x = Loop(), torch.ones(4)
    watch = gradtap.watch(loop.grads, tmp_path, activations=True)
    loop.train()
    assert torch.equal(torch.jit.script(loop.model)(x), loop.model(x))
    loop.train(2)
    watch.remove()
    assert [len(one.activations) for one in read_log(tmp_path).records] == [2, 0, 2]
    assert not any(one._forward_hooks or hasattr(one, "__prepare_scriptable__") for one in loop.model.modules())


@on_ranks(0)
def test_a_scripted_layer_alone_is_left_out_and_a_trace_has_nothing_of_the_watch(tmp_path):
    loop = Loop(torch.nn.Sequential(torch.jit.script(torch.nn.Linear(4, 8)), torch.nn.Linear(8, 2)))
    watch = gradtap.watch(loop.grads, tmp_path, activations=True)
    loop.train()
    assert "norm" not in str(torch.jit.trace(loop.model, torch.ones(3, 4)).inlined_graph)
    watch.remove()
    (record,) = read_log(tmp_path).records
    assert list(record.activations) == ["1"] and record.loss > 0

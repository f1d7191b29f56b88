"""`gradtap check --` beside a saved TorchScript module. The newest torch no longer writes those."""

import sys

from gradtap import cli

SCRIPT = """
import torch

torch.jit.save(torch.jit.trace(torch.nn.ReLU(), torch.ones(1)), "traced.pt")
assert torch.jit.load("traced.pt")(-torch.ones(1)) == 0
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

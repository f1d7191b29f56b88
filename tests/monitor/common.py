"""A tiny training loop, and logs made to order."""

import contextlib
import json
import math
import warnings

import torch
import torch._dynamo  # optimizers import it on first use, which would cost every forked rank a second
from torch import nn

import gradtap
from gradtap.logs.format import format_step
from gradtap.logs.reader import read_runs
from gradtap.logs.record import Record
from gradtap.logs.writer import LogWriter
from gradtap.ops.statistics import Stat


def tiny_model():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 2))


class Loop:
    def __init__(self, model=None, scaler=None):
        torch.manual_seed(0)
        self.model = model or tiny_model()
        self.optimizer, self.scaler = torch.optim.SGD(self.model.parameters(), lr=1e-3), scaler
        self.grads = gradtap.attach(self.model, self.optimizer, scaler=scaler)
        self.norms = []
        """Of `p.grad`, by name, for each step."""

    def train(self, steps=1, factor=1.0):
        for _ in range(steps):
            with torch.autocast("cpu", torch.float16, enabled=self.scaler is not None):
                loss = (self.model(torch.randn(32, 4)).float() - 1).square().mean() * factor
            (self.scaler.scale(loss) if self.scaler else loss).backward()
            self.norms.append({n: float(p.grad.norm()) for n, p in self.model.named_parameters() if p.grad is not None})
            if self.scaler:
                self.scaler.step(self.optimizer)
                self.scaler.update()
            else:
                self.optimizer.step()
            self.optimizer.zero_grad()


def strict_lines(directory):
    def refuse(constant):
        raise AssertionError(f"{constant} is not JSON")

    text = (directory / "gradients.jsonl").read_text()
    assert text.endswith("\n")
    return [json.loads(line, parse_constant=refuse) for line in text.splitlines()]


def read_log(path):
    (log,) = read_runs(path)
    return log


def logged_steps(directory):
    return [line["step"] for line in strict_lines(directory)[1:]]


@contextlib.contextmanager
def told():
    """The texts of gradtap's warnings, once the block has ended."""
    texts = []
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        yield texts
    texts += [str(warning.message) for warning in caught if warning.category is gradtap.GradtapWarning]


def record(step, norms, **more):
    bad = tuple(name for name in reversed(norms) if not math.isfinite(norms[name]))
    total = math.sqrt(sum(norm * norm for norm in norms.values()))
    return Record(step, total, tuple(norms), list(norms.values()), nonfinite=bad, **more)


def write_log(directory, records):
    writer = LogWriter(directory)
    for one in records:
        stats = {name: Stat(1, x, x, 0, x, x, int(x == 0), 0, 0) for name, x in zip(one.names, one.norms, strict=True)}
        writer.append(format_step(one, stats, {}, {}), {"engine": "PyTorch", "world_size": 1})
    return directory

"""How many planted bad batches the report finds in real training runs, and how many false alarms it raises.

    python -m benchmarks.spikes [--seed N] [--logs DIRECTORY]

Small GPTs learn the text of Python's own documentation, byte by byte. A run that is in `--logs` is not trained again.
"""

import argparse
import json
import math
import random
import tempfile
import warnings
from pathlib import Path
from pydoc_data.topics import topics
from typing import NamedTuple

import torch
from torch import nn
from torch.nn import functional

import gradtap
from gradtap.logs.judge import findings_of
from gradtap.logs.reader import read_runs
from gradtap.text import table

LENGTH, WIDTH, BYTES = 32, 64, 128
FAULTS = ("random bytes", "half the samples random", "shuffled labels", "one byte repeated", "reversed text")


class Run(NamedTuple):
    name: str
    batch_size: int = 16
    rate: float = 3e-3
    warm_up: int = 100
    clip: float = 1.0
    steps: int = 700
    planted: int = 18


RUNS = (
    Run("warm-up and cosine"),
    Run("batch 4", batch_size=4, rate=2e-3),
    Run("high rate, no clipping", rate=1e-2, warm_up=20, clip=math.inf),
    Run("no warm-up", rate=1e-3, warm_up=1),
    Run("clean", steps=1500, planted=0),
    Run("clean, batch 4", batch_size=4, steps=1500, planted=0),
)


class Gpt(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.positions = nn.Embedding(BYTES, WIDTH), nn.Embedding(LENGTH, WIDTH)
        options = {"dropout": 0.0, "activation": "gelu", "batch_first": True, "norm_first": True}
        self.blocks = nn.ModuleList(nn.TransformerEncoderLayer(WIDTH, 4, 4 * WIDTH, **options) for _ in range(2))
        self.norm, self.head = nn.LayerNorm(WIDTH), nn.Linear(WIDTH, BYTES, bias=False)
        for parameter in self.parameters():
            if parameter.dim() > 1:
                nn.init.normal_(parameter, std=0.02)

    def forward(self, tokens):
        hidden, mask = (
            self.embed(tokens) + self.positions.weight,
            nn.Transformer.generate_square_subsequent_mask(LENGTH),
        )
        for block in self.blocks:
            hidden = block(hidden, mask, is_causal=True)
        return self.head(self.norm(hidden))


def batch(text, size, fault):
    rows = text[torch.randint(len(text) - LENGTH - 1, (size, 1)) + torch.arange(LENGTH + 1)]
    if fault in FAULTS[:2]:
        spoilt = rows[: size // (1 + (fault == FAULTS[1]))]
        spoilt.copy_(torch.randint_like(spoilt, 32, 127))
    elif fault == "one byte repeated":
        rows.fill_(ord("q"))
    elif fault == "reversed text":
        rows = rows.flip(1)
    labels = rows[:, 1:].flatten()
    return rows[:, :-1], labels[torch.randperm(len(labels))] if fault == "shuffled labels" else labels


def train(run, seed, folder):
    """The bad batches are at least 5 steps apart, and none is among the first 20."""
    torch.manual_seed(seed)
    chosen = random.Random(seed).sample(range(20, run.steps, 5), run.planted)
    planted = {step: FAULTS[at % len(FAULTS)] for at, step in enumerate(chosen)}
    text = torch.tensor(list(" ".join(" ".join(topics.values()).split()).encode("ascii", "ignore")))
    optimizer = torch.optim.AdamW((model := Gpt()).parameters(), run.rate, betas=(0.9, 0.95))
    watch = gradtap.watch(gradtap.attach(model, optimizer), folder)
    for step in range(run.steps):
        decay = 0.55 + 0.45 * math.cos(math.pi * step / run.steps)
        optimizer.param_groups[0]["lr"] = run.rate * min((step + 1) / run.warm_up, decay)
        tokens, labels = batch(text, run.batch_size, planted.get(step))
        functional.cross_entropy(model(tokens).flatten(0, 1), labels).backward()
        nn.utils.clip_grad_norm_(model.parameters(), run.clip)
        optimizer.step()
        optimizer.zero_grad()
    watch.remove()
    (folder / "planted.json").write_text(json.dumps(planted))


def score(folder):
    """A spike that begins within 4 steps of a bad batch may be its effect, and counts neither way."""
    planted = {int(step): fault for step, fault in json.loads((folder / "planted.json").read_text()).items()}
    spikes = [one for one in findings_of(read_runs(folder)[0].records) if one.kind == "spike"]
    missed = [step for step in planted if not any(one.first <= step <= one.last for one in spikes)]
    false = [one.first for one in spikes if not any(one.first - 4 <= step <= one.last for step in planted)]
    return len(planted), {step: planted[step] for step in sorted(missed)}, false


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--logs", type=Path)
    arguments, rows = parser.parse_args(), []
    warnings.simplefilter("ignore", gradtap.GradtapWarning)
    with tempfile.TemporaryDirectory() as temporary:
        for number, run in enumerate(RUNS):
            seed = 100 * arguments.seed + number
            if not (folder := Path(arguments.logs or temporary, str(seed))).exists():
                train(run, seed, folder)
            planted, missed, false = score(folder)
            rows.append([run.name, run.steps, planted, planted - len(missed), len(false)])
            print(f"{run.name}: missed {missed}, false alarms at {false}")
    rows.append(["all", *map(sum, list(zip(*rows, strict=True))[1:])])
    print(table([["run", "steps", "planted", "found", "false alarms"], *([*map(str, row)] for row in rows)]))


if __name__ == "__main__":
    main()

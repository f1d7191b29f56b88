"""The built-in model: tiny, with tied, frozen and odd-sized weights, which is what sharding gets wrong."""

from __future__ import annotations

import torch
from torch import nn

VOCABULARY, WIDTH, HIDDEN, LENGTH = 37, 19, 29, 11


class Block(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.norm = nn.LayerNorm(WIDTH)
        self.up = nn.Linear(WIDTH, HIDDEN)
        self.down = nn.Linear(HIDDEN, WIDTH)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return x + torch.as_tensor(self.down(torch.tanh(self.up(self.norm(x)))))


class Model(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.embed = nn.Embedding(VOCABULARY, WIDTH)
        self.blocks = nn.ModuleList(Block() for _ in range(3))
        self.head = nn.Linear(WIDTH, VOCABULARY, bias=False)
        self.head.weight = self.embed.weight
        nn.init.normal_(self.embed.weight, std=0.3)
        self.get_parameter("blocks.1.up.weight").requires_grad_(False)

    def forward(self, input_ids: torch.Tensor, labels: torch.Tensor) -> dict[str, torch.Tensor]:
        x = self.embed(input_ids)
        for block in self.blocks:
            x = block(x)
        return {"loss": nn.functional.cross_entropy(self.head(x).float().flatten(0, 1), labels.flatten())}


def make_batch(size: int) -> dict[str, torch.Tensor]:
    return {name: torch.randint(VOCABULARY, (size, LENGTH)) for name in ("input_ids", "labels")}


def build() -> object:
    return Model(), make_batch

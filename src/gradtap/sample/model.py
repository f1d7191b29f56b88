"""The built-in model: tiny, with tied, frozen and odd-sized weights, which is what sharding gets wrong."""

from __future__ import annotations

from typing import Any

import torch
from torch import nn

VOCABULARY, WIDTH, HIDDEN, LENGTH = 37, 19, 29, 11

IGNORED = -100
"""The label of a position that the loss leaves out."""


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

    def forward(self, input_ids: torch.Tensor, labels: torch.Tensor, **kwargs: Any) -> dict[str, torch.Tensor]:
        """As Transformers' models do, it divides by `num_items_in_batch` if a trainer passes that."""
        x = self.embed(input_ids)
        for block in self.blocks:
            x = block(x)
        total = nn.functional.cross_entropy(self.head(x).float().flatten(0, 1), labels.flatten(), reduction="sum")
        return {"loss": total / kwargs.get("num_items_in_batch", labels.ne(IGNORED).sum())}


def make_batch(size: int) -> dict[str, torch.Tensor]:
    return random_tokens(VOCABULARY, LENGTH, size)


def random_tokens(vocabulary: int, length: int, size: int) -> dict[str, torch.Tensor]:
    """The labels have unequal lengths, so that a mean of the micro-batches' means is not the mean over the tokens."""
    tokens, labels = torch.randint(vocabulary, (2, size, length))
    is_padding = torch.arange(length) >= torch.randint(3, length + 1, (size, 1))
    is_padding[:, 0] = True  # A causal model shifts the labels, and now counts as many as any other.
    return {"input_ids": tokens, "labels": labels.masked_fill(is_padding, IGNORED)}


def build() -> object:
    return Model(), make_batch

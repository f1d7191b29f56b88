"""What is noted down of a step, in files that only the same check reads."""

from __future__ import annotations

import itertools
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from gradtap.sources.base import Origin
from gradtap.verify.files import step_path

SKETCH_ABOVE = 50e6
"""The number of trainable values above which a gradient is kept as sketches."""
SKETCH_SIZE = 2048
"""Counters for each parameter. They give a distance to within 5%."""


@dataclass
class Stepped:
    """What the optimizer did. Its tables have some elements of each parameter."""

    names: list[str]
    gradient: torch.Tensor
    weights: torch.Tensor
    update: torch.Tensor
    weight_sketches: torch.Tensor
    update_sketches: torch.Tensor
    precisions: list[float]
    """Of the master weights, which an update is the difference of."""
    settings: list[dict[str, Any]]
    optimizer: str
    loss_scales: list[float]
    """Before the step and after it."""
    is_sharded: bool
    has_scheduler: bool

    def write(self, directory: Path, number: int) -> None:
        torch.save(vars(self), directory / f"update-{number}.pt")


@dataclass
class Recorded:
    """One step of one run."""

    origin: Origin
    data_size: int
    precision: str
    shapes: dict[str, tuple[int, ...]]
    weights: torch.Tensor
    """A sketch of each parameter."""
    checksum: torch.Tensor
    """One sketch of the whole gradient, of the kind that `terms` are."""
    sketches: torch.Tensor | None
    """A sketch of each gradient, in place of a file with its values."""
    terms: torch.Tensor | None
    samples: torch.Tensor | None
    draws: torch.Tensor
    """The digests of the inputs, and of the random numbers that forward has drawn."""
    draws_at: str
    generators: dict[str, str]
    """The digests of the first rank's."""
    is_scaled: bool
    mixes_samples: bool
    """Whether the model normalises over the batch."""
    probe: int
    """From 1 to 3 for the steps that measure the rounding, and else 0."""
    has_counts: bool
    misses_labels: bool
    weights_at: str
    """See `Feeder` for these three."""
    values: Path | None = None
    stepped: Stepped | None = None
    """These two are in files of their own, and come with reading."""

    @property
    def is_finite(self) -> bool:
        return bool(self.checksum.isfinite().all())

    def write(self, directory: Path, number: int) -> None:
        torch.save({**vars(self), "origin": vars(self.origin)}, directory / f"{number}.pt")

    @classmethod
    def read(cls, directory: Path, number: int) -> Recorded:
        fields = torch.load(directory / f"{number}.pt", weights_only=True)
        recorded = cls(**fields | {"origin": Origin(**fields["origin"]), "values": step_path(directory, number)})
        if (path := directory / f"update-{number}.pt").exists():
            recorded.stepped = Stepped(**torch.load(path, weights_only=True))
        return recorded


def read_steps(directory: Path) -> list[Recorded]:
    numbers = itertools.takewhile(lambda number: (directory / f"{number}.pt").exists(), itertools.count())
    return [Recorded.read(directory, number) for number in numbers]

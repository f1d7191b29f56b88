"""What `check --resumed` notes down of a run, as each step begins."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypedDict

import torch

WEIGHTS = "weights"
FORECAST_STEPS = 10_000

SAME = 1e-6
"""Other ranks add a sketch up in another order."""
UNRELATED = 0.2


class Schedule(TypedDict):
    kind: str
    count: int
    rates: list[float]
    """The sum of the groups' rates at each of the scheduler's steps to come."""
    plateau: list[float]
    """Of one that goes by a metric: the best so far, and the steps since."""
    counters: list[tuple[str, int]]
    """Of one with a `step` of the script's own: its whole numbers."""


@dataclass
class State:
    """As one step of one command begins."""

    step: int
    names: list[str]
    groups: list[str]
    sketches: dict[str, torch.Tensor]
    """Of the master weights, and of each key of the optimizer's state. Each has a row for each parameter."""
    gradient: torch.Tensor
    samples: torch.Tensor | None
    by_rank: list[dict[str, Any]]
    schedules: list[Schedule]

    def write(self, directory: Path, number: int) -> Path:
        torch.save(vars(self), path := directory / f"state-{number}.pt")
        return path

    @property
    def ranks(self) -> int:
        return len(self.by_rank)

    def highest(self, key: str) -> Any:
        return max((facts[key] or 0 for facts in self.by_rank), default=0)


def read_states(directory: Path) -> list[State]:
    states: list[State] = []
    while (path := directory / f"state-{len(states)}.pt").exists():
        states.append(State(**torch.load(path, weights_only=True)))
    return states


def distances(old: torch.Tensor, new: torch.Tensor) -> torch.Tensor:
    """Between two sketches of each parameter, relative to the larger."""
    sizes = torch.maximum(old.norm(dim=1), new.norm(dim=1))
    return torch.nan_to_num((old - new).norm(dim=1) / sizes, 0)

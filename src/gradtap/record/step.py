"""What monitors ask for, and what they get."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from gradtap.layout.catalog import Entry, Slot
from gradtap.ops.histograms import Histogram
from gradtap.ops.statistics import Stats


class Needs(NamedTuple):
    """What a monitor wants measured of the coming step."""

    statistics: bool = True
    histograms: bool = False
    experts: bool = False
    weight_norms: bool = False


class Gradient(NamedTuple):
    """The figures of the gradient that the script's clipping got, or else of the one that the optimizer gets."""

    entries: Sequence[Entry]
    table: Callable[[Sequence[str]], Stats]
    """Makes the statistics, with entry `i` counted in the row `names[i]`."""
    histograms: Sequence[Histogram]
    experts: Mapping[str, Sequence[float]]
    """For each tensor that holds several experts, the norm of each."""
    clip: float = 1.0
    """The factor by which the script's clipping then scaled it. NaN if the figures may include the clipping."""
    is_clipped_by_hand: bool = False
    is_rescaled: bool = False
    """Whether the script has shrunk it since backward in a way that is not taken for clipping."""
    rescaled: float = 1.0
    """On this rank, the factor from backward to the clipping or the step, if the script has had one at every step."""

    @property
    def norm(self) -> float:
        return self.table([""] * len(self.entries))[""].norm if self.entries else 0.0


@dataclass
class StepRecord:
    """In the background it is filled in by another thread. See `Recorder.later`."""

    step: int
    """As the first rank numbers it, once the ranks have agreed."""
    count: int
    """The steps since attaching. Unlike `step`, loading a checkpoint does not change it."""
    missed: int = 0
    """The steps that other ranks have taken without this one, if `count` does not have them yet."""
    is_agreed: bool = False
    gradient: Gradient | None = None
    """None if it was not asked for, or could not be measured."""
    weight_norms: Sequence[float] = ()
    loss_scale: float = 1.0
    arrivals: Sequence[Slot] = ()
    """In the order of this rank's backward."""
    skipped: str = ""
    """Once the optimizer begins: why the step is skipped, if it is."""
    later_clip: Callable[[], float] = lambda: 1.0
    """From then on, on the first rank: gives the factor of a clipping after the hooks, such as a trainer's."""

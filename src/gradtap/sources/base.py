"""What every source of values provides. The operations work on any of them alike."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass

from gradtap.comm.call import Call
from gradtap.layout.catalog import Catalog, Entry
from gradtap.layout.pieces import Pieces
from gradtap.layout.placement import Placement


@dataclass(frozen=True)
class Origin:
    """Where and when some values were computed. Saved files record it under these names."""

    engine: str
    engine_version: str
    step: int
    world_size: int
    accumulation: int
    loss_scale: float
    precision: str
    """Of the arithmetic that computed the gradient. See `Arithmetic`."""


class Source(ABC):
    """Gradients, weights, optimizer state, updates or a snapshot: a value for each parameter, in pieces."""

    kind: str
    """What the values are, for messages and files: "gradients", "weights", "updates" or "state exp_avg"."""
    noun: str
    """What messages call the source itself: "snapshot", for one of any kind."""
    serial = ""
    """Tells one snapshot from another, alike on all ranks."""

    @abstractmethod
    def origin(self) -> Origin:
        """Where the values that can be read now come from."""

    @abstractmethod
    def model(self) -> object:
        """The model that the values belong to, or None if it is gone. Only sources of one model can be combined."""

    def entries(self, catalog: Catalog) -> list[Entry]:
        """The entries that it has values for, in the catalog's order."""
        return catalog.trainable

    def for_reading(self) -> Source:
        """The source that serves reads at this moment."""
        return self

    @property
    def opens_reduced(self) -> bool:
        """Whether a piece that `open` makes now would be a reduced one, at the entry's home."""
        return True

    def require_readable(self, entries: Sequence[Entry]) -> None:
        """Raise if the entries cannot be read now."""

    def require_writable(self, entries: Sequence[Entry]) -> None:
        """Raise if the entries cannot be written now."""

    def require_creatable(self, entries: Sequence[Entry]) -> None:
        """Raise if entries that have no value on any rank cannot be given one."""

    def require_known_here(self) -> None:
        """For a read without a call: raise what `compare` would, as far as this rank can tell."""

    def compare(self, call: Call, entries: Sequence[Entry], pieces: Sequence[Pieces], is_read: bool) -> None:
        """Add to a call what else the ranks must agree on before these pieces can be trusted.

        Unless it `is_read`, each rank's values go into nothing but its own.
        """

    @abstractmethod
    def pieces(self, entries: Sequence[Entry]) -> list[Pieces]:
        """This rank's pieces of each entry. They are valid for one call, since engines reallocate their buffers."""

    @abstractmethod
    def home(self, entry: Entry) -> Placement:
        """The placement of an entry that has a slot on this rank, once it is reduced."""

    def open(self, entries: Sequence[Entry]) -> None:
        """Before a write: see to it that each entry has a writable piece. All of them have a slot on this rank."""

    def copies(self, entries: Sequence[Entry]) -> list[Pieces]:
        """Further pieces that must equal the value after a write, such as the working copy of a master weight."""
        return [()] * len(entries)

    def written(self, entries: Sequence[Entry]) -> None:
        """After a write: refresh whatever was derived from the old values."""

"""What a `Gradients` object stands for: some parameters of one source."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from gradtap.comm.call import Call
from gradtap.errors import BadValueError, UnknownNameError
from gradtap.layout.catalog import Catalog, Entry, Pattern
from gradtap.ops.edit import Edit
from gradtap.ops.gather import Gather
from gradtap.sources.access import Access
from gradtap.sources.base import Source
from gradtap.step.tap import Tap


class Selection(NamedTuple):
    """Names, which stay valid when the catalog is made anew."""

    names: frozenset[str]
    frozen: frozenset[str] = frozenset()
    """What the patterns have matched besides. Those count while they are trainable."""

    def covers(self, entry: Entry) -> bool:
        return entry.name in self.names or entry.name in self.frozen


@dataclass(frozen=True)
class View:
    tap: Tap
    source: Source
    chosen: Selection | Callable[[], Selection] | None = None
    """The selection, or what works it out once a trainer has been given its model."""
    is_unstepped: Callable[[str], bool] | None = None
    """Tells by name what is left out, for as long as no attached optimizer holds it."""

    @property
    def selection(self) -> frozenset[str] | None:
        """The names as they were when it was made. None follows whatever the source has."""
        return self._chosen.names if self._chosen else None

    @property
    def _chosen(self) -> Selection | None:
        return self.chosen() if callable(self.chosen) else self.chosen

    def covers(self, entry: Entry) -> bool:
        return self._chosen is None or self._chosen.covers(entry)

    @property
    def entries(self) -> list[Entry]:
        return self.entries_in(self.tap.catalog)

    def entries_in(self, catalog: Catalog) -> list[Entry]:
        entries, chosen = self.source.entries(catalog), self._chosen
        if self.is_unstepped:
            entries = [entry for entry in entries if not self.is_unstepped(entry.name) or entry.held.group]
        return entries if chosen is None else list(filter(chosen.covers, entries))

    def has(self, key: object) -> bool:
        catalog = self.tap.catalog
        return catalog.get(key) in self.entries_in(catalog)

    def select(self, patterns: Sequence[Pattern]) -> View:
        def match() -> Selection:
            catalog = self.tap.catalog
            names = frozenset(entry.name for entry in catalog.select(patterns, self.entries_in(catalog)))
            frozen = (entry for pattern in patterns for entry in catalog.match(pattern) if not entry.trainable)
            return Selection(names, frozenset(entry.name for entry in frozen if self.covers(entry)) - names)

        self.tap.require_attached()
        return dataclasses.replace(self, chosen=match() if self.tap.knows_model else functools.cache(match))

    def of(self, source: Source) -> View:
        """The same selection in another source."""
        return dataclasses.replace(self, source=source)

    def narrowed(self, entries: Sequence[Entry]) -> View:
        return dataclasses.replace(self, chosen=Selection(frozenset(entry.name for entry in entries)))

    def find(self, key: object) -> Entry:
        """An entry to read. One that the source leaves out for being frozen can still be asked for by name."""
        entry = (catalog := self.tap.binding.catalog).find(key)
        if not self.covers(entry) and (entry.trainable or entry in self.source.entries(catalog)):
            raise UnknownNameError(f"{entry.name!r} is not in this selection or snapshot. See its .names.")
        return entry

    def find_editable(self, key: object) -> Entry:
        entry = self.find(key)
        if not entry.trainable and entry not in self.source.entries(self.tap.binding.catalog):
            raise BadValueError(
                f"{entry.name!r} is frozen (requires_grad=False), so it cannot be edited. Leave it out."
            )
        return entry

    def call(self, request: str) -> Call:
        self.tap.catalog  # noqa: B018 - notices parameters that were frozen or unfrozen, before any is looked up
        request = request if self.source is self.tap.gradients else f"{self.source.noun}.{request}"
        return self.tap.call(request)

    def read(self, call: Call, entries: Sequence[Entry] | None = None) -> Access:
        entries = self.entries_in(self.tap.binding.catalog) if entries is None else entries
        return Access(call, self.source.for_reading(), entries)

    def read_for(self, other: View, call: Call, entries: Sequence[Entry]) -> Access:
        """Read the entries of another view, as the second operand of a call on it."""
        if self.source.model() is not other.source.model():
            raise BadValueError(f"this {self.source.noun} is of another model. Both sides must come from the same one.")
        for entry in entries:
            if not self.covers(entry):
                raise BadValueError(
                    f"the other side does not have {entry.name!r}. Narrow this side with select(*other.names)."
                )
        return self.read(call, entries if self.tap is other.tap else self._counterparts(entries))

    def write(self, call: Call, entries: Sequence[Entry] | None = None, *, is_read: bool = False) -> Access:
        """`is_read` is for a write that goes by other ranks' values, or returns a figure of them."""
        entries = self.entries_in(self.tap.binding.catalog) if entries is None else entries
        self.source.require_writable(entries)
        return Access(call, self.source, entries, is_read=is_read)

    def gather(self, call: Call, entries: Sequence[Entry] | None = None) -> Gather:
        return Gather(call, self.read(call, entries))

    def edit(self, call: Call, entries: Sequence[Entry] | None = None) -> Edit:
        return Edit(call, self.write(call, entries))

    def _counterparts(self, entries: Sequence[Entry]) -> Sequence[Entry]:
        """Another attachment to the model has slots of its own. A snapshot that has outlived its own needs none."""
        return [self.tap.catalog.find(entry.name) for entry in entries] if self.tap.is_bound else entries

"""What a `Gradients` object stands for: some parameters of one source."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Literal

from gradtap.comm.call import Access, Call
from gradtap.errors import BadValueError, UnknownNameError
from gradtap.layout.catalog import Entry, Pattern
from gradtap.layout.pieces import Source
from gradtap.ops.edit import Edit
from gradtap.ops.gather import Gather
from gradtap.ops.snapshot import Stored
from gradtap.step.tap import Tap


@dataclass(frozen=True)
class View:
    tap: Tap
    of: Literal["gradients", "weights"] | Stored = "gradients"
    chosen: frozenset[str] | Callable[[], frozenset[str]] | None = None
    """The selection, or what works it out once a trainer has been given its model."""

    @property
    def selection(self) -> frozenset[str] | None:
        """Names, which stay valid when the catalog is made anew. None follows whatever is trainable."""
        return self.chosen() if callable(self.chosen) else self.chosen

    @property
    def entries(self) -> list[Entry]:
        return self._among(self.tap.catalog.trainable)

    def _among(self, entries: list[Entry]) -> list[Entry]:
        selection = self.selection
        return entries if selection is None else [entry for entry in entries if entry.name in selection]

    def has(self, key: object) -> bool:
        catalog = self.tap.catalog
        return catalog.get(key) in self._among(catalog.trainable)

    def select(self, patterns: Sequence[Pattern]) -> View:
        def match() -> frozenset[str]:
            catalog = self.tap.catalog
            return frozenset(entry.name for entry in catalog.select(patterns, self._among(catalog.trainable)))

        self.tap.require_attached()
        return dataclasses.replace(self, chosen=match() if self.tap.knows_model else functools.cache(match))

    def narrowed(self, entries: Sequence[Entry]) -> View:
        return dataclasses.replace(self, chosen=frozenset(entry.name for entry in entries))

    def source(self, entries: Sequence[Entry]) -> Source:
        if isinstance(self.of, Stored):
            return self.of
        return self.tap.binding.weights if self.of == "weights" else self.tap.gradients(entries)

    def find(self, key: object) -> Entry:
        entry = self.tap.binding.catalog.find(key)
        if self.selection is not None and entry.trainable and entry.name not in self.selection:
            raise UnknownNameError(f"{entry.name!r} is not in this selection or snapshot. See its .names.")
        return entry

    def find_trainable(self, key: object) -> Entry:
        if not (entry := self.find(key)).trainable:
            raise BadValueError(
                f"{entry.name!r} is frozen (requires_grad=False), so it cannot be edited. Leave it out."
            )
        return entry

    def call(self, request: str) -> Call:
        self.tap.catalog  # noqa: B018 - notices parameters that were frozen or unfrozen, before any is looked up
        self.tap.binding.engine.notice()
        return self.tap.call(request if self.of == "gradients" else f"{self.noun}.{request}")

    def read(self, call: Call, entries: Sequence[Entry] | None = None) -> Access:
        entries = self._among(self.tap.binding.catalog.trainable) if entries is None else entries
        return call.read(self.source(entries), entries)

    def read_for(self, other: View, call: Call, entries: Sequence[Entry]) -> Access:
        """Read the entries of another view, as the second operand of a call on it."""
        same_model = self.tap is other.tap or (
            isinstance(self.of, Stored) and self.of.origin() is other.tap.binding.engine.model
        )
        if not same_model:
            raise BadValueError(f"this {self.noun} is of another model. Both sides must come from the same one.")
        for entry in entries:
            if self.selection is not None and entry.name not in self.selection:
                raise BadValueError(
                    f"the other side does not have {entry.name!r}. Narrow this side with select(*other.names)."
                )
        return self.read(call, entries)

    def write(self, call: Call, entries: Sequence[Entry] | None = None) -> Access:
        entries = self._among(self.tap.binding.catalog.trainable) if entries is None else entries
        return call.write(self.tap.binding.gradients if self.of == "gradients" else self.source(entries), entries)

    def gather(self, call: Call, entries: Sequence[Entry] | None = None) -> Gather:
        return Gather(call, self.read(call, entries))

    def edit(self, call: Call, entries: Sequence[Entry] | None = None) -> Edit:
        return Edit(call, self.write(call, entries))

    @property
    def noun(self) -> str:
        return "snapshot" if isinstance(self.of, Stored) else self.of

"""A source's part in one collective call."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Sequence

from gradtap.comm.call import Call
from gradtap.layout.catalog import Entry
from gradtap.layout.pieces import unreduced_among
from gradtap.layout.placement import Placement
from gradtap.sources.base import Source


class Access:
    """This rank's pieces of some entries, and, once the call is agreed, what the ranks together have of them."""

    def __init__(self, call: Call, source: Source, entries: Sequence[Entry], *, is_read: bool = True) -> None:
        source.require_readable(entries)
        call.require_same((source.kind, source.serial, [entry.index for entry in entries]))
        self.ranks, self.source, self.entries = call.ranks, source, entries
        self.pieces = source.pieces(entries)
        source.compare(call, entries, self.pieces, is_read)
        self._present = call.share(map(bool, self.pieces))
        unreduced = unreduced_among(self.pieces)
        if not source.opens_reduced:
            # A write may add a piece then. And with one data-parallel rank, a local sum shows only by its placement.
            for at, (entry, some) in enumerate(zip(entries, self.pieces, strict=True)):
                unreduced[at] |= not some or some[0].placement != source.home(entry)
        self._unreduced = call.share(unreduced)

    @property
    def present(self) -> list[bool]:
        """For each entry, whether it has a value at all."""
        return self._present.resolve()

    @property
    def unreduced(self) -> list[bool]:
        """For each entry, whether pieces must still be summed to get its value."""
        return self._unreduced.resolve()

    def take_as_reduced(self) -> None:
        """Before the agreement, for a caller that has put reduced pieces in the place of all others."""
        self._unreduced.mask = 0

    def place(self, at: int) -> Placement:
        """Where this rank's piece of an entry with a slot lies, or would. A DTensor's gradient may lie elsewhere than
        its parameter."""
        return self.pieces[at][0].placement if self.pieces[at] else self.source.home(self.entries[at])

    def require_creatable(self, wanted: Iterable[bool] | None = None) -> None:
        """After the agreement: raise on all ranks if an entry that is to get a value has none, and cannot get one."""
        absent = [not has for has in self.present]
        needed = absent if wanted is None else [a and b for a, b in zip(absent, wanted, strict=True)]
        self.source.require_creatable(list(itertools.compress(self.entries, needed)))

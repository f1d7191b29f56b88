"""The optimizer's per-element state, such as Adam's moments, as a source."""

from __future__ import annotations

from collections.abc import Sequence

from gradtap import text
from gradtap.comm.call import Call
from gradtap.engines.base import where
from gradtap.engines.refusals import unsupported
from gradtap.engines.state import StateFinder, Unplaceable, per_element_keys
from gradtap.errors import GradtapError, PhaseError, UnknownNameError
from gradtap.layout.catalog import Entry, Slot
from gradtap.layout.pieces import Piece, Pieces
from gradtap.layout.placement import Placement
from gradtap.sources.engine import Attachment, EngineSource

_LEAVE_OUT = "Leave the parameter out with select(...), or read the optimizer's own state."


class OptimizerState(EngineSource):
    """A parameter that has no state under the key has no value, as one that was not used has no gradient."""

    def __init__(self, attachment: Attachment, key: str) -> None:
        super().__init__(attachment)
        self.key, self.kind = key, f"state {key}"
        self.noun = f"state({key!r})"

    def require_readable(self, entries: Sequence[Entry]) -> None:
        self._attachment.require_same_model()

    def require_writable(self, entries: Sequence[Entry]) -> None:
        super().require_writable(entries)
        self.require_readable(entries)

    def require_creatable(self, entries: Sequence[Entry]) -> None:
        if entries:
            raise PhaseError(
                f"the optimizer has no {self.key!r} for {text.listed([entry.name for entry in entries], 3)} to write "
                f"to ({where(self.engine)}). It creates that when it first steps a parameter, if at all. Leave it out "
                "with select(...)."
            )

    def require_known_here(self) -> None:
        records = self.engine.state_records()
        if records and not any(self.key in record.state for record in records):
            raise self._missing(any(record.state for record in records))

    def compare(self, call: Call, entries: Sequence[Entry], pieces: Sequence[Pieces], is_read: bool) -> None:
        """Only the ranks together can tell state that does not exist from state that this rank has no part of."""
        states = [record.state for record in self.engine.state_records()]
        facts = call.share([any(states), any(self.key in state for state in states)])
        without = [entry for entry, some in zip(entries, pieces, strict=True) if entry.slot and not some]
        lacking = {entry for entry, home in zip(without, self._homes(without), strict=True) if home.numel}
        held, lacked = call.share(map(bool, pieces)), call.share(entry in lacking for entry in entries)

        def judge() -> None:
            any_state, known = facts.resolve()
            if not known:
                raise self._missing(any_state)
            for entry, here, not_there in zip(entries, held.resolve(), lacked.resolve(), strict=True):
                if here and not_there:
                    setting = f"{self.noun} of {entry.name!r}, which only some of the ranks that step it keep,"
                    raise unsupported(self.engine, setting, _LEAVE_OUT)

        call.once_agreed(judge)

    def pieces(self, entries: Sequence[Entry]) -> list[Pieces]:
        return self._ask(self._find, [entry.slot for entry in entries])

    def home(self, entry: Entry) -> Placement:
        return self._homes([entry])[0]

    def copies(self, entries: Sequence[Entry]) -> list[Pieces]:
        return self._ask(lambda slots: self.engine.wholes(slots, self.key), [entry.slot for entry in entries])

    def written(self, entries: Sequence[Entry]) -> None:
        self._tell(lambda slots: self.engine.state_written(slots, self.key), entries)

    def _homes(self, entries: Sequence[Entry]) -> list[Placement]:
        return [piece.placement for piece in self.engine.stepped_weights([entry.held for entry in entries])]

    def _find(self, slots: list[Slot]) -> list[Pieces]:
        records = self.engine.state_records()
        if not any(record.state for record in records):
            return [()] * len(slots)
        finder = StateFinder(records, self.key)
        found: list[Pieces] = []
        for slot, master in zip(slots, self.engine.stepped_weights(slots), strict=True):
            try:
                values = finder.find(master.values) if master.placement.numel else None
                if values is None and master.placement.numel and slot.group and not finder.steps(master.values):
                    raise Unplaceable("kept for a copy of the weights that gradtap does not know")
            except Unplaceable as reason:
                setting = f"{self.noun} of {slot.names[0]!r}, which is {reason},"
                raise unsupported(self.engine, setting, _LEAVE_OUT) from None
            found.append(() if values is None else (Piece(values, master.placement),))
        return found

    def _missing(self, any_state: bool) -> GradtapError:
        if not any_state:
            return PhaseError(
                f"the optimizer has no state yet ({where(self.engine)}). Most create it in their first step, so do "
                "this after one; SGD without momentum never has any."
            )
        keys = ", ".join(map(repr, per_element_keys(self.engine.state_records()))) or "none for each element"
        return UnknownNameError(f"the optimizer has no state called {self.key!r}. On this rank it has {keys}.")

"""The recordings of a trial that is to be compared with another. They go to the command, with the batches."""

from __future__ import annotations

import contextlib
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path

import torch

from gradtap.api.attach import world
from gradtap.launch.orders import BATCHES, Orders, recording_of
from gradtap.layout.axes import joint_index, joint_size
from gradtap.layout.catalog import Entry
from gradtap.session import dropout
from gradtap.session.calls import ModuleCalls
from gradtap.session.feeding import Feeder, Pool, path_of
from gradtap.session.inspection import Inspection
from gradtap.session.notes import Notes
from gradtap.session.rounding import Rounding
from gradtap.session.sampling import Sampling
from gradtap.step.tap import Tap
from gradtap.verify.recording import Forwards, Recording


class Recordings:
    """What the recordings of a process's models share. It turns dropout off, and feeds the batches of another trial."""

    def __init__(self, orders: Orders, notes: Notes, calls: ModuleCalls, inspection: Inspection) -> None:
        self.orders, self.notes, self.calls = orders, notes, calls
        self.feeder = Feeder(inspection.tracer)
        self.rounding = Rounding(inspection.trace, self.feeder)
        self.is_auditing, self._steps, self._taps = True, 0, inspection.tracer.names
        self._sampling = Sampling(orders.indices, self._share)
        inspection.add(self.rounding)
        inspection.observers.append(self.feeder)
        calls.around = self.feeder.call
        calls.listen(dropout.turn_off)
        calls.listen(calls.note_input)
        self._feed()

    def follow(self, tap: Tap, name: str) -> None:
        _Recording(tap, name, self)

    def send_batches(self, tap: Tap, folder: Path) -> None:
        """Ranks that are given the same samples write the same note."""
        data_rank = joint_index(tap.engine.data_axes)
        torch.save(self.feeder.take(), batches := path_of(folder, self._steps, data_rank))
        for path in batches, *self._sampling.write(folder, data_rank):
            self.notes.send_file(f"{BATCHES}/{path.name}", path)
            path.unlink()
        self._steps += 1
        self._feed()

    def end_audit(self) -> None:
        self.is_auditing, self.feeder.replace = False, None

    def _feed(self) -> None:
        if self.orders.feed:
            self.feeder.replace = Pool(Path(self.orders.feed), self._steps, self._share)

    def _share(self) -> tuple[int, int]:
        """Before the first forward, nothing is attached that could say which ranks are data-parallel."""
        if taps := self._taps.taps:
            return joint_index(taps[0].engine.data_axes), joint_size(taps[0].engine.data_axes)
        return (group.rank(), group.size()) if (group := world()) else (0, 1)


class _Recording(Recording):
    def __init__(self, tap: Tap, name: str, shared: Recordings) -> None:
        self._name, self._shared = name, shared
        super().__init__(tap, shared.orders.sketch_above)

    @contextlib.contextmanager
    def folder(self, *, is_update: bool) -> Iterator[Path]:
        with tempfile.TemporaryDirectory(prefix="gradtap-check-") as name:
            yield (folder := Path(name))
            with self.tap.call("sending a step's record"):  # No rank may report the trial's end before it has arrived.
                if not (is_update or self.probe()):
                    self._shared.send_batches(self.tap, folder)
                for path in folder.iterdir():
                    self._shared.notes.send_file(f"{recording_of(self._name)}/{path.name}", path)

    def failed(self, error: Exception) -> None:
        self._shared.notes.not_recorded(error)

    def is_due(self) -> bool:
        return self._shared.is_auditing or bool(self.probe())

    def probe(self) -> int:
        return self._shared.rounding.probes * self._shared.rounding.is_probing

    def skips(self, number: int) -> bool:
        return bool(self.probe()) or number in self._shared.orders.skip.get(self._name, ())

    def forwards(self, entries: Sequence[Entry]) -> Forwards:
        calls, feeder = self._shared.calls, self._shared.feeder
        is_unsure = isinstance(feeder.replace, Pool) and feeder.replace.is_unsure
        inputs, draws = calls.take_inputs(entries), feeder.take_draws()
        has_counts = feeder.has_counts or is_unsure
        return Forwards(*inputs, *draws, calls.dtypes, has_counts, feeder.misses_labels, feeder.weights_at)

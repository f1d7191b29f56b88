"""Noting down the steps of a trial, so that `verify/against.py` can compare them with those of another."""

from __future__ import annotations

import functools
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import nn

from gradtap.api.attach import world
from gradtap.catching import catching, reason_of
from gradtap.engines.groups import settings_by_group
from gradtap.internals import BatchNorm
from gradtap.launch.orders import BATCHES, Orders, recording_of
from gradtap.layout.axes import joint_index, joint_size
from gradtap.layout.catalog import Entry
from gradtap.record.elements import elements
from gradtap.record.sketches import look
from gradtap.record.terms import bucketed, of_all_ranks, recorded_terms
from gradtap.session import capture, dropout
from gradtap.session.calls import ModuleCalls
from gradtap.session.feeding import Feeder, Pool, path_of
from gradtap.session.inspection import Inspection
from gradtap.session.notes import Notes
from gradtap.session.rounding import Rounding
from gradtap.step.callbacks import Handle
from gradtap.step.keep import Kept
from gradtap.step.tap import Tap
from gradtap.verify.against import SKETCH_SIZE, Recorded
from gradtap.verify.files import step_path
from gradtap.verify.updates import Stepped


class _Taken(NamedTuple):
    checksum: torch.Tensor
    """The sketches that the contributions' sketches add up to."""
    values: Kept | torch.Tensor
    elements: torch.Tensor


class Recordings:
    """What the recordings of a process's models share. It turns dropout off, and feeds the batches of another trial."""

    def __init__(self, orders: Orders, notes: Notes, calls: ModuleCalls, inspection: Inspection) -> None:
        self.orders, self.notes, self.calls = orders, notes, calls
        self.feeder = Feeder(inspection.tracer)
        self.rounding = inspection.add(functools.partial(Rounding, feeder=self.feeder))
        self.is_auditing, self._steps, self._taps = True, 0, inspection.tracer.names
        inspection.observers.append(self.feeder)
        calls.around = self.feeder.call
        calls.listen(dropout.turn_off)
        calls.listen(calls.note_input)
        self._feed()

    def follow(self, tap: Tap, name: str) -> None:
        _Recording(tap, name, self)

    def send_batches(self, tap: Tap, folder: Path) -> None:
        """Ranks that are given the same samples write the same note."""
        path = path_of(folder, self._steps, joint_index(tap.engine.data_axes))
        torch.save(self.feeder.take(), path)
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


class _Recording:
    def __init__(self, tap: Tap, name: str, shared: Recordings) -> None:
        self._folder, self._skip = recording_of(name), shared.orders.skip.get(name, ())
        self._tap, self._shared, self._orders, self._notes = tap, shared, shared.orders, shared.notes
        self._calls, self._count = shared.calls, 0
        self._stepping: Stepped | None = None
        capture.Capture(tap, self._notes, self._take, self._write, lambda: shared.is_auditing or bool(self._probe))
        Handle((tap.callbacks.concluded, self._step_ended))

    @property
    def _probe(self) -> int:
        return self._shared.rounding.probes * self._shared.rounding.is_probing

    def _take(self) -> _Taken:
        tap, entries = self._tap, self._tap.catalog.trainable
        tap.gradients.require_readable(entries)
        is_large = sum(entry.numel for entry in entries) > self._orders.sketch_above
        values = look(tap, tap.gradients, entries, SKETCH_SIZE).rows if is_large else capture.copy_of(tap)
        some = elements(tap.gradients, entries, tap.binding.ranks.device)
        return _Taken(look(tap, tap.gradients, entries).rows, values, some)

    def _write(self, captured: capture.Captured[_Taken]) -> None:
        """Collective."""
        (checksum, values, gradient), divisor = captured.taken, captured.divisor
        tap, ranks, engine = self._tap, self._tap.binding.ranks, self._tap.engine
        number, self._count = self._count, self._count + 1
        with tap.call("recording a step") as call:
            entries = tap.catalog.trainable
            tap.weights.require_readable(entries)
            weights, terms = look(tap, tap.weights, entries), recorded_terms(tap.binding, entries)
            origin = tap.origin()
            dtypes = {*self._calls.dtypes, *weights.dtypes}
            is_bf16 = origin.precision == "bf16" or torch.bfloat16 in dtypes
            is_fp16 = origin.precision in ("fp16", "tf32") or torch.float16 in dtypes
            feeder = self._shared.feeder
            facts = [not terms or bool(terms.unseen), is_bf16, is_fp16, self._mixes()]
            flags = call.share([*facts, feeder.has_counts, feeder.misses_labels])
            before = elements(tap.weights, entries, ranks.device)
            inputs, has_inputs = self._calls.take_inputs(entries)
        lacks_terms, is_bf16, is_fp16, mixes_samples, has_counts, misses_labels = flags.resolve()
        names, data_size = [entry.name for entry in entries], joint_size(engine.data_axes)
        inputs, holders = ranks.sum(inputs).cpu(), float(ranks.sum(has_inputs))
        recorded = Recorded(
            origin=origin,
            data_size=data_size,
            precision="bf16" if is_bf16 else "fp16" if is_fp16 else "fp32",
            shapes={entry.name: entry.shape for entry in entries},
            weights=ranks.sum(weights.rows).cpu(),
            checksum=bucketed(ranks.sum(checksum).cpu() / divisor, names),
            sketches=None if isinstance(values, Kept) else ranks.sum(values).cpu() / divisor,
            terms=None
            if lacks_terms or terms is None
            else of_all_ranks(ranks, bucketed(terms.sketches, names), terms.data_axes),
            # Tensor-parallel ranks are all given the same samples.
            samples=inputs * data_size / holders if holders >= data_size else None,
            is_scaled=captured.is_scaled,
            mixes_samples=mixes_samples,
            probe=self._probe,
            has_counts=has_counts,
            misses_labels=misses_labels,
        )
        if not self._probe and number not in self._skip:
            self._stepping = self._step_begins(entries, ranks.sum(gradient).cpu() / divisor, before, weights.dtypes)
        with tempfile.TemporaryDirectory(prefix="gradtap-check-") as folder:
            if isinstance(values, Kept):
                capture.save(tap, values, divisor, step_path(Path(folder), number))
            if ranks.rank == 0:
                recorded.write(Path(folder), number)
            with tap.call("sending a step's record"):  # No rank may report the trial's end before it has arrived.
                if not self._probe:
                    self._shared.send_batches(tap, Path(folder))
                for path in Path(folder).iterdir():
                    self._notes.send_file(f"{self._folder}/{path.name}", path)
        if self._probe or number in self._skip:
            tap.lifecycle.skip_step()

    def _step_begins(
        self, entries: Sequence[Entry], gradient: torch.Tensor, weights: torch.Tensor, dtypes: Sequence[Any]
    ) -> Stepped:
        """Collective. It lacks the update."""
        engine, ranks, settings = self._tap.engine, self._tap.binding.ranks, settings_by_group(self._tap.engine)
        precisions = torch.tensor([torch.finfo(dtype).eps if dtype else 0.0 for dtype in dtypes], device="cpu")
        stepped = engine.stepped_weights([entry.slot for entry in entries if entry.slot])
        return Stepped(
            names=[entry.name for entry in entries],
            gradient=gradient,
            weights=(total := ranks.sum(weights).cpu()),
            update=total,
            precisions=ranks.max(precisions).tolist(),
            settings=[settings.get(entry.group or "", {}) for entry in entries],
            optimizer=" and ".join(sorted({type(one).__name__ for one in engine.torch_optimizers()})),
            loss_scales=[float(engine.loss_scale())],
            is_sharded=any(piece.placement.flat or piece.placement.spans for piece in stepped),
        )

    def _step_ended(self) -> None:
        """Collective. A loop with no optimizer has yet to write its weights."""
        tap, stepping, self._stepping = self._tap, self._stepping, None
        if stepping is None or stepping.optimizer == "StandIn":
            return
        with catching(lambda error: self._notes.complain(f"an update was not recorded: {reason_of(error)}")):
            with tap.call("recording an update") as call:
                after = elements(tap.weights, [tap.catalog.find(name) for name in stepping.names], call.ranks.device)
            stepping.update = call.ranks.sum(after).cpu() - stepping.weights
            stepping.loss_scales.append(float(tap.engine.loss_scale()))
            with tempfile.TemporaryDirectory(prefix="gradtap-check-") as folder:
                if call.ranks.rank == 0:
                    path = stepping.write(Path(folder), self._count - 1)
                    self._notes.send_file(f"{self._folder}/{path.name}", path)

    def _mixes(self) -> bool:
        modules = (module for chunk in self._tap.engine.all_modules for module in chunk.modules())
        return any(isinstance(one, BatchNorm.base(nn.modules.batchnorm)) and one.training for one in modules)

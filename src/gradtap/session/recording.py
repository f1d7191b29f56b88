"""Noting down the steps of a trial, so that `verify/against.py` can compare them with those of another."""

from __future__ import annotations

import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import torch
from torch import nn

from gradtap.internals import BatchNorm
from gradtap.launch.orders import Orders, recording_of
from gradtap.layout.axes import joint_size
from gradtap.layout.catalog import Entry
from gradtap.record.sketches import look
from gradtap.record.terms import bucketed, of_all_ranks, recorded_terms
from gradtap.session import capture
from gradtap.session.calls import ModuleCalls
from gradtap.session.notes import Notes
from gradtap.step.keep import Kept
from gradtap.step.tap import Tap
from gradtap.verify import samples
from gradtap.verify.against import SKETCH_SIZE, Recorded
from gradtap.verify.files import step_path


class _Taken(NamedTuple):
    checksum: torch.Tensor
    """The sketches that the contributions' sketches add up to."""
    values: Kept | torch.Tensor


class Recording:
    def __init__(self, tap: Tap, name: str, orders: Orders, notes: Notes, calls: ModuleCalls) -> None:
        self._folder, self._skip = recording_of(name), orders.skip.get(name, ())
        self._tap, self._orders, self._notes, self._calls = tap, orders, notes, calls
        self._count = 0
        self.end = capture.Capture(tap, notes, self._take, self._write).remove

    def _take(self) -> _Taken:
        tap, entries = self._tap, self._tap.catalog.trainable
        tap.gradients.require_readable(entries)
        is_large = sum(entry.numel for entry in entries) > self._orders.sketch_above
        values = look(tap, tap.gradients, entries, SKETCH_SIZE).rows if is_large else capture.copy_of(tap)
        return _Taken(look(tap, tap.gradients, entries).rows, values)

    def _write(self, captured: capture.Captured[_Taken]) -> None:
        """Collective."""
        (checksum, values), divisor = captured.taken, captured.divisor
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
            flags = call.share([not terms or bool(terms.unseen), is_bf16, is_fp16, self._mixes()])
            inputs, has_inputs = self._inputs(entries)
        lacks_terms, is_bf16, is_fp16, mixes_samples = flags.resolve()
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
        )
        with tempfile.TemporaryDirectory(prefix="gradtap-check-") as folder:
            if isinstance(values, Kept):
                capture.save(tap, values, divisor, step_path(Path(folder), number))
            if ranks.rank == 0:
                recorded.write(Path(folder), number)
            with tap.call("sending a step's record"):  # No rank may report the trial's end before it has arrived.
                for path in Path(folder).iterdir():
                    self._notes.send_file(f"{self._folder}/{path.name}", path)
        if number in self._skip:
            tap.lifecycle.skip_step()

    def _inputs(self, entries: Sequence[Entry]) -> tuple[torch.Tensor, torch.Tensor]:
        """The digest of what went into the model's first layer here, and 1 if anything did."""
        first = {site.module for site in entries[0].slot.sites} if entries[0].slot else set()
        inputs = self._calls.inputs
        digests = [digest for module, digest in inputs if not first.isdisjoint(module.modules())]
        inputs[:] = [(module, digest) for module, digest in inputs if first.isdisjoint(module.modules())]
        return sum(digests, samples.nothing()), torch.tensor([float(bool(digests))], device="cpu")

    def _mixes(self) -> bool:
        modules = (module for chunk in self._tap.engine.all_modules for module in chunk.modules())
        return any(isinstance(one, BatchNorm.base(nn.modules.batchnorm)) and one.training for one in modules)

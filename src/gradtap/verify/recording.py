"""Noting down the steps of one model, so that the checker can compare them with those of another run."""

from __future__ import annotations

import contextlib
from abc import ABC, abstractmethod
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import nn

from gradtap.catching import catching
from gradtap.engines.groups import settings_by_group
from gradtap.internals import BatchNorm
from gradtap.layout.axes import joint_size
from gradtap.layout.catalog import Entry
from gradtap.record import capture
from gradtap.record.elements import elements
from gradtap.record.sketches import look
from gradtap.record.terms import bucketed, of_all_ranks, recorded_terms
from gradtap.step.callbacks import Handle
from gradtap.step.keep import Kept
from gradtap.step.tap import Tap
from gradtap.trace import randomness
from gradtap.verify import samples
from gradtap.verify.files import step_path
from gradtap.verify.recorded import SKETCH_SIZE, Recorded, Stepped


class Forwards(NamedTuple):
    """What is known of a step's forwards on this rank."""

    digest: torch.Tensor
    """Of their samples."""
    has_digest: bool
    draws: torch.Tensor
    """A digest of the random numbers that they have drawn."""
    draws_at: str = ""
    dtypes: Collection[torch.dtype] = ()
    has_counts: bool = False
    misses_labels: bool = False
    weights_at: str = ""


class _Taken(NamedTuple):
    checksum: torch.Tensor
    """The sketches that the contributions' sketches add up to."""
    values: Kept | torch.Tensor
    elements: torch.Tensor


class Recording(ABC):
    """The first rank writes the files. A subclass says where they go, and may know more of the script."""

    def __init__(self, tap: Tap, sketch_above: float) -> None:
        self.tap, self._sketch_above = tap, sketch_above
        self.count = 0
        """How many steps have been noted down."""
        self._stepping: Stepped | None = None
        capture.Capture(tap, self.failed, self._take, self._write, self.is_due)
        Handle((tap.callbacks.concluded, self._step_ended))
        tap.record(self, sketches=True)

    @abstractmethod
    def folder(self, *, is_update: bool) -> contextlib.AbstractContextManager[Path]:
        """For the files of a step's gradient, or of its update. All ranks enter it."""

    @abstractmethod
    def failed(self, error: Exception) -> None: ...

    def is_due(self) -> bool:
        return True

    def probe(self) -> int:
        """See `Recorded`."""
        return 0

    def skips(self, number: int) -> bool:
        """Whether the optimizer is to leave this step out."""
        return False

    def forwards(self, entries: Sequence[Entry]) -> Forwards:
        return Forwards(samples.nothing(), False, samples.nothing())

    def _take(self) -> _Taken:
        tap, entries = self.tap, self.tap.catalog.trainable
        tap.gradients.require_readable(entries)
        is_large = sum(entry.numel for entry in entries) > self._sketch_above
        values = look(tap, tap.gradients, entries, SKETCH_SIZE).rows if is_large else capture.copy_of(tap)
        some = elements(tap.gradients, entries, tap.binding.ranks.device)
        return _Taken(look(tap, tap.gradients, entries).rows, values, some)

    def _write(self, captured: capture.Captured[_Taken]) -> None:
        """Collective."""
        (checksum, values, gradient), divisor = captured.taken, captured.divisor
        tap, ranks, engine = self.tap, self.tap.binding.ranks, self.tap.engine
        number, self.count = self.count, self.count + 1
        with tap.call("recording a step") as call:
            entries = tap.catalog.trainable
            tap.weights.require_readable(entries)
            weights, terms = look(tap, tap.weights, entries, SKETCH_SIZE), recorded_terms(tap.binding, entries)
            origin, forwards = tap.origin(), self.forwards(entries)
            dtypes = {*forwards.dtypes, *weights.dtypes}
            is_bf16 = origin.precision == "bf16" or torch.bfloat16 in dtypes
            is_fp16 = origin.precision in ("fp16", "tf32") or torch.float16 in dtypes
            facts = [not terms or bool(terms.unseen), is_bf16, is_fp16, self._mixes()]
            flags = call.share([*facts, forwards.has_counts, forwards.misses_labels])
            before = elements(tap.weights, entries, ranks.device)
        lacks_terms, is_bf16, is_fp16, mixes_samples, has_counts, misses_labels = flags.resolve()
        names, data_size = [entry.name for entry in entries], joint_size(engine.data_axes)
        digest = ranks.sum(forwards.digest).cpu()
        holders = float(ranks.sum(torch.tensor([float(forwards.has_digest)], device="cpu")))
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
            samples=digest * data_size / holders if holders >= data_size else None,
            draws=ranks.sum(forwards.draws).cpu() * data_size / max(holders, data_size),
            draws_at=forwards.draws_at,
            generators=randomness.all_digests(),
            is_scaled=captured.is_scaled,
            mixes_samples=mixes_samples,
            probe=self.probe(),
            has_counts=has_counts,
            misses_labels=misses_labels,
            weights_at=forwards.weights_at,
        )
        if not self.skips(number):
            tables = ranks.sum(gradient).cpu() / divisor, ranks.sum(before).cpu(), recorded.weights
            self._stepping = self._step_begins(entries, *tables, weights.dtypes)
        with self.folder(is_update=False) as folder:
            if isinstance(values, Kept):
                capture.save(tap, values, divisor, step_path(folder, number))
            if ranks.rank == 0:
                recorded.write(folder, number)
        if self.skips(number):
            tap.lifecycle.skip_step()

    def _step_begins(
        self,
        entries: Sequence[Entry],
        gradient: torch.Tensor,
        weights: torch.Tensor,
        sketches: torch.Tensor,
        dtypes: Sequence[Any],
    ) -> Stepped:
        """Collective. It lacks the update."""
        engine, ranks, settings = self.tap.engine, self.tap.binding.ranks, settings_by_group(self.tap.engine)
        precisions = torch.tensor([torch.finfo(dtype).eps if dtype else 0.0 for dtype in dtypes], device="cpu")
        stepped = engine.stepped_weights([entry.slot for entry in entries if entry.slot])
        return Stepped(
            names=[entry.name for entry in entries],
            gradient=gradient,
            weights=weights,
            update=weights,
            weight_sketches=sketches,
            update_sketches=sketches,
            precisions=ranks.max(precisions).tolist(),
            settings=[settings.get(entry.group or "", {}) for entry in entries],
            optimizer=" and ".join(sorted({type(one).__name__ for one in engine.torch_optimizers()})),
            loss_scales=[float(engine.loss_scale())],
            is_sharded=any(piece.placement.flat or piece.placement.spans for piece in stepped),
            has_scheduler=any("initial_lr" in group for one in engine.torch_optimizers() for group in one.param_groups),
        )

    def _step_ended(self) -> None:
        """Collective. A loop with no optimizer has yet to write its weights."""
        tap, stepping, self._stepping = self.tap, self._stepping, None
        if stepping is None or stepping.optimizer == "StandIn":
            return
        with catching(self.failed):
            with tap.call("recording an update") as call:
                entries = [tap.catalog.find(name) for name in stepping.names]
                after = elements(tap.weights, entries, call.ranks.device)
                sketches = look(tap, tap.weights, entries, SKETCH_SIZE).rows
            stepping.update = call.ranks.sum(after).cpu() - stepping.weights
            stepping.update_sketches = call.ranks.sum(sketches).cpu() - stepping.weight_sketches
            stepping.loss_scales.append(float(tap.engine.loss_scale()))
            with self.folder(is_update=True) as folder:
                if call.ranks.rank == 0:
                    stepping.write(folder, self.count - 1)

    def _mixes(self) -> bool:
        modules = (module for chunk in self.tap.engine.all_modules for module in chunk.modules())
        return any(isinstance(one, BatchNorm.base(nn.modules.batchnorm)) and one.training for one in modules)

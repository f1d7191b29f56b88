"""The part of a watch that follows forward and backward: the loss, the rates, activations and the batches."""

from __future__ import annotations

import functools
import math
from collections import deque
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch

from gradtap.api.view import View
from gradtap.catching import catching
from gradtap.comm.call import Call
from gradtap.engines.hooks import Hooks
from gradtap.engines.state import per_element_keys
from gradtap.errors import GradtapError
from gradtap.kernels import measure
from gradtap.kernels.routes import may_read
from gradtap.kernels.scales import scale_in
from gradtap.layout.catalog import Catalog, Entry
from gradtap.record.activations import Activations, module_names
from gradtap.record.batches import MOST_BYTES, Batch, Batches
from gradtap.record.passes import Passes
from gradtap.record.recorder import MOST_WAITING
from gradtap.sources.base import Source
from gradtap.sources.state import OptimizerState


class Step(NamedTuple):
    passes: Passes
    batches: dict[int, Batch]
    rates: list[float]
    """Those on the device are unread."""
    data_size: int
    """How many ranks add up their gradients, those of one sequence included."""
    parameters: Sequence[Entry]
    state_keys: Sequence[str]


class PassWatch:
    """It belongs to one engine."""

    def __init__(self, view: View, patterns: Sequence[str] | None) -> None:
        """Without `patterns` there are no activations, and with none those of the layers."""
        self._view, self._tap, self._patterns, engine = view, view.tap, patterns, view.tap.engine
        self._hooks, self._output_hooks = Hooks(), Hooks()
        self._losses = engine.backward.follow_losses()
        self._activations: Activations | None = None
        self._choose_modules(self._tap.catalog)
        self._batches = Batches(engine, self._hooks, self._forward_begins)
        self._waiting: deque[tuple[dict[int, Batch], int]] = deque()
        """Steps' batches, each with their bytes."""
        self._has_measured = False
        self.forwards: int | None = None
        """Since the last step. None as long as none has been seen."""
        engine.hooks.on_removal(self.remove)

    @property
    def follows_modules(self) -> bool:
        return self._activations is not None and self._activations.has_modules

    def remove(self) -> None:
        self._hooks.remove()
        self._output_hooks.remove()

    def _choose_modules(self, catalog: Catalog) -> None:
        """Layers are added as they are unfrozen."""
        self._catalog, known = catalog, set(self._activations.names if self._activations else ())
        if self._patterns is None:
            return
        names = set(module_names(catalog.entries if self._patterns else self._view.entries_in(catalog), self._patterns))
        if names - known:
            self._output_hooks.remove()
            ordered = [name for name in module_names(catalog.entries, self._patterns) if name in names | known]
            self._activations = Activations(self._tap.engine, catalog.entries, ordered, self._output_hooks)

    def step_ended(self, is_next_due: bool, *, is_late: bool) -> None:
        """Where one of several optimizers does not step, that shows only after the next backward."""
        if self._tap.binding.catalog is not self._catalog:
            with catching():
                self._choose_modules(self._tap.binding.catalog)
        self._hooks.come_back()
        self._output_hooks.come_back()
        if not is_late:
            self.forget()
        self._batches.is_on, self.forwards = is_next_due or is_late, self.forwards and 0
        if self._activations:
            self._activations.is_on = self._batches.is_on

    def forget(self) -> None:
        self._batches.take()
        if self._activations:
            self._activations.take()

    def _forward_begins(self, batch_size: int) -> None:
        self.forwards = (self.forwards or 0) + 1
        if self._activations:
            self._activations.batch_size = batch_size

    def measure(self, call: Call) -> Step:
        engine, batches = self._tap.engine, self._keep(self._batches.take())
        names, measured = (self._activations.names, self._activations.take()) if self._activations else ((), ())
        order = list(self._activations.order) if self._activations else []
        losses, entries, keys = list(self._losses.values), self._tap.catalog.entries, list[str]()
        has_failed = self._losses.has_failed
        look: Callable[[], dict[str, float]] = dict
        if self._may_be_broken([loss for loss in losses if loss is not None]):
            with catching():
                keys = per_element_keys(engine.state_records())
                sources = [self._tap.weights, *(OptimizerState(self._tap, key) for key in keys)]
                look = functools.partial(_first_broken, [_squares(source, entries) for source in sources])
        scale, data_size = engine.loss_scale(), math.prod(group.size() for group in engine.data_groups)
        averaging: float = data_size
        with catching(kind=GradtapError):  # Experts are averaged over fewer ranks, and no less.
            data_size, averaging = engine.loss_terms(next(entry.slot for entry in entries if entry.slot))

        def own() -> dict[str, float]:
            kept = next(at for at in range(len(batches) + 1) if at not in batches or not batches[at].is_whole)
            return look() | {"kept": kept, "has_failed": has_failed}

        passes = Passes(call, losses, names, order, measured, lambda: float(scale) * float(averaging), own)
        rates = []
        with catching(kind=GradtapError):  # An engine may step with no torch optimizer.
            groups = (group for one in engine.torch_optimizers() for group in getattr(one, "param_groups", ()))
            rates = [group.get("lr") for group in groups]
        known = [scale_in(rate) if isinstance(rate, torch.Tensor) else rate for rate in rates if rate is not None]
        return Step(passes, batches, known, data_size, entries, keys)

    def _may_be_broken(self, losses: Sequence[torch.Tensor]) -> bool:
        """A weight that is not finite spoils the loss. Where that cannot be read, only the first step is looked at."""
        is_first, self._has_measured = not self._has_measured, True
        if losses and all(map(may_read, losses)):
            return not math.isfinite(sum(loss.tolist() for loss in losses))  # type: ignore[misc]
        return is_first

    def _keep(self, batches: dict[int, Batch]) -> dict[int, Batch]:
        """In the background, several steps may be waiting. Whoever has judged one clears its batches."""
        while self._waiting and not self._waiting[0][0]:
            self._waiting.popleft()
        self._waiting.append((batches, sum(one.nbytes for one in set(batches.values()))))
        while len(self._waiting) > MOST_WAITING or sum(nbytes for _, nbytes in self._waiting) > MOST_BYTES:
            self._waiting.popleft()[0].clear()
        return batches


def _squares(source: Source, entries: Sequence[Entry]) -> torch.Tensor:
    squares = torch.zeros(len(entries), device="cpu")
    with catching(kind=GradtapError):  # Some state is quantized or factored.
        found = [some[0].values if some else None for some in source.pieces(entries)]
        tensors = [one if one is not None and one.is_floating_point() else squares[:0] for one in found]
        squares = measure.squares(tensors, next((one.device for one in tensors if one.numel()), squares.device))
    return squares


def _first_broken(squares: Sequence[torch.Tensor]) -> dict[str, float]:
    """Given the weights' squares, and then those of each key of the state."""
    broken = torch.stack([~some.isfinite().cpu() for some in squares])
    if not broken.any():
        return {}
    parameter = int((broken[0] if broken[0].any() else broken.any(0)).nonzero()[0])
    states = broken[1:, parameter].nonzero()[:, 0].tolist()
    return {"parameter": parameter, "state": states[0] if states else -1}

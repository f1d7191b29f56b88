"""The object that users hold. Each method checks its arguments inside a call, and leaves the work to `ops`."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import nn

from gradtap import text
from gradtap.api import late
from gradtap.api.editing import Editing
from gradtap.engines.state import per_element_keys
from gradtap.errors import BadValueError, PhaseError
from gradtap.layout.catalog import Entry, Slot
from gradtap.ops.materialize import materialized
from gradtap.ops.snapshot import TakeSnapshot
from gradtap.sources.base import Source
from gradtap.sources.state import OptimizerState
from gradtap.step.callbacks import Handle


class Gradients(Editing):
    """The gradients of a model under any engine, by the names and in the shapes of the unwrapped model.

    `attach` returns one. `select`, `weights`, `state`, `updates` and `snapshot` return others, with the same reads and
    edits. Every call is collective unless it says that it is local.
    """

    @property
    def step(self) -> int:
        """The number of finished optimizer steps, skipped ones included. Local, at any moment."""
        return self._view.tap.step

    # The same parameters' other values

    @property
    def weights(self) -> Gradients:
        """The same parameters' weights. Edits reach the master weight and its working copies. Local, at any moment."""
        return Gradients(self._view.of(self._view.tap.weights))

    def state(self, key: str) -> Gradients:
        """The same parameters' optimizer state under `key`, such as "exp_avg". Local, at any moment.

        It has the reads and edits of `weights`, once the optimizer has created it. A parameter that the optimizer keeps
        no such state for has None. State that is factored or quantized is refused when it is used.
        """
        if not isinstance(key, str):
            raise BadValueError(f"state() takes a key such as 'exp_avg', not {type(key).__name__}. See state_keys.")
        self._view.tap.require_steps("state()")
        return Gradients(self._view.of(OptimizerState(self._view.tap, key)))

    @property
    def state_keys(self) -> list[str]:
        """The keys that this rank's optimizers have created per-element state under, sorted. Local, at any moment."""
        tap = self._view.tap
        tap.require_attached()
        return per_element_keys(tap.engine.state_records()) if tap.is_bound else []

    @property
    def updates(self) -> Gradients:
        """The same parameters' master weights after the last step minus those before. Local, at any moment.

        It needs `attach(updates=True)`, and has the reads of `weights` from the end of one step until the optimizer
        begins the next. After a skipped step it is zero. Your own edits of the weights are no part of it.
        """
        self._view.tap.updates.require_on()
        return Gradients(self._view.of(self._view.tap.updates))

    def snapshot(self) -> Gradients:
        """An unscaled copy that stays sharded and outlives the step. All ranks must call it, when a read would work."""
        with self._view.call("snapshot()") as call:
            access = self._view.read(call)
            taking = TakeSnapshot(call, access, self._view.tap.engine.device)
        binding, stored = self._view.tap.binding, taking.finish()
        stored.serial = f"snapshot {next(binding.snapshots)} of {binding.clock.label}"
        return Gradients(self._view.narrowed(access.entries).of(stored))

    # Around the step

    def after_backward(self, fn: Callable[[Gradients], object]) -> Handle:
        """Call `fn(self)` once a micro-batch, when backward and the engine's part in it are over. Local, any moment.

        It runs before backward returns to the script, and so before the script's clipping. Under a pipeline it runs
        once for the whole schedule.
        """
        return Handle((self._view.tap.callbacks.after_backward, self._hook(fn)))

    def before_step(self, fn: Callable[[Gradients], object]) -> Handle:
        """Call `fn(self)` once a step, before the engine unscales, checks for overflow or clips. Local, any moment."""
        self._view.tap.require_steps("before_step")
        return Handle((self._view.tap.callbacks.before_step, self._hook(fn)))

    def after_step(self, fn: Callable[[Gradients], object]) -> Handle:
        """Call `fn(self)` after each step, also after a skipped one. Local, at any moment."""
        self._view.tap.require_steps("after_step")
        return Handle((self._view.tap.callbacks.after_step, self._hook(fn)))

    def detach(self) -> None:
        """Take all of gradtap's hooks off the engine. Every view of it ends too. Local, at any moment."""
        self._view.tap.detach()

    def __repr__(self) -> str:
        tap = self._view.tap
        if not tap.is_bound:
            return f"<Gradients: {'detached' if tap.detached else 'waiting for the trainer to start'}>"
        binding = tap.binding
        count = len(self._view.entries_in(binding.catalog))
        where = f"{binding.engine.name} on {text.plural(binding.ranks.size, 'rank')}, step {tap.step}"
        return f"<Gradients: {self._view.source.noun} of {count} parameters, {where}>"

    def skip_step(self) -> None:
        """Have the coming step drop the whole gradient, and leave weights and optimizer state as they are.

        All ranks must call it, after a backward or in a `before_step` hook. The loop must still call the step.
        """
        tap = self._view.tap
        with tap.call("skip_step()"):
            tap.require_steps("skip_step")
            tap.gradients.require_writable([])
        tap.lifecycle.skip_step()

    # For unmodified code

    def materialize(self) -> AbstractContextManager[None]:
        """Inside, the selected parameters look like a plain model's: a full fp32 `p` with a full `p.grad`.

        On leaving, what was changed is written back; after an exception, nothing is. After the step it needs `keep`,
        and only weights may change; `weights.materialize()` shows no gradients, and works at any moment. All ranks
        must enter, and make the same changes. Do not run the engine's forward inside.

        A `p` that is kept, as by an optimizer, works again in later blocks, and raises if it is used outside one.
        """
        view, binding = self._view, self._view.tap.binding

        def choose() -> tuple[list[Entry], list[Source]]:
            if view.tap.materialized:
                raise PhaseError("materialize() cannot be nested. Select all that is needed in the outer one.")
            entries = view.entries
            source = view.source.for_reading()
            return entries, [source] if source.kind == "weights" else [view.tap.weights, source]

        @contextlib.contextmanager
        def stand_in(parameters: Mapping[Slot, nn.Parameter]) -> Iterator[None]:
            with view.tap.materializing(), binding.engine.structure.standing_in(parameters):
                yield

        return materialized(view.call, choose, view.tap.stand_ins, stand_in, binding.engine.device)

    def deliver(self, mapping: Mapping[Any, torch.Tensor]) -> None:
        """Add weight gradients that were computed after backward, each as autograd would have given it to this rank.

        They are reduced as the engine would have. Call it between a backward and the step, as often as needed, on all
        ranks that reduce these parameters; pipeline stages call it on their own.
        """
        late.deliver(self._view, mapping)

    def delivering(self) -> AbstractContextManager[None]:
        """Inside, code may set or add to `weight.grad` as on a plain model. On leaving, that is given to `deliver`."""
        return late.delivering(self._view)

    def _hook(self, fn: Callable[[Gradients], object]) -> Callable[[], object]:
        if not callable(fn):
            raise BadValueError(f"a hook is a function that takes the Gradients, not {type(fn).__name__}.")
        self._view.tap.require_attached()
        return lambda: fn(self)

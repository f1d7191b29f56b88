"""The object that users hold. Each method checks its arguments inside a call, and leaves the work to `ops`."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import nn

from gradtap import text
from gradtap.api import late
from gradtap.api.reading import Reading
from gradtap.comm.call import Call
from gradtap.engines.state import per_element_keys
from gradtap.errors import BadValueError, PhaseError
from gradtap.kernels.measure import fingerprints
from gradtap.layout.catalog import Entry, Key, Slot
from gradtap.ops import arguments, combine, edit, statistics
from gradtap.ops.arguments import shown
from gradtap.ops.materialize import materialized
from gradtap.ops.snapshot import TakeSnapshot
from gradtap.sources.base import Source
from gradtap.sources.state import OptimizerState
from gradtap.step.callbacks import Handle


class Gradients(Reading):
    """The gradients of a model under any engine, by the names and in the shapes of the unwrapped model.

    `attach` returns one. `select`, `weights` and `snapshot` return others, with the same reads and edits.

    Gradients can be edited from the first backward until the step; weights and snapshots at any moment. All ranks must
    make the same edit with the same arguments. A bad argument raises on all of them before anything is written.
    """

    @property
    def step(self) -> int:
        """The number of finished optimizer steps, skipped ones included. Local, at any moment."""
        return self._view.tap.step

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

    # Edits

    def __setitem__(self, key: Key, value: torch.Tensor) -> None:
        """Replace one. All ranks must pass the same full tensor."""
        self.update({key: value})

    def update(self, mapping: Mapping[Any, torch.Tensor]) -> None:
        """Replace several, by name or parameter. All ranks must pass the same full tensors."""
        with self._view.call("update()") as call:
            given = self._tensors(call, mapping, arguments.whole)
            access = self._view.write(call, list(given))
        access.require_creatable()
        edit.assign(access.source, given)

    def scale_(self, factor: float | torch.Tensor | Mapping[Any, float | torch.Tensor]) -> Gradients:
        """Multiply all by a factor, or some by their own. All ranks must call it."""
        with self._view.call(f"scale_({shown(factor)})") as call:
            if isinstance(factor, Mapping):
                factors = arguments.by_entry(factor, self._view.find_editable, arguments.factor)
            else:
                factors = dict.fromkeys(self._view.entries, arguments.number(factor, "the factor"))
            call.require_same(list(factors.values()))
            editing = self._view.edit(call, list(factors))
        editing.apply(edit.scale(factors), linear=True)
        return self

    def mask_(self, mapping: Mapping[Any, torch.Tensor]) -> Gradients:
        """Keep where a mask is true and write zeros elsewhere, over a NaN too. Masks broadcast. All ranks must call."""
        with self._view.call("mask_()") as call:
            given = self._tensors(call, mapping, arguments.mask)
            editing = self._view.edit(call, list(given))
        editing.apply(edit.mask(given), linear=True)
        return self

    def clip_value_(self, limit: float) -> Gradients:
        """Clamp every value to between `-limit` and `limit`. All ranks must call it."""
        with self._view.call(f"clip_value_({shown(limit)})") as call:
            call.require_same(bound := arguments.limit(limit, "the limit"))
            editing = self._view.edit(call)
        editing.apply(edit.clip_value(bound), linear=False)
        return self

    def zero_(self) -> Gradients:
        """Set all to zero. The step still runs, with its momentum and weight decay. All ranks must call it."""
        with self._view.call("zero_()") as call:
            editing = self._view.edit(call)
        editing.apply(edit.zero, linear=True)
        return self

    def clip_norm_(self, max_norm: float, ord: float = 2) -> float:
        """Scale all down to a joint norm of `max_norm`, and return the norm before. All ranks must call it.

        If the norm is not finite nothing is changed, so the engine's overflow check still sees the cause.
        """
        with self._view.call(f"clip_norm_({shown(max_norm)}, ord={shown(ord)})") as call:
            call.require_same(bound := arguments.limit(max_norm, "max_norm"))
            order, editing = arguments.order(ord), self._view.edit(call)
            norms = statistics.Norms(call, editing.access, order)
        norm = statistics.total_norm(norms.finish(), order)
        if math.isfinite(norm) and (factor := bound / (norm + 1e-6)) < 1:  # as torch's clip_grad_norm_
            editing.apply(edit.scale(dict.fromkeys(editing.access.entries, factor)), linear=True)
        return norm

    def skip_step(self) -> None:
        """Have the coming step drop the whole gradient, and leave weights and optimizer state as they are.

        All ranks must call it, after a backward or in a `before_step` hook. The loop must still call the step.
        """
        tap = self._view.tap
        with tap.call("skip_step()"):
            tap.require_steps("skip_step")
            tap.gradients.require_writable([])
        tap.lifecycle.skip_step()

    # Between gradients, weights and snapshots

    def snapshot(self) -> Gradients:
        """An unscaled copy that stays sharded and outlives the step. All ranks must call it, when a read would work."""
        with self._view.call("snapshot()") as call:
            access = self._view.read(call)
            taking = TakeSnapshot(call, access, self._view.tap.engine.device)
        binding, stored = self._view.tap.binding, taking.finish()
        stored.serial = f"snapshot {next(binding.snapshots)} of {binding.clock.label}"
        return Gradients(self._view.narrowed(access.entries).of(stored))

    def dot(self, other: Gradients) -> float:
        """The inner product with the same parameters of `other`. All ranks must call it."""
        return self._pair("dot()", other, writing=False).products()[0]

    def cosine(self, other: Gradients) -> float:
        """The cosine of the angle to the same parameters of `other`; 0.0 if either is zero. All ranks must call it."""
        product, mine, theirs = self._pair("cosine()", other, writing=False).products()
        return product / (math.sqrt(mine) * math.sqrt(theirs)) if mine and theirs else 0.0

    def add_(self, other: Gradients, alpha: float = 1) -> Gradients:
        """Add `alpha` times the same parameters of `other`. All ranks must call it."""
        pair = self._pair(f"add_(alpha={shown(alpha)})", other, writing=True, alpha=alpha)
        pair.apply(combine.add(arguments.number(alpha, "alpha")), creates=True)
        return self

    def mul_(self, other: Gradients) -> Gradients:
        """Multiply by the same parameters of `other`, element by element. All ranks must call it."""
        self._pair("mul_()", other, writing=True).apply(combine.multiply, creates=False)
        return self

    def copy_(self, other: Gradients) -> Gradients:
        """Take the values of the same parameters of `other`. All ranks must call it."""
        self._pair("copy_()", other, writing=True).apply(combine.copy, creates=True)
        return self

    # For unmodified code

    def materialize(self) -> AbstractContextManager[None]:
        """Inside, the selected parameters look like a plain model's: a full fp32 `p` with a full `p.grad`.

        On leaving, what was changed is written back; after an exception, nothing is. After the step it needs `keep`,
        and only weights may change; `weights.materialize()` shows no gradients, and works at any moment. All ranks
        must enter, and make the same changes. Do not run the engine's forward inside.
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
            with view.tap.materializing(), binding.engine.standing_in(parameters):
                yield

        return materialized(view.call, choose, stand_in, binding.engine.device)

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

    def _tensors(
        self, call: Call, mapping: object, check: Callable[[Entry, Any], torch.Tensor]
    ) -> dict[Entry, torch.Tensor]:
        given = arguments.by_entry(mapping, self._view.find_editable, check)
        if call.ranks.has_peers:
            call.require_same(fingerprints(list(given.values())))
        return given

    def _pair(self, request: str, other: object, *, writing: bool, alpha: object = 1) -> combine.Pair:
        view = self._view
        with view.call(request) as call:
            call.require_same(arguments.number(alpha, "alpha"))
            if not isinstance(other, Gradients):
                raise BadValueError(
                    f"{request} takes gradients, weights or a snapshot from gradtap, not {type(other).__name__}. "
                    "For tensors, use update(...) or materialize()."
                )
            entries = view.entries
            left = view.write(call, entries) if writing else view.read(call, entries)
            pair = combine.Pair(call, left, other._view.read_for(view, call, entries))
        return pair

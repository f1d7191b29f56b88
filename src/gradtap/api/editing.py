"""The edits of the object that users hold."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

import torch

from gradtap.api.reading import Reading, widest
from gradtap.comm.call import Call
from gradtap.engines.events import Event
from gradtap.errors import BadValueError
from gradtap.kernels.measure import fingerprints
from gradtap.layout.catalog import Entry, Key
from gradtap.ops import arguments, combine, edit, statistics
from gradtap.ops.arguments import shown
from gradtap.ops.elementwise import Elementwise
from gradtap.ops.restore import Restore
from gradtap.ops.save import Saved
from gradtap.ops.transform import Transform

Self = TypeVar("Self", bound="Editing")


class Editing(Reading):
    """Gradients can be edited from the first backward until the step; weights, state and snapshots at any moment.

    All ranks must make the same edit with the same arguments. A bad argument raises on all of them before anything is
    written.
    """

    def __setitem__(self, key: Key, value: torch.Tensor) -> None:
        """Replace one. All ranks must pass the same full tensor."""
        self.update({key: value})

    def update(self, mapping: Mapping[Any, torch.Tensor]) -> None:
        """Replace several, by name or parameter. All ranks must pass the same full tensors."""
        with self._view.call("update()") as call:
            given = self._tensors(call, mapping, arguments.whole)
            access = self._view.write(call, list(given))
            given = edit.apart_from(access, given)
        access.require_creatable()
        edit.assign(access.source, given)

    def scale_(self: Self, factor: float | torch.Tensor | Mapping[Any, float | torch.Tensor]) -> Self:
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

    def mask_(self: Self, mapping: Mapping[Any, torch.Tensor] | Reading) -> Self:
        """Keep where a mask is true and write zeros elsewhere, over a NaN too. All ranks must call it.

        The masks are tensors by name, which broadcast, or a snapshot, which is true where it is not zero. A parameter
        that has no mask stays as it is.
        """
        if isinstance(mapping, Reading):
            self._mask_by(mapping)
            return self
        with self._view.call("mask_()") as call:
            given = self._tensors(call, mapping, arguments.mask)
            editing = self._view.edit(call, list(given))
        editing.apply(edit.mask(given), linear=True)
        return self

    def clip_value_(self: Self, limit: float) -> Self:
        """Clamp every value to between `-limit` and `limit`. All ranks must call it."""
        self._clipping_begins(by_norm=False)
        with self._view.call(f"clip_value_({shown(limit)})") as call:
            call.require_same(bound := arguments.limit(limit, "the limit"))
            editing = self._view.edit(call)
        editing.apply(edit.clip_value(bound), linear=False)
        return self

    def zero_(self: Self) -> Self:
        """Set all to zero. The step still runs, with its momentum and weight decay. All ranks must call it."""
        with self._view.call("zero_()") as call:
            editing = self._view.edit(call)
        editing.apply(edit.zero, linear=True)
        return self

    def clip_norm_(self, max_norm: float, ord: float = 2) -> float:
        """Scale all down to a joint norm of `max_norm`, and return the norm before. All ranks must call it.

        If the norm is not finite nothing is changed, so the engine's overflow check still sees the cause.
        """
        self._clipping_begins(by_norm=True)
        with self._view.call(f"clip_norm_({shown(max_norm)}, ord={shown(ord)})") as call:
            call.require_same(bound := arguments.limit(max_norm, "max_norm"))
            order, editing = arguments.order(ord), edit.Edit(call, self._view.write(call, is_read=True))
            norms = statistics.Norms(call, editing.access, order)
        norm = statistics.total_norm(norms.finish(), order)
        if math.isfinite(norm) and (factor := bound / (norm + 1e-6)) < 1:  # as torch's clip_grad_norm_
            editing.apply(edit.scale(dict.fromkeys(editing.access.entries, factor)), linear=True)
        return norm

    def _clipping_begins(self, *, by_norm: bool) -> None:
        view = self._view
        if view.source is view.tap.gradients and view.tap.is_bound:
            is_alike = by_norm and view.chosen is None
            view.tap.lifecycle.report(Event.CLIPPING_BEGAN if is_alike else Event.PARTIAL_CLIPPING_BEGAN)

    def add_noise_(self: Self, std: float, seed: int) -> Self:
        """Add Gaussian noise, also where there was no gradient. All ranks must call it.

        It depends on the names, the positions and `seed` alone, so it is the same on every engine and world size, and
        no generator moves. Pass another seed in each step, such as `grads.step`.
        """
        with self._view.call(f"add_noise_({shown(std)}, seed={shown(seed)})") as call:
            if not 0 <= (size := arguments.number(std, "std")) < math.inf:
                raise BadValueError(f"std must be finite, and zero or more, not {size}.")
            call.require_same((size, key := arguments.integer(seed, "seed")))
            editing = self._view.edit(call)
        editing.apply(edit.noise(size, key), linear=False, creates=True)
        return self

    # With other gradients, weights, state, updates or snapshots

    def add_(self: Self, other: Reading, alpha: float = 1) -> Self:
        """Add `alpha` times the same parameters of `other`. All ranks must call it."""
        with self._view.call(f"add_(alpha={shown(alpha)})") as call:
            call.require_same(factor := arguments.number(alpha, "alpha"))
            operands = self._operands(call, "add_()", [other], writing=True)
        operands.apply(combine.add(factor), creates=True)
        return self

    def mul_(self: Self, other: Reading) -> Self:
        """Multiply by the same parameters of `other`, element by element. All ranks must call it."""
        with self._view.call("mul_()") as call:
            operands = self._operands(call, "mul_()", [other], writing=True)
        operands.apply(combine.multiply, creates=False)
        return self

    def copy_(self: Self, other: Reading | Saved) -> Self:
        """Take the values of the same parameters of `other`, which may be from `gradtap.load`. All ranks must call it.

        Each rank reads only its own part of a file, whichever engine and number of ranks wrote it.
        """
        if isinstance(other, Saved):
            with self._view.call("copy_() from a file") as call:
                restore = Restore(call, self._view.write(call), other)
            with self._view.call("copy_(), reading the file"):
                restore.finish()
            return self
        with self._view.call("copy_()") as call:
            operands = self._operands(call, "copy_()", [other], writing=True)
        operands.apply(combine.copy, creates=True)
        return self

    # With a function of your own

    def apply_(self: Self, fn: Callable[..., torch.Tensor], *others: Reading) -> Self:
        """Replace each value by an elementwise `fn(values, *other_values)`. All ranks must call it.

        `fn` gets unscaled 1-D copies of some of this rank's values at a time, and first a few made-up ones, which show
        whether it is elementwise. If it raises on later ones, all ranks raise, and some values have been replaced.
        """
        with self._view.call("apply_()") as call:
            operands = self._operands(call, "apply_()", others, writing=True)
            operation = Elementwise(call, fn, len(others), widest(operands.entries), self._view.tap.engine.device)
        operands.apply(operation, creates=False)
        with self._view.call("the end of apply_()"):
            if operation.failure is not None:
                raise operation.failure
        return self

    def transform_(self: Self, fn: Callable[[str, torch.Tensor], torch.Tensor]) -> Self:
        """Replace each tensor by `fn(name, full_tensor)`, which runs on one rank only. All ranks must call it.

        A parameter always goes to the same rank, balanced by size, so what `fn` remembers by name is sharded too. `fn`
        must not communicate. If it raises, all ranks raise, and the buckets of earlier rounds stay replaced.
        """
        view = self._view
        with view.call("transform_()") as call:
            transform = Transform(call, view.write(call, is_read=True), fn, view.tap.engine.device)
        transform.run(view.tap.owners, lambda: view.call("transform_(), running its function"))
        return self

    def _mask_by(self, other: Reading) -> None:
        with self._view.call("mask_() by a snapshot") as call:
            if not (entries := list(filter(other._view.covers, self._view.entries))):
                raise BadValueError("the mask has none of this selection's parameters. Compare their .names.")
            operands = self._operands(call, "mask_()", [other], writing=True, entries=entries)
        operands.apply(combine.mask, creates=False)

    def _tensors(
        self, call: Call, mapping: object, check: Callable[[Entry, Any], torch.Tensor]
    ) -> dict[Entry, torch.Tensor]:
        given = arguments.by_entry(mapping, self._view.find_editable, check)
        if call.ranks.has_peers:
            call.require_same(fingerprints(list(given.values())))
        return given

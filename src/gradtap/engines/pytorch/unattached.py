"""The parameters that an optimizer steps which is not attached. It may step, unscale or clear them at any time."""

from __future__ import annotations

from collections.abc import Sequence

from gradtap.engines.base import Engine
from gradtap.engines.pytorch.scaler import Scaling
from gradtap.engines.pytorch.slots import TorchSlot
from gradtap.engines.refusals import unsupported
from gradtap.internals import Tensor

_ATTACH_ALL = "Attach to a list of all the optimizers"


class Unattached:
    def __init__(self, engine: Engine[TorchSlot], scaling: Scaling) -> None:
        self._engine, self._scaling = engine, scaling
        self._versions: dict[TorchSlot, int] = {}
        """Of each parameter, its count of writes when backward reached it."""

    def arrived(self, slot: TorchSlot) -> None:
        self._versions[slot] = Tensor.version(slot.parameter)

    def forget(self) -> None:
        self._versions.clear()

    def require_untouched(self, slots: Sequence[TorchSlot]) -> None:
        for slot in slots if self._versions else ():
            if slot not in self._versions or slot in self._engine.backward.withheld:
                continue
            if self._scaling.unscaled_another() or (slot.placement.numel and not slot.gradient(1.0)):
                what = f"reading {slot.names[0]!r} after another optimizer has unscaled or cleared it"
                mend = f"{_ATTACH_ALL}, or narrow the call to this one's parameters with select(...)."
                raise unsupported(self._engine, what, mend)

    def require_unstepped(self, slots: Sequence[TorchSlot]) -> None:
        """No slots stand for all, as in a skipped step."""
        for slot, version in self._versions.items():
            if Tensor.version(slot.parameter) != version and (not slots or slot in slots):
                what = f"editing or skipping after another optimizer has stepped {slot.names[0]!r}"
                raise unsupported(self._engine, what, f"{_ATTACH_ALL}, or to the one that steps first.")

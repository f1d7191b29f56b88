"""What backward was called on. Autograd tells no hook, so it is read from the frame that has called autograd."""

from __future__ import annotations

import sys
import weakref
from collections.abc import Iterator, Sequence
from typing import Any

import torch

from gradtap.catching import catching
from gradtap.engines.leaves import current_task
from gradtap.internals import Autograd, DTensor

_TORCHS, _MEGATRONS = Autograd.run_backward(torch.autograd).__code__, "custom_backward"


class Pass:
    """One call of autograd by the script. It may be of `torch.autograd.grad`, or another model's backward."""

    def __init__(self, root: torch.Tensor) -> None:
        self.root = weakref.ref(root)
        self.micro_batch = 0
        self.part_of: object = None
        """The `Losses.values` that it has added to."""


class Losses:
    """Those of the backwards that make up the present gradient."""

    def __init__(self) -> None:
        self.values: list[torch.Tensor | None] = []
        """With the loss scale, and on the device. None for a backward from a stage's output, and the like."""
        self.has_failed = False
        """Whether one is missing from them."""
        self.is_told = False
        """Whether the adapter calls `note` itself."""
        self._last: Pass | None = None
        self._running: tuple[int, Pass | None] | None = None
        self._noted_task: int | None = None

    def clear(self) -> None:
        self.values, self._noted_task, self.has_failed = [], None, False

    def running(self) -> Pass | None:
        """From inside autograd. None if there is no telling."""
        if self._running is None or self._running[0] != current_task():
            self._running = current_task(), None if self.is_told else self._pass_of(running_backward()[0])
        return self._running[1]

    def note_running(self, divisor: int) -> None:
        """From inside a backward that reaches the parameters."""
        if not self.is_told and (task := current_task()) != self._noted_task:
            self._noted_task = task
            with catching(lambda _: setattr(self, "has_failed", True)):
                self.note(*running_backward(), divisor)

    def note(self, roots: Sequence[Any], gradients: Sequence[Any] = (), divisor: int = 1) -> None:
        roots = [root for root in roots if isinstance(root, torch.Tensor)]
        if (found := self._pass_of(roots)) is None or found.part_of is self.values:
            return
        found.micro_batch, found.part_of = len(self.values), self.values
        weights = [*gradients, *[None] * len(roots)]
        # Megatron leaves one element of a stage's output, whose gradient is whole.
        scalars = ((root, weight) for root, weight in zip(roots, weights, strict=False) if root.numel() == 1)
        terms = [_term(root, weight) for root, weight in scalars if weight is None or weight.numel() == 1]
        total = sum(terms[1:], terms[0]) if terms else None
        self.values.append(total if total is None or divisor == 1 else total / divisor)

    def _pass_of(self, roots: Sequence[Any]) -> Pass | None:
        """Reentrant checkpointing runs several tasks in one."""
        if (root := next((one for one in roots if isinstance(one, torch.Tensor)), None)) is None:
            return None
        if self._last is None or self._last.root() is not root:
            self._last = Pass(root)
        return self._last


def _term(root: Any, gradient: Any) -> torch.Tensor:
    value, factor = (getattr(one, DTensor.local.text, one) for one in (root, gradient))
    term: torch.Tensor = value.detach().reshape(()).to(torch.float32, copy=True)
    for at, placement in enumerate(getattr(root, "placements", ())):
        if placement.is_partial() and placement.reduce_op == "sum":  # The ranks' losses are averaged later.
            term *= root.device_mesh.size(at)
    return term if factor is None else term.mul_(factor.detach().reshape(()))


def running_backward() -> tuple[Sequence[Any], Sequence[Any]]:
    """The roots and their gradients. For an accelerator, autograd has a thread of its own."""
    calls = list(_calls(sys._getframe()))
    if not calls or not _is_from_script(calls[-1]):
        others = [found[-1] for frame in sys._current_frames().values() if (found := list(_calls(frame)))]
        calls = [call for call in others if _is_from_script(call)]
        calls = calls if len(calls) == 1 else []
    if not calls:
        return (), ()
    names = calls[-1].f_locals
    if calls[-1].f_code is _TORCHS:
        return names["t_outputs"], names["args"][0] if names["args"] else ()
    return [names.get("output")], [names.get("grad_output")]


def _calls(frame: Any) -> Iterator[Any]:
    while frame:
        if frame.f_code is _TORCHS or frame.f_code.co_name == _MEGATRONS:
            yield frame
        frame = frame.f_back


def _is_from_script(frame: Any) -> bool:
    """A stack that autograd has begun ends in a custom function's backward."""
    while frame.f_back:
        frame = frame.f_back
    return frame.f_code.co_name not in ("apply", "apply_boxed")

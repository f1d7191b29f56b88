"""Inside a process under `gradtap run` or `check`: where the marks arrive. Nothing here may stop the training."""

from __future__ import annotations

import itertools
import math
import os
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from gradtap.inject import calls, capture, dropout, frameworks, known, loops, notes, recording, trial
from gradtap.inject.orders import DIRECTORY, EVERY, OTHERS
from gradtap.layout.names import derives_from

__all__ = ["DIRECTORY", "EVERY", "handle"]

# After so many steps of optimizers that could not be attached to, a trial gives up.
_MOST_STEPS_UNSEEN = 20

_steps_unseen = itertools.count(1)


@torch.compiler.disable  # type: ignore[untyped-decorator]
def handle(event: str, /, *args: Any, **kwargs: Any) -> None:
    if DIRECTORY in os.environ or OTHERS in os.environ:
        with notes.excused():
            _EVENTS[event](*args, **kwargs)


def _optimizer_made(optimizer: Any, *_: object, **__: object) -> None:
    known.optimizers[id(optimizer)] = optimizer
    if known.orders().attach_early:
        calls.listen(_module_called)
    if known.orders().record:
        calls.listen(dropout.turn_off)
        calls.listen(recording.note_input)


def _module_called(module: nn.Module, *_: object) -> None:
    handle("forward_begins", module)


def _forward_begins(module: Any) -> None:
    loops.give_up_inside(module)
    if derives_from(module, "DeepSpeedEngine"):
        if module.optimizer is not None:
            frameworks.deepspeed_trains(module)
    elif derives_from(module, "_BaseDataParallel"):
        frameworks.megatron_forward(module)
    else:
        loops.forward_begins(module)


def _optimizer_steps(optimizer: Any) -> None:
    loops.optimizer_steps(optimizer)
    if _module_called in calls.listeners and all(one in known.seen for one in known.optimizers.values()):
        calls.stop_listening(_module_called)
    if known.orders().trial and not known.bound() and next(_steps_unseen) >= _MOST_STEPS_UNSEEN:
        trial.report(done=True)


def _clipping_begins(*args: Any, max_norm: Any = None, **_: object) -> None:
    """With a limit of infinity, a script is only asking for the norm."""
    if (args[1] if len(args) > 1 else max_norm) != math.inf:
        capture.clipping_begins()


_EVENTS: dict[str, Callable[..., None]] = {
    "trainer_starts": frameworks.trainer_starts,
    "fit_loop_starts": frameworks.fit_loop_starts,
    "deepspeed_made": frameworks.deepspeed_made,
    "deepspeed_trains": frameworks.deepspeed_trains,
    "boosted": frameworks.boosted,
    "megatron_optimizer_made": frameworks.megatron_optimizer_made,
    "megatron_trains": frameworks.megatron_trains,
    "megatron_forward": frameworks.megatron_forward,
    "schedule_steps": frameworks.schedule_steps,
    "loss_scaled": loops.loss_scaled,
    "backward_ended": loops.backward_ended,
    "scaler_steps": loops.scaler_steps,
    "optimizer_made": _optimizer_made,
    "forward_begins": _forward_begins,
    "optimizer_steps": _optimizer_steps,
    "clipping_begins": _clipping_begins,
}

"""Inside a process under `gradtap run` or `check`: where the marks arrive. Nothing here may stop the training."""

from __future__ import annotations

import functools
import itertools
import sys
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from gradtap.inject import calls, client, dropout, frameworks, known, loops, notes, presence, recording, trial
from gradtap.layout.names import derives_from

# After so many steps of optimizers that could not be attached to, a trial gives up.
_MOST_STEPS_UNSEEN = 20

_steps_unseen = itertools.count(1)


@torch.compiler.disable  # type: ignore[untyped-decorator]
def handle(event: str, /, *args: Any, **kwargs: Any) -> None:
    if _has_orders():
        with notes.excused():
            _EVENTS[event](*args, **kwargs)


@functools.cache
def _has_orders() -> bool:
    command = client.command()
    if command is None and notes.speaks():
        print("gradtap: the command that started this process has ended, so it runs without gradtap.", file=sys.stderr)
    if command and known.orders().trial:
        trial.begin(command)
    return command is not None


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


_EVENTS: dict[str, Callable[..., None]] = {
    "ranks_joined": presence.mark,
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
}

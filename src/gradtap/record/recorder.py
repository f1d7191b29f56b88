"""One `before_step` hook for several monitors: one pass over the gradient, one agreement, and one record.

A *task* has two halves. The first launches the measuring inside a call, on the training thread, and returns the second.
That one runs once the ranks have agreed on the call, on either thread, and may communicate.
"""

from __future__ import annotations

import contextlib
import functools
import json
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch

from gradtap import waiting
from gradtap.api.view import View
from gradtap.catching import catching
from gradtap.comm.background import BackgroundRanks, Moment
from gradtap.comm.call import Call
from gradtap.errors import GradtapError
from gradtap.layout.catalog import Entry
from gradtap.ops.statistics import Norms
from gradtap.record.meter import Meter
from gradtap.record.queue import Action, BackgroundQueue
from gradtap.record.sample import Sample
from gradtap.record.step import Needs, StepRecord
from gradtap.step.callbacks import Handle

Task = Callable[[Call], Action]

MOST_WAITING = 512
"""How many actions may wait for the other thread. Each holds a few small tables on the device."""

_NO_LEAD = 1 << 48
"""The first rank sends how far its step is ahead of the clock. This is added, since it may also be behind."""


class Recorder(Handle):
    """Its monitors are of the class `Monitor`, which describes what is asked of them."""

    def __init__(self, view: View) -> None:
        self._view, self._tap, self._meter = view, view.tap, Meter(view)
        self.monitors: list[Any] = []
        self._agreed: dict[Any, Sequence[Entry]] = {}
        self._open: tuple[StepRecord, list[Any]] | None = None
        self._released: StepRecord | None = None
        self._before_trainer: Sample | None = None
        self._missed = 0
        """How many steps the other thread knows this rank to have left out."""
        self._is_deferred = False
        """Whether this step's tasks are finished by the other thread."""
        self._background: tuple[BackgroundRanks, BackgroundQueue] | None = None
        callbacks = view.tap.callbacks
        super().__init__(
            (callbacks.settled, functools.partial(self._observe, self._meter.backward_ended)),
            (callbacks.clipping, functools.partial(self._observe, self._clipping_begins)),
            (callbacks.announced, functools.partial(self._observe, self._step_announced)),
            (callbacks.before_step, self._before_step),
            (callbacks.ready, self._hooks_ran),
            (callbacks.released, self._release),
            (callbacks.clipping_in_step, self._clipped_in_step),
            (callbacks.after_step, self._release),
            (callbacks.unbound, self.close),
        )

    @classmethod
    def of(cls, view: View) -> Recorder:
        """A hook in between may edit the gradient, so only the last hook can take on another monitor."""
        last = next(reversed(view.tap.callbacks.before_step), None)
        return last if isinstance(last, Recorder) and last._view == view else cls(view)

    def add(self, monitor: Any) -> None:
        self._tap.observe_clipping()
        self.monitors = sorted([*self.monitors, monitor], key=lambda one: one.priority)

    def discard(self, monitor: Any) -> None:
        self.monitors = [one for one in self.monitors if one is not monitor]
        if not self.monitors:
            self.close()
            self.remove()

    # For monitors

    def run(self, request: str, task: Task, failed: Callable[[Exception], object], turn: int = 0) -> None:
        """Collective. `turn` orders the tasks of one step."""
        if not self._is_deferred:
            with catching(failed):
                with self._call(request, turn) as call:
                    finish = task(call)
                finish()
            return
        ranks, queue = self._started()
        if not ranks.is_open:  # By the first step, the ranks have finished attaching.
            ranks.open(f"gradtap/{self._tap.binding.token}/{next(self._tap.binding.background_numbers)}")
        if not queue.has_room(MOST_WAITING):
            failed(GradtapError("another rank, or the device, is too far behind the training."))
            return
        call = self._call(request, turn)
        errors: list[Exception] = []
        # The frames of an error would keep the gradient alive.
        with catching(lambda error: errors.append(error.with_traceback(None))), waiting.forbidden():
            self._tap.catalog  # noqa: B018 - notices parameters that were frozen or unfrozen
            finish = task(call)

        def conclude() -> None:
            with catching(failed):
                with call:
                    if errors:
                        raise errors[0]
                finish()

        queue.put(conclude)

    def take_agreement(self, monitor: Any) -> Sequence[Entry] | None:
        """If the ranks have met for this monitor before the step, on the training thread: the entries that they had."""
        return self._agreed.pop(monitor, None)

    @property
    def are_uneven(self) -> bool:
        """Whether the ranks may count their steps differently, and so cannot tell alone which one is due."""
        return self._tap.may_leave_steps_out or bool(self._background and self._background[0].are_uneven)

    def last_sample(self) -> Sample | None:
        return self._meter.last_sample()

    def later(self, action: Action) -> None:
        """Run `action` on the other thread, once the records so far are filled in. It must not communicate."""
        if (queue := self._started()[1]).has_room(2 * MOST_WAITING):
            queue.put(action)

    def drain(self) -> None:
        if self._tap.is_bound:
            self._release()
        if self._background:
            self._background[1].drain()

    def close(self) -> None:
        """A trainer builds a new engine for each run, with ranks of its own."""
        self.drain()
        if self._background:
            self._background[1].stop()
        self._background, self._missed = None, 0
        self._meter.forget()

    # The moments of a step

    def _observe(self, action: Action) -> None:
        """The same error will be met at the step, where all ranks hear of it."""
        if any(needs.statistics for needs in self._due().values()):
            with catching(), self._launching():
                action()

    def _clipping_begins(self) -> None:
        def new_call() -> Call:
            self._choose_thread(due)
            return self._call("a measurement")

        self._meter.clipping_begins(_joined(due := self._due()), new_call)

    def _step_announced(self) -> None:
        self._meter.step_announced(has_hooks_before=next(iter(self._tap.callbacks.before_step)) is not self)

    def _before_step(self) -> None:
        self._release()
        self._agreed, self._released, tap = {}, None, self._tap
        try:
            due = self._due() if tap.is_bound else {}
            if any(needs.statistics for needs in due.values()):
                self._record(due)
        finally:
            self._meter.step_passed()

    def _record(self, due: dict[Any, Needs]) -> None:
        record = StepRecord(self._tap.step, self._tap.binding.clock.steps)
        errors: list[Exception] = []

        def failed(error: Exception) -> None:
            errors.append(error)
            for monitor in due:
                monitor.on_failure(record, error)

        self._choose_thread(due)
        request = " and ".join(dict.fromkeys(monitor.request for monitor, needs in due.items() if needs.statistics))
        self.run(request, functools.partial(self._measure, record, due), failed)
        if errors and not self._is_deferred:
            if self._tap.excuses(errors[0]):
                return
            required = {monitor: needs for monitor, needs in due.items() if not monitor.is_optional}
            has_others = any(needs.statistics and monitor.is_optional for monitor, needs in due.items())
            if required and has_others and not record.is_agreed:  # All ranks know, and it may be the others' fault.
                self._record(required)
            elif required:
                raise errors[0]
            return
        self._open, self._before_trainer = (record, list(due)), None
        for monitor in due:
            if monitor.is_active:
                with catching(functools.partial(monitor.on_failure, record)) if monitor.is_optional else _NOTHING:
                    monitor.on_step(record)

    def _measure(self, record: StepRecord, due: dict[Any, Needs], call: Call) -> Action:
        view, tap, needs, is_deferred = self._view, self._tap, _joined(due), self._is_deferred
        read = self._meter.prepare(call, needs, self._call)
        weights = Norms(call, view.of(tap.weights).read(call), 2) if needs.weight_norms else None
        clock, entries = tap.binding.clock, view.entries
        lead = call.from_first(_NO_LEAD + tap.step - clock.steps)
        loss_scale, backward = tap.engine.loss_scale(), tap.engine.backward
        record.arrivals = list(backward.arrivals) if backward.arrives_in_order else []
        # An audit that has failed on one rank may be due there alone, which must not fail the call.
        has_others = call.share([others := not all(one.statistics for one in due.values()), not others])
        own_steps = clock.steps - clock.missed
        counts_steps = not tap.lifecycle.has_counter
        for monitor in due:
            monitor.prepare(call)

        def finish() -> None:
            record.is_agreed = True
            self._agreed.update({} if is_deferred or all(has_others.resolve()) else dict.fromkeys(due, entries))
            call.exchange_tables()
            record.count = record.count if is_deferred else clock.steps  # It may have caught up with other ranks.
            if isinstance(call.ranks, BackgroundRanks) and call.ranks.are_uneven:
                # The clock is the training thread's, and cannot be moved from here.
                with call.communicating():
                    most = int(
                        call.ranks.max(torch.tensor([max(own_steps + self._missed, record.count)], device="cpu"))
                    )
                self._missed, record.missed = most - own_steps, most - record.count
            record.step = lead() - _NO_LEAD + record.count + record.missed * counts_steps
            record.loss_scale = float(loss_scale)
            with call.communicating() if weights and not weights.is_exchanged else _NOTHING:
                record.weight_norms = weights.finish() if weights else ()
            record.gradient = read()

        return finish

    def _hooks_ran(self) -> None:
        self._before_trainer = self._trainer_sample() if self._open else None

    def _release(self) -> None:
        opened, self._open = self._open, None
        if opened is None:
            return
        record, monitors = opened
        self._released, record.skipped = record, self._tap.lifecycle.skipped
        if (before := self._before_trainer) and (after := self._trainer_sample()):
            record.later_clip = functools.partial(before.factor_to, after)
        for monitor in monitors:
            with catching(functools.partial(monitor.on_failure, record)):
                monitor.on_release(record)

    def _clipped_in_step(self) -> None:
        if self._released and len(self._tap.engine.optimizers) > 1:
            self._released.later_clip = lambda: math.nan

    def _trainer_sample(self) -> Sample | None:
        if self._tap.trainer_steps and self._tap.binding.ranks.rank == 0:
            with catching(), self._launching():
                return self._meter.sample()
        return None

    # The two threads

    def _due(self) -> dict[Any, Needs]:
        return {monitor: needs for monitor in self.monitors if (needs := monitor.needs()) is not None}

    def _choose_thread(self, due: dict[Any, Needs]) -> None:
        """A monitor that waits for the figures anyway gets them for all."""
        self._is_deferred = all(monitor.in_background or not needs.statistics for monitor, needs in due.items())
        with catching():
            self._is_deferred = self._is_deferred and self._meter.can_defer()

    def _launching(self) -> contextlib.AbstractContextManager[None]:
        waits = any(needs.statistics and not monitor.in_background for monitor, needs in self._due().items())
        return _NOTHING if waits else waiting.forbidden()

    def _call(self, request: str, turn: int = 0) -> Call:
        tap = self._tap
        if not self._is_deferred:
            tap.catalog  # noqa: B018 - notices parameters that were frozen or unfrozen
            return tap.monitors_call(request, patient=any(monitor.is_patient for monitor in self._due()))
        now, gradients = tap.binding.clock.now(), tap.engine.backward.window
        since = now.steps_since_collective, turn
        moment = Moment((now.steps, turn), now.collectives, since, gradients, tap.may_leave_steps_out)
        return Call(self._started()[0], request, json.dumps(moment), tap.timeout)

    def _started(self) -> tuple[BackgroundRanks, BackgroundQueue]:
        if self._background is None:
            ranks = BackgroundRanks(self._tap.binding.ranks.group, self._tap.engine.device)
            self._background = ranks, BackgroundQueue(self, ranks.device, ranks.close)
        return self._background


_NOTHING = contextlib.nullcontext()


def _joined(due: dict[Any, Needs]) -> Needs:
    return Needs(*map(any, zip(*due.values(), strict=True)))

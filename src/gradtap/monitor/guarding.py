"""`guard`: skipping a step whose gradient is not finite, or far larger than the recent ones."""

from __future__ import annotations

import json
import math
import statistics
import struct
from dataclasses import asdict, dataclass, field
from typing import Any

from gradtap.api.gradients import Gradients
from gradtap.api.view import View
from gradtap.engines.events import Phase
from gradtap.monitor.arguments import monitored
from gradtap.monitor.meter import Meter
from gradtap.monitor.warning import warn
from gradtap.ops import arguments
from gradtap.step.callbacks import Handle

KEY, VERSION = "gradtap_guard", 1
"""The history is one string under this key in the optimizer's first parameter group, which every checkpoint holds."""

# So many norms are needed before one is judged.
_LEAST_HISTORY = 10

# The deviation counts as at least this share of the mean, or a steady run would skip on a ripple.
_LEAST_DEVIATION = 0.01

# So many spikes among so many steps are no spikes, but the new level.
_MOST_SPIKES, _RECENT = 5, 16


def guard(grads: Gradients, *, sigma: float = 6.0, window: int = 128) -> Guard:
    """Skip each step whose gradient's norm is not finite, or stands `sigma` deviations above the recent ones.

    All ranks must call it, at any moment, and they all skip alike. It judges the norm before the script's clipping.
    The history is saved and loaded with the optimizer's state. When large norms keep coming, they become the new level.

    Args:
        grads: What `attach` or `select` returned. The whole step is skipped, whichever parameters are judged.
        sigma: How many standard deviations above their mean a norm may stand.
        window: How many of the last applied steps make up the recent ones.

    Returns:
        A handle with `skipped`, the numbers of the steps that it has skipped, and a `remove()` to call on all ranks.
    """
    view, sigma = monitored(grads, "guard"), arguments.positive(sigma, "sigma")
    window = arguments.integer(window, "window", 2)
    view.tap.require_steps("guard()")
    return Guard(view, sigma, window)


@dataclass
class _History:
    applied: list[float] = field(default_factory=list)
    recent: list[tuple[float, bool]] = field(default_factory=list)
    """The last finite norms, each with whether it was skipped."""


class Guard(Handle):
    """The handle of a guard."""

    def __init__(self, view: View, sigma: float, window: int) -> None:
        self._view, self._sigma, self._window = view, sigma, window
        self._meter, self._history, self._stored = Meter(view, histograms=False), _History(), ""
        self._key = KEY if view.selection is None else f"{KEY}_{len(view.selection)}"
        self.skipped: list[int] = []
        """The steps that this handle has skipped, as `grads.step` numbers them."""
        callbacks = view.tap.callbacks
        super().__init__(
            (callbacks.settled, self._meter.backward_ended),
            (callbacks.clipping, self._meter.clipping_begins),
            (callbacks.announced, self._meter.step_announced),
            (callbacks.before_step, self._judge),
            (callbacks.released, self._hide),
            (callbacks.concluded, self._store),
        )
        view.tap.observe_clipping()
        if view.tap.is_bound:  # Distributed checkpointing loads only the keys that are there already.
            self._load()
            self._store()

    def __repr__(self) -> str:
        return f"<Guard: skipped {self.skipped}>"

    def _judge(self) -> None:
        tap = self._view.tap
        if not tap.is_bound:
            return
        try:
            with self._view.call(f"guard(sigma={self._sigma}, window={self._window})") as call:
                self._load()
                read = self._meter.prepare(call, after_hooks=next(iter(tap.callbacks.before_step)) is not self)
                # Ranks may have loaded different checkpoints, or none, and must still decide alike.
                bits = call.from_first(int.from_bytes(struct.pack("d", self._limit()), "little"))
            norm = read().norm
        finally:
            self._meter.step_passed()
        (limit,) = struct.unpack("d", bits().to_bytes(8, "little"))
        if math.isfinite(norm):
            self._history.recent = [*self._history.recent, (norm, norm > limit)][-_RECENT:]
            if norm > limit:
                self._skip(f"its norm of {norm:.4g} is above the limit of {limit:.4g}, at {self._sigma:g} deviations")
            else:
                self._history.applied = [*self._history.applied, norm][-self._window :]
            self._follow_level()
        elif tap.engine.loss_scale() == 1:  # Under a loss scale the engine skips it, and has to lower the scale.
            self._skip("its gradient is not finite")

    def _limit(self) -> float:
        norms = self._history.applied[-self._window :]
        if len(norms) < min(_LEAST_HISTORY, self._window) or not (mean := statistics.fmean(norms)):
            return math.inf
        deviation = math.sqrt(math.fsum((norm - mean) ** 2 for norm in norms) / (len(norms) - 1))
        return mean + self._sigma * max(deviation, _LEAST_DEVIATION * mean)

    def _follow_level(self) -> None:
        history = self._history
        if sum(was_skipped for _, was_skipped in history.recent) >= _MOST_SPIKES:
            history.applied, history.recent = [norm for norm, _ in history.recent][-self._window :], []
            self._warn("large norms keep coming, so guard takes them for the new level, and lets the next ones pass.")

    def _skip(self, reason: str) -> None:
        tap = self._view.tap
        tap.lifecycle.skip_step(f"guard: {reason}")
        self.skipped.append(tap.step)
        if (count := len(self.skipped)) < 8 or count.bit_count() == 1:
            later = f" That makes {count}; the next warning comes at {2 * count}." * (count >= 8)
            self._warn(f"guard skips step {tap.step}: {reason}.{later}")

    def _warn(self, message: str) -> None:
        if self._view.tap.binding.ranks.rank == 0:
            warn(message)

    def _groups(self) -> list[dict[str, Any]]:
        """An engine's checkpoint holds the groups of its own optimizer, or those of the one inside."""
        engine = self._view.tap.engine
        optimizers = [*engine.torch_optimizers(), *engine.optimizers]
        return [groups[0] for optimizer in optimizers if (groups := getattr(optimizer, "param_groups", None))]

    def _load(self) -> None:
        """A string other than the last one stored has come from a checkpoint."""
        stored = (group.get(self._key, self._stored) for group in self._groups())
        if text := next((text for text in stored if text != self._stored), ""):
            self._stored, loaded = text, json.loads(text)
            if loaded.pop("version") == VERSION:
                self._history = _History(**loaded)
            else:
                self._warn("a newer gradtap wrote the guard's history in this checkpoint, so the guard starts afresh.")

    def _store(self) -> None:
        self._stored = json.dumps({"version": VERSION, **asdict(self._history)})
        for group in self._groups():
            group[self._key] = self._stored

    def _hide(self) -> None:
        """A compiled optimizer is compiled anew whenever a value in its groups differs, so it is shown a blank."""
        if self._view.tap.lifecycle.phase is Phase.STEPPING:
            self._load()
            for group in self._groups():
                group[self._key] = ""

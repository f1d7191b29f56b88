"""`guard`: skipping a step whose gradient is not finite, or far larger than the recent ones."""

from __future__ import annotations

import functools
import math
import statistics
import struct
from typing import Any

from gradtap.api.gradients import Gradients
from gradtap.api.view import View
from gradtap.catching import catching
from gradtap.comm.call import Call
from gradtap.engines.events import Phase
from gradtap.engines.hooks import WeakHook
from gradtap.findings.warning import warn
from gradtap.kernels import measure
from gradtap.kernels.blocks import numbers_on
from gradtap.layout.pieces import is_reduced
from gradtap.monitors import guard_history
from gradtap.monitors.arguments import monitored
from gradtap.monitors.guard_history import History
from gradtap.monitors.guard_statistics import RunningStatistics
from gradtap.monitors.turns import for_each_turn
from gradtap.ops import arguments
from gradtap.record.monitor import Monitor
from gradtap.record.step import StepRecord
from gradtap.sources.replicas import SteppingApartError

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
    skipped: list[int] = []
    return for_each_turn(view, lambda view, _: Guard(view, sigma, window, skipped))


class Guard(Monitor):
    """The handle of a guard."""

    priority, is_optional, is_patient = -1, False, True

    def __init__(self, view: View, sigma: float, window: int, skipped: list[int]) -> None:
        self.request, self._sigma, self._window = f"guard(sigma={sigma}, window={window})", sigma, window
        self._history, self._stored, self._key = History(), "", guard_history.key_for(view.selection)
        self._unclaimed: dict[str, History] = {}
        """What a checkpoint holds for guards that have not been added yet."""
        self.skipped, self._statistics = skipped, RunningStatistics()
        """The steps that this handle has skipped, as `grads.step` numbers them."""
        self._rescaled_steps = 0
        """For how many steps running the script has shrunk the gradient in a way that was not taken for clipping."""
        callbacks = view.tap.callbacks
        super().__init__(
            view,
            (callbacks.bound, self._follow_optimizer),
            (callbacks.released, self._hide),
            (callbacks.concluded, self._store),
        )
        alike = [other for other in self._sharing_key()[:-1] if other.view.selection == view.selection]
        self._name = guard_history.name_for(view.selection, len(alike))
        if view.tap.is_bound:  # Distributed checkpointing loads only the keys that are there already.
            self._take_from_trainer()
            self._load()
            self._follow_engine()

    def remove(self) -> None:
        super().remove()
        self._statistics.follow(())

    def __repr__(self) -> str:
        return f"<Guard: skipped {self.skipped}>"

    def prepare(self, call: Call) -> None:
        """Ranks may have loaded different checkpoints, or none, and must still decide alike."""
        self._load()
        self._first_ranks_limit = call.from_first(int.from_bytes(struct.pack("d", self._limit()), "little"))

    def on_failure(self, record: StepRecord, error: Exception) -> None:
        """The error is raised unless it is excused. If a rank has run out of input, the others lack a common limit."""
        if isinstance(error, SteppingApartError):
            self._judge_largest(error)
        elif self.view.tap.excuses(error):
            self._judge_alone()

    def _judge_largest(self, error: Exception) -> None:
        """All ranks are here, each with a gradient of its own."""
        tap = self.view.tap
        if not self._has_failed:
            self._has_failed = True
            self.warn(f"guard goes by the largest of the ranks' norms: {error}")
        with tap.monitors_call(f"{self.request}, by each rank's norm") as call:
            pieces = [piece for some in tap.gradients.pieces(self.view.entries) for piece in some]
            squares = measure.squares([piece.values for piece in pieces], call.ranks.device)
            scales = numbers_on(call.ranks.device, [float(one.scale) / one.placement.addends for one in pieces])
            own = (squares / scales.square()).sum().sqrt().nan_to_num(math.inf, math.inf)
        with call.communicating():
            norm = float(call.ranks.max(own.view(1)))
        self._judge(norm, float(tap.engine.loss_scale()))

    def _judge_alone(self) -> None:
        tap = self.view.tap
        if not self._has_failed:
            self._has_failed = True
            warn("a rank is late, or has run out of input. Meanwhile guard skips only what is not finite.", self._line)
        found = tap.gradients.pieces(self.view.entries)
        pieces = [piece for some in found for piece in some]
        is_same_everywhere = all(map(is_reduced, found)) and not any(piece.placement.split_over for piece in pieces)
        if is_same_everywhere and tap.engine.loss_scale() == 1 and not all(p.values.isfinite().all() for p in pieces):
            self._skip("its gradient is not finite")

    def on_step(self, record: StepRecord) -> None:
        assert record.gradient is not None
        norm = record.gradient.norm
        if self.view.is_unstepped and math.isnan(record.gradient.clip) and math.isfinite(norm):
            # A clipping of the whole model spreads a NaN from what is left out here to all the rest.
            norm = norm if math.isfinite(Gradients(self.view).norm()) else math.nan
        # Clipping by hand to a limit that warms up is known only once the limit stands. Till then, norms were clipped.
        if is_afresh := record.gradient.is_clipped_by_hand and 2 * self._rescaled_steps >= _LEAST_HISTORY:
            self._history = History()
        if math.isfinite(norm):
            self._rescaled_steps = (self._rescaled_steps + 1) * record.gradient.is_rescaled
        self._judge(norm, record.loss_scale, is_afresh=is_afresh)

    def _judge(self, norm: float, loss_scale: float, *, is_afresh: bool = False) -> None:
        (limit,) = [math.inf] if is_afresh else struct.unpack("d", self._first_ranks_limit().to_bytes(8, "little"))
        self._statistics.restore()
        if math.isfinite(norm):
            self._history.recent = [*self._history.recent, (norm, norm > limit)][-_RECENT:]
            if norm > limit:
                self._skip(f"its norm of {norm:.4g} is above the limit of {limit:.4g}, at {self._sigma:g} deviations")
            else:
                self._history.applied = [*self._history.applied, norm][-self._window :]
            self._follow_level()
        elif loss_scale == 1:  # Under a loss scale the engine skips it, and has to lower the scale.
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
            self.warn("large norms keep coming, so guard takes them for the new level, and lets the next ones pass.")

    def _skip(self, reason: str) -> None:
        tap = self.view.tap
        tap.lifecycle.skip_step(f"guard: {reason}")
        self.skipped.append(tap.step)
        if (count := len(self.skipped)) < 8 or count.bit_count() == 1:
            later = f" That makes {count}; the next warning comes at {2 * count}." * (count >= 8)
            self.warn(f"guard skips step {tap.step}: {reason}.{later}")

    def _groups(self) -> list[dict[str, Any]]:
        """An engine's checkpoint holds the groups of its own optimizer, or those of the one inside."""
        engine = self.view.tap.engine
        optimizers = [*engine.torch_optimizers(), *engine.optimizers]
        return [groups[0] for optimizer in optimizers if (groups := getattr(optimizer, "param_groups", None))]

    def _follow_optimizer(self) -> None:
        """The history goes with the optimizer. A trainer makes a new one for each trial of a sweep."""
        if not any(self._key in group for group in self._groups()):
            self._history, self._stored, self._unclaimed = History(), "", {}
            self._take_from_trainer()
        self._follow_engine()

    def _follow_engine(self) -> None:
        """A signal handler may save a checkpoint in the middle of a step, or raise there and save afterwards."""
        engine = self.view.tap.engine
        for optimizer in engine.torch_optimizers():
            with catching(kind=AttributeError):  # Some engines' optimizers never run torch's constructor.
                engine.hooks.add(optimizer.register_state_dict_pre_hook(WeakHook(self._show)))
        self._statistics.follow(engine.all_modules)
        engine.hooks.on_removal(functools.partial(self._statistics.follow, ()))

    def _take_from_trainer(self) -> None:
        """A trainer loads before a guard can ask for its key, and so leaves it in a distributed checkpoint."""
        folder, groups = self.view.tap.resumed_from, self._groups()
        if folder and not any(self._key in group for group in groups):
            with catching(lambda error: self.warn(f"guard cannot read {folder}, so it starts afresh: {error}")):
                if text := guard_history.read_from(folder, self._key):
                    for group in groups:
                        group[self._key] = text

    def _sharing_key(self) -> list[Guard]:
        return [one for one in self.view.tap.callbacks.concluded if isinstance(one, Guard) and one._key == self._key]

    def _load(self) -> None:
        """A string that no guard has stored has come from a checkpoint. A guard that is added later looks at it too."""
        guards = self._sharing_key()
        known = {"", *(guard._stored for guard in guards)}
        text = next((text for group in self._groups() if (text := group.get(self._key, "")) not in known), "")
        if text and (loaded := guard_history.decode(text, guards[-1]._name)) is None:
            self.warn("a newer gradtap wrote the guard's history in this checkpoint, so the guard starts afresh.")
        elif text and loaded:
            for guard in guards:
                guard._history, guard._unclaimed = loaded.pop(guard._name, History()), loaded
        elif not self._stored and len(guards) > 1:
            self._unclaimed = guards[0]._unclaimed
            self._history = self._unclaimed.pop(self._name, self._history)
        if text or not self._stored:
            self._store()

    def _store(self) -> None:
        guards = self._sharing_key()
        text = guard_history.encode({guard._name: guard._history for guard in guards})
        for guard in guards:
            guard._stored = text
        for group in self._groups():
            group[self._key] = text

    def _show(self, optimizer: Any) -> None:
        if self.is_active and optimizer.param_groups[0].get(self._key) == "":
            self._store()

    def _hide(self) -> None:
        """A compiled optimizer is compiled anew whenever a value in its groups differs, so it is shown a blank."""
        if self.view.tap.lifecycle.phase is Phase.STEPPING:
            self._load()
            for group in self._groups():
                group[self._key] = ""

"""What a watch may add to a line. Each is a task of its own, so that a line does not depend on it."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field

import torch

from gradtap.api.contributions import tally
from gradtap.api.view import View
from gradtap.comm.call import Call
from gradtap.errors import UnsupportedError
from gradtap.logs.record import Activation, Origin
from gradtap.ops.contributions import Tallied
from gradtap.ops.statistics import Moments, Norms, Stats
from gradtap.record.queue import Action
from gradtap.sources.state import OptimizerState
from gradtap.step.tap import Tap


@dataclass
class Extras:
    """Those of one step, as far as they could be measured."""

    contributions: Tallied | None = None
    second_moments: Callable[[Sequence[str]], Stats] | None = None
    """Adam's, before this step has added to them: what it expects of the squared gradient."""
    bias_correction: float = 1.0
    update_norms: Sequence[float] = ()
    loss: float | None = None
    rates: Sequence[float] = ()
    figures: dict[str, float] = field(default_factory=dict)
    """The script's own. These and the rates may be unread."""
    activations: Mapping[str, Activation] = field(default_factory=dict)
    origin: Origin | None = None
    resumed_at: int = 0
    ahead: int = 0

    def measure_contributions(self, view: View, call: Call) -> Action:
        counting = tally(view, call)
        if counting.needs_other_groups and not call.ranks.is_engines:
            raise UnsupportedError("several ranks each compute a part of some contributions. Pass background=False.")

        def finish() -> None:
            with call.communicating():
                self.contributions = counting.finish()

        return finish

    def measure_second_moments(self, view: View, call: Call) -> Action:
        moments = Moments(call, view.of(OptimizerState(view.tap, "exp_avg_sq")).read(call, view.entries))
        self.bias_correction = _bias_correction(view.tap)

        def finish() -> None:
            call.exchange_tables()
            self.second_moments = moments.finish()

        return finish

    def measure_updates(self, view: View, call: Call) -> Action:
        norms = Norms(call, view.of(view.tap.updates).read(call, view.entries), 2)

        def finish() -> None:
            call.exchange_tables()
            self.update_norms = norms.finish()

        return finish


def _bias_correction(tap: Tap) -> float:
    """A count that the optimizer keeps on a device would take a synchronisation, so gradtap's own stands in for it."""
    for optimizer in tap.engine.torch_optimizers():
        for group in optimizer.param_groups:
            if len(betas := list(group.get("betas") or ())) > 1:
                count = next((one.get("step") for one in optimizer.state.values()), None)
                count = group.get("step", count)
                if count is None or (isinstance(count, torch.Tensor) and not count.is_cpu):
                    count = tap.step
                return 1 - float(betas[1]) ** max(int(count), 1)
    return 1.0

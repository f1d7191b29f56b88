"""Fabric steps DeepSpeed's optimizer itself. The engine, whose step the adapter follows, never hears of it."""

from __future__ import annotations

import weakref
from collections.abc import Callable
from typing import Any

from gradtap.engines.counting import recorded_steps
from gradtap.engines.deepspeed.engine import DeepSpeed
from gradtap.engines.events import Event, Phase
from gradtap.step.tap import Tap

_followed: weakref.WeakSet[DeepSpeed] = weakref.WeakSet()


def follow_direct_steps(tap: Tap) -> None:
    """Does nothing on other engines, or the second time."""
    engine = tap.binding.engine
    if not isinstance(engine, DeepSpeed) or engine in _followed:
        return
    _followed.add(engine)

    lifecycle = tap.lifecycle

    def around(step: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        if lifecycle.phase is Phase.STEPPING:  # The engine is taking this step itself, and the adapter follows it.
            return step(*args, **kwargs)
        if lifecycle.phase is Phase.UNPROVEN:
            lifecycle.report(Event.GRADIENT_FOUND)
        return lifecycle.run_step(lambda: step(*args, **kwargs))

    def recount() -> None:
        """A checkpoint has the count only in the optimizer's state, unless the engine has been stepping."""
        loaded = recorded_steps(engine.ds.basic_optimizer)
        lifecycle.count_steps_by(lambda: int(engine.ds.global_steps) or loaded)

    engine.hooks.wrap(engine.optimizer, "step", around)
    engine.hooks.after(engine.ds, "load_checkpoint", recount)
    recount()

"""Fabric steps DeepSpeed's optimizer itself. The engine, whose step the adapter follows, never hears of it."""

from __future__ import annotations

import weakref
from collections.abc import Callable
from typing import Any

from gradtap.engines.counting import recorded_steps
from gradtap.engines.deepspeed.engine import DeepSpeed
from gradtap.step.phase import Phase
from gradtap.step.tap import Tap

_followed: weakref.WeakSet[DeepSpeed] = weakref.WeakSet()


def follow_direct_steps(tap: Tap) -> None:
    """Does nothing on other engines, or the second time."""
    engine = tap.binding.engine
    if not isinstance(engine, DeepSpeed) or engine in _followed:
        return
    _followed.add(engine)

    def around(step: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        if tap.began:  # the engine is stepping after all
            return step(*args, **kwargs)
        if engine.phase is Phase.UNPROVEN:
            engine.note_backward()
        result = None
        if tap.begin_step():
            result = step(*args, **kwargs)
        else:
            engine.drop_gradients()
            engine.ds.zero_grad()
        tap.uncounted_steps += 1
        tap.end_step()
        return result

    def recount() -> None:
        """A checkpoint has the count only in the optimizer's state."""
        tap.uncounted_steps = 0 if engine.steps else recorded_steps(engine.ds.basic_optimizer)

    engine.hooks.wrap(engine.optimizer, "step", around)
    engine.hooks.after(engine.ds, "load_checkpoint", recount)
    recount()

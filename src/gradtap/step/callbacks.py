"""The functions that are called as a step goes by."""

from __future__ import annotations

from collections.abc import Callable

Callback = Callable[[], object]


class Handle:
    """A hook that was added with `after_backward`, `before_step` or `after_step`, or a watch."""

    def __init__(self, *places: tuple[Callbacks, Callback]) -> None:
        self._lists = [callbacks for callbacks, _ in places]
        for callbacks, callback in places:
            assert self not in callbacks, "a handle has one callback at each moment"
            callbacks[self] = callback

    def remove(self) -> None:
        """Take the hook off. Never communicates, and may be called again."""
        for callbacks in self._lists:
            callbacks.pop(self, None)


class Callbacks(dict[Handle, Callback]):
    def run(self) -> None:
        """Call each in the order in which they were added. They may add and remove callbacks."""
        for callback in list(self.values()):
            callback()


class StepCallbacks:
    """The callbacks of each moment. Observers come before users' hooks, only look, and never raise or communicate."""

    def __init__(self) -> None:
        self.after_backward, self.before_step, self.after_step = Callbacks(), Callbacks(), Callbacks()
        self.bound = Callbacks()
        """Observers of the moment at which an engine is first followed."""
        self.settled = Callbacks()
        """Observers of the gradient as backward and the engine have left it."""
        self.clipping = Callbacks()
        """Observers of the gradient as the script hands it to a clip function. See `Tap.observe_clipping`."""
        self.cleared = Callbacks()
        """Observers of the moment at which it shows that the script has thrown a gradient away."""
        self.announced = Callbacks()
        """Observers of the gradient as the script hands it to the step."""
        self.ready = Callbacks()
        """Observers of the gradient after the hooks, as a trainer's clipping gets it."""
        self.released = Callbacks()
        """Observers of the gradient after the hooks and a trainer's clipping, or after a hook has raised."""
        self.clipping_in_step = Callbacks()
        """Observers of a call to clip after that, as for the second of two optimizers."""
        self.concluded = Callbacks()
        """Monitors of a step that is over, before the users' `after_step` hooks. They may make optional calls."""
        self.unbound = Callbacks()
        """Observers of the moment before the engine is let go."""

    def clear(self) -> None:
        for callbacks in vars(self).values():
            callbacks.clear()

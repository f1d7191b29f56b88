"""Where in a step an engine is."""

import enum


class Phase(enum.Enum):
    IDLE = enum.auto()
    """No backward since attaching, and nothing in the engine's buffers."""
    UNPROVEN = enum.auto()
    """No backward since attaching. The buffers hold values, but they may be those of a finished step."""
    GRADIENT = enum.auto()
    """At least one backward since the last step."""
    STEPPED = enum.auto()
    """The step has begun to clip and consume the gradient, or is over."""

"""How an adapter says that it cannot follow something."""

from __future__ import annotations

from typing import Protocol

from gradtap.errors import BadValueError, UnsupportedError


class Named(Protocol):
    name: str
    version: str


def unsupported(engine: Named, setting: str, mend: str = "") -> UnsupportedError:
    return UnsupportedError(f"{engine.name} (version {engine.version}): {setting} is not supported. {mend}".rstrip())


def unknown_release(engine: Named, missing: str) -> UnsupportedError:
    mend = "Install a release that gradtap's docs/engines.md lists, or a newer gradtap."
    return unsupported(engine, f"a release without {missing}", mend)


def not_in_optimizer(engine: Named, name: str) -> BadValueError:
    return BadValueError(
        f"{name!r} is not in the optimizer, so {engine.name} keeps no gradient for it. Freeze it, or leave it out with "
        "select(...)."
    )


def require_attributes(engine: Named, target: object, *names: str) -> None:
    for name in names:
        if not hasattr(target, name):
            raise unknown_release(engine, f"{type(target).__name__}.{name}")

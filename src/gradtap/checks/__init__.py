"""The audit's checks, one in each file. Adding a file with a subclass of `Check` adds a check."""

from __future__ import annotations

import importlib
import pkgutil

from gradtap.checks.base import Check


def all_checks() -> list[type[Check]]:
    for module in pkgutil.iter_modules(__path__):
        importlib.import_module(f"{__name__}.{module.name}")
    return sorted(Check.__subclasses__(), key=lambda check: check.priority)

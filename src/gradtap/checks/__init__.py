"""One check in each file: the audit's here, and in `model` those of the model and the loss, which only `check` runs.

Adding a file with a subclass of `Check` or of `ModelCheck` adds a check.
"""

from __future__ import annotations

import importlib
import operator
import pkgutil
from typing import TypeVar

from gradtap.engines.hooks import subclasses

T = TypeVar("T")


def all_checks(base: type[T]) -> list[type[T]]:
    """Those in the folder that `base` is in, by their priority."""
    package = importlib.import_module(base.__module__.rpartition(".")[0])
    for module in pkgutil.iter_modules(package.__path__):
        importlib.import_module(f"{package.__name__}.{module.name}")
    found = [check for check in subclasses(base)[1:] if check.__module__.startswith(f"{package.__name__}.")]
    return sorted(found, key=operator.attrgetter("priority"))

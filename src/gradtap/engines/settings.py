"""Engines gain settings faster than adapters do, so a setting that nobody has looked at is not taken to be harmless."""

from __future__ import annotations

import dataclasses
import inspect
import itertools
import warnings
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from types import SimpleNamespace
from typing import Any

from gradtap import text
from gradtap.engines.refusals import Named, unsupported
from gradtap.errors import GradtapWarning
from gradtap.places import stack_level


@dataclass(frozen=True)
class Settings:
    """The settings of one of an engine's configurations, in three classes. Names are separated by white space."""

    owner: str
    """What users call the configuration: "TransformerConfig"."""
    followed: str = ""
    """They bear on where the gradient lies or what it holds, and the adapter minds them, or refuses some values."""
    harmless: str = ""
    """They have no effect on that."""
    refused: Mapping[str, tuple[str, str]] = field(default_factory=dict)
    """They are refused when they are on. Each has its meaning in words, and a way forward."""

    def unclassified(self, names: Iterable[str]) -> list[str]:
        known = {*self.followed.split(), *self.harmless.split(), *self.refused}
        return [name for name in names if name not in known]

    def review(self, engine: Named, changed: Mapping[str, Any]) -> None:
        """Refuse or warn. `changed` has the values of the settings that are not at their defaults."""
        for name, (meaning, mend) in self.refused.items():
            if changed.get(name):
                raise unsupported(engine, f"{meaning} ({name})", mend)
        if unknown := self.unclassified(changed):
            warnings.warn(
                f"{engine.name} (version {engine.version}): gradtap does not know what {text.listed(unknown, 20)} in "
                f"{self.owner} does to the gradient, and goes on as if it did nothing. To be sure, run the job under "
                "`gradtap check --against`, or install a newer gradtap.",
                GradtapWarning,
                stacklevel=stack_level(),
            )


def arguments_of(cls: type, package: str) -> dict[str, Any]:
    """The arguments that a package's own constructors in a class's ancestry take, with their defaults."""
    own = (base for base in cls.__mro__[::-1] if base.__module__.startswith(f"{package}."))
    return {
        argument.name: argument.default
        for constructor in filter(inspect.isfunction, (vars(base).get("__init__") for base in own))
        for argument in list(inspect.signature(constructor).parameters.values())[1:]
        if argument.kind not in (argument.VAR_POSITIONAL, argument.VAR_KEYWORD)
    }


def changed_attributes(owners: Iterable[object], defaults: Mapping[str, Any]) -> dict[str, Any]:
    """The settings that some owner keeps under their name, with or without an underscore, and not at the default."""
    found = {}
    for kept, (name, default) in itertools.product(map(vars, owners), defaults.items()):
        value = kept.get(name, kept.get(f"_{name}", default))
        if default is not inspect.Parameter.empty and value is not default and (value == default) is not True:
            found[name] = value
    return found


def changed_arguments(owners: Sequence[object], package: str) -> dict[str, Any]:
    return changed_attributes(owners, arguments_of(type(owners[0]), package))


def changed_fields(config: Any) -> dict[str, Any]:
    """The fields of a dataclass that have a default and differ from it."""
    defaults = {
        one.name: one.default if one.default_factory is dataclasses.MISSING else one.default_factory()
        for one in dataclasses.fields(config)
    }
    known = {name: default for name, default in defaults.items() if default is not dataclasses.MISSING}
    return changed_attributes([SimpleNamespace(**{name: getattr(config, name, known[name]) for name in known})], known)

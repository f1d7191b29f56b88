"""Engines gain settings faster than adapters do, so a setting that nobody has looked at is not taken to be harmless."""

from __future__ import annotations

import dataclasses
import warnings
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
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


def changed_fields(config: Any) -> dict[str, Any]:
    """The fields of a dataclass that have a default and differ from it."""
    found = {}
    for one in dataclasses.fields(config):
        default = one.default if one.default_factory is dataclasses.MISSING else one.default_factory()
        value = getattr(config, one.name, default)
        if default is not dataclasses.MISSING and value is not default and (value == default) is not True:
            found[one.name] = value
    return found

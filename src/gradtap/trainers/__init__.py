"""Trainers build the engine themselves, and clip before they step. This finds the engine, and the moment before."""

from __future__ import annotations

from gradtap.trainers.base import Link
from gradtap.trainers.lightning import LightningLink
from gradtap.trainers.transformers import TransformersLink

__all__ = ["Link", "link_for"]

# By the package that a class called `Trainer` comes from. Telling them by name imports none of them.
_LINKS: dict[str, type[Link]] = {
    "transformers": TransformersLink,
    "lightning": LightningLink,
    "pytorch_lightning": LightningLink,
}


def link_for(candidate: object) -> type[Link] | None:
    """The kind of link that fits, if this is a trainer."""
    packages = [cls.__module__.partition(".")[0] for cls in type(candidate).__mro__ if cls.__name__ == "Trainer"]
    return next((_LINKS[package] for package in packages if package in _LINKS), None)

"""How a verdict ends: with what it does not cover. That comes as a mapping from each thing to the reason."""

from __future__ import annotations

from collections.abc import Mapping

from gradtap.text import listed, printable

_MOST_IN_A_LINE = 20


def as_json(left_out: Mapping[str, str]) -> list[dict[str, str]]:
    return [{"what": what, "why": why} for what, why in left_out.items()]


def as_lines(left_out: Mapping[str, str]) -> list[str]:
    """One line for each reason."""
    by_reason: dict[str, list[str]] = {}
    for what, why in left_out.items():
        by_reason.setdefault(why, []).append(what)
    lines = [f"  {listed(some, _MOST_IN_A_LINE)}: {printable(why)}" for why, some in by_reason.items()]
    return ["", "Not checked:", *lines] if lines else []

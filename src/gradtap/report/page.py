"""Puts the page together. Text from a log reaches it only as JSON, which the script sets as text."""

from __future__ import annotations

import json
from collections.abc import Sequence
from importlib import resources
from string import Template
from typing import Any

from plotly.offline import get_plotlyjs

from gradtap.logs.incidents import split_expert
from gradtap.report.briefs import brief
from gradtap.report.review import BADGES, UNFOLDED, Message
from gradtap.report.summary import Summary

SCRIPTS = (
    *("dom.js", "data.js", "state.js", "plots.js", "marks.js", "curves.js", "heat.js", "experts.js"),
    *("parameter.js", "table.js", "findings.js", "controls.js", "address.js", "main.js"),
)
"""They become one script, in which each uses only those before it."""


def page_data(runs: Sequence[Summary], notices: Sequence[str] = ()) -> str:
    """All that the page shows, as JSON. `notices` tell of logs that cannot be shown."""
    messages = [(at, message) for at, run in enumerate(runs) for message in run.messages]
    messages.sort(key=lambda item: _gravity(item[1]), reverse=True)
    data = {
        "badges": BADGES,
        "unfolded": UNFOLDED,
        "notices": notices,
        "runs": [run.drawing for run in runs],
        "messages": [{"run": at, **_message(runs[at], message)} for at, message in messages],
    }
    return json.dumps(data, separators=(",", ":"), allow_nan=False)


def build_page(data: str, version: str = "") -> str:
    """A page with a `version` asks its server for newer data."""
    return Template(_asset("page.html")).substitute(
        data=data.replace("<", "\\u003c"),  # so that no name can end the script element
        version=version,
        connect="'self'" if version else "'none'",
        style=_asset("page.css"),
        plotly=get_plotlyjs(),
        script="\n".join(['"use strict";', *map(_asset, SCRIPTS)]),
    )


def _asset(name: str) -> str:
    return (resources.files(__package__) / "assets" / name).read_text(encoding="utf-8")


def _gravity(message: Message) -> tuple[int, tuple[bool, float]]:
    return -list(BADGES).index(message.kind), message.finding.size if message.finding else (False, 0.0)


def _message(run: Summary, message: Message) -> dict[str, Any]:
    said: dict[str, Any] = {"kind": message.kind, "brief": brief(message), "text": message.text}
    if finding := message.finding:
        expert = split_expert(finding.names[0]) if finding.kind == "expert" else None
        said |= {"when": finding.when, "step": finding.first, "view": run.views[finding], "owner": expert and expert[0]}
    return said

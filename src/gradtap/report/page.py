"""Puts the page together. Text from a log reaches it escaped, or as JSON that the script sets as text."""

from __future__ import annotations

import itertools
import json
from collections.abc import Sequence
from html import escape
from importlib import resources
from string import Template

from plotly.offline import get_plotlyjs

from gradtap.logs.incidents import split_expert
from gradtap.report.review import BADGES, UNFOLDED, Message
from gradtap.report.summary import Summary

SCRIPTS = ("data.js", "state.js", "plots.js", "curves.js", "heat.js", "parameter.js", "table.js", "controls.js")
"""They become one script, in which each uses only those before it."""


def build_page(runs: Sequence[Summary]) -> str:
    data = json.dumps({"badges": BADGES, "runs": [run.drawing for run in runs]}, separators=(",", ":"), allow_nan=False)
    return Template(_asset("page.html")).substitute(
        title=escape(", ".join(run.label for run in runs)),
        findings="".join(_findings(run, at) for at, run in enumerate(runs)),
        data=data.replace("<", "\\u003c"),  # so that no name can end the script element
        style=_asset("page.css"),
        plotly=get_plotlyjs(),
        script="\n".join(['"use strict";', *map(_asset, SCRIPTS)]),
    )


def _asset(name: str) -> str:
    return (resources.files(__package__) / "assets" / name).read_text(encoding="utf-8")


def _findings(run: Summary, at: int) -> str:
    blocks = []
    for _, alike in itertools.groupby(run.messages, lambda message: message.kind):
        items = [_item(run, message) for message in alike]
        blocks += items[:UNFOLDED]
        if folded := items[UNFOLDED:]:
            blocks.append(f"<details><summary>{len(folded)} more</summary>{''.join(folded)}</details>")
    heading = f'<h3><i class="swatch"></i>{escape(run.label)} <small>{escape(run.facts)}</small></h3>'
    return f'<article class="run" data-run="{at}">{heading}{"".join(blocks)}</article>'


def _item(run: Summary, message: Message) -> str:
    badge, button = f'<span class="badge {message.kind}">{BADGES[message.kind]}</span>', ""
    if finding := message.finding:
        expert = split_expert(finding.names[0]) if finding.kind == "expert" else None
        stop = {"kind": finding.kind, "step": finding.first, "view": run.views[finding], "owner": expert and expert[0]}
        label = f"Show {BADGES[message.kind]} at {finding.when}"
        button = f'<button data-stop="{escape(json.dumps(stop))}" aria-label="{label}">Show</button>'
    return f'<p class="finding">{badge}<span>{escape(message.text)}</span>{button}</p>'

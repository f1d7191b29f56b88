"""Puts the page together. Text from a log reaches it escaped, or as JSON that the script sets as text."""

from __future__ import annotations

import itertools
import json
import os
from collections.abc import Sequence
from html import escape
from importlib import resources
from pathlib import Path
from string import Template

from plotly.offline import get_plotlyjs

from gradtap.monitor.log import FILE_NAME, read_log
from gradtap.monitor.report.summary import Remark, Summary, summarise

BADGES = {
    "nonfinite": "NaN / inf",
    "spike": "spike",
    "absent": "absent",
    "zero": "zero",
    "overflow": "overflow",
    "clip": "clipping",
    "note": "log",
    "fine": "fine",
    "trend": "trend",
}
UNFOLDED = 3
"""How many remarks of one kind show before the rest are folded away."""


def build_page(paths: Sequence[Path]) -> str:
    """The report on some logs or their directories. Only one log is in memory at a time."""
    runs = [summarise(read_log(path), label, len(paths)) for path, label in zip(paths, _labels(paths), strict=True)]
    data = json.dumps({"badges": BADGES, "runs": [run.drawing for run in runs]}, separators=(",", ":"), allow_nan=False)
    return Template(_asset("page.html")).substitute(
        title=escape(", ".join(run.label for run in runs)),
        findings="".join(_findings(run, at) for at, run in enumerate(runs)),
        data=data.replace("<", "\\u003c"),  # so that no name can end the script element
        style=_asset("page.css"),
        plotly=get_plotlyjs(),
        script=_asset("page.js"),
    )


def _asset(name: str) -> str:
    return resources.files(__package__).joinpath(name).read_text(encoding="utf-8")


def _labels(paths: Sequence[Path]) -> list[str]:
    """The fewest last parts of the paths that tell the runs apart."""
    homes = [Path(os.path.abspath(path)) for path in paths]  # noqa: PTH100 - resolve() would rename a linked run
    homes = [home.parent if home.name == FILE_NAME else home for home in homes]
    for depth in range(1, max(len(home.parts) for home in homes) + 1):
        labels = [str(Path(*home.parts[-depth:])) for home in homes]
        if len(set(labels)) == len(set(homes)):
            break
    return labels


def _findings(run: Summary, at: int) -> str:
    blocks = []
    for _, alike in itertools.groupby(run.remarks, lambda remark: remark.kind):
        items = list(map(_item, alike))
        blocks += items[:UNFOLDED]
        if folded := items[UNFOLDED:]:
            blocks.append(f"<details><summary>{len(folded)} more</summary>{''.join(folded)}</details>")
    heading = f'<h3><i class="swatch" data-run="{at}"></i>{escape(run.label)} <small>{escape(run.facts)}</small></h3>'
    return f'<article class="run">{heading}{"".join(blocks)}</article>'


def _item(remark: Remark) -> str:
    badge = f'<span class="badge {remark.kind}">{BADGES[remark.kind]}</span>'
    return f'<p class="finding">{badge}<span>{escape(remark.text)}</span></p>'

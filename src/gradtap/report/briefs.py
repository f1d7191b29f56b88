"""Findings in a line or two, for the list beside the plots and the labels in them."""

from __future__ import annotations

from gradtap.logs.incidents import Incident
from gradtap.report.review import Message
from gradtap.text import listed, plural, printable


def brief(message: Message) -> str:
    """It leaves out the kind and the steps, which the page shows above it."""
    if (finding := message.finding) is None:
        return _first_sentence(message.text)
    place = f" From {place_of(finding)}." if place_of(finding) else ""
    count, names = plural(len(finding.names), "parameter"), listed(finding.names, 1)
    if finding.kind == "spike":
        return _first_sentence(finding.detail[:1].upper() + finding.detail[1:]) + place
    if finding.kind == "nonfinite" and not finding.names:
        return f"Not finite {finding.extent}.{place}"
    if finding.kind == "nonfinite":
        first = f", first in {printable(finding.names[0])}" if not finding.origin else ""
        return f"Not finite in {count}{first}.{place}"
    if finding.kind == "overflow":
        return f"Routine under a loss scale, in {count}."
    if finding.kind in ("absent", "expert"):
        return f"No gradient for {names}."
    if finding.kind == "zero":
        return f"A gradient of exactly zero for {names}."
    return _first_sentence(printable(finding.detail[:1].upper() + finding.detail[1:]))


def place_of(finding: Incident) -> str:
    """Where a NaN or a spike began, as far as the log tells: `layers.3 (forward), rank 5, micro-batch 2`."""
    if (origin := finding.origin) is None:
        return finding.source.place if finding.source and finding.source.stands_out else ""
    if origin.weight:
        return printable(f"{origin.state} of {origin.weight}" if origin.state else origin.weight)
    module = origin.module or (origin.direction and f"the {origin.direction} pass")
    if origin.module and origin.direction:
        module += f" ({origin.direction})"
    return printable(", ".join(filter(None, [module, *origin.places])))


def _first_sentence(text: str) -> str:
    return f"{text.partition('. ')[0].rstrip('.')}."

"""Long runs in few points. Each span of steps is stood for by its highest value, so no spike is lost."""

from __future__ import annotations

import base64
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from gradtap.layout.names import layer_of
from gradtap.monitor.record import Record

MISSING = -1.0
"""Stands where a row has no finite norm, which is below every real one."""

Norms = NDArray[np.float64]


class Peaks:
    """For each row and span: the highest finite norm, the step that had it, and whether some norm was not finite."""

    def __init__(self, names: Sequence[str], spans: int) -> None:
        self.names = names
        self.values = np.full((len(names), spans), MISSING, dtype="<f4")
        self.marks = np.zeros((len(names), spans), dtype="<u4")
        """Twice the step, plus 1 if the span has a norm that is not finite."""

    def fill(self, span: int, steps: NDArray[np.int64], norms: Norms) -> None:
        """`norms` has a line for each of the steps, and a column for each row."""
        finite = np.isfinite(norms)
        usable = np.where(finite, norms, MISSING)
        self.values[:, span] = usable.max(axis=0).clip(MISSING, np.finfo(np.float32).max)
        self.marks[:, span] = 2 * steps[usable.argmax(axis=0)] + ~finite.all(axis=0)

    def for_page(self) -> dict[str, Any]:
        values, marks = (base64.b64encode(table.tobytes()).decode() for table in (self.values, self.marks))
        return {"names": self.names, "spans": self.values.shape[1], "values": values, "marks": marks}


def thin_total(records: Sequence[Record], most: int) -> Peaks:
    """The total norm; and, if the script ever clipped, the norm that it handed to the step."""
    spans = list(_spans(records, most))
    peaks = Peaks(["total", "clipped"] if any(record.clip != 1 for record in records) else ["total"], len(spans))
    for at, span in enumerate(spans):
        norms = np.array([[record.norm, record.norm * abs(record.clip)] for record in span])
        peaks.fill(at, _steps(span), norms[:, : len(peaks.names)])
    return peaks


def thin_rows(records: Sequence[Record], cells: int, most: int) -> tuple[Peaks, Peaks]:
    """The rows and their layers, in at most `most` spans, and fewer if both together would have over `cells` values."""
    layouts = {id(record.names): record for record in records}.values()  # records share their tuple of names
    layer_by_name = {name: name if one.grouped else layer_of(name) for one in layouts for name in one.names}
    row_at = {name: at for at, name in enumerate(layer_by_name)}
    layer_at = {layer: at for at, layer in enumerate(dict.fromkeys(layer_by_name.values()))}
    columns = {id(one.names): np.array([row_at[name] for name in one.names], dtype=np.intp) for one in layouts}
    layer_of_row = np.array([layer_at[layer] for layer in layer_by_name.values()], dtype=np.intp)

    spans = list(_spans(records, min(most, max(cells // max(len(row_at) + len(layer_at), 1), 1))))
    rows, layers = Peaks(list(row_at), len(spans)), Peaks(list(layer_at), len(spans))
    for at, span in enumerate(spans):
        of_rows, of_layers = np.full((len(span), len(row_at)), MISSING), np.full((len(span), len(layer_at)), MISSING)
        for line, record in enumerate(span):
            where, norms = columns[id(record.names)], np.asarray(record.norms)
            of_rows[line, where] = norms
            owners = layer_of_row[where]
            with np.errstate(over="ignore"):
                of_layers[line, owners] = np.sqrt(np.bincount(owners, norms * norms))[owners]
        rows.fill(at, _steps(span), of_rows)
        layers.fill(at, _steps(span), of_layers)
    return rows, layers


def span_edges(records: Sequence[Record], spans: int) -> list[int]:
    """The first step of each span, and the step at which another would begin."""
    stride = records[-1].step - records[-2].step if len(records) > 1 else 1
    return [*(span[0].step for span in _spans(records, spans)), records[-1].step + stride]


def _spans(records: Sequence[Record], most: int) -> Iterator[Sequence[Record]]:
    count = min(len(records), most)
    for at in range(count):
        yield records[at * len(records) // count : (at + 1) * len(records) // count]


def _steps(records: Sequence[Record]) -> NDArray[np.int64]:
    return np.array([record.step for record in records], dtype=np.int64)

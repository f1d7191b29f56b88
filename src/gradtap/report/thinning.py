"""Long runs in few points. Each span of steps is stood for by its highest value, so no spike is lost."""

from __future__ import annotations

import base64
import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray

from gradtap.layout.names import layer_of
from gradtap.logs.record import Record

MISSING = -1.0
"""Stands where a row has no finite norm, which is below every real one."""
MEDIAN_OF = 1000
"""A row's median is taken over at most this many records, evenly spread."""

Norms = NDArray[np.float64]
T = TypeVar("T")


def thin(records: Sequence[Record], spans: int, values_of: Callable[[Record], Norms]) -> dict[str, Any]:
    """For each of a record's values and each span: the highest that is finite, in `values`, and its step, in `marks`.

    A mark is twice the step, plus 1 if the span has a value that is not finite. The page's class Peaks reads this.
    """
    values, marks = [], []
    for span in spans_of(records, spans):
        steps, table = np.array([record.step for record in span]), np.array([values_of(record) for record in span])
        finite = np.isfinite(table)
        usable = np.where(finite, table, MISSING)
        values.append(usable.max(axis=0).clip(MISSING, np.finfo(np.float32).max).astype("<f4"))
        marks.append((2 * steps[usable.argmax(axis=0)] + ~finite.all(axis=0)).astype("<u4"))
    return {"spans": len(values), "values": _encoded(values), "marks": _encoded(marks)}


def medians(records: Sequence[Record], values_of: Callable[[Record], Norms]) -> list[float | None]:
    """Of each value, over the records where it is positive. The thinned curve's own median would be too high."""
    table = np.array([values_of(span[len(span) // 2]) for span in spans_of(records, MEDIAN_OF)])
    usable = (column[np.isfinite(column) & (column > 0)] for column in table.T)
    return [float(np.quantile(column, 0.5, method="lower")) if column.size else None for column in usable]


class Columns:
    """Gives each row, layer and expert of a run one place, although a record may hold only some of them."""

    def __init__(self, records: Sequence[Record]) -> None:
        distinct = {id(record.names): record for record in records}.values()  # records share their tuple of names
        layouts = sorted(distinct, key=lambda one: -len(one.names))  # the fullest has the model's order
        layer_by_name = {name: name if one.grouped else layer_of(name) for one in layouts for name in one.names}
        row_at = {name: at for at, name in enumerate(layer_by_name)}
        layer_at = {layer: at for at, layer in enumerate(dict.fromkeys(layer_by_name.values()))}
        self.rows, self.layers = list(row_at), list(layer_at)
        self._rows = {id(one.names): np.array([row_at[name] for name in one.names], dtype=np.intp) for one in layouts}
        self._layer_of_row = np.array([layer_at[layer] for layer in layer_by_name.values()], dtype=np.intp)

        self.experts: dict[str, int] = {}
        """How many experts each parameter holds."""
        for record in records:
            for name, norms in record.experts.items():
                self.experts[name] = max(len(norms), self.experts.get(name, 0))
        self._first_expert = dict(zip(self.experts, itertools.accumulate([0, *self.experts.values()]), strict=False))
        self.modules = list(dict.fromkeys(name for record in records for name in record.activations))
        """Those with activations."""

    def row_norms(self, record: Record) -> Norms:
        norms = np.full(len(self.rows), MISSING)
        norms[self._rows[id(record.names)]] = record.norms
        return norms

    def layer_norms(self, record: Record) -> Norms:
        norms, owners = np.full(len(self.layers), MISSING), self._layer_of_row[self._rows[id(record.names)]]
        with np.errstate(over="ignore"):
            norms[owners] = np.sqrt(np.bincount(owners, np.square(record.norms)))[owners]
        return norms

    def row_ratios(self, field: str, record: Record) -> Norms:
        """A record's `updates` or `surprises`. There a NaN means that one is not known, unless the norm is one too."""
        ratios = np.full(len(self.rows), MISSING)
        if known := getattr(record, field):
            ratios[self._rows[id(record.names)]] = known
        ratios[np.isnan(ratios)] = MISSING
        return np.where((ratios == MISSING) & ~np.isfinite(self.row_norms(record)), np.nan, ratios)

    def layer_ratios(self, field: str, record: Record) -> Norms:
        """The highest of each layer's rows. The log does not hold the denominators that a layer's own ratio needs."""
        ratios = np.full(len(self.layers), MISSING)
        with np.errstate(invalid="ignore"):
            np.maximum.at(ratios, self._layer_of_row, self.row_ratios(field, record))
        return ratios

    def activations(self, field: str, record: Record) -> Norms:
        """One of an Activation's fields, for each module."""
        found = record.activations
        values = np.array([getattr(found[name], field) if name in found else MISSING for name in self.modules])
        if field == "grad_rms" and math.isfinite(record.norm):
            values[np.isnan(values)] = MISSING  # Backward did not reach these.
        return values

    def expert_norms(self, record: Record) -> Norms:
        norms = np.full(sum(self.experts.values()), MISSING)
        for name, some in record.experts.items():
            norms[self._first_expert[name] : self._first_expert[name] + len(some)] = some
        return norms


def span_edges(records: Sequence[Record], spans: int) -> list[int]:
    """The first step of each span, and the step at which another would begin."""
    stride = records[-1].step - records[-2].step if len(records) > 1 else 1
    return [*(span[0].step for span in spans_of(records, spans)), records[-1].step + stride]


def spans_of(items: Sequence[T], most: int) -> Iterator[Sequence[T]]:
    count = min(len(items), most)
    for at in range(count):
        yield items[at * len(items) // count : (at + 1) * len(items) // count]


def _encoded(spans: Sequence[NDArray[Any]]) -> str:
    return base64.b64encode(np.stack(spans, axis=1).tobytes()).decode()

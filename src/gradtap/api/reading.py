"""The reading half of the object that users hold."""

from __future__ import annotations

import contextlib
import dataclasses
import os
from collections.abc import Iterator, Sequence
from typing import NamedTuple, TypeVar

import torch

from gradtap.api.contributions import tally
from gradtap.api.view import View
from gradtap.comm.call import Call
from gradtap.errors import BadValueError, PhaseError
from gradtap.layout.catalog import Entry, Key, Pattern
from gradtap.layout.pieces import is_reduced
from gradtap.layout.placement import Placement
from gradtap.ops import arguments, combine, statistics
from gradtap.ops.arguments import shown
from gradtap.ops.contributions import Contributions, NoiseScale
from gradtap.ops.gather import BUCKET_BYTES, in_buckets
from gradtap.ops.histograms import Histogram, Histograms
from gradtap.ops.memory import require_room
from gradtap.ops.plain import Table
from gradtap.ops.quantile import Quantile
from gradtap.ops.save import Writer
from gradtap.ops.sketch import MAX_SIZE, Sketch
from gradtap.ops.slices import SliceNorms
from gradtap.ops.statistics import By, Stats
from gradtap.step.tap import Tap

Self = TypeVar("Self", bound="Reading")


class LocalPiece(NamedTuple):
    """A copy of what this rank holds of a parameter. `placement.put(tensor, full)` copies it to where it belongs."""

    tensor: torch.Tensor
    placement: Placement


class Reading:
    """Reads of gradients work from the first backward until the step, and with `keep` until the next backward.

    Weights and snapshots can be read at any moment. Every read is collective unless it says that it is local.
    """

    def __init__(self, view: View | Tap) -> None:
        self._view = view if isinstance(view, View) else View(view, view.gradients)

    @property
    def names(self) -> list[str]:
        """The trainable parameters of all stages, in the order of `named_parameters()`. Local, at any moment."""
        return [entry.name for entry in self._view.entries]

    def __iter__(self) -> Iterator[str]:
        return iter(self.names)

    def __len__(self) -> int:
        return len(self._view.entries)

    def __bool__(self) -> bool:
        return True  # `if grads:` asks whether there is an attachment, also before a trainer has built its engine

    def __contains__(self, key: object) -> bool:
        return self._view.has(key)

    def keys(self) -> list[str]:
        """The same as `names`."""
        return self.names

    def select(self: Self, *patterns: Pattern) -> Self:
        """The same interface on the parameters that match a glob, or are in a module, or are given. Local, any moment.

        A pattern that matches nothing is an error.
        """
        return type(self)(self._view.select(patterns))

    def __getitem__(self, key: Key) -> torch.Tensor | None:
        """A full copy on every rank, or None if the parameter is frozen or has no gradient. All ranks must call it."""
        known = self._view.tap.catalog.get(key)
        with self._view.call(f"__getitem__({shown(known.name if known else key)})") as call:
            entry = self._view.find(key)
            gather = self._view.gather(call, [entry])
            gather.reserve(self._view.tap.engine.device)
        return gather.reserved()[entry]

    def items(self) -> Iterator[tuple[str, torch.Tensor | None]]:
        """`(name, full copy)` pairs, gathered a bucket at a time. All ranks must iterate, and stop at the same name."""
        for bucket in in_buckets(self._view.entries, lambda entry: entry):
            values = self._gather(f"items() at {bucket[0].name!r}", bucket)
            for entry in bucket:
                yield entry.name, values.pop(entry)

    def gather(
        self, dst: int | None = None, device: torch.device | str | None = None
    ) -> dict[str, torch.Tensor | None]:
        """Full copies of all, by name. All ranks must call it. It refuses beforehand what cannot fit.

        Args:
            dst: The global rank that alone gets them; the others get an empty dict.
            device: Where to put them; by default where the model computes.
        """
        binding = self._view.tap.binding
        members = binding.ranks.members
        with self._view.call(f"gather(dst={shown(dst)})") as call:
            if dst is not None and (not isinstance(dst, int) or dst not in members):
                raise BadValueError(f"dst={dst!r} is not one of the {len(members)} ranks that train this model.")
            target = binding.engine.device if device is None else arguments.device(device)
            gather = self._view.gather(call)
            if dst is None or dst == members[binding.ranks.rank]:
                needed = sum(entry.nbytes for entry in gather.access.entries) + BUCKET_BYTES
                mend = "Stream them with items(), take fewer with select(...), or pass dst=0 and device='cpu'."
                require_room(needed, target, "gather()", mend, on_every_rank=dst is None)
                gather.reserve(target)
        return {entry.name: value for entry, value in gather.reserved().items()}

    def local(self) -> dict[str, LocalPiece]:
        """Unscaled copies of this rank's pieces, without the names that it holds nothing of. Local.

        Raises `PhaseError` while the engine has not reduced them.
        """
        entries = self._view.entries
        source = self._view.source.for_reading()
        source.require_readable(entries)
        source.require_known_here()
        result = {}
        for entry, found in zip(entries, source.pieces(entries), strict=True):
            pieces = [piece.presumed or piece for piece in found]
            if not is_reduced(pieces):
                raise PhaseError(
                    f"the engine has not reduced {entry.name!r} yet, so this rank's values are not the gradient. Call "
                    "local() after the last backward, or use snapshot().local(), which reduces."
                )
            if pieces and pieces[0].placement.numel:
                result[entry.name] = LocalPiece(pieces[0].unscaled(entry.dtype), pieces[0].placement)
        return result

    def norm(self, ord: float = 2) -> float:
        """The norm of all as one vector. All ranks must call it. `ord` is any positive number, or `math.inf`."""
        return statistics.total_norm(list(self._norms("norm", ord).values()), arguments.order(ord))

    def norms(self, ord: float = 2) -> dict[str, float]:
        """The norm of each, by name; 0.0 where there is no gradient. All ranks must call it."""
        return self._norms("norms", ord)

    def slice_norms(self, dim: int = 0) -> Table[torch.Tensor]:
        """By name, a 1-D tensor with the 2-norm of each slice along `dim`. All ranks must call it.

        With `dim=0` that is of each expert in a fused tensor, or each row of an embedding.
        """
        with self._view.call(f"slice_norms(dim={shown(dim)})") as call:
            access = self._view.read(call)
            slices = SliceNorms(call, access, arguments.integer(dim, "dim"))
        norms = slices.finish().to(self._view.tap.engine.device, widest(access.entries))
        return Table(zip((entry.name for entry in access.entries), norms.split(slices.counts), strict=False))

    def quantile(self, q: float) -> float:
        """The exact quantile of all magnitudes together: the threshold of a global top-k. All ranks must call it.

        It interpolates as `torch.quantile` does. A parameter without a gradient counts as zeros.
        """
        with self._view.call(f"quantile({shown(q)})") as call:
            access = self._view.read(call)
            quantile = Quantile(call, access, arguments.number(q, "q"), widest(access.entries))
        return quantile.finish()

    def stats(self, by: By = None) -> Stats:
        """Size, norm, mean, spread, extremes and counts, as a mapping that prints as a table. All ranks must call it.

        Args:
            by: What a row is: a parameter (None), a numbered block ("layer"), a group of the optimizer ("group"), the
                modules at a depth (an int), or whatever a function of the name returns.
        """
        with self._view.call(f"stats(by={shown(by)})") as call:
            access = self._view.read(call)
            labels = statistics.labels(access.entries, by)
            moments = statistics.Moments(call, access)
        return moments.finish()(labels)

    def histograms(self) -> Table[Histogram]:
        """Counts by sign and power of two, with the same bins on every step. All ranks must call it."""
        with self._view.call("histograms()") as call:
            counts = Histograms(call, access := self._view.read(call))
        return Table(zip((entry.name for entry in access.entries), counts.finish(), strict=True))

    def dot(self, other: Reading) -> float:
        """The inner product with the same parameters of `other`. All ranks must call it."""
        return self._total_products("dot()", other)[0]

    def cosine(self, other: Reading) -> float:
        """The cosine of the angle to the same parameters of `other`; 0.0 if either is zero. All ranks must call it."""
        return combine.cosine(*self._total_products("cosine()", other))

    def dots(self, other: Reading, by: By = None) -> dict[str, float]:
        """`dot` for each parameter, or for each row that `by` gives as in `stats`. All ranks must call it."""
        return {label: sums[0] for label, sums in self._products("dots", other, by, squares=False).items()}

    def cosines(self, other: Reading, by: By = None) -> dict[str, float]:
        """`cosine` for each parameter, or for each row that `by` gives as in `stats`. All ranks must call it."""
        found = self._products("cosines", other, by, squares=True)
        return {label: combine.cosine(*sums) for label, sums in found.items()}

    def sketch(self, size: int, seed: int = 0) -> torch.Tensor:
        """A random projection to `size` numbers that keeps inner products in expectation. All ranks must call it.

        It depends on the names, the positions and `seed` alone, so it is the same on every engine and world size. The
        error of an inner product is about `1 / sqrt(size)` of the product of the norms.
        """
        with self._view.call(f"sketch({shown(size)}, seed={shown(seed)})") as call:
            counters = arguments.integer(size, "size", 1, MAX_SIZE)
            access = self._view.read(call)
            sketch = Sketch(call, access, counters, arguments.integer(seed, "seed"))
        return sketch.finish()[0].to(self._view.tap.engine.device, widest(access.entries))

    def contributions(self) -> Contributions:
        """The norm of what each data-parallel rank and micro-batch has brought, as rows that print as a table.

        All ranks must call it, having attached with `contributions=True`. Edits do not show in it.
        """
        with self._view.call("contributions()") as call:
            counting = tally(self._view, call)
        return counting.finish().rows

    def noise_scale(self, batch_size: float) -> NoiseScale:
        """The gradient noise scale, from `contributions()` and the gradient, so before any edit or clipping.

        All ranks must call it. `batch_size` is one micro-batch's, in samples or tokens, and so is the result.
        """
        with self._view.call(f"noise_scale({shown(batch_size)})") as call:
            size = arguments.positive(batch_size, "batch_size")
            counting, norms = tally(self._view, call), statistics.Norms(call, self._view.read(call), 2)
        return counting.finish().noise_scale(statistics.total_norm(norms.finish(), 2), size)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write full copies to a safetensors file, for `gradtap.load` and `gradtap diff`. All ranks must call it.

        The first rank writes, a bucket at a time. The file appears whole or not at all.
        """
        view, binding = self._view, self._view.tap.binding
        with contextlib.ExitStack() as cleanup:
            with view.call("save()") as call:
                access = view.read(call)
                writer = Writer(arguments.path(path)) if binding.ranks.rank == 0 else None
                if writer:
                    cleanup.callback(writer.discard)
            # Each write is inside a call, so that a full disk stops all ranks.
            with view.call("save(), at the header"):
                if writer:
                    facts = {"kind": access.source.kind, **dataclasses.asdict(access.source.origin())}
                    writer.begin(access.entries, access.present, facts)
            for bucket in in_buckets(access.entries, lambda entry: entry):
                values = self._gather(f"save() at {bucket[0].name!r}", bucket)
                with view.call(f"save(), writing {bucket[0].name!r}"):
                    while values:
                        if (value := values.pop(next(iter(values)))) is not None and writer:
                            writer.append(value)
                    value = None
            with view.call("save(), at the end"):
                if writer:
                    writer.commit()

    def _gather(self, request: str, entries: Sequence[Entry]) -> dict[Entry, torch.Tensor | None]:
        with self._view.call(request) as call:
            gather = self._view.gather(call, entries)
            gather.reserve(self._view.tap.engine.device)
        return gather.reserved()

    def _operands(
        self,
        call: Call,
        request: str,
        others: Sequence[object],
        *,
        writing: bool = False,
        entries: Sequence[Entry] | None = None,
    ) -> combine.Operands:
        view, views = self._view, []
        for other in others:
            if not isinstance(other, Reading):
                raise BadValueError(
                    f"{request} takes gradients, weights or a snapshot from gradtap, not {type(other).__name__}. "
                    "For tensors, use update(...) or materialize(); for a saved file, copy_ it into a snapshot."
                )
            views.append(other._view)
        entries = view.entries if entries is None else entries
        left = view.write(call, entries) if writing else view.read(call, entries)
        return combine.Operands(call, left, *(other.read_for(view, call, entries) for other in views))

    def _total_products(self, request: str, other: Reading) -> tuple[float, float, float]:
        with self._view.call(request) as call:
            operands = self._operands(call, request, [other])
        return operands.total_products()

    def _products(self, name: str, other: Reading, by: By, *, squares: bool) -> dict[str, list[float]]:
        with self._view.call(f"{name}(by={shown(by)})") as call:
            operands = self._operands(call, f"{name}()", [other])
            labels = statistics.labels(operands.entries, by)
        return operands.products_by(labels, squares=squares)

    def _norms(self, name: str, ord: float) -> dict[str, float]:
        with self._view.call(f"{name}(ord={shown(ord)})") as call:
            order, access = arguments.order(ord), self._view.read(call)
            norms = statistics.Norms(call, access, order)
        return {entry.name: norm for entry, norm in zip(access.entries, norms.finish(), strict=True)}


def widest(entries: Sequence[Entry]) -> torch.dtype:
    """The dtype for a result that all of the entries have a part in."""
    return torch.float64 if any(entry.dtype == torch.float64 for entry in entries) else torch.float32

"""Recognising a next-token loss in any model: its targets are the embedded ids, a little further on."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch
from torch.autograd.graph import GradientEdge, get_gradient_edge

from gradtap.places import Place
from gradtap.trace.events import Graph, Operation, is_plain

_OFFSETS = (1, 0, 2, 3, -1)
"""The likeliest first, since a repeating text fits several."""
_LEAST_TARGETS, _LEAST_SHARE = 6, 0.95
_POSITIONS, _DOCUMENTS = re.compile(r"(input_)?pos(ition)?s?(_ids?)?"), re.compile(r"(seq|doc|document)_(ids?|idx)")


class Embedded(NamedTuple):
    ids: torch.Tensor
    """With two dimensions."""
    edge: GradientEdge
    shape: torch.Size
    place: Place
    vocabulary: int
    """The rows of the table, or 0 if the ids are positions or segments."""


class Head(NamedTuple):
    """A product that has a score for each row of an embedding."""

    edge: GradientEdge
    place: Place
    vocabulary: int

    def scored(self, gradient: torch.Tensor) -> Scored:
        """However a script picks, splits or smooths its loss, only the target's score is asked to rise much.

        Under a negative weight, as a policy's advantage may be, it alone is asked to fall.
        """
        lowest, targets = (gradient := gradient.detach()).min(-1)
        is_reversed = ((gradient > 0).count_nonzero(-1) == 1) & ((gradient < 0).count_nonzero(-1) > 1)
        targets = gradient.argmax(-1).where(is_reversed, targets)
        return Scored(targets.where(lowest < 0, -1).flatten().cpu(), self.edge, -1, self.place, False, True)


class Scored(NamedTuple):
    """A call that has scores for each of its integer targets."""

    targets: torch.Tensor
    """Flat, and negative where there is none."""
    edge: GradientEdge
    classes_at: int
    """The dimension of the scores that is not the targets'."""
    place: Place
    is_fused: bool
    has_all_positions: bool = False
    """Then those beyond the number of the ids belong to a prefix, such as an image or a soft prompt."""


@dataclass(frozen=True)
class Prediction:
    embedded: Embedded
    scored: Scored
    is_time_first: bool
    are_targets_time_first: bool
    """Megatron takes its ids by sample, and scores them by position."""
    offset: int
    """The target in column `j` is the token at `j + offset`."""
    has_other_offsets: bool = False
    """Whether the model predicts several tokens ahead, each with a loss of its own."""

    @property
    def ids(self) -> torch.Tensor:
        return self.embedded.ids.T if self.is_time_first else self.embedded.ids

    @property
    def targets(self) -> torch.Tensor:
        return self._by_row(self.scored.targets)[:, -self.ids.shape[1] :]

    @property
    def has_further_targets(self) -> bool:
        """A prefix has one at most, at its end. More are those of another offset or direction, on the same head."""
        return bool((self._by_row(self.scored.targets)[:, : -self.ids.shape[1] - 1] >= 0).any())

    def _by_row(self, flat: torch.Tensor) -> torch.Tensor:
        return flat.view(-1, len(self.ids)).T if self.are_targets_time_first else flat.view(len(self.ids), -1)

    @property
    def slack(self) -> int:
        """How many positions have no column. Which ones those are is the script's secret."""
        return self.ids.shape[1] - self.targets.shape[1]

    @property
    def is_sparse(self) -> bool:
        """As in masked language modelling."""
        is_target = self.targets >= 0
        return bool(is_target.float().mean() < 0.3 and (is_target[:, 1:] & ~is_target[:, :-1]).sum(1).max() > 1)

    def matches(self) -> torch.Tensor:
        """For each target, whether it is that token. Padding and other repeats fit any offset, so they do not count."""
        targets, columns = self.targets, torch.arange(self.targets.shape[1], device="cpu")
        counts = (targets >= 0) & (targets != targets.roll(1, 1)) & (columns + self.offset >= 0)
        counts &= columns + self.offset < self.ids.shape[1]
        tokens = self.ids[:, (columns + self.offset).clamp(0, self.ids.shape[1] - 1)]
        return (targets == tokens)[counts & (tokens != tokens.roll(1, 1))]

    def fits(self) -> bool:
        matches = self.matches()
        is_alike = len(matches) >= _LEAST_TARGETS and bool(matches.float().mean() >= _LEAST_SHARE)
        return is_alike and not self.has_further_targets

    def choose(self, starts: torch.Tensor | None) -> tuple[int, torch.Tensor, int] | None:
        """A row, the columns of the first half of its last long document, and the position where that begins."""
        length, best = self.ids.shape[1], None
        for row, targets in enumerate(self.targets):
            firsts = [0] if starts is None else [0, *starts[row].nonzero()[:, 0].tolist()]
            for first, end in zip(firsts, [*firsts[1:], length], strict=True):
                columns = (targets >= 0).nonzero()[:, 0]
                columns = columns[(columns >= first + (self.offset < 0)) & (columns + max(self.offset, 1) < end - 1)]
                # A mask by blocks shows only where a target is in the same block as its prediction.
                half = columns[: len(columns) // 2 + 1]
                half = half[:-1] if len(half) > 1 and int(half[-1]) % 2 else half
                half = half[1:] if len(half) > 1 else half  # What reaches the first shows that the model looks back.
                if len(half) and (best is None or (first > 0, len(half)) > (best[2] > 0, len(best[1]))):
                    best = row, half, first
        return best

    def impulse(self, gradient: torch.Tensor, row: int, columns: torch.Tensor) -> torch.Tensor:
        """A gradient for the scores that is random at these predictions, and zero elsewhere."""
        count = len(self.scored.targets)
        places = self._by_row(torch.arange(count, device="cpu"))[:, -self.ids.shape[1] :][row, columns]
        shape = gradient.movedim(self.scored.classes_at, -1).shape
        impulse, generator = gradient.new_zeros(count, shape[-1]), torch.Generator().manual_seed(0)
        impulse[places] = torch.randn(len(places), shape[-1], generator=generator, device="cpu").to(impulse)
        return impulse.view(shape).movedim(-1, self.scored.classes_at)

    def by_position(self, gradient: torch.Tensor) -> torch.Tensor:
        norms: torch.Tensor = gradient.detach().float().norm(dim=-1).cpu().view(self.embedded.ids.shape)
        return norms.T if self.is_time_first else norms


def is_whole(tensor: torch.Tensor) -> bool:
    """Plain, or of a subclass that only adds methods, as all tensors are under Gemini."""
    has_own_values = type(tensor).__torch_dispatch__ is torch.Tensor.__torch_dispatch__
    return has_own_values and tensor.layout is torch.strided and not tensor.is_meta and not tensor.is_nested


def embedded(operation: Operation, batch_size: int) -> list[Embedded]:
    ids = next((one for one in operation.inputs if not one.is_floating_point()), None)
    if ids is None or not is_whole(ids) or ids.dim() not in (1, 2) or ids.numel() < _LEAST_TARGETS:
        return []
    output = operation.result
    edge: Any = get_gradient_edge(output) if output.requires_grad else None  # Only a probe needs it.
    rows = len(ids) if ids.dim() == 2 else batch_size if 0 < batch_size < len(ids) and len(ids) % batch_size == 0 else 1
    ids, table = ids.reshape(rows, -1).to("cpu", copy=True), next(one for one in operation.inputs if one is not ids)
    is_text = len(ids.unique()) > 2 and not (ids.diff() == 1).all()
    return [Embedded(ids, edge, output.shape, operation.place, len(table) * is_text)]


def head(product: Operation, embeddings: Sequence[Embedded]) -> Head | None:
    scores = product.result
    is_trained = isinstance(scores, torch.Tensor) and scores.grad_fn and scores.dim() > 1 and is_whole(scores)
    tables = [one for one in embeddings if is_trained and one.vocabulary == scores.shape[-1] > 1]
    if any(scores.shape[:-1].numel() > len(one.ids) for one in tables):  # A classifier scores each sample once.
        return Head(get_gradient_edge(scores), product.place, scores.shape[-1])
    return None


def scored(operation: Operation) -> list[Scored]:
    """Torch's losses, the picking of log-probabilities, and a custom function that fuses the head with its loss."""
    is_loss = operation.name in ("cross_entropy", "nll_loss")
    is_fused = operation.node is not None or operation.name == "linear_cross_entropy"
    if not (is_loss or is_fused or operation.name in ("gather", "take_along_dim")):
        return []
    scores = next((one for one in operation.inputs if one.requires_grad and one.grad_fn and one.dim() > 1), None)
    targets = next((one for one in operation.inputs if one.dtype in (torch.int64, torch.int32)), None)
    if scores is None or targets is None or not (is_whole(scores) and is_whole(targets)):
        return []
    classes_at = 1 if is_loss else -1
    if scores.numel() != targets.numel() * scores.shape[classes_at] or scores.shape[classes_at] < 2:
        return []
    flat = targets.flatten().to("cpu", copy=True)
    flat[flat == (operation.argument(4, "ignore_index", -100) if is_loss else -100)] = -1
    return [Scored(flat, get_gradient_edge(scores), classes_at, operation.place, is_fused)]


def next_token_prediction(embeddings: Sequence[Embedded], losses: Sequence[Scored], graph: Graph) -> Prediction | None:
    def rank(one: Prediction) -> tuple[int, bool, int]:
        """The same ids may be embedded several times, and an encoder may be given the whole of a decoder's text."""
        edge = one.embedded.edge
        is_upstream = edge and one.scored.edge.node in graph.depending_on(edge.node)
        return _OFFSETS.index(one.offset), not is_upstream, one.slack

    found = [
        one
        for loss in losses
        if (one := min(filter(Prediction.fits, _readings(embeddings, loss)), key=rank, default=None))
    ]
    best = min(found, key=rank, default=None)
    return best and replace(best, has_other_offsets=len({one.offset for one in found}) > 1)


def may_shift_inside(embeddings: Sequence[Embedded], losses: Sequence[Scored], graph: Graph) -> bool:
    """Whether a fused loss would be a next-token loss, if its targets were taken as they are given."""
    plain = [loss._replace(is_fused=False) for loss in losses if loss.is_fused]
    return next_token_prediction(embeddings, plain, graph) is not None


def can_be_told(embeddings: Sequence[Embedded], loss: Scored) -> bool:
    """Whether it would be recognised, if it were a next-token loss."""
    alike = [one for one in embeddings if one.ids.numel() == len(loss.targets)]
    return any(len(one.matches()) >= _LEAST_TARGETS for one in _readings(alike, loss))


def _readings(embeddings: Sequence[Embedded], loss: Scored) -> Iterator[Prediction]:
    for one in embeddings:
        for is_time_first, (rows, length) in enumerate((one.ids.shape, one.ids.shape[::-1])):
            width, rest = divmod(len(loss.targets), rows)
            if rest or length - width > 3 or (width > length and not loss.has_all_positions):
                continue
            orders = (True,) if is_time_first else (False, True)
            for offset in _OFFSETS[:1] if loss.is_fused else _OFFSETS:  # A fused loss may shift its labels inside.
                yield from (Prediction(one, loss, bool(is_time_first), order, offset) for order in orders)


def named_integers(arguments: Mapping[Any, Any]) -> dict[str, torch.Tensor]:
    inner = [named_integers(value) for value in arguments.values() if isinstance(value, Mapping)]
    own = {str(name): value for name, value in arguments.items() if is_plain(value) and not value.is_floating_point()}
    return {name: value for some in (*inner, own) for name, value in some.items()}


def document_starts(named: Mapping[str, torch.Tensor], ids: torch.Tensor) -> torch.Tensor | None:
    """Where a row goes on with another document, by what the model was told under one of the usual names."""
    for name, values in named.items():
        if name.startswith("cu_seq") and values.dim() == 1 and int(values[-1]) == ids.numel():
            starts = torch.zeros(ids.numel() + 1, dtype=torch.bool, device="cpu")
            return starts.index_fill_(0, values.cpu().long(), True)[:-1].view(ids.shape)
        if values.numel() == ids.numel() and (_POSITIONS.fullmatch(name) or _DOCUMENTS.fullmatch(name)):
            rows = values.cpu().view(ids.shape)
            before, after = rows.roll(1, 1), rows.roll(-1, 1)
            # Padding has positions that stand still.
            restarts = (rows == 0) & (before > 0) & (after == 1) & (before == rows.roll(2, 1) + 1)
            if (starts := rows != before if _DOCUMENTS.fullmatch(name) else restarts)[:, 1:].any():
                return starts
    return None

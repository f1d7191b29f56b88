"""What counts in a mean over tokens: padding (`labels`), and micro-batches' means that are badly weighted (notes)."""

from __future__ import annotations

import functools
from collections.abc import Iterator, Sequence

import torch

from gradtap.catching import catching
from gradtap.checks.model.base import ModelCheck, Trace, TracedStep
from gradtap.errors import GradtapError
from gradtap.findings.finding import Finding
from gradtap.internals import Core
from gradtap.layout.axes import joint_size
from gradtap.places import Place
from gradtap.step.tap import Tap
from gradtap.trace.events import Graph, ModuleCall, Operation, is_plain

_UNEVEN = 1.25
_LEAST_PADDING = 6

_is_transforming = Core.is_transforming(Core.module())


class TokenWeights(ModelCheck):
    subject = "what each token counts for"

    def __init__(self, trace: Trace) -> None:
        super().__init__(trace)
        self._given: list[torch.Tensor] = []
        """The integers and flags that this forward's model was given, by sample and position."""
        self._means: dict[tuple[Place, int], list[tuple[int, float]]] = {}
        """By place and number of classes: each micro-batch's number of labels, and the weight of their mean."""
        self._whole = 0.0
        """The weight with which a micro-batch's loss would count as the whole of this rank's."""
        self._padding: tuple[float, Place] | None = None

    def module_begins(self, call: ModuleCall) -> None:
        if call.depth == 0 and self.tracer.is_in_forward:
            self._given += [
                one for one in call.inputs if is_plain(one) and one.dim() == 2 and not one.is_floating_point()
            ]

    def after(self, operation: Operation) -> None:
        if operation.name != "cross_entropy" or (loss := operation.result).dim() or not loss.requires_grad:
            return
        targets = operation.argument(1, "target")
        if not is_plain(targets) or targets.is_floating_point():
            return
        counts = targets != operation.argument(4, "ignore_index", -100)
        if operation.argument(6, "reduction", "mean") == "mean":
            key = operation.place, operation.argument(0, "input").shape[1:2].numel()
            loss.register_hook(functools.partial(self._weighted, key, int(counts.sum())))
        if share := self._share_of_padding(targets, counts):
            self._padding = self._padding or (share, operation.place)

    def _weighted(self, key: tuple[Place, int], count: int, gradient: torch.Tensor) -> None:
        with self.tracer.excusing(self):
            if count and is_plain(gradient) and not _is_transforming():
                weight = float(gradient)  # If this fails, no empty list may be left.
                self._means.setdefault(key, []).append((count, weight))

    def _share_of_padding(self, targets: torch.Tensor, counts: torch.Tensor) -> float:
        """Padding is one token. Its label that is next to the text may be the text's first token, or its end."""
        for positions in (some for mask in self._given for some in _hidden_by(mask, self._given)):
            rows, length = positions.shape
            if targets.numel() not in (rows * length, rows * (length - 1)):
                continue
            hidden = positions[:, : targets.numel() // rows].flatten().to(targets.device) & counts.flatten()
            if hidden.sum() >= _LEAST_PADDING and len(targets.flatten()[hidden].unique()) == 1 < len(targets.unique()):
                return float(hidden.sum() / counts.sum())
        return 0.0

    def backward_begins(self, graph: Graph) -> None:
        self._given = []

    def step_begins(self, tap: Tap) -> None:
        engine, self._whole = tap.engine, 0.0
        with catching(kind=GradtapError):
            divisor = engine.averaging(engine.slots[0]) / joint_size(engine.data_axes)
            self._whole = float(engine.loss_scale()) * divisor / engine.backward.loss_divisor

    def share(self) -> list[tuple[str, int, list[tuple[int, float]]]]:
        return [(place.location, classes, means) for (place, classes), means in self._means.items()]

    def judge(self, step: TracedStep) -> None:
        if self._padding:
            share, place = self._padding
            message = (
                f"{share:.0%} of the labels of the cross-entropy {place} are padding, which the model's mask hides. "
                "That much of the training goes into predicting padding. Set those labels to -100."
            )
            self.verdict.find("padding", Finding("labels", message, **place.fields, rank=step.rank))
        own, self._means = self._means, {}
        kept = step.audited.any_rank.micro_batches if step.audited else 0  # L-BFGS clears each but the last.
        for (place, classes), terms in own.items():
            is_each = self.tracer.micro_batch == len(terms) == kept > 1
            if is_each and all(one == self._whole for _, one in terms):
                message = (
                    f"the cross-entropy {place} is a mean in each of {len(terms)} micro-batches, and these are "
                    "added up. That multiplies the gradient, for the clipping and for SGD. Divide by their number."
                )
                self.verdict.note("sum of means", Finding("factor", message, **place.fields))
            rows = (row for shared in step.shared for row in shared or ())
            means = [mean for *key, some in rows if key == [place.location, classes] for mean in some]
            counts, weights = zip(*means, strict=True)
            if max(counts) > _UNEVEN * min(counts) and max(weights) <= 1.001 * min(weights):
                message = (
                    f"the cross-entropy {place} is a mean over {min(counts)} labels in one micro-batch and over "
                    f"{max(counts)} in another, and each mean counts the same. So a token in a short batch "
                    "counts for more. Sum the losses, and divide by the labels of the whole step."
                )
                self.verdict.note("mean of means", Finding("weighting", message, **place.fields))


def _hidden_by(mask: torch.Tensor, given: Sequence[torch.Tensor]) -> Iterator[torch.Tensor]:
    """If it is a mask of padding: the ends of the rows, or their beginnings less one position.

    Either value may be the one that hides. The ids tell, by being mostly one token there.
    """
    if 0 <= mask.min() <= mask.max() <= 1 and (mask.bool().diff().sum(1) <= 1).all():
        texts = [ids.to(mask.device) for ids in given if ids.shape == mask.shape and _may_be_text(ids)]
        ends, beginnings = mask != mask[:, :1], torch.cat([mask[:, 1:], mask[:, -1:]], 1) != mask[:, -1:]
        yield from [] if texts else [ends]
        yield from (some for some in (ends, beginnings) if any(_is_mostly_one(ids[some]) for ids in texts))


def _may_be_text(ids: torch.Tensor) -> bool:
    """Masks and positions are none."""
    return bool(ids.min() >= 0 and ids.max() > 1 and (ids.diff() != 1).any())


def _is_mostly_one(ids: torch.Tensor) -> bool:
    return len(ids) > 0 and 2 * int(ids.unique(return_counts=True)[1].max()) > len(ids)

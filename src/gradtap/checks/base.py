"""What a check is, and what it is given."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch

from gradtap.findings.verdict import Verdict
from gradtap.layout.catalog import Entry
from gradtap.record.sketches import Evidence
from gradtap.record.summary import Summary


class AnyRank(NamedTuple):
    """What is true of the step on at least one rank, and the highest of each count, in which stages differ."""

    is_hidden: int
    lacks_terms: int
    lacks_weights: int
    is_edited: int
    is_probing: int
    is_reachable: int
    is_unapplied: int
    is_unreduced: int
    may_reduce_in_step: int
    has_local_steps: int
    reaches_inputs: int
    is_unconsumed: int
    is_lossy: int
    is_scaled: int
    is_clipped_scaled: int
    is_left_scaled: int
    backwards: int
    lost_backwards: int
    micro_batches: int
    data_size: int


@dataclass
class AuditedStep:
    """All ranks are given the same, except for `own`. So a check takes only words and `is_skipped` from that."""

    entries: Sequence[Entry]
    summary: Summary
    any_rank: AnyRank
    own: Evidence
    previous: torch.Tensor | None
    """The sketch of the last step's gradient, if that was audited."""
    lossy: str
    """What may change the gradient by design, as compression does."""
    is_whole_model: bool
    clearing_call: str
    mishaps: int
    """With so many more steps that throw a gradient away than not, that is a habit, and no bad batch or retry."""
    fetch_terms: Callable[[torch.Tensor], torch.Tensor]
    """Collective. The contributions by micro-batch and rank, given a weight for each entry."""

    @property
    def is_finite(self) -> bool:
        return all(one.isfinite().all() for one in (self.summary.settled, self.summary.released, self.summary.expected))

    @property
    def has_one_scale(self) -> bool:
        return len(set(self.summary.by_rank[:, 0].tolist())) == 1

    @property
    def counts(self) -> dict[str, float]:
        """What a wrong factor might be made of, by name."""
        ranks, data_size = len(self.summary.by_rank), self.any_rank.data_size
        return {
            "the number of data-parallel ranks": data_size,
            "the number of micro-batches": self.any_rank.micro_batches,
            **({"the number of ranks": ranks} if ranks != data_size else {}),
            "the loss scale": float(self.summary.by_rank[0, 0]),
        }

    def names_where(self, mask: torch.Tensor) -> list[str]:
        return [entry.name for entry, chosen in zip(self.entries, mask.tolist(), strict=True) if chosen]

    @property
    def is_stepped(self) -> torch.Tensor:
        """For each entry, whether an optimizer holds it."""
        return torch.tensor([entry.group is not None for entry in self.entries], device="cpu")

    @property
    def numels(self) -> torch.Tensor:
        return torch.tensor([entry.numel for entry in self.entries], dtype=torch.float64, device="cpu")


class Check:
    """One is made for each audit, and anew when the trainable parameters change."""

    priority: int
    """The lowest is run first, so a check of a cause comes before those of its effects."""
    takes_nonfinite = False
    may_withdraw = False
    """Whether a few more steps could show that its finding is a method."""

    def __init__(self, verdict: Verdict) -> None:
        self.verdict = verdict

    def judge(self, step: AuditedStep) -> None:
        """Tell the verdict what is found, and what has to be left out."""
        raise NotImplementedError

    def end(self) -> None:
        """It will be shown no further step, so what it has held back for one is to be told now."""

    def pending(self) -> dict[str, str]:
        """What it could not check in the steps so far, and why."""
        return {}

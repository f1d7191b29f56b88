"""`replicas` and `duplicates`: ranks that should hold the same and do not, and ranks that should differ and do not."""

from __future__ import annotations

from collections.abc import Sequence

import torch

from gradtap.layout.catalog import Entry
from gradtap.text import listed, name_ranks
from gradtap.verify.audit.sheet import Sheet
from gradtap.verify.audit.verdict import Verdict, names_where
from gradtap.verify.comparison import Finding

# In fp32 and in 16 bits. Ranks that compute the same twice may round differently, since GPUs add in any order.
_GRADIENTS, _WEIGHTS, _CONTRIBUTIONS = (1e-3, 3e-2), (1e-5, 1e-3), (1e-4, 5e-3)

_DRIFT = "The ranks train different models, and a checkpoint holds only one of them."


def judge_loss_scales(verdict: Verdict, sheet: Sheet) -> bool:
    """Returns whether they are the same on all ranks."""
    scales = sheet.by_rank[:, 0].tolist()
    holders = {scale: [rank for rank, own in enumerate(scales) if own == scale] for scale in set(scales)}
    if len(holders) > 1:
        each = listed([f"{scale:g} on {name_ranks(ranks)}" for scale, ranks in sorted(holders.items())])
        message = (
            f"the loss scale is {each}. The ranks' samples get unequal weights, and each rank unscales the sum by "
            "another number. Use a scaler that tells all ranks of an overflow, such as ShardedGradScaler, and load its "
            "state on all of them."
        )
        verdict.find("loss scales", Finding("replicas", message))
    return len(holders) == 1


def judge_gradients(verdict: Verdict, sheet: Sheet, entries: Sequence[Entry], cause: str) -> None:
    """`cause` is the engine's reason why the ranks may have been left with their own gradients."""
    norms = sheet.released.norm(dim=1)
    sizes = torch.maximum(norms, norms.max() / 100)
    if apart := _apart(sheet.released_spread, sizes, _GRADIENTS[sheet.is_coarse], entries):
        measured, names = apart
        mend = (
            f"{cause[0].upper()}{cause[1:]}"
            if cause
            else "Sum these gradients over the ranks that share the parameters, and change them alike on all."
        )
        message = f"ranks that should step on the same gradient {measured}. {_DRIFT} {mend}"
        verdict.find("gradients", Finding("replicas", message, names))


def judge_weights(verdict: Verdict, sheet: Sheet, entries: Sequence[Entry]) -> None:
    if verdict.has("gradients") or verdict.has("loss scales"):  # The weights would only be the consequence.
        return
    tolerances = torch.where(sheet.weight_precisions > 1e-6, _WEIGHTS[1], _WEIGHTS[0])
    if apart := _apart(sheet.weights_spread, sheet.weights.norm(dim=1), tolerances, entries):
        measured, names = apart
        message = (
            f"ranks that should hold the same weights {measured}. {_DRIFT} Initialise or load these on all ranks "
            "alike, and give all the same learning rate and the same steps."
        )
        verdict.find("weights", Finding("replicas", message, names))


def judge_duplicates(verdict: Verdict, sheet: Sheet) -> None:
    """Sorted by one counter, equal sketches are neighbours, so not every pair has to be compared."""
    rows = sheet.by_data_rank
    order = rows[:, rows.abs().sum(0).argmax()].argsort(stable=True)
    rows = rows[order]
    equal = (rows.diff(dim=0).norm(dim=1) <= _CONTRIBUTIONS[sheet.is_coarse] * rows[1:].norm(dim=1)) & rows[1:].any(1)
    if twins := {int(order[at + side]) for at in equal.nonzero()[:, 0].tolist() for side in (0, 1)}:
        distinct = len(rows) - int(equal.sum())
        message = (
            f"data-parallel {name_ranks(twins)} made the same contribution, so they train on the same samples. The "
            f"batch is only {distinct}/{len(rows)} of what is paid for. Give each rank its own data, with a "
            "DistributedSampler or a seed that depends on the rank."
        )
        verdict.find("duplicates", Finding("duplicates", message))


def _apart(
    spread: torch.Tensor, sizes: torch.Tensor, tolerance: torch.Tensor | float, entries: Sequence[Entry]
) -> tuple[str, list[str]] | None:
    distances = spread.norm(dim=1)
    if not (wrong := distances > tolerance * sizes).any():
        return None
    names, worst = names_where(entries, wrong), float((distances / torch.maximum(sizes, distances))[wrong].max())
    return f"differ by up to {worst:.2g} of the norm, in {listed(names)}", names

"""`replicas`: the ranks have different loss scales. `factor`: nothing takes the loss scale out."""

from __future__ import annotations

from gradtap.checks.base import AuditedStep, Check
from gradtap.findings.finding import Finding
from gradtap.text import listed, name_ranks


class LossScales(Check):
    priority, takes_nonfinite = 0, True

    def judge(self, step: AuditedStep) -> None:
        scales = step.summary.by_rank[:, 0].tolist()
        holders = {scale: [rank for rank, own in enumerate(scales) if own == scale] for scale in set(scales)}
        if len(holders) > 1:
            each = listed([f"{scale:g} on {name_ranks(ranks)}" for scale, ranks in sorted(holders.items())])
            message = (
                f"the loss scale is {each}. The ranks' samples get unequal weights, and each rank unscales the sum by "
                "another number. Use a scaler that tells all ranks of an overflow, such as ShardedGradScaler, and "
                "load its state on all of them."
            )
            self.verdict.find("loss scales", Finding("replicas", message))
        if step.any_rank.is_left_scaled:
            message = (
                "an optimizer steps on a gradient that still holds the loss scale, and an overflow would go into the "
                "weights. Call scaler.step(optimizer) and scaler.update() in place of optimizer.step()."
            )
            self.verdict.find("left scaled", Finding("factor", message))

"""`clipping`: the gradient was scaled by a norm that is not its own."""

from __future__ import annotations

import math

from gradtap.checks.base import AuditedStep, Check
from gradtap.findings.finding import Finding
from gradtap.record.shrinking import is_round
from gradtap.text import listed
from gradtap.verify.comparison import causes_from, name_factor, times

_SAME_FACTOR, _SAME_FACTOR_IN_16_BITS = 1e-3, 2e-2
_SAME_NORM = 5e-2
_WHOLE = 1e-6

# Nobody means to clip at less than this, and a limit that was multiplied by the loss scale is larger.
_LEAST_LIMIT = 1e-2
# Nor at more than this, unless it was multiplied.
_MOST_LIMIT = 100
# From this power of two on, a round limit is no longer round once it is divided or multiplied by the loss scale.
_TELLING_SCALE = 32

_OWN_NORMS = (
    "Each has clipped by the norm of its own part, which turns the gradient and leaves it too long. Clip by the norm "
    "over all ranks: with the engine's own clip_grad_norm_, or with gradtap's clip_norm_."
)


class Clipping(Check):
    priority = 50

    def judge(self, step: AuditedStep) -> None:
        if step.has_one_scale and not step.own.is_skipped:
            if not step.any_rank.is_unreduced:
                self._judge_script(step)
            if step.any_rank.is_scaled or step.any_rank.is_clipped_scaled:
                self._judge_loss_scale(step)
            if step.is_whole_model:
                self._judge_engine(step)

    def _judge_script(self, step: AuditedStep) -> None:
        """What the script or a trainer did between backward and the step."""
        summary = step.summary
        tolerance = _SAME_FACTOR_IN_16_BITS if (summary.gradient_precisions > 1e-6).any() else _SAME_FACTOR
        known = {rank: factor for rank, factor in enumerate(summary.by_rank[:, 1].tolist()) if factor > 0}
        low, high = min(known, key=known.__getitem__, default=0), max(known, key=known.__getitem__, default=0)
        count, total, squares = summary.factors.unbind(1)
        uneven = squares * count - total.square() > (tolerance * total).square()
        if counts := _own_counts(step, tolerance):
            message = (
                f"before any clipping, {counts}, as by each rank's own count of tokens. The gradient is one for all "
                "ranks by then, so its parts no longer fit together. Sum the count over the ranks first."
            )
            self.verdict.find("factors", Finding("factor", message))
        elif known and known[high] > (1 + tolerance) * known[low]:
            measured = f"rank {low} scaled its part by {known[low]:.4g}, and rank {high} by {known[high]:.4g}"
            self.verdict.find("factors", Finding("clipping", f"{measured}. {_OWN_NORMS}"))
        elif names := step.names_where(uneven):
            measured = f"the ranks scaled their parts of {listed(names)} by different factors"
            self.verdict.find("factors", Finding("clipping", f"{measured}. {_OWN_NORMS}", names))
        elif len(summary.by_rank) > 1 and known and known[low] < 1 - tolerance:
            self.verdict.passes("they clip or scale alike")

    def _judge_engine(self, step: AuditedStep) -> None:
        summary = step.summary
        norm, (taken, limit) = math.sqrt(summary.squares[step.is_stepped].sum()), summary.clipping.tolist()
        if not (limit and norm > 0 and math.isfinite(taken)):
            return
        applied, right = limit / max(taken, limit), limit / max(norm, limit)
        if not math.isclose(applied, right, rel_tol=_SAME_NORM):
            factor, cause = name_factor(taken / norm, causes_from(step.counts), _SAME_NORM)
            message = (
                f"the engine clipped by a norm of {taken:.4g}, which is {times(factor)} the gradient's"
                f"{f' ({cause})' * bool(cause)}. It scaled the gradient by {applied:.3g} where {right:.3g} is right. "
                "Turn the engine's clipping off and call gradtap's clip_norm_ in before_step, or try another release."
            )
            self.verdict.find("norm", Finding("clipping", message, factor=factor))

    def _judge_loss_scale(self, step: AuditedStep) -> None:
        """Clipping by hand leaves the same norm at every step, which tells it from a division by a count of tokens."""
        summary = step.summary
        (scale, factor), norm = summary.by_rank[0, :2].tolist(), math.sqrt(summary.squares.sum())
        if math.isnan(norm):  # No wrapper has reduced it.
            norm = float(summary.released.norm())
        is_by_call = step.any_rank.is_clipped_scaled and norm * scale < _MOST_LIMIT
        is_meant, is_meant_scaled = is_round(norm, False), is_round(norm * scale, False)
        is_lost = (
            is_meant_scaled if is_meant != is_meant_scaled and scale >= _TELLING_SCALE else 0 < norm < _LEAST_LIMIT
        )
        if is_lost and (is_by_call or (step.any_rank.is_scaled and factor < 1)):
            message = (
                f"the gradient was clipped to {norm * scale:.3g} while it still held the loss scale of {scale:g}. "
                f"The step gets a norm of {norm:.2g}, whatever the loss. Call scaler.unscale_(optimizer) before "
                "clipping."
            )
            key = "clipped while scaled" if is_by_call else f"clipped to {norm * scale:.5g}"
            self.verdict.suspect(key, Finding("clipping", message, factor=None if math.isnan(factor) else factor))


def _own_counts(step: AuditedStep, tolerance: float) -> str:
    """Ranks that divide by different numbers, either ahead of a call to clip or by whole ones, are not clipping."""
    by_rank, size = step.summary.by_rank, step.any_rank.data_size
    is_ahead = bool((by_rank[:, 2] > 0).any())
    divisors = {rank: 1 / factor for rank, factor in enumerate(by_rank[:, 1 + is_ahead].tolist()) if factor > 0}
    if not divisors or max(divisors.values()) <= (1 + tolerance) * min(divisors.values()):
        return ""
    scaled = ([divisor * times for divisor in divisors.values()] for times in (1, size))
    if not is_ahead and not any(all(abs(n - round(n)) < _WHOLE * n for n in counts) for counts in scaled):
        return ""
    low, high = min(divisors, key=divisors.__getitem__), max(divisors, key=divisors.__getitem__)
    return f"rank {low} divided its part by {divisors[low]:.6g}, and rank {high} by {divisors[high]:.6g}"

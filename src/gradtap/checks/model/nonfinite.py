"""`nonfinite`: a NaN or an infinity reaches the loss or the gradient, and is no routine overflow."""

from __future__ import annotations

from gradtap.checks.base import AuditedStep
from gradtap.checks.model.base import ModelCheck, TracedStep
from gradtap.checks.model.cut import NO_LABELS
from gradtap.findings.finding import Finding
from gradtap.text import listed, printable
from gradtap.trace.origins import Origin

KIND = "nonfinite"

_MENDS = {
    ("sqrt", "rsqrt", "pow", "norm", "std", "linalg_vector_norm"): "Add an epsilon before the root, not after it.",
    ("log", "log2", "log10", "log1p", "xlogy"): "Clamp its input, or use log_softmax or logsigmoid.",
    ("div", "reciprocal", "normalize"): "Keep the divisor from zero, with an epsilon or a clamp.",
    ("exp", "expm1"): "Clamp its input, or subtract the maximum first.",
    ("acos", "asin", "atanh"): "Clamp its input to just inside -1 and 1.",
    ("softmax", "log_softmax", "multi_head_attention_forward"): "Look for a row that is masked whole.",
}


class NonFinite(ModelCheck):
    priority, subject = 20, "where a NaN begins"
    _has_been_finite = False
    _steps = 0

    def share(self) -> bool:
        origins = self.trace.origins
        return bool(origins.of_loss or origins.of_gradient)

    def judge(self, step: TracedStep) -> None:
        origins, audited = self.trace.origins, step.audited
        if origins.error:
            self.failed(origins.error)
        if audited is None:
            return
        self._steps, self._has_been_finite = self._steps + 1, self._has_been_finite or audited.is_finite
        scale = float(audited.summary.by_rank[:, 0].max())
        is_real = not audited.is_finite and (scale <= 1 or (step.is_last and not self._has_been_finite))
        if origins.of_loss and not (audited.is_finite and self.verdict.has(NO_LABELS)):
            self.verdict.find(KIND, self._of_origin(origins.of_loss, "loss", step.rank))
        elif (origin := origins.of_gradient) and (is_real or self._is_no_overflow(origin, audited)):
            self.verdict.find(KIND, self._of_origin(origin, "gradient", step.rank, scale * origin.may_be_overflow))
        elif is_real and not any(step.shared):
            self.verdict.find(KIND, self._of_parameters(audited))

    def _is_no_overflow(self, origin: Origin, audited: AuditedStep) -> bool:
        """A finite step may have come after the script dropped that gradient, or be another model's."""
        is_anothers = len(self.tracer.names.taps) > 1 and self.trace.origins.is_held
        is_passed_over = is_anothers or origin.micro_batch < self.tracer.discarded
        return not origin.may_be_overflow and (not audited.is_finite or is_passed_over)

    def of_unfinished_step(self, rank: int) -> Finding | None:
        """Many scripts end as soon as they see such a loss or norm, and never get to the step."""
        origins = self.trace.origins
        if (origin := origins.of_loss or origins.of_last_scalar) and not origin.is_mask:
            return self._of_origin(origin, "loss", rank)
        origin = origins.of_gradient
        return self._of_origin(origin, "gradient", rank) if origin and not origin.may_be_overflow else None

    def _of_origin(self, origin: Origin, reached: str, rank: int, scale: float = 0) -> Finding:
        what, operation = "NaN" if origin.is_nan else "infinite", printable(origin.operation)
        mend = next((mend for names, mend in _MENDS.items() if operation.partition(" ")[0] in names), "")
        if origin.weight:
            start = f"{printable(origin.weight)}, which has {origin.inputs} before"
            cause, mend = f"{start} the first step", "Look at how it is initialised or loaded, as after to_empty()."
            if self._steps > 1 or self.trace.looks_closer:
                cause, mend = f"{start} this step", "Look at the last update: at its learning rate and its epsilon."
        elif origin.is_given:
            cause = f"the batch or a buffer: {operation} {origin.place} is given {origin.inputs}"
            mend = "Look at the data, and at how it is normalised."
        else:
            cause = f"{'the backward of ' * origin.is_backward}{operation} {origin.place}"
            cause += f", which gets {origin.inputs}" * bool(origin.inputs)
        if scale > 1:
            mend = f"No step has been finite, and the loss scale is {scale:g}. If that is fixed, lower it. {mend}"
        sample = None if self.tracer.is_time_first else origin.sample  # That may have shown only after the origin.
        which = "" if sample is None else f", sample {sample}"
        is_kept = origin.micro_batch >= self.tracer.discarded
        micro_batch = origin.micro_batch - self.tracer.discarded * is_kept
        where = f" That is on rank {rank}, in micro-batch {micro_batch}{which}." * (not origin.weight)
        where += " The script has thrown that gradient away." * (not is_kept)
        return Finding(
            KIND,
            f"the {reached} is {what}. It begins in {cause}.{where} {mend}".rstrip(),
            [origin.weight] * bool(origin.weight),
            **origin.place.fields,
            rank=rank,
            micro_batch=micro_batch,
            sample=sample,
        )

    def _of_parameters(self, audited: AuditedStep) -> Finding:
        summary = audited.summary
        if names := audited.names_where(~summary.weights.isfinite().all(1)):
            mend = "Look at how they are initialised or loaded, and at the last update."
            return Finding(KIND, f"the weights of {listed(names)} are not finite before the step. {mend}", names)
        names = audited.names_where(~(summary.settled + summary.released + summary.expected).isfinite().all(1))[::-1]
        if self.tracer.compiles and not self.trace.looks_closer:
            mend = f"To see the operation, turn the compiler off there: gradtap check --from {self.verdict.step}."
        elif summary.expected.isfinite().all() and not audited.any_rank.lacks_terms:
            mend = "What backward computed was finite, so look at the reduction and at what writes to .grad."
        else:
            mend = "Look at the first one named, and at what follows it in the forward pass."
        return Finding(KIND, f"the gradient is not finite, in {listed(names)}. {mend}", names)

"""A note: one value is normalised by itself, as in a router that chooses one expert. That passes no gradient."""

from __future__ import annotations

import torch

from gradtap.checks.model.base import ModelCheck
from gradtap.findings.finding import Finding
from gradtap.trace.events import Operation, is_plain


class AlwaysOne(ModelCheck):
    subject = "whether a value is normalised by itself"

    def after(self, operation: Operation) -> None:
        result = operation.result
        if operation.name not in ("div", "softmax") or not is_plain(result) or not result.requires_grad:
            return
        if result.dim() == 2 and result.shape[1] == 1 < len(result) and torch.equal(result, torch.ones_like(result)):
            message = (
                f"{operation.name} {operation.place} normalises one value by itself. The result is always 1, so what "
                "made that value learns nothing through it. Leave a single weight as it is."
            )
            self.verdict.note("always one", Finding("zero", message, **operation.place.fields))

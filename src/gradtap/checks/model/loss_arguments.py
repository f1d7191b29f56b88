"""Notes: a loss is given something else than it is defined for."""

from __future__ import annotations

import torch

from gradtap.checks.model.base import ModelCheck, Trace, TracedStep
from gradtap.findings.finding import Finding
from gradtap.trace.events import LOSSES, Operation, values_of

_BY_ELEMENT = ("mse_loss", "l1_loss", "smooth_l1_loss", "huber_loss", "kl_div")
_RESHAPING = ("View", "Reshape", "Unsafe", "Squeeze", "Unsqueeze", "Transpose", "Permute", "Slice", "Clone", "ToCopy")


class LossArguments(ModelCheck):
    subject = "the arguments of the loss"

    def __init__(self, trace: Trace) -> None:
        super().__init__(trace)
        self._notes: dict[str, Finding] = {}

    def after(self, operation: Operation) -> None:
        if operation.name == "sub" and _is_column_less_row(operation):
            self._note(operation, f"a subtraction {operation.place} is given {_broadcast(*operation.inputs)}")
        is_loss = operation.name.endswith(LOSSES)
        given, target = operation.argument(0, "input"), operation.argument(1, "target")
        if not is_loss or operation.is_custom or not all(isinstance(one, torch.Tensor) for one in (given, target)):
            return
        if given.grad_fn and (mistake := _mistake(operation.name, given, target)):
            self._note(operation, f"{operation.name} {operation.place} is given {mistake}")

    def _note(self, operation: Operation, message: str) -> None:
        self._notes.setdefault(operation.place.location, Finding("loss", message, **operation.place.fields))

    def judge(self, step: TracedStep) -> None:
        for location, note in self._notes.items():
            self.verdict.note(f"arguments at {location}", note)


def _is_column_less_row(operation: Operation) -> bool:
    """A loss over pairs takes both from one tensor."""
    shapes = sorted(tuple(one.shape) for one in operation.inputs)
    if len(shapes) != 2 or len(shapes[0]) != 1 or shapes[1] != (*shapes[0], 1) or shapes[0] == (1,):
        return False
    first, second = map(values_of, operation.inputs)
    is_trained = any(one.requires_grad for one in operation.inputs)
    return (
        is_trained and first is not None and second is not None and not torch.equal(first.flatten(), second.flatten())
    )


def _broadcast(given: torch.Tensor, target: torch.Tensor) -> str:
    pairs = list(torch.broadcast_shapes(given.shape, target.shape))
    return (
        f"shapes {list(given.shape)} and {list(target.shape)}, which broadcast to {pairs}. Each prediction is held "
        "against every target, so the model learns their mean. Give both the same shape."
    )


def _mistake(name: str, given: torch.Tensor, target: torch.Tensor) -> str:
    source = _source(given)
    if name in _BY_ELEMENT and torch.broadcast_shapes(given.shape, target.shape) not in (given.shape, target.shape):
        return _broadcast(given, target)
    if (name, source) in (("cross_entropy", "Softmax"), ("binary_cross_entropy_with_logits", "Sigmoid")):
        return f"the result of a {source.lower()}, and takes that again, which flattens the loss. Pass the logits."
    if name in ("nll_loss", "kl_div") and (values := values_of(given)) is not None and values.max() > 1e-2:
        return "positive values, where it takes the logarithms of probabilities. Pass the result of log_softmax."
    return ""


def _source(tensor: torch.Tensor) -> str:
    """The last operation that has computed it."""
    node = tensor.grad_fn
    while node is not None and node.name().startswith(_RESHAPING):
        node = node.next_functions[0][0]
    return "" if node is None else node.name().partition("Backward")[0]

"""`backward`: a custom function or operator whose backward is not the derivative of its forward."""

from __future__ import annotations

import contextlib
import functools
from collections import defaultdict
from collections.abc import Collection, Sequence
from typing import Any

import torch

from gradtap.catching import catching, reason_of
from gradtap.checks.model.base import ModelCheck, Trace, TracedStep
from gradtap.findings.finding import Finding
from gradtap.places import Author, author_of
from gradtap.text import printable
from gradtap.trace.custom_call import CustomCall, backward_of
from gradtap.trace.events import ModuleCall, Operation, is_plain
from gradtap.trace.slopes import COMMUNICATES, Outcome, Slope

Signature = tuple[object, ...]
"""A function, and what tells its calls apart."""

_MOST_CALLS = 6
"""Of one function, each from another line or with other shapes or settings."""
_MOST_APART = 4
"""So many inputs are moved one at a time. More are moved together."""


class Derivatives(ModelCheck):
    priority, subject = 60, "custom backwards"

    def __init__(self, trace: Trace) -> None:
        super().__init__(trace)
        self._tried: set[Signature] = set()
        self._prepared: set[Signature] = set()
        """Those of this forward whose backward is awaited. After an evaluation it never comes."""
        self._waiting: defaultdict[object, list[list[CustomCall]]] = defaultdict(list)
        """By function, the calls with copies of their inputs. Each is in a list, which its hooks share."""
        self._calls_modules: set[object] = set()
        self._calls: dict[Operation, CustomCall] = {}
        self._findings: dict[str, Finding] = {}
        self._methods: dict[str, Finding] = {}
        self._has_passed = False
        self._awaited: set[str] = set()
        """The functions that the audited steps have called, and the probe has not."""

    def is_wanted(self, operation: Operation) -> bool:
        """Not an engine's own, nor a collective. An operator's backward is C++, or a function with a made-up name."""
        function: Any = operation.function
        if "c10d" in operation.name:
            return False
        if not operation.is_custom:
            home = getattr(function, "__module__", None) or ""
            return home.startswith("torch._ops.") and not home.endswith(".aten")
        file = getattr(getattr(backward_of(operation), "__code__", None), "co_filename", "<frozen")
        return author_of(file) in (Author.USER, Author.LIBRARY) or function.__name__ != operation.name

    def title(self, name: str) -> str:
        return printable(name)

    def module_begins(self, call: ModuleCall) -> None:
        """Calling a module again would set off the engine's hooks. Recomputation has a check of its own."""
        for operation in self.tracer.functions.running:
            self._calls.pop(operation, None)
            self._calls_modules.add(operation.function)
        if call.depth == 0:
            self._prepared.clear()

    def before(self, operation: Operation) -> None:
        self._awaited.difference_update([operation.name] * self.is_probing)
        if not self.is_probing or not self._is_new(operation):
            return
        trained = [one for one in operation.inputs if one.requires_grad]
        if all(is_plain(one) and any(one is given for given in operation.args) for one in trained):
            with self._leaving_out(operation.name):
                self._calls[operation] = CustomCall(operation)
        else:
            self._leave_out(operation.name, "its arguments are no plain tensors")

    def after(self, operation: Operation) -> None:
        if not self.is_probing:
            is_differentiated = self._is_new(operation) and (_node_of(operation) or self.tracer.functions.running)
            self.wants_probe |= bool(is_differentiated)
            self._awaited.update([operation.name] * bool(is_differentiated and not self.probes))
        elif (call := self._calls.pop(operation, None)) and (node := _node_of(operation)):
            self._prepared.add(signature := _signature(operation))
            with self._leaving_out(call.name):
                call.note_result(operation.result)
                self._await_backward(node, signature, [call])

    def _await_backward(self, node: Any, signature: Signature, pending: list[CustomCall]) -> None:
        """A loop may call the model any number of times for one backward, so only the first and last calls wait."""
        node.register_prehook(lambda incoming: pending[0].keep_incoming(incoming) if pending else None)
        node.register_hook(functools.partial(self._backward_ran, signature, pending))
        (waiting := self._waiting[signature[0]]).append(pending)
        if len(waiting) > 2 * _MOST_CALLS:
            waiting.pop(_MOST_CALLS).clear()

    def _is_new(self, operation: Operation) -> bool:
        if not self.is_wanted(operation) or operation.function in self._calls_modules:
            return False
        sizes = [one.numel() for one in operation.inputs if one.requires_grad]
        return bool(sizes) and all(sizes) and _is_wanted_beside(_signature(operation), self._tried | self._prepared)

    def _backward_ran(self, signature: Signature, pending: list[CustomCall], results: Sequence[Any], _: object) -> None:
        """Only now does the engine have the function's weights gathered."""
        if pending and self.is_probing and _is_wanted_beside(signature, self._tried):
            self._tried.add(signature)
            call, self.is_probing = pending.pop(), False
            call.is_differentiated = torch.is_grad_enabled()
            with self._leaving_out(call.name), torch.no_grad():
                self._examine(call, call.gradients(results))
            self.is_probing, call.incoming, call.replay.args = True, [], []
        pending.clear()

    def _examine(self, call: CustomCall, gradients: dict[int, torch.Tensor]) -> None:
        if not gradients or call.name in self._findings:
            return
        if not all(one.isfinite().all() for one in gradients.values()):
            self._leave_out(call.name, "its gradient overflowed in the step that was probed")
        elif not call.identical:
            call.replay.prepare(call.incoming, may_widen=not self.probes_compiled)
            apart = [{at: gradient} for at, gradient in gradients.items()]
            for some in apart if len(apart) <= _MOST_APART else [gradients]:
                self.tell_of(call, call.replay.judge(some), list(some))
            if call.is_differentiated and call.name not in self._findings | self._methods:
                self._examine_second_derivative(call, list(gradients))
        elif call.changes_gradient(gradients) and not call.replay.communicates(call.incoming):
            self._note_method(call, "the identity")

    def _examine_second_derivative(self, call: CustomCall, arguments: list[int]) -> None:
        slope = call.replay.judge(call.replay.differentiate(arguments))
        if slope.outcome is Outcome.WRONG:
            message = (
                f"the script differentiates the backward of {self.title(call.name)} {call.place}, and that second "
                f"derivative is off by {slope.error:.1%} of its norm. What forward has saved is a constant there, so "
                "compute the backward from the inputs. Hold it against torch.autograd.gradgradcheck."
            )
            self._findings[call.name] = Finding("backward", message, **call.place.fields)

    def tell_of(self, call: CustomCall, slope: Slope, arguments: Sequence[int]) -> None:
        if slope.outcome is Outcome.WRONG and call.replay.communicates(call.incoming):
            self._leave_out(call.name, COMMUNICATES)
        elif slope.outcome is Outcome.STEP or (slope.outcome is Outcome.WRONG and call.is_clamp):
            self._note_method(call, "a step or a clamp")
        elif slope.outcome is Outcome.NOISY:
            self._leave_out(call.name, "its slope is lost in rounding")
        elif slope.outcome is Outcome.RIGHT:
            self._has_passed = True
        else:
            which = f" for its argument {arguments[0]}" * (len(arguments) == 1)
            message = (
                f"the backward of {self.title(call.name)} {call.place} is not the derivative of its forward. Against "
                f"central differences on this step's inputs, its gradient{which} is off by {slope.error:.1%} of its "
                f"norm. {self.mend(call)}"
            )
            self._findings.setdefault(call.name, Finding("backward", message, **call.place.fields))

    def mend(self, call: CustomCall) -> str:
        return (
            f"Hold the backward{f' ({call.definition})' * bool(call.definition)} against torch.autograd.gradcheck, "
            "with an incoming gradient that is not all ones. Until then, use the plain operations."
        )

    def _note_method(self, call: CustomCall, forward: str) -> None:
        self.trace.flow.stops_gradient = True
        message = (
            f"{self.title(call.name)} {call.place} is {forward} going forward, and has a gradient of its own going "
            "back. That is taken for a method, as gradient reversal and straight-through estimators are."
        )
        self._methods.setdefault(call.name, Finding("backward", message, **call.place.fields))

    def judge(self, step: TracedStep) -> None:
        self._waiting.clear()
        for name, finding in self._findings.items():
            self.verdict.find(f"backward of {name}", finding)
        for name, note in self._methods.items():
            self.verdict.note(f"method of {name}", note)
        for name in sorted(self._awaited) if self.probes else ():
            self._leave_out(name, "the step that was probed did not call it. Try another --steps")
        if self._has_passed and not self._awaited:
            self.verdict.passes(f"{self.subject} match their forwards")

    def _leave_out(self, name: str, why: str) -> None:
        self.left_out[f"the backward of {self.title(name)}"] = why

    def _leaving_out(self, name: str) -> contextlib.AbstractContextManager[None]:
        """Also if it runs out of memory."""
        return catching(lambda error: self._leave_out(name, reason_of(error)))


def _node_of(operation: Operation) -> Any:
    if operation.is_custom or not operation.outputs:
        return operation.node
    node = operation.outputs[0].grad_fn
    return node if node and "CppNode" in node.name() else None


def _is_wanted_beside(signature: Signature, others: Collection[Signature]) -> bool:
    return signature not in others and sum(other[0] == signature[0] for other in others) < _MOST_CALLS


def _signature(operation: Operation) -> Signature:
    given = (one.shape if isinstance(one, torch.Tensor) else one for one in operation.args)
    settings = (one for one in given if one is None or isinstance(one, torch.Size | int | str))
    return operation.function, operation.place.location, *settings

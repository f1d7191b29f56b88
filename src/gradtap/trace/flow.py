"""Which parameters each tensor depends on, and where the gradient is cut off from them. Sets are the bits of an int."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch.utils.weak import WeakIdKeyDictionary

from gradtap.internals import Tensor
from gradtap.layout.catalog import Slot
from gradtap.places import Place
from gradtap.trace.events import LOSSES, Graph, Observer, Operation
from gradtap.trace.tracer import Tracer

_NO_VALUES = ("new_", "empty_like", "zeros_like", "ones_like", "full_like", "rand_like", "randn_like", "randint_like")
_FIRST_VALUES = {"to", "type_as", "view_as", "expand_as", "reshape_as"}
_STEPS = {"round", "floor", "ceil", "trunc", "sign", "sgn", "heaviside"}
_LINEAR = {"add", "sub", "neg", "sum", "mean", "stack", "to", "float", "clone", "view", "reshape", "squeeze", "getitem"}
_EXITS = {"numpy", "tolist", "array"}
_CONSTANT = 1
"""In the place of parameters, for a loss that depends on none."""
_SCALAR_NODES = ("Add", "Sub", "Rsub", "Mul", "Div", "Neg", "Clone", "ToCopy")


class Cut(NamedTuple):
    """An operation whose result depends on parameters, and passes them no gradient. Or a loss of constants."""

    parameters: int
    operation: str
    place: Place
    is_discrete: bool
    has_no_graph: bool
    """Whether it ran where gradients are switched off."""
    nodes: frozenset[Any]
    """Those that made a scalar. If backward runs one of them, the scalar has its gradient by another way."""


class Term(NamedTuple):
    """A scalar without a gradient, which was added to one that has."""

    cuts: int
    value: float
    place: Place


class Dependence(NamedTuple):
    values: int = 0
    """The parameters that move it."""
    gradients: int = 0
    """Those of them that it passes a gradient to."""
    cuts: int = 0
    detached: int = 0
    """For floats without a gradient: the cuts that made them so."""
    terms: tuple[Term, ...] = ()
    """Those that it is a linear function of. Their cuts are not among its own."""


_NOTHING = Dependence()


class Flow(Observer):
    def __init__(self, tracer: Tracer) -> None:
        self._tracer, self._known = tracer, WeakIdKeyDictionary()
        self._bits: dict[Slot, int] = {}
        self._cuts: list[Cut] = []
        self._feeding = 0
        """The cuts whose results go on into a layer."""
        self._cuts_before: dict[Operation, int] = {}
        self._losses: list[Dependence] = []
        self._reached: set[Any] = set()
        self._exits: dict[Place, int] = {}
        """Where the values of which parameters have left torch."""
        self._differentiated = 0
        self._items: list[_Number] = []
        """What `item()` has returned as plain floats in this forward."""
        self._follows_numbers = False
        """A script may check their type, so arithmetic on them is followed only once some other float is used."""
        self.unknown_numbers: set[Place] = set()
        """Where that was, until it is seen again."""
        self.stops_gradient = False
        """Whether some loss has depended on a float that was detached, as many methods mean it to."""
        self.error: Exception | None = None

    def failed(self, error: Exception) -> None:
        self.error = error

    # What the step's losses depend on

    def moves_loss(self, slot: Slot) -> bool:
        return any(loss.values & self._bits.get(slot, 0) for loss in self._losses)

    def is_connected(self, slot: Slot) -> bool:
        return any(loss.gradients & self._bits.get(slot, 0) for loss in self._losses)

    def cut_of(self, slot: Slot) -> Cut | None:
        """The first of floats, or else the first at all."""
        chosen = _union(cuts for loss in self._losses for cuts in (loss.cuts, *(term.cuts for term in loss.terms)))
        cuts = (cut for cut in self._cuts_in(chosen) if cut.parameters & self._bits[slot])
        return min(cuts, key=lambda cut: cut.is_discrete, default=None)

    def exit_of(self, slot: Slot) -> Place | None:
        return next((place for place, values in self._exits.items() if values & self._bits.get(slot, 0)), None)

    def is_differentiated(self, slot: Slot) -> bool:
        """Whether the forward takes a derivative of what it computes. That of a sum no longer depends on a bias."""
        return bool(self._differentiated & self._bits.get(slot, 0))

    def is_target(self, slot: Slot) -> bool:
        """Whether what it computes without a gradient goes into no further layer, as with a teacher."""
        return not any(cut.parameters & self._bits[slot] for cut in self._cuts_in(self._feeding))

    def dead_terms(self) -> Iterator[tuple[Term, Cut]]:
        """A constant is no such term, if it is made of what the rest of the loss takes for its target."""
        for loss in self._losses:
            for term in loss.terms:
                for cut in self._cuts_in(term.cuts & ~loss.cuts):
                    if self._reached.isdisjoint(cut.nodes):
                        yield term, cut

    def step_ended(self) -> None:
        self._known, self._cuts, self._losses, self._reached = WeakIdKeyDictionary(), [], [], set()
        self._feeding, self._exits, self._differentiated = 0, {}, 0

    # Following the forward

    def before(self, operation: Operation) -> None:
        if operation.is_custom:
            self._cuts_before[operation] = len(self._cuts)

    def after(self, operation: Operation) -> None:
        name, cuts_before = operation.name, self._cuts_before.pop(operation, None)
        if name == "grad":
            self._reached.update(root.grad_fn for root in operation.inputs if not root.dim())
        numbers = self._numbers_in(operation)
        if name.startswith(_NO_VALUES) or not (operation.outputs or name == "item" or name in _EXITS):
            return
        inputs = [*operation.inputs[: 1 if name in _FIRST_VALUES else None], *numbers]
        sources = [(one, found) for one in inputs if (found := self._of(one)).values]
        if not sources and name.endswith(LOSSES) and not operation.outputs[0].requires_grad:
            bit = self._cut(operation, 0, True)
            self._known[operation.outputs[0]] = Dependence(_CONSTANT, 0, bit, bit)
        if not sources:
            return
        if name in _EXITS:
            self._exits[operation.place] = self._exits.get(operation.place, 0) | sources[0][1].values
            return
        if name == "grad":
            self._differentiated |= _union(found.values for _, found in sources)
        if name == "item":
            if type(plain := operation.result) is float:
                number = _Number(plain, self._result(operation, sources, False, True))
                if self._follows_numbers:
                    operation.result = number
                else:
                    self._items.append(number)
            return
        # Reentrant checkpointing switches gradients off by itself.
        if self._tracer.functions.running or (torch.is_grad_enabled() and any(map(self._is_weight, inputs))):
            self._feeding |= _union(found.cuts for _, found in sources)
        is_recorded = any(one.node or one.awaits_context for one in (operation, *self._tracer.functions.running))
        for output in operation.outputs:
            if cuts_before is not None and (own := self._known.get(output)):
                is_inner = is_recorded and operation.node  # Where it has a backward, its forward needs no graph.
                own = own._replace(cuts=own.cuts % (1 << cuts_before)) if is_inner else own
                self._known[output] = own if is_recorded else self._result(operation, [(output, own)], False, True)
                continue
            has_gradient = is_recorded or (output.requires_grad and name not in _STEPS)
            is_float = output.is_floating_point()
            self._known[output] = result = self._result(operation, sources, has_gradient, is_float)
            if output is inputs[0] and (base := Tensor.base(output)) is not None:
                self._known[base] = _joined([self._of(base), result])

    def backward_begins(self, graph: Graph) -> None:
        self._items.clear()
        if self._tracer.has_seen_forward and not graph.is_nested:
            self._losses += [self._of(root) for root in graph.roots]
            wanted = {node for cut in self._cuts for node in cut.nodes}
            self._reached.update(wanted.intersection(graph.nodes) if wanted else ())
            cuts = self._cuts_in(_union(loss.cuts for loss in self._losses))
            self.stops_gradient |= any(not cut.is_discrete for cut in cuts)

    def _numbers_in(self, operation: Operation) -> list[_Number]:
        floats = [one for one in operation.args if isinstance(one, float)]
        numbers = [next((_Number(one, n.dependence) for n in self._items if n.is_in(one)), one) for one in floats]
        if self._items and not all(isinstance(one, _Number) for one in numbers):
            self._follows_numbers = True
            self.unknown_numbers.add(operation.place)
        elif floats and self.unknown_numbers:
            self.unknown_numbers.discard(operation.place)
        return [one for one in numbers if isinstance(one, _Number)]

    def _result(
        self, operation: Operation, sources: list[tuple[Any, Dependence]], has_gradient: bool, is_float: bool
    ) -> Dependence:
        whole = sources[0][1] if len(sources) == 1 else _joined([found for _, found in sources])
        if not has_gradient:
            bit = self._cut(operation, whole.gradients, is_float) if whole.gradients else 0
            return Dependence(whole.values, 0, whole.cuts | bit, (whole.detached | bit) * is_float)
        if operation.name in ("add", "sub") and not operation.outputs[0].dim() and not self._tracer.functions.running:
            dead = [Term(found.detached, float(one), operation.place) for one, found in sources if found.detached]
            cuts = _union(found.cuts for _, found in sources if not found.detached)
            return Dependence(whole.values, whole.gradients, cuts, 0, (*whole.terms, *dead))
        if not whole.detached and not whole.terms:
            return whole
        is_linear = operation.name in _LINEAR or operation.is_custom
        if is_linear or (operation.name in ("mul", "div") and len(sources) == 1):
            return whole._replace(detached=0)
        return Dependence(whole.values, whole.gradients, _union([whole.cuts, *(term.cuts for term in whole.terms)]))

    def _cut(self, operation: Operation, parameters: int, is_float: bool) -> int:
        nodes = [tensor.grad_fn for tensor in operation.inputs if tensor.grad_fn and tensor.numel() == 1]
        for node in nodes:
            if node.name().startswith(_SCALAR_NODES) and len(nodes) < 64:
                nodes += [earlier for earlier, _ in node.next_functions if earlier]
        has_no_graph = not torch.is_grad_enabled() and operation.name not in ("detach", "data")
        self._cuts.append(
            Cut(parameters, operation.name, operation.place, not is_float, has_no_graph, frozenset(nodes))
        )
        return 1 << len(self._cuts) - 1

    def _is_weight(self, value: Any) -> bool:
        is_parameter = isinstance(value, torch.nn.Parameter) or self._tracer.names.known_slot_of(value) is not None
        return is_parameter and value.numel() > 1

    def _cuts_in(self, chosen: int) -> list[Cut]:
        return [cut for at, cut in enumerate(self._cuts) if chosen >> at & 1]

    def _of(self, value: Any) -> Dependence:
        if isinstance(value, _Number):
            return value.dependence
        names = self._tracer.names
        if (slot := names.known_slot_of(value)) is None:
            if found := self._known.get(value):
                return found  # type: ignore[no-any-return]
            # FSDP1 shows views of one flat parameter.
            slot = names.slot_of(value, self._tracer.running) if value.requires_grad else None
        if slot is None:
            return _NOTHING if (base := Tensor.base(value)) is None else self._of(base)
        bit = self._bits.setdefault(slot, 2 << len(self._bits)) if slot.parameter.requires_grad else 0
        return Dependence(bit, bit)


class _Number(float):
    """What `item()` returns. It goes on depending on the tensor through the arithmetic that makes a term of it."""

    dependence: Dependence

    def __new__(cls, value: float, dependence: Dependence = _NOTHING) -> _Number:
        number = super().__new__(cls, value)
        number.dependence = dependence
        return number

    def is_in(self, other: float) -> bool:
        """Whether that is this one times a weight such as 0.05. With so many digits, it cannot be by chance."""
        ratio = other / float(self) if len(repr(self)) > 10 else 0.0
        return bool(ratio) and math.isclose(ratio, float(f"{ratio:.3g}"), rel_tol=1e-14)

    def __reduce__(self) -> tuple[Any, ...]:
        return float, (float(self),)


def _following(method: Callable[..., Any]) -> Callable[..., Any]:
    def follow(*operands: Any) -> Any:
        result, known = method(*operands), [one.dependence for one in operands if isinstance(one, _Number)]
        return result if result is NotImplemented else _Number(result, _joined(known))

    return follow


def _union(sets: Any) -> int:
    return functools.reduce(operator.or_, sets, 0)


def _joined(many: list[Dependence]) -> Dependence:
    *sets, terms = zip(*many, strict=True)
    values, gradients, cuts, detached = map(_union, sets)
    return Dependence(values, gradients, cuts, detached, sum(terms, ()))


for _method in "add", "radd", "sub", "rsub", "mul", "rmul", "truediv", "neg":
    setattr(_Number, f"__{_method}__", _following(getattr(float, f"__{_method}__")))

"""Showing observers each forward, from its first module until its backward."""

from __future__ import annotations

import contextlib
import functools
import re
import threading
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import nn, overrides
from torch.autograd.graph import GradientEdge
from torch.overrides import TorchFunctionMode

from gradtap import cuda
from gradtap.catching import catching
from gradtap.engines.backward import inside_backward
from gradtap.internals import Core, Frames, Overrides
from gradtap.layout.batches import batch_size_of, is_time_first, sample_dim, takes_time_first, tensors_in
from gradtap.layout.catalog import Slot
from gradtap.layout.names import derives_from
from gradtap.trace.events import Graph, ModuleCall, Observer, Operation
from gradtap.trace.functions import COMPILED, CustomFunctions
from gradtap.trace.names import Names

_without_overrides, _without_modes = Core.without_overrides(Core.module()), Core.without_dispatch_modes(Core.module())
_is_transforming = Core.is_transforming(Core.module())

# These read a tensor's shape and the like, and are most of what a mode is shown.
_TRIVIAL = frozenset({"size", "dim", "numel", "stride", "is_contiguous", "is_floating_point", "__len__", "__hash__"})
_TENSOR_PROPERTIES = frozenset({"data", "T", "mT", "H", "mH", "real", "imag"})


class Tracer(TorchFunctionMode):
    """The compiler must not meet it, so it stops for good where a script compiles, unless that is switched off."""

    def __init__(self) -> None:
        super().__init__()
        self.names = Names()
        self.functions = CustomFunctions(self._function_begins, functools.partial(self._tell, "after"))
        self.running: list[nn.Module] = []
        self.is_on = self.compiles = False
        self.has_seen_forward = False
        """Whether the coming or running backward is of a forward that was traced whole."""
        self.micro_batch = self.batch_size = self.passes = 0
        self.discarded = 0
        """How many of this step's micro-batches, from the first on, the script has thrown away."""
        self.is_time_first = False
        """Whether a layer has taken what `batch_size` counts for its sequence, so that no sample can be named."""
        self.not_learning: set[Slot] = set()
        """Those that are stepped, and have had no gradient so far."""
        self._observers: dict[str, list[Observer]] = {}
        self.is_in_forward, self._thread = False, threading.get_ident()
        self._undo = contextlib.ExitStack()
        self._stage_outputs: dict[tuple[Any, int], torch.Tensor] = {}
        """By their edges in the graph, which is all that a newer pipeline keeps of them for backward."""

    def start(self, observers: Sequence[Observer], *, is_eager: bool = False) -> None:
        """With `is_eager`, what the script compiles runs as it is written."""
        self.stop()
        events = (name for name in vars(Observer) if not name.startswith("_") and name != "failed")
        self._observers = {
            event: [one for one in observers if getattr(type(one), event) is not getattr(Observer, event)]
            for event in events
        }
        choose = Frames.choose_compiler(Frames.module())
        if is_eager and choose:
            self._undo.enter_context(torch.compiler.set_stance("force_eager"))
        elif self.compiles:
            self.functions.wrap(COMPILED)
            return
        elif choose:
            Frames.choose_compiler.set(Frames.module(), functools.partial(self._compiler_is_chosen, choose))
            self._undo.callback(Frames.choose_compiler.set, Frames.module(), choose)
        self.is_on = True

    def stop(self) -> None:
        self.end_forward()
        self.functions.unwrap()
        self._undo.close()
        self.is_on = self.has_seen_forward = False

    def step_ended(self) -> None:
        self.end_forward()
        self.names.forget_tensors()
        self._stage_outputs.clear()
        self.micro_batch = self.discarded = 0

    def gradient_cleared(self) -> None:
        """With several models, a backward may have reached another whose gradient stays."""
        self.discarded = self.micro_batch if len(self.names.taps) == 1 else 0

    def sample_dim(self, shape: Sequence[int]) -> int | None:
        return sample_dim(shape, self.batch_size)

    def sample_at(self, shape: Sequence[int], index: Sequence[int]) -> int | None:
        """Which sample an element belongs to, where the shape tells."""
        return None if (dim := self.sample_dim(shape)) is None else index[dim] * self.batch_size // shape[dim]

    # What the session tells it

    def call_module(self, run: Callable[..., Any], module: nn.Module, args: Any, kwargs: Any) -> Any:
        is_recomputed = inside_backward()
        is_outermost = not (self.is_in_forward or is_recomputed or self.running)
        if is_outermost and (torch.is_grad_enabled() or (self.not_learning and self._is_not_learning(module))):
            self._begin_forward(module, args, kwargs)
        if not is_recomputed and not (self.is_in_forward and threading.get_ident() == self._thread):
            return run(module, *args, **kwargs)
        call = ModuleCall(args, kwargs, self.names.of_module(module), module, len(self.running))
        self.is_time_first |= takes_time_first(module) and is_time_first(call.inputs, self.batch_size)
        self._tell("module_begins", call)
        self.running.append(module)
        try:
            call.result = run(module, *call.args, **call.kwargs)
        finally:
            self.running.pop()
        self._tell("module_ended", call)
        if not (self.running or is_recomputed) and any(tap.engine.pipelined for tap in self.names.taps):
            self._stage_outputs |= {(one.grad_fn, one.output_nr): one for one in tensors_in([call.result])}
        return call.result

    def backward_begins(self, roots: Any) -> None:
        self.end_forward()
        if not self._is_inferring_shapes():
            given = roots if type(roots) in (list, tuple) else [roots]
            outputs = [
                self._stage_outputs.pop(one[:2], None) if isinstance(one, GradientEdge) else one for one in given
            ]
            self._tell("backward_begins", Graph(tensors_in(outputs), inside_backward()))

    def backward_ended(self) -> None:
        if self._is_inferring_shapes():
            return
        self._tell("backward_ended")
        if self.is_on:  # Only now, since reentrant checkpointing builds its graphs inside backward.
            self.functions.unwrap()
        self.passes += self.has_seen_forward
        self.micro_batch, self.has_seen_forward = self.micro_batch + 1, False

    # The forward

    def _is_inferring_shapes(self) -> bool:
        """For that a pipeline runs its stages on memory that nothing has written, and the loss may call backward."""
        return any(tap.engine.pipelined and tap.engine.backward.muted for tap in self.names.taps)

    def _is_not_learning(self, module: nn.Module) -> bool:
        """Any other call under `no_grad` is left alone, since it may be a whole evaluation."""
        trainable = {slot for slot in self.names.slots_in(module) if slot.parameter.requires_grad}
        return bool(trainable) and trainable <= self.not_learning

    def _begin_forward(self, module: nn.Module, args: Any, kwargs: Any) -> None:
        if Frames.choose_compiler(Frames.module()) is None and derives_from(module, "OptimizedModule"):
            self._meet_compiler()
        if not self.is_on or self._is_inferring_shapes():
            return
        self.batch_size = batch_size_of(args, kwargs)
        self.is_in_forward, self.has_seen_forward, self._thread = True, True, threading.get_ident()
        self.functions.wrap()
        # Torch would put the mode back after a `backward` that it was shown, so that has to end the forward first.
        self._backward = original = torch.Tensor.backward

        def backward(*args: Any, **kwargs: Any) -> Any:
            self.end_forward()
            return original(*args, **kwargs)

        torch.Tensor.backward = backward  # type: ignore[method-assign]
        _rearrange(lambda modes: sorted([self, *modes], key=lambda mode: not derives_from(mode, "DeviceContext")))

    def end_forward(self) -> None:
        if self.is_in_forward:
            self.is_in_forward, torch.Tensor.backward = False, self._backward  # type: ignore[method-assign]
            _rearrange(lambda modes: modes)

    def _compiler_is_chosen(self, choose: Callable[[Any], Any], compiler: Any) -> Any:
        if chosen := choose(compiler):
            self._meet_compiler()
        return chosen

    def _meet_compiler(self) -> None:
        self.compiles = True
        self.stop()

    def __torch_function__(self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None) -> Any:
        if torch.compiler.is_compiling() or not self.is_in_forward or not (name := _name_of(func)):
            return func(*args, **(kwargs or {}))
        operation = Operation(args, kwargs or {}, self._module_name(), name, func)
        self._tell("before", operation)
        operation.result = func(*operation.args, **operation.kwargs)
        if name == "setitem":
            operation.outputs = operation.inputs[:1]
        self._tell("after", operation)
        return operation.result

    def _function_begins(self, cls: Any, args: tuple[Any, ...]) -> Operation:
        name = re.sub(r"^GeneratedBackwardFor_(.*?)(_default)?$", r"\1", cls.__name__)
        self._tell("before", operation := Operation(args, {}, self._module_name(), name, cls, is_custom=True))
        return operation

    def _module_name(self) -> str:
        return self.names.of_module(self.running[-1]) if self.running else ""

    def _tell(self, event: str, *args: Any) -> None:
        """Selective checkpointing counts the operations that its mode is shown, so it must not see an observer's."""
        if not (_is_transforming() or cuda.is_capturing() or self._is_inferring_shapes()):
            with _without_overrides(), _without_modes():
                for observer in self._observers.get(event, ()):
                    with self.excusing(observer):
                        getattr(observer, event)(*args)

    def excusing(self, observer: Observer) -> contextlib.AbstractContextManager[None]:
        """Also for the hooks that an observer puts on the graph."""
        return catching(functools.partial(self._drop, observer))

    def _drop(self, observer: Observer, error: Exception) -> None:
        self._observers = {key: [one for one in some if one is not observer] for key, some in self._observers.items()}
        observer.failed(error)


def _rearrange(arrange: Callable[[list[Any]], list[Any]]) -> None:
    """The script's modes end in an order of their own, so a tracer lies beneath them. `arrange` gets the others."""
    modes = Overrides.modes(overrides)()
    for _ in modes:
        Overrides.pop(overrides)()
    for mode in arrange([mode for mode in modes if not isinstance(mode, Tracer)]):
        Overrides.push(overrides)(mode)


def _name_of(function: Any) -> str:
    """Nothing, for one that computes nothing."""
    name = getattr(function, "__name__", "")
    if name in ("__get__", "__set__"):
        name = getattr(function.__self__, "__name__", "")
        return name if name in _TENSOR_PROPERTIES and function.__name__ == "__get__" else ""
    return _plain_name(name)


@functools.cache
def _plain_name(name: str) -> str:
    if name in _TRIVIAL:
        return ""
    arithmetic = re.fullmatch(r"__[ri]?(?:true)?(add|sub|mul|div|pow|matmul)__", name)
    return arithmetic[1] if arithmetic else name.strip("_")

"""`DistributedDataParallel` and `replicate`: every rank holds whole gradients, which backward has averaged or not."""

from __future__ import annotations

import functools
import types
import weakref
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

from gradtap import internals
from gradtap.engines.backward import Backward
from gradtap.engines.hooks import Hooks, WeakHook
from gradtap.engines.pytorch import dtensor, settings
from gradtap.engines.pytorch.leftovers import Leftovers
from gradtap.engines.pytorch.slots import Part, TorchSlot, dense, identity
from gradtap.engines.refusals import Named, unsupported
from gradtap.engines.settings import arguments_of, changed_arguments, changed_attributes
from gradtap.errors import UnsupportedError
from gradtap.layout.axes import Axis
from gradtap.layout.catalog import Slot
from gradtap.layout.names import Found, derives_from
from gradtap.layout.pieces import Piece, Pieces
from gradtap.layout.placement import Placement

# Those of torch's communication hooks that leave the same values on all ranks of their group.
_EXACT = {"allreduce_hook", "fp16_compress_hook", "bf16_compress_hook"}
_AVERAGING = _EXACT | {"powerSGD_hook", "batched_powerSGD_hook"}

FLATTENED_DTENSOR = internals.TensorParallel.flattened.text

_NO_SYNC = "the last backward ran under no_sync(). Run that forward and backward outside it."
_SECOND_BACKWARD = "DDP reduces only the first backward after a forward. Add the losses, and run backward once."
_BYPASSED = "the forward went around DDP, as model.module(x) does, so nothing was reduced. Call model(x)."
_ASSIGNED = "DDP reduces only what backward() accumulates, and not what torch.autograd.grad returns. Call backward()."
REPLACED = "the script has put other tensors into .grad since DDP reduced it. Average those over the ranks."
_NO_WRAPPER = "no wrapper reduces these gradients. Average them over the ranks before the step, or wrap them in DDP."


@dataclass(eq=False, repr=False)
class DdpSlot(TorchSlot):
    """Under DDP, `.grad` is the mean after a synchronised backward, and this rank's own sum after any other."""

    ddp: Ddp = field(kw_only=True)

    def is_engines_view(self, gradient: torch.Tensor) -> bool:
        return self.ddp.uses_views and internals.Tensor.is_view(gradient)()

    def gradient(self, scale: float) -> Pieces:
        gradient, size = self.parameter.grad, self.ddp.size
        if gradient is None:
            return ()
        if self.ddp.synced:
            return (Piece(dense(gradient), self.placement, scale),)
        values = dense(gradient)
        presumed = Piece(values, self.placement, scale) if self.ddp.passed_hook else None
        return (Piece(values, self._unreduced, scale * size, presumed),)

    @functools.cached_property
    def _unreduced(self) -> Placement:
        return self.placement.summed(*self.placement.replicated_over)


class Ddp(Part):
    name = "DDP"
    _wrapper: Any = None

    def __init__(self, group: dist.ProcessGroup, parameters: Sequence[torch.Tensor], engine: Named) -> None:
        super().__init__()
        if any(dtensor.is_dtensor(parameter) or hasattr(parameter, FLATTENED_DTENSOR) for parameter in parameters):
            raise unsupported(engine, "DDP around tensor parallelism", "Use fully_shard for the data-parallel part.")
        self._group, self.size, self.uses_views = group, group.size(), False
        self.data_axes = (Axis.of("data", group),)
        self._managed = self._reduced = set(map(id, parameters))
        # Unsynchronised is the safe guess: the mean of values that are equal already is the same value.
        self._synced = self._armed = self.passed_hook = False
        self._cause, self._idle_cause = "", _BYPASSED
        """Why the last backward was not reduced, and why one would not be while DDP is not armed."""
        self._hook = ""
        self._since_forward: set[Slot] = set()

    @classmethod
    def around(cls, wrapper: Any, engine: Named) -> Ddp:
        changed = changed_arguments([wrapper], "torch")
        if internals.Ddp.delayed(wrapper) and wrapper.process_group.size() > 1:
            changed["delay_all_reduce_named_params"] = True
        settings.DDP.review(engine, changed)
        part = cls(wrapper.process_group, internals.Ddp.parameters(wrapper), engine)
        part._adopt(wrapper)
        return part

    def manages(self, parameter: torch.Tensor) -> bool:
        return id(parameter) in self._managed

    def slot_for(self, found: Found, spans: Sequence[Any]) -> TorchSlot:
        placement = Placement(tuple(found.parameter.shape)).replicated(*self.data_axes)
        return DdpSlot(*identity(found), placement, data_groups=(self._group,), ddp=self)

    def left_out(self, engine: Named, slot: Slot) -> UnsupportedError:
        return unsupported(
            engine,
            f"training {slot.names[0]!r}, which DDP ignores or found frozen and so never reduces,",
            "Freeze it, or wrap the model in DDP again.",
        )

    @property
    def synced(self) -> bool:
        return self._synced or self.size == 1

    @property
    def _was_reduced(self) -> bool:
        """Whether the last backward left the same values on several ranks."""
        return self._synced and self.size > 1

    def watch(self, backward: Backward[TorchSlot], hooks: Hooks) -> None:
        super().watch(backward, hooks)
        self._own, self._settle = frozenset(self.slots), WeakHook(backward.settle)
        self._as_reduced = Leftovers(self.slots)
        self._watch_forward(hooks)

    def note_arrivals(self, slots: Sequence[Slot]) -> None:
        # A forward outside no_sync arms DDP for one backward. A second one through the same graph is not reduced.
        if own := self._own.intersection(slots):
            if internals.Ddp.uses_python_reducer(self._wrapper):  # This reducer needs no arming.
                self._armed, self._idle_cause = self._wrapper.require_backward_grad_sync, _NO_SYNC
            elif not self._since_forward.isdisjoint(own):
                self._armed = False
            self._since_forward |= own
            self._synced, self.passed_hook = self._armed and not self._hook, self._armed
            self._cause = self._hook if self._armed else self._idle_cause

    def backward_ended(self) -> None:
        if self._was_reduced:
            self._as_reduced.remember()
        if self._armed and self._since_forward and not self.unfinished():  # It has passed over the unused parameters.
            self._armed = False

    def has_replaced(self, slots: Sequence[TorchSlot]) -> bool:
        return self._was_reduced and self._as_reduced.were_assigned(slots)

    def unreduced_cause(self) -> str:
        if self.synced:
            return ""
        return self._cause or _ASSIGNED * any(slot.parameter.grad is not None for slot in self.slots)

    def lossy_reduction(self) -> str:
        return next(filter(None, (lossy_hook(hook) for hook, _ in internals.Ddp.comm_hooks(self._wrapper))), "")

    def reduced_in(self) -> list[torch.dtype]:
        return compressed_to(hook for hook, _ in internals.Ddp.comm_hooks(self._wrapper))

    def step_ended(self) -> None:
        self._synced, self._cause, self._idle_cause = False, "", _BYPASSED

    def parameters_changed(self, engine: Named) -> None:
        for slot in self.slots:
            if slot.parameter.requires_grad and id(slot.parameter) not in self._reduced and self.size > 1:
                raise self.left_out(engine, slot)

    def unfinished(self) -> str:
        try:
            if self._wrapper is not None:
                internals.Ddp.check_finalized(self._wrapper)()
        except RuntimeError:
            return "DDP is still waiting for parameters that backward did not reach. Set find_unused_parameters=True."
        return ""

    def _adopt(self, wrapper: Any) -> None:
        self._wrapper, self.uses_views = wrapper, wrapper.gradient_as_bucket_view
        self._reduced = {id(parameter) for parameter in internals.Ddp.parameters(wrapper) if parameter.requires_grad}
        if self.size > 1 and len(self._reduced) != internals.Ddp.logging_data(wrapper)()["num_parameter_tensors"]:
            # Some were frozen or unfrozen since wrapping. Only the buckets tell which, at the price of a copy.
            buckets = internals.Ddp.empty_buckets(wrapper.reducer)()
            self._reduced = {id(parameter) for bucket in buckets for parameter in bucket.parameters()}

    def _watch_forward(self, hooks: Hooks) -> None:
        # Unlike a forward hook, this is left out of a pickle, and also runs when the script calls `forward` itself.
        hooks.before(self._wrapper, internals.Ddp.pre_forward.text, torch.compiler.disable(self._forward))

    def _forward(self) -> None:
        if torch.is_grad_enabled():
            self._settle()
            wrapper = self._wrapper
            self._armed, self._since_forward = wrapper.require_backward_grad_sync, set()
            self._idle_cause = _SECOND_BACKWARD if self._armed else _NO_SYNC
            for hook, state in internals.Ddp.comm_hooks(wrapper):
                self._hook = doubtful_hook(hook, state, wrapper.process_group)
                self.method = "post-local SGD" * derives_from(state, "PostLocalSGDState")


class NoWrapper(Ddp):
    """Parameters that each rank holds whole, outside all wrappers. They read as under a DDP that never reduces."""

    name = "PyTorch with no wrapper"
    notes_arrivals = False

    def watch(self, backward: Backward[TorchSlot], hooks: Hooks) -> None:
        Part.watch(self, backward, hooks)

    def note_arrivals(self, slots: Sequence[Slot]) -> None:
        """No backward is reduced."""

    def unreduced_cause(self) -> str:
        return _NO_WRAPPER

    def lossy_reduction(self) -> str:
        return ""


class Replicate(Ddp):
    """Composable `replicate` before its first forward, in which it builds a DDP around a list of its parameters."""

    _state: Any

    @classmethod
    def of(cls, state: Any, engine: Named) -> Ddp:
        if state.has_initialized:
            return Ddp.around(internals.Replicate.ddp(state), engine)
        (module, ignored_modules), options = internals.Replicate.arguments(state), internals.Replicate.options(state)
        defaults = arguments_of(nn.parallel.DistributedDataParallel, "torch")
        settings.DDP.review(engine, changed_attributes([types.SimpleNamespace(**options)], defaults))
        mesh = options.get("device_mesh")
        group: Any = (options.get("process_group") or dist.group.WORLD) if mesh is None else mesh.get_group(0)
        ignored = {id(parameter) for other in _left_alone(module, ignored_modules) for parameter in other.parameters()}
        part = cls(group, [p for p in module.parameters() if id(p) not in ignored], engine)
        part._state = state
        return part

    def _watch_forward(self, hooks: Hooks) -> None:
        # Weakly, or the model would keep a discarded optimizer and its state alive.
        built = functools.partial(torch.compiler.disable(self._built), weakref.ref(hooks))
        hooks.after(self._state, "lazy_init", built)

    def _built(self, owner: weakref.ref[Hooks]) -> None:
        if self._wrapper is None and (hooks := owner()) is not None:
            self._adopt(internals.Replicate.ddp(self._state))
            super()._watch_forward(hooks)


def _left_alone(root: nn.Module, ignored: set[nn.Module]) -> Iterator[nn.Module]:
    """The modules whose parameters `replicate` does not take."""
    yield from ignored
    for module in root.modules():
        if derives_from(module, "FSDPModule") and not derives_from(module, "ReplicateModule"):
            yield module


def lossy_hook(hook: Any) -> str:
    """What to say of a communication hook that may do more than average and round."""
    name = getattr(hook, "__name__", type(hook).__name__)
    exact = hook is None or (name in _EXACT and hook.__module__.startswith("torch."))
    return "" if exact else f"the communication hook {name}"


def compressed_to(hooks: Iterable[Any]) -> list[torch.dtype]:
    """By torch's hooks for that, and its wrappers of other hooks."""
    formats = {"fp16_compress": torch.float16, "bf16_compress": torch.bfloat16}
    return [dtype for hook in hooks for start, dtype in formats.items() if start in getattr(hook, "__name__", "")]


def doubtful_hook(hook: Any, state: Any, group: dist.ProcessGroup) -> str:
    """What to say of a communication hook that may leave the ranks with different values. Nothing, if it cannot."""
    name, over = getattr(hook, "__name__", type(hook).__name__), getattr(state, "process_group", state)
    if name in _AVERAGING and hook.__module__.startswith("torch.") and (over or dist.group.WORLD) is group:
        return ""
    return f"the communication hook {name} does not average over all of them. If that is intended, nothing is wrong."

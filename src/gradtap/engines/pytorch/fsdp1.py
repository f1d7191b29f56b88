"""FSDP1 (`FullyShardedDataParallel`).

Each wrapper flattens its parameters into one, here called a *unit*, and each rank keeps an equal range of that. Forward
sees *views* of the gathered unit, which are made anew each time. A gradient is the sum of up to two things: an
unsharded local sum, from micro-batches under `no_sync`, and the reduced range.
"""

from __future__ import annotations

import contextlib
import functools
import itertools
import math
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import nn
from torch.utils.weak import TensorWeakRef

from gradtap import internals
from gradtap.engines.backward import Backward
from gradtap.engines.clipping import is_a_limit
from gradtap.engines.events import Event
from gradtap.engines.hooks import Hooks, WeakHook
from gradtap.engines.pytorch import settings
from gradtap.engines.pytorch.ddp import compressed_to, doubtful_hook, lossy_hook
from gradtap.engines.pytorch.slots import Part, TorchSlot, identity
from gradtap.engines.refusals import Named, unsupported
from gradtap.engines.settings import changed_arguments, changed_fields
from gradtap.errors import PhaseError, UnsupportedError
from gradtap.internals import Flat, Module
from gradtap.layout.axes import Axis, joint_size
from gradtap.layout.catalog import Slot
from gradtap.layout.names import Found
from gradtap.layout.pieces import Piece, Pieces
from gradtap.layout.placement import Placement

_FLAT_PARAM = internals.Fsdp1.flat.text


class Unit:
    """One wrapper's flat parameter."""

    def __init__(self, wrapper: Any) -> None:
        self.wrapper, self.handle = wrapper, internals.Fsdp1.handle(wrapper)
        self.flat = self.handle.flat_param
        self.slots: list[Fsdp1Slot] = []
        self.originals: list[torch.Tensor] | None = Flat.originals(self.flat)
        """With `use_orig_params`, what the optimizer holds: views of this rank's range."""
        self.sharded: bool = self.handle.uses_sharded_strategy
        hybrid = "HYBRID" in wrapper.sharding_strategy.name
        self.groups = (
            (internals.Fsdp1.inter_node_group(wrapper), wrapper.process_group) if hybrid else (wrapper.process_group,)
        )
        self.axes = [Axis.of("data", group) for group in self.groups]
        self.size = joint_size(self.axes)
        starts = itertools.accumulate(Flat.padded_sizes(self.flat), initial=0)
        self.offsets = [at for at, padding in zip(starts, Flat.is_padding(self.flat), strict=False) if not padding]
        self.synced = not Flat.is_past_backward(self.flat)  # FSDP resets this state only after a synchronised backward.
        self.reached = self.flat.grad is not None
        """Whether the unit got a gradient since the last step. A rank that owns none of it has no other sign."""

    def placement(self, index: int) -> Placement:
        *outer, inner = self.axes
        placement = Placement(tuple(Flat.shapes(self.flat)[index]))
        if self.sharded:
            chunk = Flat.sharded_size(self.flat).numel()
            placement = placement.sharded(inner, chunk=chunk, offset=self.offsets[index])
        return placement.replicated(*(outer if self.sharded else self.axes))

    def local_sum(self) -> torch.Tensor | None:
        gradient: torch.Tensor | None = self.flat.grad
        if gradient is None or self.size == 1 or (self.synced and gradient.shape == Flat.sharded_size(self.flat)):
            return None
        if self.originals is not None and all(original.grad is None for original in self.originals):
            return None  # The script has called zero_grad(), and the next forward will drop the buffer.
        return gradient

    def doubtful_hook(self) -> str:
        """Replicas may differ after a communication hook. Shards are whatever the hook makes of them."""
        if self.sharded or self.size == 1 or (hook := internals.Fsdp1.comm_hook(self.wrapper)) is None:
            return ""
        return doubtful_hook(hook, internals.Fsdp1.comm_hook_state(self.wrapper), self.groups[0])

    def allocate_gradient(self) -> torch.Tensor:
        """The buffer of the reduced range, which the next backward adds to."""
        if self.flat.grad is None or self.flat.grad.shape != Flat.sharded_size(self.flat):
            host = Flat.host_gradient(self.flat)
            self.flat.grad = torch.zeros_like(self.flat) if host is None else host.zero_()
        self.synced = True
        buffer: torch.Tensor = self.flat.grad
        return buffer

    def drop(self) -> None:
        if self.reached and (host := Flat.host_gradient(self.flat)) is not None:
            host.zero_()  # The next forward would show this buffer as the original parameters' gradient again.
        self.flat.grad, self.reached = None, False
        vars(self.flat).pop(Flat.saved_gradient.text, None)

    def require_resharded(self) -> None:
        if self.wrapper.training_state.name == "SUMMON_FULL_PARAMS":
            raise PhaseError(
                "inside summon_full_params, FSDP works on copies of its shards. Do this after the block, or use "
                "grads.materialize() in its place."
            )


@dataclass(eq=False, repr=False)
class Fsdp1Slot(TorchSlot):
    """Its `parameter` is the original one if FSDP keeps those, and otherwise the whole unit."""

    owns_gradient = False
    unit: Unit = field(kw_only=True)
    index: int = field(kw_only=True)
    """Its position in the unit."""
    views: list[TensorWeakRef] = field(default_factory=list)
    """What the forwards since the last step have used. Code that computes a gradient late holds on to these."""
    is_steady = False
    shows_assignments = False  # FSDP gives `.grad` a new view in each forward and each backward.

    def is_replaced_by(self, shown: torch.Tensor) -> bool:
        """Forward shows plain views, and only `summon_full_params` shows parameters of FSDP's own."""
        is_summoned = self.unit.wrapper.training_state.name == "SUMMON_FULL_PARAMS"
        return isinstance(shown, nn.Parameter) and shown is not self.parameter and not is_summoned

    def is_resized(self) -> bool:
        return self.unit.originals is not None and self.parameter.numel() not in self._sizes

    @functools.cached_property
    def _sizes(self) -> tuple[int, int]:
        return self.placement.numel, math.prod(self.placement.shape)

    def answers_to(self, tensor: torch.Tensor) -> bool:
        if tensor is self.unit.flat:
            return False
        return super().answers_to(tensor) or any(view is tensor for view in self._live_views())

    def holds_gradient(self) -> bool:
        flat = self.unit.flat  # Before a backward, FSDP moves the gradient out of `.grad`.
        return any(held is not None for held in (flat.grad, Flat.saved_gradient(flat), Flat.host_gradient(flat)))

    def gradient(self, scale: float) -> Pieces:
        unit = self.unit
        unit.require_resharded()
        if (local := unit.local_sum()) is None:
            reduced = self._reduced()
            if reduced is None:
                return ()
            piece = Piece(reduced, self.placement, scale)
            if unit.doubtful_hook():
                piece = Piece(reduced, self.placement.summed(*unit.axes), scale * unit.size, piece)
            return (piece,)
        # The local sum comes first, since it is the one piece that all ranks are sure to have.
        pieces = [Piece(self.in_unit(local), Placement(self.placement.shape).summed(*unit.axes), scale * unit.size)]
        if (saved := Flat.saved_gradient(unit.flat)) is not None:
            pieces.append(Piece(self._in_range(saved), self.placement, scale))
        return pieces

    def open(self) -> None:
        unit = self.unit
        if self.gradient(1.0):
            return
        unit.reached = True
        gradient = self._in_range(unit.allocate_gradient()).zero_()
        if unit.originals is not None and gradient.numel():
            # It has to be a view of the buffer. Its dtype differs from the parameter's with keep_low_precision_grads.
            self.parameter.grad = torch.empty_like(self.parameter)
            self.parameter.grad.data = gradient
            Flat.lacks_gradient(unit.flat)[self.index] = False

    def drop(self) -> None:
        super().drop()
        self.unit.drop()

    def weight(self) -> Piece:
        return Piece(self._ranges()[0], self.placement)

    def working_copies(self) -> Pieces:
        copies = [Piece(tensor, self.placement) for tensor in self._ranges()[1:]]
        # Gathered weights that no backward has freed are used again by the next forward.
        for gathered in (Flat.gathered(self.unit.flat), Flat.gathered_in_full_precision(self.unit.flat)):
            if gathered is not None and gathered.untyped_storage().nbytes():
                copies.append(Piece(self.in_unit(gathered), Placement(self.placement.shape)))
        return copies

    def receivers(self) -> list[torch.Tensor]:
        receivers = [] if self.unit.originals is None else [self.parameter]
        for view in self._live_views():
            # Otherwise torch warns of each look at `.grad`. It refuses for a view from before the last step.
            with contextlib.suppress(RuntimeError):
                view.retain_grad()
                receivers.append(view)
        return receivers

    def steps_on_assigned(self) -> bool:
        return False

    def shown_view(self) -> torch.Tensor | None:
        module, attribute = self.sites[0]
        return vars(module).get(attribute) if vars(module).get(attribute) is not self.parameter else None

    def _live_views(self) -> list[torch.Tensor]:
        views = (*(reference() for reference in self.views), self.shown_view())
        return list({id(view): view for view in views if view is not None}.values())

    def _reduced(self) -> torch.Tensor | None:
        gradient = self.parameter.grad
        if self.unit.originals is None:
            return None if gradient is None else self._in_range(gradient)
        if self.placement.numel == 0:
            return self.parameter.new_empty(self.placement.local_shape).detach() if self.unit.reached else None
        return None if gradient is None else gradient.detach()

    def _ranges(self) -> list[torch.Tensor]:
        """The full-precision copies of this rank's range. Only pinning, or assigning to `.data`, makes a second one."""
        unit = self.unit
        unit.require_resharded()
        tensors = [self._in_range(flat) for flat in (unit.flat, Flat.local_shard(unit.flat)) if flat is not None]
        if unit.originals is not None and self.placement.numel and not Flat.skipped_sharded_views(unit.handle):
            tensors.insert(0, self.parameter.data)
        return list({tensor.data_ptr(): tensor for tensor in tensors}.values())

    def in_unit(self, buffer: torch.Tensor) -> torch.Tensor:
        start, shape = self.unit.offsets[self.index], self.placement.shape
        return buffer.data[start : start + math.prod(shape)].view(shape)

    def _in_range(self, buffer: torch.Tensor) -> torch.Tensor:
        return self.placement.in_buffer(buffer.data) if self.unit.sharded else self.in_unit(buffer)


def _clip(report: Callable[[Event], None], clip: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    if is_a_limit(*args, **kwargs):
        report(Event.CLIPPING_BEGAN)
    return clip(*args, **kwargs)


class Fsdp1(Part):
    name = "FSDP1"

    def __init__(self, wrappers: Sequence[Any], engine: Named) -> None:
        super().__init__()
        changed = changed_arguments(wrappers, "torch")
        for wrapper in wrappers:
            changed |= changed_fields(wrapper.mixed_precision) | changed_fields(wrapper.cpu_offload)
        settings.FSDP1.review(engine, changed)
        self.device, self._wrappers = wrappers[0].compute_device, wrappers
        self._units = [Unit(wrapper) for wrapper in wrappers if internals.Fsdp1.handle(wrapper)]
        self.data_axes = self._units[0].axes if self._units else [Axis.of("data", wrappers[0].process_group)]
        self._owners: dict[int, tuple[Unit, int]] = {}
        hidden: dict[nn.Module, dict[str, torch.Tensor]] = defaultdict(dict)
        for unit in self._units:
            _require_supported(unit, engine)
            # Without the original parameters, empty tensors tell the unit's parameters apart.
            markers = unit.originals or [torch.empty(0) for _ in unit.offsets]
            for index, (marker, info) in enumerate(zip(markers, Flat.infos(unit.flat), strict=True)):
                hidden[info.module][info.param_name] = marker
                self._owners[id(marker)] = unit, index
            for tie in Flat.ties(unit.flat):
                hidden[tie.module][tie.param_name] = hidden[tie.prim_module][tie.prim_param_name]
        self._hidden = hidden

    def behind(self, module: nn.Module, shown: Mapping[str, Any]) -> Mapping[str, Any]:
        return {name: p for name, p in shown.items() if name != _FLAT_PARAM} | self._hidden.get(module, {})

    def manages(self, parameter: torch.Tensor) -> bool:
        return id(parameter) in self._owners

    def slot_for(self, found: Found, spans: Sequence[Any]) -> TorchSlot:
        unit, index = self._owners[id(found.parameter)]
        if unit.originals is None:
            found.parameter = unit.flat
        slot = Fsdp1Slot(*identity(found), unit.placement(index), data_groups=unit.groups, unit=unit, index=index)
        unit.slots.append(slot)
        return slot

    def left_out(self, engine: Named, slot: Slot) -> UnsupportedError:
        return unsupported(
            engine,
            f"training {slot.names[0]!r}, which FSDP does not manage and so never reduces,",
            "Freeze it, take it out of ignored_modules and ignored_states, or wrap the root module too.",
        )

    @property
    def synced(self) -> bool:
        return all(unit.local_sum() is None and not unit.doubtful_hook() for unit in self._units)

    @property
    def passed_hook(self) -> bool:  # type: ignore[override]
        return all(unit.local_sum() is None for unit in self._units)

    def unreduced_cause(self) -> str:
        return next(filter(None, (unit.doubtful_hook() for unit in self._units)), "")

    def lossy_reduction(self) -> str:
        return next(filter(None, (lossy_hook(internals.Fsdp1.comm_hook(unit.wrapper)) for unit in self._units)), "")

    def reduced_in(self) -> list[torch.dtype]:
        stated = filter(None, (wrapper.mixed_precision.reduce_dtype for wrapper in self._wrappers))
        return [*stated, *compressed_to(internals.Fsdp1.comm_hook(unit.wrapper) for unit in self._units)]

    def watch(self, backward: Backward[TorchSlot], hooks: Hooks) -> None:
        self._backward, backward.arrives_in_order = backward, False
        watch_views = torch.compiler.disable(self._watch_views)
        for position, unit in enumerate(self._units):
            trainable = unit.flat.requires_grad
            unit.flat.requires_grad = True  # Torch puts no hook on a frozen tensor, but this one may be unfrozen later.
            hooks.add(unit.flat.register_hook(WeakHook(self._offered, position)))
            hooks.add(unit.flat.register_post_accumulate_grad_hook(WeakHook(self._accumulated, position)))
            unit.flat.requires_grad = trainable
            hooks.after(unit.handle, Flat.use_unsharded_views.text, functools.partial(watch_views, unit))
        for wrapper in self._wrappers:
            hooks.wrap(wrapper, "clip_grad_norm_", functools.partial(_clip, WeakHook(backward.tell)))

    def step_ended(self) -> None:
        for unit in self._units:
            unit.reached = False
            for slot in unit.slots:
                slot.views.clear()

    def unconsumed(self) -> str:
        if all(unit.local_sum() is None for unit in self._units):
            return ""
        return (
            "no backward outside no_sync() has reached some parameters since one inside did. Run the last one outside."
        )

    @contextlib.contextmanager
    def making_way(self, slots: Collection[Slot]) -> Iterator[None]:
        """A view would win over a parameter of the same name, and a unit would be listed beside its own parameters."""
        chosen = [slot for unit in self._units for slot in unit.slots if slot in slots]
        sites = [site for slot in chosen for site in slot.sites]
        holders = {slot.unit.wrapper.module for slot in chosen}
        tables = {module: dict(Module.parameters(module)) for module in holders | {site.module for site in sites}}
        views = {site: vars(site.module).pop(site.attribute) for site in sites if site.attribute in vars(site.module)}
        try:
            for module in holders:
                Module.parameters(module).pop(_FLAT_PARAM, None)
            yield
        finally:
            for module, table in tables.items():
                Module.parameters(module).clear()
                Module.parameters(module).update(table)
            for site, view in views.items():
                vars(site.module)[site.attribute] = view

    def _offered(self, position: int, gradient: torch.Tensor | None) -> None:
        for slot in self._units[position].slots if self._backward.recorder else ():
            if slot.parameter.requires_grad:
                # Where a view's gradient was withheld, the unit has zeros.
                withheld = slot in self._backward.withheld
                self._backward.record(slot, None if gradient is None or withheld else slot.in_unit(gradient))

    def _accumulated(self, position: int, _: torch.Tensor) -> None:
        unit = self._units[position]
        for slot in unit.slots:
            if slot.parameter.requires_grad:
                self._backward.arrive(slot)
        unit.synced, unit.reached = internals.Fsdp1.syncs(unit.wrapper), True

    def _watch_views(self, unit: Unit) -> None:
        """Only a view can tell that its gradient was withheld: the unit gets zeros there."""
        if Flat.training_state(unit.handle).name != "FORWARD" or not torch.is_grad_enabled():
            return
        for slot in unit.slots:
            view = slot.shown_view() if slot.parameter.requires_grad else None
            if view is not None and view.requires_grad:
                slot.views = [*(old for old in slot.views if old() is not None), TensorWeakRef(view)]
                self._backward.watch_temporary(slot, view)


def _require_supported(unit: Unit, engine: Named) -> None:
    flat = unit.flat
    unit.require_resharded()
    if any(extension is not None for extension in Flat.extensions(flat)):
        raise unsupported(engine, "FSDP1 around tensor parallelism", "Use fully_shard for the data-parallel part.")
    if any(internals.Fsdp1.steps_in_backward.is_on(original) for original in unit.originals or ()):
        mend = "Step the optimizer after backward."
        raise unsupported(engine, "FSDP1 with an optimizer that steps during backward", mend)
    # Newer releases flatten a parameter in the order of its memory; older ones, which keep no strides, row by row.
    for name, shape, stride in zip(Flat.names(flat), Flat.shapes(flat), Flat.strides(flat), strict=False):
        if not torch.empty_strided(shape, stride, device="meta").is_contiguous():
            raise unsupported(
                engine,
                f"FSDP1 with a parameter that is not contiguous ({name!r}), as under channels_last,",
                "Make the parameters contiguous before wrapping the model.",
            )

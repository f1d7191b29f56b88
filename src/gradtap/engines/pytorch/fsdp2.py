"""FSDP2 (`fully_shard`, and the `replicate` that is built on it), with any other parallelism on its meshes.

A gradient is the sum of up to three things: the reduced shard in `.grad`; under HSDP, a shard that was
reduce-scattered but not all-reduced; and an unsharded local sum, from micro-batches without gradient sync.
"""

from __future__ import annotations

import functools
import itertools
import weakref
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import nn

from gradtap import internals
from gradtap.engines.backward import Backward
from gradtap.engines.events import Event
from gradtap.engines.hooks import Hooks, WeakHook
from gradtap.engines.pytorch import dtensor, meshes, settings
from gradtap.engines.pytorch.slots import DTensorSlot, Part, TorchSlot, identity
from gradtap.engines.refusals import Named, unsupported
from gradtap.engines.settings import changed_attributes, changed_fields
from gradtap.errors import UnsupportedError
from gradtap.internals import DTensor, Fsdp2Group, Fsdp2Parameter
from gradtap.layout.axes import Axis, joint_size
from gradtap.layout.catalog import Slot
from gradtap.layout.names import Found, Site, derives_from
from gradtap.layout.pieces import Piece, Pieces, Reduction
from gradtap.layout.placement import Placement


@dataclass(eq=False, repr=False)
class Fsdp2Slot(DTensorSlot):
    state: Any = field(kw_only=True)
    """FSDP's record of the parameter."""
    bundle: Any = field(kw_only=True)
    """FSDP's record of the parameters that it communicates together."""
    twins: Sequence[Fsdp2Slot] = field(default=(), kw_only=True)
    """FSDP's other records of a parameter that was tied after sharding. Each is gathered and reduced on its own."""
    is_steady = False
    holds_back = True
    """False after a backward with full sync, when there is nothing but `.grad` to look at."""

    def __post_init__(self) -> None:
        info, mesh = self.state.mesh_info, self.state.sharded_param.device_mesh
        self.data_groups = tuple(info.mesh.get_group(dim) for dim in _data_dims(info))
        self._data_axes = _data_axes(info)
        self._size = joint_size(self._data_axes)
        self._shard_dim = info.shard_mesh_dim
        if named := getattr(info, "dp_mesh_dims", None):
            # The parameter lives on the model's whole mesh, where FSDP's own dimensions may be anywhere.
            self.data_dims = {*named.shard_names, *named.replicate_names}
            if self._shard_dim is not None:
                self._shard_dim = mesh.mesh_dim_names.index(self._data_axes[-1].name)
        sources = getattr(info, "spmd_mesh", None), meshes.root_of(info.mesh)
        self._samples, self._context = meshes.samples_and_context(self._data_axes, info.mesh, *sources)
        self._unsharded_layouts: dict[Any, dtensor.Layout] = {}
        self.placement = self.weight().placement

    @property
    def optimized(self) -> torch.Tensor:
        parameter: torch.Tensor = self.state.sharded_param
        return parameter

    @property
    def with_twins(self) -> list[Fsdp2Slot]:
        return [self, *self.twins]

    @property
    def unsharded(self) -> Any:
        """What forward uses. It exists from the first forward on, mostly without storage."""
        return Fsdp2Parameter.unsharded(self.state)

    def answers_to(self, tensor: torch.Tensor) -> bool:
        return any(tensor is one.unsharded for one in self.with_twins) or super().answers_to(tensor)

    def is_replaced_by(self, shown: torch.Tensor) -> bool:
        """FSDP takes over another shard of the same shape, as a load with `assign=True` leaves."""
        if any(shown is one.optimized or shown is one.unsharded for one in self.with_twins):
            return False
        return not dtensor.is_dtensor(shown) or shown.shape != self.optimized.shape

    def is_resized(self) -> bool:
        return self.optimized.shape != self.placement.shape

    def layout(self, tensor: Any) -> dtensor.Layout:
        return dtensor.layout(tensor, self.spans, self._shard_dim)

    def gradient(self, scale: float) -> Pieces:
        state, placement = self.state, self.placement
        self._await_reduction()
        gradient = state.sharded_param.grad
        if gradient is None:
            reduced: Pieces = ()
        elif placement.flat and DTensor.spec(gradient) is Fsdp2Parameter.sharded_spec(state):
            # In the usual case, the gradient is laid out as FSDP itself makes it.
            reduced = (Piece(DTensor.local(gradient), placement, scale),)
        else:
            reduced = (self.piece(gradient, scale),)
        if not self.holds_back and self.bundle.reduce_grads and not self.twins:
            return reduced
        pieces = [*reduced, *(piece for one in self.with_twins for piece in one._held_back(scale))]
        if len(pieces) == 1 and not reduced and self._size == 1:
            # On one rank a local sum has one addend, and would pass for the reduced shard, which a write goes to.
            pieces.insert(0, Piece(pieces[0].values.new_zeros(()).expand(self.placement.local_shape), self.placement))
        return pieces

    def _await_reduction(self) -> None:
        """After set_is_last_backward(False), backward returns with the reduction and the offload still in flight."""
        if (event := Fsdp2Group.reduced_event(self.bundle)) is not None:
            self.bundle.device_handle.current_stream().wait_event(event)
        if self.state.grad_offload_event is not None:
            self.state.grad_offload_event.synchronize()
        for twin in self.twins:
            twin._await_reduction()

    def _held_back(self, scale: float) -> Pieces:
        pieces = list(self._scattered(scale))
        for unsharded in self.local_sums():
            placement, divisor = self._unsharded_layout(unsharded)
            total = scale * divisor * self.averaging()
            pieces.append(Piece(dtensor.local_tensor(unsharded), placement.summed(*self._data_axes), total))
        return pieces

    def has_unreduced(self) -> bool:
        return any(one.local_sums() or Fsdp2Group.partial_output(one.bundle) is not None for one in self.with_twins)

    def holds_gradient(self) -> bool:
        return super().holds_gradient() or self.has_unreduced()

    def local_sums(self) -> list[torch.Tensor]:
        """Before torch 2.16 a sum in a wider dtype lies beside `.grad`. Since then both names mean one tensor."""
        wide, own = self.state.unsharded_accumulated_grad, getattr(self.unsharded, "grad", None)
        return [sum_ for sum_ in ((own,) if wide is own else (wide, own)) if sum_ is not None]

    def drop(self) -> None:
        super().drop()
        Fsdp2Group.partial_output.set(self.bundle, None)
        if self.unsharded is not None:
            self.unsharded.grad = None
        if self.state.unsharded_accumulated_grad is not None:
            self.state.unsharded_accumulated_grad = None
        for twin in self.twins:
            twin.drop()

    def working_copies(self) -> Pieces:
        return [piece for one in self.with_twins for piece in one._gathered()]

    def _gathered(self) -> Pieces:
        """After a forward without backward, or with resharding off, the next forward reuses the gathered weights."""
        state = self.state.sharded_state.name
        if state == "UNSHARDED":
            placement = self._unsharded_layout(self.unsharded, is_gradient=False).placement
            return [Piece(dtensor.local_tensor(self.unsharded).data, placement)]
        if state == "SHARDED_POST_FORWARD":
            info, data = self.state.post_forward_mesh_info, Fsdp2Parameter.after_forward_data(self.state)
            placement = Placement(self.placement.shape).sharded(
                Axis.of("data", info.shard_process_group), chunk=data.numel()
            )
            return [Piece(placement.in_buffer(data), placement)]
        return ()

    def reduction(self, scale: float) -> Reduction:
        if self.placement.flat is None and self.placement.shape != self.autograd_shape() != self.placement.region:
            raise dtensor.refusal(
                "delivering to a tensor-parallel parameter that FSDP2 shards along a later dimension",
                "Let autograd compute its gradient.",
            )
        return super().reduction(scale)

    def contribution(self, gradient: torch.Tensor) -> Piece:
        # A delivered gradient is a plain tensor, laid out as the unsharded parameter.
        like = gradient if dtensor.is_dtensor(gradient) or self.unsharded is None else self.unsharded
        placement, divisor = self._unsharded_layout(like)
        if self._context:
            placement = placement.summed(*self._context)
        return dtensor.Layout(placement, divisor).piece(gradient, 1.0)

    def sample_axes(self) -> Sequence[Axis]:
        return self._samples

    def autograd_shape(self) -> tuple[int, ...]:
        return tuple(Fsdp2Parameter.unsharded_shape(self.state))

    def receivers(self) -> list[torch.Tensor]:
        return [self.optimized, *(one.unsharded for one in self.with_twins if one.unsharded is not None)]

    def _factor(self) -> float | None:
        """The user's own divisor, under its present name or its former one."""
        return getattr(
            self.bundle, "gradient_divide_factor", getattr(self.bundle, "reduce_scatter_divide_factor", None)
        )

    def averaging(self) -> float:
        return self._factor() or self._size

    def _unsharded_layout(self, tensor: Any, *, is_gradient: bool = True) -> dtensor.Layout:
        """The layout over the model-parallel ranks alone. FSDP takes each data-parallel rank's tensor as it is."""
        key: Any = getattr(tensor, "placements", None)
        if annotated := Fsdp2Parameter.gradient_placements(self.state):
            # With spmd_types, forward sees plain tensors, and FSDP remembers what they are parts of.
            spec = Fsdp2Parameter.unsharded_spec(self.state)
            key = annotated if is_gradient else spec.placements
        if key not in self._unsharded_layouts:
            mesh = self.state.sharded_param.device_mesh
            if annotated:
                placement, divisor = dtensor.layout_on(spec.mesh, key, spec.shape, without=self.data_dims)
            elif key is not None:
                placement, divisor = dtensor.layout(tensor, (), without=self.data_dims)
            elif mesh.size() == self._size:
                placement, divisor = Placement(self.placement.shape), 1
            else:
                raise dtensor.refusal(
                    f"an unreduced gradient of the model-parallel {self.names[0]!r} that is not a DTensor",
                    "Read it after a backward with gradient sync, or parallelize the model with DTensors.",
                )
            outside = meshes.axes_outside(mesh, self.spans)
            self._unsharded_layouts[key] = dtensor.Layout(placement.replicated(*outside), divisor)
        return self._unsharded_layouts[key]

    def _scattered(self, scale: float) -> Pieces:
        """This parameter's part of what HSDP holds back while `set_requires_all_reduce(False)` is in force."""
        buffer = Fsdp2Group.partial_output(self.bundle)
        if buffer is None:
            return ()
        if (places := Fsdp2Group.partial_layout(self.bundle)) is None:  # Older releases keep no record of them.
            trained = [state for state in self.bundle.fsdp_params if state.sharded_param.requires_grad]
            sizes = [state.padded_sharded_param_size.numel() for state in trained]
            places = dict(zip(trained, zip(itertools.accumulate(sizes, initial=0), sizes, strict=False), strict=True))
        summed, total = getattr(self.bundle, "force_sum_reduction_for_comms", False), sum(n for _, n in places.values())
        if total != buffer.numel() or buffer.dtype == torch.float16 or (self._factor() and not summed):
            raise dtensor.refusal(
                "holding back HSDP's all-reduce with unused or late gradients, fp16 or a divide factor",
                "Read after the last backward, or accumulate with set_requires_gradient_sync(False) in its place.",
            )
        if self.state not in places:
            return ()
        padded = buffer.narrow(0, *places[self.state])
        if self.placement.flat:
            local = padded[: self.placement.numel]
        else:
            local = self.placement.in_region(padded.view(self.state.padded_sharded_param_size))
        replicas = self._data_axes[0]
        return [Piece(local, self.placement.summed(replicas), scale * (self.averaging() if summed else replicas.size))]


class Fsdp2(Part):
    name = "FSDP2"

    def __init__(self, modules: Sequence[Any], engine: Named) -> None:
        super().__init__()
        self._modules = modules
        states = dict.fromkeys(internals.Fsdp2.state(module)() for module in modules)
        self._bundles = [bundle for state in states for bundle in _bundles(state)]
        changed: dict[str, Any] = {}
        for bundle in self._bundles:
            changed |= changed_attributes([bundle], settings.switches_of(bundle.__class__))
            changed |= changed_fields(bundle.offload_policy)
            for policy in {id(one.mp_policy): one.mp_policy for one in bundle.fsdp_params}.values():
                changed |= changed_fields(policy)
        settings.FSDP2.review(engine, changed)
        records = [(state, bundle) for bundle in self._bundles for state in bundle.fsdp_params]
        self._owners = {id(state.sharded_param): (state, bundle) for state, bundle in records}
        self._by_site = {_site_of(state): (state, bundle) for state, bundle in records}
        self._temporary = {
            id(shown): state.sharded_param
            for state, _ in records
            for shown in (Fsdp2Parameter.unsharded(state), Fsdp2Parameter.after_forward(state))
            if shown is not None
        }
        self.data_axes = max((_data_axes(bundle.mesh_info) for bundle in self._bundles), key=joint_size, default=())
        self._sharded: list[Fsdp2Slot] = []
        self._watched: set[Fsdp2Slot] = set()

    def behind(self, module: nn.Module, shown: Mapping[str, Any]) -> Mapping[str, Any]:
        """After a forward, modules show unsharded parameters."""
        return {name: self._temporary.get(id(parameter), parameter) for name, parameter in shown.items()}

    def manages(self, parameter: torch.Tensor) -> bool:
        return id(parameter) in self._owners

    def slot_for(self, found: Found, spans: Sequence[Any]) -> TorchSlot:
        state, bundle = self._owners[id(found.parameter)]
        whole = Placement(tuple(found.parameter.shape))
        make = functools.partial(Fsdp2Slot, *identity(found), whole, spans=spans)
        others = [self._by_site[site] for site in found.sites if site in self._by_site]
        twins = [make(state=other, bundle=its_bundle) for other, its_bundle in others if other is not state]
        self._sharded.append(make(state=state, bundle=bundle, twins=twins))
        return self._sharded[-1]

    def left_out(self, engine: Named, slot: Slot) -> UnsupportedError:
        return unsupported(
            engine,
            f"training {slot.names[0]!r}, which FSDP2 does not manage and so never reduces,",
            "Freeze it, take it out of ignored_params, or apply fully_shard to the root module too.",
        )

    def watch(self, backward: Backward[TorchSlot], hooks: Hooks) -> None:
        # A hook on the sharded parameter would make FSDP's copies to the host blocking, and miss unsynced backwards.
        by_bundle: dict[int, dict[Fsdp2Slot, Fsdp2Slot]] = {}
        for slot in self._sharded:
            for one in slot.with_twins:
                by_bundle.setdefault(id(one.bundle), {})[one] = slot
        for slots in by_bundle.values():
            bundle = next(iter(slots)).bundle
            # Weakly, or the model would keep a discarded optimizer and its state alive.
            expect = functools.partial(self._expect_gradients, weakref.ref(backward), slots)
            # A chunked loss calls one module of a bundle on its own, and then FSDP leaves `pre_backward` out.
            hooks.after(bundle, "pre_forward", expect)
            hooks.after(bundle, "pre_backward", expect)
            hooks.after(bundle, "post_backward", functools.partial(_note_reduction, list(slots)))
        for state in (internals.Fsdp2.state(module)() for module in self._modules):
            if hasattr(state, "finalize_backward"):  # With this call the script reduces after backward has returned.
                hooks.after(state, "finalize_backward", WeakHook(backward.tell, Event.SETTLED))

    def lossy_reduction(self) -> str:
        for bundle in self._bundles:
            if Fsdp2Group.all_reduce_hook(bundle) is not None:
                return "FSDP2's all-reduce hook"
            for part in (Fsdp2Group.reduce_scatter, Fsdp2Group.all_reduce, Fsdp2Group.copy_in):
                if (given := part(bundle)) is not None and not given.__module__.startswith("torch."):
                    return f"the custom reduction {getattr(given, '__name__', type(given).__name__)}"
        return ""

    def unconsumed(self) -> str:
        if any(slot.has_unreduced() for slot in self._sharded):
            if all(bundle.reduce_grads and bundle.all_reduce_grads for bundle in self._bundles):
                return (
                    "no reduction has followed the last backward. Turn gradient sync on before that backward, or "
                    "under manual finalization call finalize_backward() after it."
                )
            return "the last backward ran without gradient sync. Call set_requires_gradient_sync(True) before it."
        return ""

    def _expect_gradients(self, owner: weakref.ref[Backward[TorchSlot]], slots: Mapping[Fsdp2Slot, Fsdp2Slot]) -> None:
        """`slots` leads from each slot or twin to the slot that it counts for."""
        if (backward := owner()) is None:
            return
        for one, slot in slots.items():
            one.holds_back = True
            if one not in self._watched and one.unsharded is not None:
                self._watched.add(one)
                backward.watch(slot, one.unsharded)


def sharded_parameters(model: nn.Module) -> list[torch.Tensor]:
    states = [internals.Fsdp2.state(module)() for module in model.modules() if derives_from(module, "FSDPModule")]
    return [one.sharded_param for state in states for bundle in _bundles(state) for one in bundle.fsdp_params]


def _note_reduction(slots: Sequence[Fsdp2Slot]) -> None:
    holds_back = not (slots[0].bundle.reduce_grads and slots[0].bundle.all_reduce_grads)
    for slot in slots:
        slot.holds_back = holds_back


def _site_of(state: Any) -> Site:
    info = Fsdp2Parameter.module_info(state)
    return Site(info.module, info.param_name)


def _data_dims(info: Any) -> list[int]:
    return [dim for dim in (info.replicate_mesh_dim, info.shard_mesh_dim) if dim is not None]


def _data_axes(info: Any) -> list[Axis]:
    return [meshes.axes_of(info.mesh)[dim] for dim in _data_dims(info)]


def _bundles(state: Any) -> list[Any]:
    bundles = internals.Fsdp2.groups(state)
    return [bundle for bundle in ([internals.Fsdp2.only_group(state)] if bundles is None else bundles) if bundle]

"""FSDP2 (`fully_shard`, and the `replicate` that is built on it), with any other parallelism on its meshes.

A gradient is the sum of up to three things: the reduced shard in `.grad`; under HSDP, a shard that was
reduce-scattered but not all-reduced; and an unsharded local sum, from micro-batches without gradient sync.
"""

from __future__ import annotations

import functools
import weakref
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import nn

from gradtap.engines.backward import Backward
from gradtap.engines.hooks import Hooks
from gradtap.engines.pytorch import dtensor, meshes, settings
from gradtap.engines.pytorch.slots import DTensorSlot, Part, TorchSlot, identity
from gradtap.engines.refusals import Named, unsupported
from gradtap.engines.settings import changed_fields
from gradtap.errors import UnsupportedError
from gradtap.layout.axes import Axis, joint_size
from gradtap.layout.catalog import Slot
from gradtap.layout.names import Found
from gradtap.layout.pieces import Piece, Pieces, Reduction
from gradtap.layout.placement import Placement


@dataclass(eq=False, repr=False)
class Fsdp2Slot(DTensorSlot):
    state: Any = field(kw_only=True)
    """FSDP's record of the parameter."""
    bundle: Any = field(kw_only=True)
    """FSDP's record of the parameters that it communicates together."""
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
    def unsharded(self) -> Any:
        """What forward uses. It exists from the first forward on, mostly without storage."""
        return getattr(self.state, "_unsharded_param", None)

    def answers_to(self, tensor: torch.Tensor) -> bool:
        return tensor is self.unsharded or super().answers_to(tensor)

    def layout(self, tensor: Any) -> dtensor.Layout:
        return dtensor.layout(tensor, self.spans, self._shard_dim)

    def gradient(self, scale: float) -> Pieces:
        state, bundle, placement = self.state, self.bundle, self.placement
        # After set_is_last_backward(False), backward returns with the reduction and the offload still in flight.
        if bundle._post_reduce_event is not None:
            bundle.device_handle.current_stream().wait_event(bundle._post_reduce_event)
        if state.grad_offload_event is not None:
            state.grad_offload_event.synchronize()
        gradient = state.sharded_param.grad
        if gradient is None:
            reduced: Pieces = ()
        elif placement.flat and getattr(gradient, "_spec", None) is state._sharding_spec:
            # In the usual case, the gradient is laid out as FSDP itself makes it.
            reduced = (Piece(gradient._local_tensor, placement, scale),)
        else:
            reduced = (self.piece(gradient, scale),)
        if not self.holds_back and bundle.reduce_grads:
            return reduced
        pieces = [*reduced, *self._scattered(scale)]
        for unsharded in self.local_sums():
            placement, divisor = self._unsharded_layout(unsharded)
            total = scale * divisor * self.averaging()
            pieces.append(Piece(dtensor.local_tensor(unsharded), placement.summed(*self._data_axes), total))
        if len(pieces) == 1 and not reduced and self._size == 1:
            # On one rank a local sum has one addend, and would pass for the reduced shard, which a write goes to.
            pieces.insert(0, Piece(pieces[0].values.new_zeros(()).expand(self.placement.local_shape), self.placement))
        return pieces

    def holds_gradient(self) -> bool:
        return super().holds_gradient() or bool(self.local_sums()) or self.bundle._partial_reduce_output is not None

    def local_sums(self) -> list[torch.Tensor]:
        wide, own = self.state.unsharded_accumulated_grad, getattr(self.unsharded, "grad", None)
        return [] if wide is None and own is None else [sum_ for sum_ in (wide, own) if sum_ is not None]

    def drop(self) -> None:
        super().drop()
        self.state.unsharded_accumulated_grad = self.bundle._partial_reduce_output = None
        if self.unsharded is not None:
            self.unsharded.grad = None

    def working_copies(self) -> Pieces:
        """After a forward without backward, or with resharding off, the next forward reuses the gathered weights."""
        state = self.state.sharded_state.name
        if state == "UNSHARDED":
            return [Piece(dtensor.local_tensor(self.unsharded).data, self._unsharded_layout(self.unsharded).placement)]
        if state == "SHARDED_POST_FORWARD":
            info, data = self.state.post_forward_mesh_info, self.state._sharded_post_forward_param_data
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
        return tuple(self.state._orig_size)

    def receivers(self) -> list[torch.Tensor]:
        return [self.optimized] if self.unsharded is None else [self.optimized, self.unsharded]

    def _factor(self) -> float | None:
        """The user's own divisor, under its present name or its former one."""
        return getattr(
            self.bundle, "gradient_divide_factor", getattr(self.bundle, "reduce_scatter_divide_factor", None)
        )

    def averaging(self) -> float:
        return self._factor() or self._size

    def _unsharded_layout(self, tensor: Any) -> dtensor.Layout:
        """The layout over the model-parallel ranks alone. FSDP takes each data-parallel rank's tensor as it is."""
        key = getattr(tensor, "placements", None)
        if key not in self._unsharded_layouts:
            mesh = self.state.sharded_param.device_mesh
            if key is not None:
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
        buffer = self.bundle._partial_reduce_output
        if buffer is None:
            return ()
        trained = [state for state in self.bundle.fsdp_params if state.sharded_param.requires_grad]
        sizes = [state.padded_sharded_param_size.numel() for state in trained]
        summed = getattr(self.bundle, "force_sum_reduction_for_comms", False)
        if sum(sizes) != buffer.numel() or buffer.dtype == torch.float16 or (self._factor() and not summed):
            raise dtensor.refusal(
                "holding back HSDP's all-reduce with unused or late gradients, fp16 or a divide factor",
                "Read after the last backward, or accumulate with set_requires_gradient_sync(False) in its place.",
            )
        position = next(at for at, state in enumerate(trained) if state is self.state)
        local = buffer[sum(sizes[:position]) :][: self.placement.numel].view(self.placement.local_shape)
        replicas = self._data_axes[0]
        return [Piece(local, self.placement.summed(replicas), scale * (self.averaging() if summed else replicas.size))]


class Fsdp2(Part):
    name = "FSDP2"

    def __init__(self, modules: Sequence[Any], engine: Named) -> None:
        super().__init__()
        states = dict.fromkeys(module._get_fsdp_state() for module in modules)
        self._bundles = [bundle for state in states for bundle in _bundles(state)]
        changed: dict[str, Any] = {}
        for bundle in self._bundles:
            changed |= settings.changed_attributes([bundle], settings.switches_of(bundle.__class__))
            changed |= changed_fields(bundle.mp_policy) | changed_fields(bundle.offload_policy)
        settings.FSDP2.review(engine, changed)
        self._owners = {id(one.sharded_param): (one, bundle) for bundle in self._bundles for one in bundle.fsdp_params}
        self._temporary = {
            id(shown): state.sharded_param
            for state, _ in self._owners.values()
            for shown in (getattr(state, "_unsharded_param", None), getattr(state, "_sharded_post_forward_param", None))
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
        self._sharded.append(Fsdp2Slot(*identity(found), whole, spans=spans, state=state, bundle=bundle))
        return self._sharded[-1]

    def left_out(self, engine: Named, slot: Slot) -> UnsupportedError:
        return unsupported(
            engine,
            f"training {slot.names[0]!r}, which FSDP2 does not manage and so never reduces,",
            "Freeze it, take it out of ignored_params, or apply fully_shard to the root module too.",
        )

    def watch(self, backward: Backward[TorchSlot], hooks: Hooks) -> None:
        # A hook on the sharded parameter would make FSDP's copies to the host blocking, and miss unsynced backwards.
        by_bundle: dict[int, list[Fsdp2Slot]] = {}
        for slot in self._sharded:
            by_bundle.setdefault(id(slot.bundle), []).append(slot)
        for slots in by_bundle.values():
            # Weakly, or the model would keep a discarded optimizer and its state alive.
            expect = functools.partial(self._expect_gradients, weakref.ref(backward), slots)
            # A chunked loss calls one module of a bundle on its own, and then FSDP leaves `pre_backward` out.
            hooks.after(slots[0].bundle, "pre_forward", expect)
            hooks.after(slots[0].bundle, "pre_backward", expect)
            hooks.after(slots[0].bundle, "post_backward", functools.partial(_note_reduction, slots))

    def lossy_reduction(self) -> str:
        for bundle in self._bundles:
            if getattr(bundle, "_all_reduce_hook", None) is not None:
                return "FSDP2's all-reduce hook"
            if not (kind := type(getattr(bundle, "_reduce_scatter_comm", bundle))).__module__.startswith("torch."):
                return f"the custom reduce-scatter {kind.__name__}"
        return ""

    def unconsumed(self) -> str:
        if any(slot.local_sums() or slot.bundle._partial_reduce_output is not None for slot in self._sharded):
            return "the last backward ran without gradient sync. Call set_requires_gradient_sync(True) before it."
        return ""

    def _expect_gradients(self, owner: weakref.ref[Backward[TorchSlot]], slots: Sequence[Fsdp2Slot]) -> None:
        if (backward := owner()) is None:
            return
        for slot in slots:
            slot.holds_back = True
            if slot not in self._watched and slot.unsharded is not None:
                self._watched.add(slot)
                backward.watch(slot, slot.unsharded)


def _note_reduction(slots: Sequence[Fsdp2Slot]) -> None:
    holds_back = not (slots[0].bundle.reduce_grads and slots[0].bundle.all_reduce_grads)
    for slot in slots:
        slot.holds_back = holds_back


def _data_dims(info: Any) -> list[int]:
    return [dim for dim in (info.replicate_mesh_dim, info.shard_mesh_dim) if dim is not None]


def _data_axes(info: Any) -> list[Axis]:
    return [meshes.axes_of(info.mesh)[dim] for dim in _data_dims(info)]


def _bundles(state: Any) -> list[Any]:
    bundles = getattr(state, "_fsdp_param_groups", None)
    return [bundle for bundle in ([state._fsdp_param_group] if bundles is None else bundles) if bundle]

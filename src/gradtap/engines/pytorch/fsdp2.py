"""FSDP2 (`fully_shard`), with HSDP and tensor parallelism.

A gradient is the sum of up to three things: the reduced shard in `.grad`; under HSDP, a shard that was
reduce-scattered but not all-reduced; and an unsharded local sum, from micro-batches without gradient sync.
"""

from __future__ import annotations

import functools
import weakref
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import nn

from gradtap.engines.backward import Backward
from gradtap.engines.hooks import Hooks
from gradtap.engines.pytorch import dtensor
from gradtap.engines.pytorch.slots import DTensorSlot, Part, TorchSlot, identity, unwrapped_slot
from gradtap.engines.refusals import Named, unsupported
from gradtap.layout.axes import Axis, joint_size
from gradtap.layout.names import Found, derives_from, find_parameters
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
        info = self.state.mesh_info
        self._shard_dim, self._replicate_dim = info.shard_mesh_dim, info.replicate_mesh_dim
        dims = [dim for dim in (self._replicate_dim, self._shard_dim) if dim is not None]
        self.data_groups = tuple(info.mesh.get_group(dim) for dim in dims)
        self._data_axes = [dtensor.axes_of(info.mesh)[dim] for dim in dims]
        self._size = joint_size(self._data_axes)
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
        return dtensor.layout(tensor, self.span, self._shard_dim)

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
            raise dtensor.refusal("delivering to a tensor-parallel parameter that FSDP2 shards along a later dimension")
        return super().reduction(scale)

    def contribution(self, gradient: torch.Tensor) -> Piece:
        # A delivered gradient is a plain tensor, laid out as the unsharded parameter.
        like = gradient if dtensor.is_dtensor(gradient) or self.unsharded is None else self.unsharded
        return self._unsharded_layout(like).piece(gradient, 1.0)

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
        """The layout over the tensor-parallel ranks alone."""
        if dtensor.is_dtensor(tensor):
            return dtensor.layout(tensor, tensor.device_mesh)
        whole = Placement(self.placement.shape)
        return dtensor.Layout(dtensor.replicated_over(whole, self.state.mesh_info.mesh, self.span))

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
                "holding back HSDP's all-reduce with unused or late gradients, fp16 or a divide factor"
            )
        position = next(at for at, state in enumerate(trained) if state is self.state)
        local = buffer[sum(sizes[:position]) :][: self.placement.numel].view(self.placement.local_shape)
        replicas = self._data_axes[0]
        return [Piece(local, self.placement.summed(replicas), scale * (self.averaging() if summed else replicas.size))]


class Fsdp2(Part):
    name = "FSDP2"

    def __init__(self, model: nn.Module, engine: Named) -> None:
        states = {module._get_fsdp_state() for module in model.modules() if derives_from(module, "FSDPModule")}  # type: ignore[operator]
        bundles = [bundle for state in states for bundle in _bundles(state)]
        owners = {id(state.sharded_param): (state, bundle) for bundle in bundles for state in bundle.fsdp_params}
        found = _sharded_parameters(model, [state for state, _ in owners.values()])
        span = largest_mesh(found)
        slots: list[TorchSlot] = []
        for item in found:
            if id(item.parameter) in owners:
                state, bundle = owners[id(item.parameter)]
                if getattr(state.mesh_info, "is_spmd_mesh", False):
                    raise unsupported(engine, "fully_shard with dp_mesh_dims")
                whole = Placement(tuple(item.parameter.shape))
                slots.append(Fsdp2Slot(*identity(item), whole, span=span, state=state, bundle=bundle))
            else:
                slots.append(unwrapped_slot(item, span))
        super().__init__(slots)
        self._sharded = [slot for slot in slots if isinstance(slot, Fsdp2Slot)]
        self._watched: set[Fsdp2Slot] = set()

    def watch(self, backward: Backward[TorchSlot], hooks: Hooks) -> None:
        # A hook on the sharded parameter would make FSDP's copies to the host blocking, and miss unsynced backwards.
        by_bundle: dict[int, list[Fsdp2Slot]] = {}
        for slot in self.slots:
            if isinstance(slot, Fsdp2Slot):
                by_bundle.setdefault(id(slot.bundle), []).append(slot)
            else:
                backward.watch(slot, slot.parameter)
        for slots in by_bundle.values():
            # Weakly, or the model would keep a discarded optimizer and its state alive.
            watch = functools.partial(self._watch_unsharded, weakref.ref(backward), slots)
            hooks.after(slots[0].bundle, "pre_backward", watch)

    def unconsumed(self) -> str:
        if any(slot.local_sums() or slot.bundle._partial_reduce_output is not None for slot in self._sharded):
            return "the last backward ran without gradient sync. Call set_requires_gradient_sync(True) before it."
        return ""

    def parameters_changed(self, engine: Named) -> None:
        shared = any(group.size() > 1 for slot in self._sharded for group in slot.data_groups)
        for slot in self.slots:
            if shared and slot.parameter.requires_grad and not isinstance(slot, Fsdp2Slot):
                raise unsupported(
                    engine,
                    f"training {slot.names[0]!r}, which FSDP2 does not manage and so never reduces,",
                    "Freeze it, take it out of ignored_params, or apply fully_shard to the root module too.",
                )

    def _watch_unsharded(self, owner: weakref.ref[Backward[TorchSlot]], slots: Sequence[Fsdp2Slot]) -> None:
        if (backward := owner()) is None:
            return
        holds_back = not (slots[0].bundle.reduce_grads and slots[0].bundle.all_reduce_grads)
        for slot in slots:
            slot.holds_back = holds_back
            if slot not in self._watched and slot.unsharded is not None:
                self._watched.add(slot)
                backward.watch(slot, slot.unsharded)


def largest_mesh(found: Sequence[Found]) -> Any:
    meshes = {item.parameter.device_mesh for item in found if dtensor.is_dtensor(item.parameter)}  # type: ignore[attr-defined]
    return max(meshes, key=lambda mesh: (mesh.size(), mesh.mesh_dim_names or ()), default=None)


def _bundles(state: Any) -> list[Any]:
    bundles = getattr(state, "_fsdp_param_groups", None)
    return [bundle for bundle in ([state._fsdp_param_group] if bundles is None else bundles) if bundle]


def _sharded_parameters(model: nn.Module, states: Sequence[Any]) -> list[Found]:
    """As `find_parameters`, but seeing through the unsharded parameters that modules show after a forward."""
    temporary = {
        id(shown): state.sharded_param
        for state in states
        for shown in (getattr(state, "_unsharded_param", None), getattr(state, "_sharded_post_forward_param", None))
        if shown is not None
    }
    return find_parameters(model, lambda module: {k: temporary.get(id(p), p) for k, p in module._parameters.items()})

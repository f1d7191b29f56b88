"""What device meshes tell about the ranks: their axes, who holds replicas, and who sees the same samples."""

from __future__ import annotations

import contextlib
import weakref
from collections.abc import Iterable, Sequence
from typing import Any

from gradtap.internals import Mesh
from gradtap.layout.axes import Axis, joint_size

# Context parallelism leaves no mark on a model, so the name of a mesh's dimension is all that shows of it.
_CONTEXT_NAMES = frozenset({"cp", "context"})

_axes: weakref.WeakKeyDictionary[Any, tuple[Axis, ...]] = weakref.WeakKeyDictionary()


def largest_meshes(parameters: Iterable[object]) -> tuple[Any, ...]:
    """Those that span all ranks of a model. Experts cut these ranks in another way than dense layers, so may be two."""
    meshes = {mesh for parameter in parameters if (mesh := getattr(parameter, "device_mesh", None)) is not None}
    size = max((mesh.size() for mesh in meshes), default=0)
    largest = (mesh for mesh in meshes if mesh.size() == size)
    return tuple(sorted(largest, key=lambda mesh: mesh.mesh_dim_names or (), reverse=True))


def axes_outside(mesh: Any, spans: Sequence[Any]) -> tuple[Axis, ...]:
    """The axes that lead from the ranks of `mesh`, or from this rank alone if it is None, to the rest of the model's.

    There are none if no span fits, and then the pieces will not add up, which attaching refuses.
    """
    size = 1 if mesh is None else mesh.size()
    for span in spans:
        if size < span.size():
            members = set() if mesh is None else set(mesh.mesh.flatten().tolist())
            outside = tuple(axis for axis in axes_of(span) if len(members.intersection(axis.ranks)) <= 1)
            if size * joint_size(outside) == span.size():
                return outside
    return ()


def samples_and_context(data: Sequence[Axis], mesh: Any, *sources: Any) -> tuple[list[Axis], list[Axis]]:
    """The axes of a data-parallel `mesh` as those with other samples, and those with other parts of the same ones.

    `sources` are meshes that it may have been flattened from.
    """
    if (size := joint_size(data)) > 1:
        members = set(mesh.mesh.flatten().tolist())
        for source in (mesh, *sources):
            if source is not None and not _CONTEXT_NAMES.isdisjoint(source.mesh_dim_names or ()):
                inside = [axis for axis in axes_of(source) if members.issuperset(axis.ranks)]
                if joint_size(inside) == size:
                    context = [axis for axis in inside if axis.name in _CONTEXT_NAMES]
                    return [axis for axis in inside if axis not in context], context
    return list(data), []


def root_of(mesh: Any) -> Any:
    """The mesh that this one was sliced or flattened from, where the release of torch tells."""
    return find() if (find := Mesh.root(mesh)) else None


def axes_of(mesh: Any) -> tuple[Axis, ...]:
    """This rank's line of ranks along each dimension of a device mesh."""
    if mesh not in _axes:
        ranks, at = mesh.mesh, mesh.get_coordinate()
        names = mesh.mesh_dim_names or [f"mesh dimension {dim}" for dim in range(len(at))]
        with contextlib.suppress(AssertionError, AttributeError, IndexError, RuntimeError):  # It may have no groups.
            for dim, name in enumerate(names):
                Axis.of(name, mesh.get_group(dim))
        lines = [ranks[(*at[:dim], slice(None), *at[dim + 1 :])].tolist() for dim in range(len(at))]
        _axes[mesh] = tuple(Axis(name, tuple(line), index) for name, line, index in zip(names, lines, at, strict=True))
    return _axes[mesh]

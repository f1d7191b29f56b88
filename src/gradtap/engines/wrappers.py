"""Finding the wrapper around a module, or around a parameter, where the user has passed only what is inside."""

from __future__ import annotations

import gc
import sys

from torch import nn

from gradtap.engines.hooks import live_instances, subclasses
from gradtap.errors import BadValueError
from gradtap.internals import Module, Replicate
from gradtap.layout.names import derives_from, is_wrapper_part

# The classes that an engine wraps a model in, by name.
WRAPPERS = (
    "DeepSpeedEngine",
    "DistributedDataParallel",
    "FullyShardedDataParallel",
    "ModelWrapper",
    "_BaseDataParallel",
)


def is_wrapper(module: nn.Module) -> bool:
    """`fully_shard` and `replicate` change the class of the module itself."""
    composable = sys.modules.get(Replicate.places.partition(":")[0])
    return derives_from(module, *WRAPPERS, "FSDPModule") or bool(composable and isinstance(module, composable.DDP))


def live_modules() -> list[nn.Module]:
    """All that are in use, the outer ones first. It walks the heap, whose own order differs by rank and by run."""

    def order(module: nn.Module) -> tuple[int, str, list[str]]:
        paths = [path for path, _ in nn.Module.named_modules(module)]
        return (
            -len(paths),
            type(module).__qualname__,
            paths + [name for name, _ in Module.parameters(module).items()],
        )

    gc.collect()
    found = (one for one in gc.get_objects() if issubclass(type(one), nn.Module) and Module.modules.text in vars(one))
    return sorted(found, key=order)


def layers_of(model: nn.Module) -> list[nn.Module]:
    """The model and what it wraps, from the outside in."""
    for name, child in Module.modules(model).items():
        if child is not None and is_wrapper_part(model, name):
            return [model, *layers_of(child)]
    return [model]


def engine_around(model: nn.Module) -> nn.Module:
    """The wrapper that trains `model`, if the user passed what is inside it."""
    layers = layers_of(model)
    if (wrapper := next((layer for layer in layers if derives_from(layer, *WRAPPERS)), None)) is not None:
        return wrapper
    if derives_from(layers[-1], "FSDPModule"):
        return model
    classes = {cls for base in subclasses(nn.Module) if base.__name__ in WRAPPERS for cls in subclasses(base)}
    around = live_instances(list(classes), lambda found: layers[-1] in layers_of(found) if vars(found) else False)
    outermost = [found for found in around if not any(found in layers_of(other)[1:] for other in around)]
    if len(outermost) > 1:
        raise BadValueError(
            f"this {type(model).__name__} is inside {len(outermost)} wrappers. Pass the one that the loop calls."
        )
    return outermost[0] if outermost else model

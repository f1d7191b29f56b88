"""Which adapter fits what the user passed."""

from __future__ import annotations

import functools
import importlib.metadata
import sys
from typing import Any

from torch import nn

from gradtap.engines.base import Engine
from gradtap.engines.hooks import live_instances, subclasses
from gradtap.errors import BadValueError, UnsupportedError
from gradtap.internals import Module
from gradtap.layout.names import derives_from, is_wrapper_part

# By the package that must have been imported already. An adapter's `adapt(model, optimizer)` returns None if the
# objects are not its engine's. PyTorch's comes last, and explains what it cannot take.
_BUILT_IN = {
    "deepspeed": "gradtap.engines.deepspeed",
    "colossalai": "gradtap.engines.colossalai",
    "megatron.core": "gradtap.engines.megatron",
    "torch": "gradtap.engines.pytorch",
}

# The classes that an engine wraps a model in, by name.
WRAPPERS = (
    "DeepSpeedEngine",
    "DistributedDataParallel",
    "FullyShardedDataParallel",
    "ModelWrapper",
    "_BaseDataParallel",
)


@functools.cache
def adapters() -> dict[str, str]:
    """Other packages' come first. An entry point is named for the engine's package, and its value is the module."""
    added = {point.name: point.module for point in importlib.metadata.entry_points(group="gradtap.adapters")}
    return added | {package: module for package, module in _BUILT_IN.items() if package not in added}


def detect(model: Any, optimizer: Any) -> Engine[Any]:
    if isinstance(model, nn.Module):
        model = _engine_around(model)
    for package, adapter in adapters().items():
        if package not in sys.modules:
            continue
        try:
            engine: Engine[Any] | None = importlib.import_module(adapter).adapt(model, optimizer)
        except (AttributeError, ImportError) as error:
            version = getattr(sys.modules[package], "__version__", "unknown")
            raise UnsupportedError(
                f"{package} (version {version}) lacks something that gradtap needs: {error}. Install a release that "
                "gradtap's docs/engines.md lists, or a newer gradtap."
            ) from error
        if engine is not None:
            return engine
    raise UnsupportedError(
        f"gradtap has no adapter for {type(model).__module__}.{type(model).__name__}. Pass a DeepSpeed engine, a "
        "trainer, or the model and the optimizer that the training loop uses; a pipeline is given as its schedule."
    )


def _layers(model: nn.Module) -> list[nn.Module]:
    """The model and what it wraps, from the outside in."""
    for name, child in Module.modules(model).items():
        if child is not None and is_wrapper_part(model, name):
            return [model, *_layers(child)]
    return [model]


def _engine_around(model: nn.Module) -> nn.Module:
    """The wrapper that trains `model`, if the user passed what is inside it."""
    layers = _layers(model)
    if wrapper := next((layer for layer in layers if derives_from(layer, *WRAPPERS)), None):
        return wrapper
    if derives_from(layers[-1], "FSDPModule"):
        return model
    classes = {cls for base in subclasses(nn.Module) if base.__name__ in WRAPPERS for cls in subclasses(base)}
    around = live_instances(list(classes), lambda found: layers[-1] in _layers(found) if vars(found) else False)
    outermost = [found for found in around if not any(found in _layers(other)[1:] for other in around)]
    if len(outermost) > 1:
        raise BadValueError(
            f"this {type(model).__name__} is inside {len(outermost)} wrappers. Pass the one that the loop calls."
        )
    return outermost[0] if outermost else model

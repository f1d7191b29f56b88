"""Which adapter fits what the user passed."""

from __future__ import annotations

import functools
import importlib.metadata
import sys
from typing import Any

from torch import nn

from gradtap.engines.base import Engine
from gradtap.engines.scope import Scope
from gradtap.engines.wrappers import engine_around
from gradtap.errors import UnsupportedError

# By the package that must have been imported already. An adapter's `adapt(model, optimizer)` returns None if the
# objects are not its engine's. PyTorch's comes last, and explains what it cannot take.
_BUILT_IN = {
    "deepspeed": "gradtap.engines.deepspeed",
    "colossalai": "gradtap.engines.colossalai",
    "megatron.core": "gradtap.engines.megatron",
    "torch": "gradtap.engines.pytorch",
}


@functools.cache
def adapters() -> dict[str, str]:
    """Other packages' come first. An entry point is named for the engine's package, and its value is the module."""
    added = {point.name: point.module for point in importlib.metadata.entry_points(group="gradtap.adapters")}
    return added | {package: module for package, module in _BUILT_IN.items() if package not in added}


def detect(model: Any, optimizer: Any, scope: Scope) -> Engine[Any]:
    if isinstance(model, nn.Module):
        model = engine_around(model)
    for package, adapter in adapters().items():
        if package not in sys.modules:
            continue
        try:
            more = [scope] * (adapter == _BUILT_IN["torch"])
            engine: Engine[Any] | None = importlib.import_module(adapter).adapt(model, optimizer, *more)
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

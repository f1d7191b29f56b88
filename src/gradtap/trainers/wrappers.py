"""What Accelerate's `prepare`, Fabric's `setup` and `LightningModule.optimizers` put around model and optimizer."""

from __future__ import annotations

from typing import Any

from gradtap.engines.pytorch.optimizers import listed
from gradtap.errors import BadValueError
from gradtap.layout.names import derives_from


def unwrap(model: Any, optimizer: Any) -> tuple[Any, Any, Any]:
    """The engine's own model and optimizer, and the `GradScaler` that the wrappers use, if any.

    Accelerate calls the wrapper's `step` on every micro-batch, and the inner optimizer's on real steps alone.
    """
    model = {key: _unwrap_model(one) for key, one in model.items()} if type(model) is dict else _unwrap_model(model)
    if not (found := [_unwrap_optimizer(one) for one in listed(optimizer)]):
        return model, optimizer, None
    scalers = {scaler for _, scaler in found if scaler is not None}
    if len(scalers) > 1:
        raise BadValueError("these optimizers belong to different scalers, and so not to one step. Attach to each.")
    return model, [inner for inner, _ in found] if len(found) > 1 else found[0][0], next(iter(scalers), None)


def _unwrap_model(model: Any) -> Any:
    return model._forward_module if derives_from(model, "_FabricModule") else model


def _unwrap_optimizer(optimizer: Any) -> tuple[Any, Any]:
    scaler = None
    while derives_from(optimizer, "AcceleratedOptimizer", "_FabricOptimizer", "LightningOptimizer"):
        scaler = scaler or _scaler_of(optimizer)
        optimizer = optimizer.optimizer
    return optimizer, scaler


def _scaler_of(wrapper: Any) -> Any:
    if derives_from(wrapper, "AcceleratedOptimizer"):
        return wrapper.scaler
    plugin = "precision" if derives_from(wrapper, "_FabricOptimizer") else "precision_plugin"
    return getattr(getattr(wrapper._strategy, plugin, None), "scaler", None)

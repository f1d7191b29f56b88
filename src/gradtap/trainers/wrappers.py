"""What Accelerate's `prepare`, Fabric's `setup` and `LightningModule.optimizers` put around model and optimizer."""

from __future__ import annotations

from typing import Any

from gradtap.layout.names import derives_from


def unwrap(model: Any, optimizer: Any) -> tuple[Any, Any, Any]:
    """The engine's own model and optimizer, and the `GradScaler` that the wrappers use, if any.

    Accelerate calls the wrapper's `step` on every micro-batch, and the inner optimizer's on real steps alone.
    """
    scaler = None
    if derives_from(model, "_FabricModule"):
        model = model._forward_module
    while derives_from(optimizer, "AcceleratedOptimizer", "_FabricOptimizer", "LightningOptimizer"):
        scaler = scaler or _scaler_of(optimizer)
        optimizer = optimizer.optimizer
    return model, optimizer, scaler


def _scaler_of(wrapper: Any) -> Any:
    if derives_from(wrapper, "AcceleratedOptimizer"):
        return wrapper.scaler
    plugin = "precision" if derives_from(wrapper, "_FabricOptimizer") else "precision_plugin"
    return getattr(getattr(wrapper._strategy, plugin, None), "scaler", None)

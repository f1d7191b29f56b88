"""ColossalAI. The booster wraps model and optimizer, and the optimizer's wrapper tells the plugin."""

from __future__ import annotations

import re
from collections.abc import Callable
from typing import Any

from torch import nn

from gradtap.engines.base import Engine
from gradtap.engines.colossalai.ddp import BoostedTorch
from gradtap.engines.colossalai.engine import installed_version
from gradtap.engines.colossalai.gemini import Gemini
from gradtap.engines.colossalai.hybrid import Hybrid
from gradtap.engines.colossalai.zero import Zero
from gradtap.errors import BadValueError, UnsupportedError
from gradtap.layout.names import derives_from

OLDEST = (0, 4, 1)

# By the exact class, since a subclass, such as that for experts, keeps its gradients elsewhere.
_ADAPTERS: dict[str, Callable[[Any, Any], Engine[Any]]] = {
    "LowLevelZeroOptimizer": Zero,
    "HybridParallelZeroOptimizer": Zero,
    "HybridParallelNaiveOptimizer": Hybrid,
    "HybridParallelAMPOptimizer": Hybrid,
    "GeminiOptimizer": Gemini,
    "GeminiAdamOptimizer": Gemini,
}


def adapt(model: Any, optimizer: Any) -> Engine[Any] | None:
    boosted = _is_colossal(optimizer, "OptimizerWrapper")
    if not isinstance(model, nn.Module) or not (boosted or _is_colossal(model, "ModelWrapper")):
        return None
    _require_release()
    kind, pair = type(optimizer).__name__, "Pass the model and the optimizer that booster.boost returned."
    if kind in _ADAPTERS:
        owner = getattr(optimizer, "model", None) or getattr(optimizer, "module", model)
        if owner is not model:
            raise BadValueError(f"the optimizer belongs to another model. {pair}")
        return _ADAPTERS[kind](model, optimizer)
    if boosted and kind not in ("OptimizerWrapper", "TorchAMPOptimizer"):
        raise UnsupportedError(
            f"ColossalAI (version {installed_version()}): {kind} is not supported. Use LowLevelZeroPlugin, "
            "GeminiPlugin, HybridParallelPlugin or TorchDDPPlugin."
        )
    if derives_from(model, "LowLevelZeroModel", "GeminiDDP", "HybridParallelModule"):
        given = "none" if optimizer is None else f"a plain {kind}"
        raise BadValueError(f"gradtap needs ColossalAI's own optimizer, and got {given}. {pair}")
    return BoostedTorch(model, optimizer)


def _is_colossal(value: object, class_name: str) -> bool:
    """Other libraries have classes of the same names."""
    return any(cls.__name__ == class_name and cls.__module__.startswith("colossalai.") for cls in type(value).__mro__)


def _require_release() -> None:
    version = installed_version()
    release = tuple(map(int, re.findall(r"\d+", version)[:3]))
    if any(release) and release < OLDEST:  # A source tree that was never installed calls itself 0.0.0.
        oldest = ".".join(map(str, OLDEST))
        raise UnsupportedError(f"ColossalAI (version {version}) is too old for gradtap. Upgrade to {oldest} or later.")

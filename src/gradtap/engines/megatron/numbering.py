"""Each stage counts its layers from 0, and each rank its experts. This gives them the unsplit model's numbers."""

from __future__ import annotations

import re
from collections.abc import Mapping
from typing import Any, NamedTuple

from torch import nn

from gradtap.engines.refusals import Named, unsupported
from gradtap.layout.names import derives_from

# An expert is a module of its own in SequentialMLP, and a numbered weight of each layer in TEGroupedMLP.
_EXPERT = re.compile(r"(local_experts\.|linear_fc[12]\.)(weight|bias|)(\d+)(\..+|)")
_LAYER = re.compile(r"(?<![^.])layers\.(\d+)(?=\.)")


class Expert(NamedTuple):
    """What a parameter's name says about the expert that it belongs to."""

    layer: Any
    """The MoE layer."""
    container: str
    """The path of the module that has this parameter for each of the rank's experts."""
    number: int
    """Among the experts of all ranks."""
    name: str
    """The parameter's name, with that number."""


class Numbering:
    def __init__(self, engine: Named, modules: Mapping[str, nn.Module], *, pipelined: bool) -> None:
        self._engine = engine
        self._mixtures: dict[str, Any] = {
            f"{prefix}experts.": module for prefix, module in modules.items() if derives_from(module, "BaseMoELayer")
        }
        # A stack is known by its shape and not by its class, since each family of models brings a new class.
        self._layers = {
            f"{prefix}{position}": number
            for prefix, stack in modules.items()
            if pipelined and isinstance(stack, nn.ModuleList) and f".{prefix}".endswith(".layers.")
            for position, layer in enumerate(stack)
            if (number := _layer_number(layer)) is not None
        }

    def global_name(self, name: str) -> str:
        expert = self.expert(name)
        return _LAYER.sub(self._renumbered, expert.name if expert else name)

    def expert(self, name: str) -> Expert | None:
        if (prefix := next(filter(name.startswith, self._mixtures), None)) is None:
            return None
        layer = self._mixtures[prefix]
        if parts := _EXPERT.fullmatch(name, len(prefix)):
            container, kind, local, rest = parts.groups()
            number = layer.local_expert_indices[int(local)]
            return Expert(layer, prefix + container, number, f"{prefix}{container}{kind}{number}{rest}")
        if layer.ep_group.size() == layer.experts.tp_group.size() == 1:
            return Expert(layer, name, 0, name)
        raise unsupported(
            self._engine,
            f"splitting {name!r}, which is not the parameter of one expert, over ranks",
            "Use SequentialMLP, or TEGroupedMLP with a weight for each expert: switch off moe_use_legacy_grouped_gemm, "
            "moe_single_grouped_weight and moe_single_grouped_bias.",
        )

    def _renumbered(self, layer: re.Match[str]) -> str:
        return f"layers.{self._layers.get(layer.string[: layer.end()], layer[1])}"


def _layer_number(layer: nn.Module) -> int | None:
    """Megatron counts from 1. A wrapper around a layer need not repeat its number."""
    numbers = (getattr(module, "layer_number", None) for module in layer.modules())
    return next((number - 1 for number in numbers if isinstance(number, int)), None)

"""The weights that no optimizer trains. Those that change all the same, as a moving average does, must be saved too."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection

from torch import nn

from gradtap.engines.pytorch import dtensor
from gradtap.engines.wrappers import live_modules
from gradtap.trace.events import digest

_MOST_OF_A_MODEL = 32


def untrained_digests(trained: Collection[nn.Module]) -> dict[str, dict[str, float]]:
    """By the outermost module's class, the name and the shape, and then by its id. `trained` hold trained weights."""
    modules, found = live_modules(), defaultdict[str, dict[str, float]](dict)
    inner = {id(child) for module in modules for child in module.children()}
    for root in (module for module in modules if id(module) not in inner):
        holders = ((name, module) for name, module in root.named_modules() if module not in trained)
        named = [item for name, module in holders for item in module.named_parameters(name, recurse=False)]
        for name, parameter in named[:: len(named) // _MOST_OF_A_MODEL + 1]:
            if not nn.parameter.is_lazy(parameter):
                local = dtensor.local_tensor(parameter.detach())
                found[f"{type(root).__name__}.{name} {list(local.shape)}"][str(id(root))] = digest(local)
    return found

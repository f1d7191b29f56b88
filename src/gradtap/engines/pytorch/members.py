"""Several modules, and parameters that are in none of them, as one model."""

from __future__ import annotations

from collections.abc import Mapping

import torch
from torch import nn

from gradtap.engines.pytorch.fsdp2 import sharded_parameters
from gradtap.engines.wrappers import engine_around, is_wrapper, live_modules
from gradtap.errors import BadValueError
from gradtap.internals import Module


class Members(nn.Module):
    """It only lends names. A member whose key is empty keeps its own."""

    def __init__(self, members: Mapping[str, nn.Module]) -> None:
        super().__init__()
        Module.modules(self).update(members)  # `add_module` would refuse a key with a dot, or one such as "train".


def roots_of(module: nn.Module) -> list[nn.Module]:
    return (
        [root for child in module.children() for root in roots_of(child)] if isinstance(module, Members) else [module]
    )


def given(members: Mapping[object, object]) -> dict[str, nn.Module]:
    """What the user has passed, each inside its wrapper."""
    found = {}
    for key, member in members.items():
        if not isinstance(key, str) or not key or not isinstance(member, nn.Module):
            raise BadValueError(
                f"a dict of models maps names to modules, not {key!r} to a {type(member).__name__}. Leave a bare "
                "parameter out: the optimizer that steps it is enough."
            )
        found[key] = engine_around(member)
    return found


def holding(outside: Mapping[str, torch.Tensor]) -> dict[str, nn.Module]:
    """Members for these parameters, by their names. One that a wrapper reduces brings that wrapper along."""
    names, members = {id(parameter): name for name, parameter in outside.items()}, {}
    for wrapper in filter(is_wrapper, live_modules()):
        held = parameter_ids(wrapper)
        if inside := [names.pop(key) for key in list(names) if key in held]:
            members[inside[0]] = wrapper
    members = {name: members[name] for name in outside if name in members}
    bare = nn.Module()
    Module.parameters(bare).update({name: outside[name] for name in names.values()})
    return members | {"": bare}


def parameter_ids(module: nn.Module) -> set[int]:
    """Between a forward and the reduction, FSDP2's modules show gathered copies in place of what is stepped."""
    return set(map(id, [*module.parameters(), *sharded_parameters(module)]))

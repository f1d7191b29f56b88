"""`gradtap/internals.py` against the installed torch: run this first when a new release comes out."""

import ast
import importlib
import inspect
import re
from pathlib import Path

import pytest
import torch

from gradtap import internals

pytestmark = pytest.mark.quick

SOURCE = Path(internals.__file__).parent
RELEASE = torch.torch_version.TorchVersion(".".join(torch.__version__.split(".")[:2]))
OWNERS = internals.Owner.__subclasses__()


def names_of(owner):
    return [name for name in vars(owner).values() if isinstance(name, internals.Name)]


def words_in(place):
    """Most private attributes exist only on instances, so the code of the class, or of the module, is read too."""
    module, _, cls = place.partition(":")
    try:
        found = importlib.import_module(module)
        found = getattr(found, cls) if cls else found
    except (ImportError, AttributeError):
        return set()
    words = set(dir(found))
    for part in getattr(found, "__mro__", [found]):
        try:
            tree = ast.parse(inspect.cleandoc("\n" + inspect.getsource(part)))
        except (TypeError, OSError):  # It is written in C++.
            continue
        for node in ast.walk(tree):
            words |= {getattr(node, field, None) for field in ("attr", "id")}
            words |= {node.value} if isinstance(node, ast.Constant) else set()
    return words


def test_this_release_has_moved_no_private_name():
    moved = []
    for owner in (owner for owner in OWNERS if owner.since <= RELEASE):
        words = set().union(*map(words_in, owner.places.split()))
        wanted = [name.text for name in names_of(owner) if name.since <= RELEASE] + owner.public.split()
        moved += [f"{owner.__name__}: {text}" for text in wanted if text not in words]
        moved += [f"{owner.__name__}: {owner.places}"] * (not words)
    assert moved == [], f"torch {torch.__version__} has moved these"


def foreign_private_names(tree):
    """Attributes of other objects than `self`, their names as strings, and imports."""
    for node in ast.walk(tree):
        if isinstance(node, ast.Attribute) and getattr(node.value, "id", "") not in ("self", "cls"):
            yield node.attr
        elif isinstance(node, ast.Constant) and isinstance(node.value, str):
            yield node.value
        elif isinstance(node, ast.ImportFrom) and node.module.startswith("torch"):
            yield from [*node.module.split("."), *(alias.name for alias in node.names)]
        elif isinstance(node, ast.Import):
            yield from (part for alias in node.names for part in alias.name.split("."))


def own_names(tree):
    for node in ast.walk(tree):
        if isinstance(node, ast.Attribute) and getattr(node.value, "id", "") == "self":
            yield node.attr
        elif isinstance(node, ast.FunctionDef):
            yield node.name


def test_no_other_module_reads_a_private_name_of_torch():
    """The adapters of other engines read those engines' private names, and so are held only against torch's listed."""
    trees = {path.relative_to(SOURCE).as_posix(): ast.parse(path.read_text()) for path in SOURCE.rglob("*.py")}
    listed = {name.text for owner in OWNERS for name in names_of(owner)}
    own = {name for tree in trees.values() for name in own_names(tree)} - listed
    own |= {"_replace", "_asdict", "_fields", "_exit", "_register_atexit", "_NormalAccessor"}  # Python's
    own |= {"_getframe", "_current_frames"}
    own |= {
        "_gradtap_",
        "_tied_weights_keys",
        "_forward_module",
        "_is_sharded",
        "_BaseDataParallel",
        "_FabricModule",
        "_FabricOptimizer",
    }  # of other libraries
    found = set()
    for path, tree in trees.items():
        is_for_others = re.search("deepspeed|colossalai|megatron|transformers|^trainers/|sitecustomize", path)
        for name in set(foreign_private_names(tree)) - own if path != "internals.py" else ():
            if re.fullmatch(r"_[a-zA-Z]\w*", name) and (name in listed or not is_for_others):
                found.add(f"{path}: {name}")
    assert not found, "\n".join(sorted(found))

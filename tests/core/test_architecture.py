"""The rules of docs/architecture.md that a machine can check."""

import ast
import graphlib
from pathlib import Path

import pytest

import gradtap
from gradtap.engines.events import Event, Phase
from gradtap.step.lifecycle import TRANSITIONS

pytestmark = pytest.mark.quick

SOURCE = Path(gradtap.__file__).parent
LAYERS = """
    errors catching internals cuda network places text waiting findings layout kernels comm engines sources ops step
    trainers api record trace verify checks logs monitors report launch session sample cli
""".split()  # noqa: SIM905
TREES = {
    ".".join(path.relative_to(SOURCE.parent).with_suffix("").parts).removesuffix(".__init__"): ast.parse(
        path.read_text()
    )
    for path in SOURCE.rglob("*.py")
}


def imports_of(module):
    """Also those inside functions and under TYPE_CHECKING, which is where circles hide."""
    found = set()
    for node in ast.walk(TREES[module]):
        if isinstance(node, ast.ImportFrom):
            named = (f"{node.module}.{alias.name}" for alias in node.names)
            found.update(name if name in TREES else node.module for name in named)
        elif isinstance(node, ast.Import):
            found.update(alias.name for alias in node.names)
    return found.intersection(TREES)


def test_imports_point_down_and_form_no_circle():
    graph = {module: imports_of(module) for module in TREES}
    graphlib.TopologicalSorter(graph).prepare()
    level = {module: LAYERS.index(module.split(".")[1]) for module in TREES if module.count(".") and "__" not in module}
    assert [(a, b) for a in level for b in graph[a] if level.get(b, -1) > level[a]] == []


def test_one_file_changes_the_phase():
    def sets_phase(node):
        return isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store) and node.attr.strip("_") == "phase"

    assert [name for name, tree in TREES.items() if any(map(sets_phase, ast.walk(tree)))] == ["gradtap.step.lifecycle"]


def test_every_event_is_in_the_table_and_no_phase_is_a_trap():
    assert set(TRANSITIONS) == set(Event)
    leads_to_gradient = {Phase.GRADIENT}
    for _ in Phase:
        leads_to_gradient |= {a for moves in TRANSITIONS.values() for a, b in moves.items() if b in leads_to_gradient}
    assert set(Phase) - leads_to_gradient == {Phase.DETACHED}

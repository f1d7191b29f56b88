"""docs/reference.md: its examples run, and it names all that the object has."""

import json
import math
import re
from pathlib import Path

import pytest
import torch

import gradtap
from examples.loop import Loop, tiny_model
from tests.harness.ranks import on_ranks
from tests.setups import SETUPS  # noqa: F401 - prepares the engines for a CPU

PAGE = Path(__file__).parents[2] / "docs" / "reference.md"


def examples():
    """Each block, compiled so that a traceback shows its line on the page."""
    text = PAGE.read_text()
    for block in re.finditer(r"^```python\n(.*?)^```", text, re.DOTALL | re.MULTILINE):
        yield compile("\n" * text.count("\n", 0, block.start(1)) + block[1], str(PAGE), "exec")


@pytest.mark.parametrize("engine", ["zero3", "fsdp2"])
@on_ranks(2)
def test_the_examples_run(engine, tmp_path):
    blocks = list(examples())
    assert len(blocks) >= 10
    for block in blocks:
        loop = Loop(tiny_model(), engine, lr=0.05)
        grads = gradtap.attach(loop.model, loop.optimizer, contributions=True, updates=True)
        loop.run_backward(0)
        loop.step()
        loop.run_backward(1)
        modules = {"gradtap": gradtap, "json": json, "math": math, "torch": torch}
        exec(block, {**modules, "grads": grads, "model": loop.model, "step": loop.step, "folder": tmp_path})
        grads.detach()


@pytest.mark.quick
def test_every_public_name_is_there():
    code = " ".join(re.findall(r"`[^`\n]+`", PAGE.read_text()))
    public = [name for name in (*dir(gradtap.Gradients), *gradtap.__all__) if not name.startswith("_")]
    assert [name for name in public if name != "Gradients" and not re.search(rf"\b{name}\b", code)] == []

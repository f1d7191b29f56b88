"""The Triton kernels. Triton comes with torch."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from tests.harness.ranks import GPU

ROOT = Path(__file__).parents[2]


def run_checks(cache, *arguments, **variables):
    """Triton chooses between its compiler and its interpreter on import, so each takes a process."""
    environment = os.environ | variables | {"TRITON_CACHE_DIR": str(cache)}
    command = [sys.executable, "-m", "tests.core.triton_checks", *arguments]
    result = subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True, timeout=600)
    assert result.returncode == 0, result.stderr[-4000:]


@pytest.mark.parametrize(
    "checked", ["float32", pytest.param("float16 bfloat16 float32 float64", marks=pytest.mark.long)]
)
def test_the_kernels_give_the_figures_of_torch_or_give_way(tmp_path, checked):
    run_checks(tmp_path, "interpret", *checked.split(), **({} if GPU else {"TRITON_INTERPRET": "1"}))


def test_the_kernels_compile_for_ampere_and_hopper(tmp_path):
    run_checks(tmp_path, "compile", "80:float32", "90:bfloat16")


@pytest.mark.long
def test_they_compile_in_the_other_formats(tmp_path):
    run_checks(tmp_path, "compile", "80:bfloat16", "80:float16", "80:float64", "90:float32", "90:float16", "90:float64")

"""The package as others get it, and the README's demonstration."""

import subprocess
import sys
from pathlib import Path

from huggingface_hub import hf_hub_download

from examples import finetune_lora
from tests.harness.ranks import run_on_ranks

ROOT = Path(__file__).parents[2]


def test_the_wheel_runs_outside_the_checkout(tmp_path):
    site = tmp_path / "site"
    subprocess.run([sys.executable, "-m", "pip", "install", "-q", "--no-deps", "--target", site, ROOT], check=True)

    def files(folder):
        return {path.relative_to(folder) for path in folder.rglob("*") if "__pycache__" not in path.parts}

    assert files(site / "gradtap") == files(ROOT / "src" / "gradtap")
    program = "import gradtap.cli; print(gradtap.__file__); gradtap.cli.main(['--version'])"
    result = subprocess.run(
        [sys.executable, "-c", program], cwd=site, capture_output=True, text=True, check=True, timeout=120
    )
    location, version = result.stdout.splitlines()
    assert Path(location).is_relative_to(site) and version.startswith("gradtap 0.")


def test_a_real_model_matches_one_process(monkeypatch):
    def download():  # in a process of its own, since it starts threads, which later forks must not inherit
        config = hf_hub_download(finetune_lora.MODEL, "config.json")
        finetune_lora.load()
        return str(Path(config).parent)

    monkeypatch.setattr(finetune_lora, "MODEL", run_on_ranks(download, 0, limit=900)[0])
    monkeypatch.setattr(finetune_lora, "STEPS", 2)
    assert max(run_on_ranks(lambda: finetune_lora.train("fsdp2"), 2)) < 1e-5

"""`run` and `check` on workers that Ray starts. It gets a network of its own, which has only loopback."""

import json
import os
import re
import subprocess
import sys

import pytest

from tests.launchers.hosts import PROGRAMS, ROOT
from tests.trainers.script import logged_norms

pytestmark = pytest.mark.full


def gradtap(folder, *words):
    alone = "unshare", "--net", "--pid", "--mount-proc", "--kill-child", "sh", "-ec", 'ip link set lo up; "$@"', "sh"
    paths = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))
    environment = os.environ | {"PYTHONPATH": paths, "RAY_USAGE_STATS_ENABLED": "0"}
    command = [*alone, PROGRAMS / "gradtap", *words, "--", sys.executable, "-m", "tests.launchers.on_ray"]
    done = subprocess.run(
        command, cwd=folder, env=environment, capture_output=True, text=True, timeout=280, check=False
    )
    assert done.returncode == 0, done.stderr
    return done.stdout


def test_run_logs_every_step(tmp_path):
    (printed,) = re.findall(r"(?m)^norms (.*)", gradtap(tmp_path, "run", "--watch", "log"))
    assert logged_norms(tmp_path / "log") == pytest.approx(dict(enumerate(map(float, printed.split()))), rel=1e-5)


def test_check_audits_the_workers(tmp_path):
    result = json.loads(gradtap(tmp_path, "check", "--json"))
    assert (result["ran"], result["ranks"], result["audited_steps"], result["findings"]) == ("DDP", 2, 3, [])

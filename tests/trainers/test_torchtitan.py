"""torchtitan's own trainer under `gradtap run` and `gradtap check`."""

import faulthandler
import importlib
import json
import os
import re
import sys

import pytest

from gradtap import cli
from gradtap.launch.orders import Orders
from gradtap.trace.slopes import COMMUNICATES
from tests.cli.forked import become_worker, checked
from tests.cli.test_run import LAUNCHERS, PROGRAMS, ROOT, exit_as_worker, free_port
from tests.harness.ranks import GPU, run_on_ranks
from tests.trainers.script import logged_norms

pytestmark = pytest.mark.skipif(GPU, reason="its stand-ins are for a CPU")


def arguments(model, folder, **parallelism):
    os.environ["TITAN_PARALLELISM"] = json.dumps(parallelism)
    return ["--module", "tests.trainers.titan", "--config", model, "--output-dir", str(folder / "outputs")]


def assert_logged_as_printed(folder, output):
    """torchtitan counts steps from 1, and prints four decimals."""
    printed = {int(step) - 1: float(norm) for step, norm in re.findall(r"step: +(\d+) .*?grad_norm: +(\S+)", output)}
    assert list(printed) == [0, 1, 2] and min(printed.values()) > 0.5, output
    assert logged_norms(folder / "log") == pytest.approx(printed, abs=5.1e-5)


@pytest.mark.long
def test_an_moe_run_logs_the_norms_that_it_prints(tmp_path, monkeypatch, capfd):
    monkeypatch.chdir(ROOT)
    monkeypatch.setenv("TITAN_PARALLELISM", "")
    program, *options = LAUNCHERS["torchrun"][0].format(port=free_port()).split()
    command = [
        str(PROGRAMS / program),
        *options,
        "tests.trainers.titan",
        *arguments("moe", tmp_path, expert_parallel_degree=2),
    ]
    status = cli.main(["run", "--watch", str(tmp_path / "log"), "--audit", "--", *command])
    out, err = capfd.readouterr()
    assert status == 0, err
    assert_logged_as_printed(tmp_path, out)
    (said,) = [line for line in err.splitlines() if "gradtap" in line.partition(":")[0].split()]
    assert "watching 21 parameters under FSDP2" in said


HSDP, TP, EP = ({f"{name}_degree": 2} for name in ("data_parallel_replicate", "tensor_parallel", "expert_parallel"))
PP = {"pipeline_parallel_degree": 2, "num_pp_microbatches": 2, "pipeline_parallel_schedule": "1F1B"}
DEFERRED = {"fsdp_defer_gradient_reduction": True}
CASES = {
    "dense-fsdp": (2, {}),
    "dense-deferred": (2, DEFERRED),
    "dense-hsdp": (4, HSDP),
    "dense-tp": (2, TP | {"enable_sequence_parallel": True}),
    "dense-pp": (2, PP),
    "dense-pp-deferred": (4, PP | DEFERRED),
    "moe-fsdp": (2, {}),
    "moe-hsdp-ep": (4, HSDP | EP),
    "moe-tp-ep": (2, TP | EP | {"enable_sequence_parallel": True}),
    "moe-pp-ep": (4, PP | EP),
}


@pytest.mark.full
@pytest.mark.parametrize(
    "case",
    [pytest.param(case, marks=[pytest.mark.long] * (case not in ("moe-fsdp", "dense-deferred"))) for case in CASES],
)
def test_run_and_check_on_each_kind_of_parallelism(case, tmp_path, capfd):
    ranks, degrees = CASES[case]

    def script():
        sys.argv[1:] = arguments(case.split("-")[0], tmp_path, **degrees)
        sys.modules["tests.trainers.titan"].train.main()

    def watched():
        become_worker(Orders(str(tmp_path / "log")), tmp_path)
        script()
        exit_as_worker()

    def both():
        faulthandler.cancel_dump_traceback_later()  # A fork would wait forever for the thread that it has lost.
        importlib.import_module("tests.trainers.titan")  # Its stand-ins must not get into other tests.
        run_on_ranks(watched, ranks)
        os.write(1, b"check begins")
        os.environ["TITAN_STEPS"] = "7"  # The checks of the model take steps of their own.
        result = checked(script, ranks)
        assert (result.error, result.findings, result.trial.steps) == ("", [], 3)
        is_split = not (TP | EP).keys().isdisjoint(degrees)
        expected = {COMMUNICATES, *(f"its {some} are no plain tensors" for some in ("arguments", "results"))}
        assert set(result.trial.left_out.values()) <= (expected if is_split else set()), str(result.trial.left_out)

    run_on_ranks(both, 0)
    assert_logged_as_printed(tmp_path, capfd.readouterr().out.partition("check begins")[0])

"""`check` and `run` on a GPU, with its arithmetic: TF32, flash attention, cuDNN, fused Adam and compiled kernels."""

import json
from functools import partial

import pytest

from tests.cli.forked import checked, kinds
from tests.cli.trials import command
from tests.gpu.scripts import replay, train
from tests.monitor.common import strict_lines

SOUND = [("gpt", precision) for precision in ("fp32", "tf32", "bf16", "fp16")]
SOUND += [("vision", "fp32"), ("vision", "fp16"), ("lstm", "fp32"), ("lstm", "fp16")]


@pytest.mark.parametrize(("name", "precision"), SOUND)
def test_a_sound_script_equals_one_process(name, precision):
    result = checked(partial(train, name, precision, accumulation=2), against=partial(train, name, precision))
    assert kinds(result) == [] and result.trial.left_out == {}, result
    assert len(result.comparison.errors) == 3 and result.comparison.update_errors, result


@pytest.mark.parametrize("precision", ["tf32", "bf16"])
@pytest.mark.parametrize(("fault", "kind"), [("factor", "factor"), ("leftover", "leftover"), ("leak", "leak")])
def test_a_fault_is_found(fault, kind, precision):
    against = partial(train, "gpt", precision) if fault == "factor" else None
    result = checked(partial(train, "gpt", precision, accumulation=2, fault=fault), 1, against=against)
    assert kinds(result) == [kind], result


@pytest.mark.parametrize(("fault", "expected"), [(None, []), ("random", ["resume"])])
@pytest.mark.parametrize("name", ["gpt", "lstm"])
def test_a_resume_needs_the_devices_random_state(tmp_path, name, fault, expected):
    script = partial(train, name, "fp16", fault=fault, checkpoint=tmp_path / "last")
    result = checked(script, 1, resumed=partial(script, resumes=True), flags=("--steps", 4))
    assert kinds(result) == expected and result.resume.joins_at == 2, result


@pytest.mark.parametrize(
    ("captured", "warm_up", "steps"),
    [("model", 0, 3), ("model", 2, 3), ("backward", 1, 3), ("backward", 3, 3), ("step", 1, 1), ("step", 3, 3)],
)
def test_a_script_may_capture_cuda_graphs_at_any_step(captured, warm_up, steps):
    result = checked(partial(replay, captured, warm_up), 0)
    assert kinds(result) == [] and result.trial.steps == steps, result
    assert "no prediction sees its target" not in result.trial.passed and result.trial.left_out, result


SCRIPT = "python", "-m", "tests.gpu.scripts", "gpt", "--precision", "bf16"


@pytest.mark.parametrize("mode", ["default", "reduce-overhead"])
def test_the_command_checks_a_compiled_script(mode):
    status, out, err = command("check", "--json", "--", *SCRIPT, "--compiled", mode)
    assert status == 0 and json.loads(out)["audited_steps"] == 3, out + err


@pytest.mark.parametrize("compiled", [(), ("--compiled", "reduce-overhead")], ids=["eager", "graphed"])
def test_the_command_watches_and_audits_a_script(tmp_path, compiled):
    status, out, err = command("run", "--watch", tmp_path, "--activations", "--audit", "--", *SCRIPT, *compiled)
    assert status == 0 and "Warning" not in err, out + err
    assert [line["step"] for line in strict_lines(tmp_path)[1:] if line["activations"]] == list(range(12))

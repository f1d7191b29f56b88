"""`check` refuses a setting that it cannot judge, and its verdict lists what it left out. No rank is started."""

import json

import pytest

from gradtap.cli import compare, main
from gradtap.sample.launch import Launcher
from gradtap.sample.outcome import Outcome, Step
from tests.cli.trials import CONFIGS, plan_of

pytestmark = pytest.mark.quick

MASTERS = {"enabled": True, "bf16_master_weights_and_grads": True}


def zero(stage=3, **settings):
    return {"zero_optimization": {"stage": stage, **settings}}


@pytest.fixture
def written(tmp_path):
    def write(config):
        (tmp_path / "ds.json").write_text(json.dumps({"train_micro_batch_size_per_gpu": 2, **config}))
        return str(tmp_path / "ds.json")

    return write


@pytest.fixture
def verdict(monkeypatch, capsys):
    """The command's output, had the ranks compared these steps and found nothing."""

    def run(*arguments, steps):
        monkeypatch.setattr(Launcher, "run", lambda self, plan: Outcome("the engine", steps))
        assert main(["check", "--device", "cpu", *map(str, arguments)]) == 0
        return capsys.readouterr().out

    return run


@pytest.mark.parametrize(
    ("key", "config"),
    [
        ("zero_optimization.zenflow", zero(2, zenflow={})),
        ("zero_optimization.reflow", zero(reflow={})),
        ("zero_optimization.mics_shard_size", zero(mics_shard_size=2)),
        ("zero_optimization.offload_optimizer.super_offload", zero(offload_optimizer={"super_offload": True})),
        ("zero_optimization.offload_optimizer.ratio", zero(offload_optimizer={"device": "cpu", "ratio": 0.5})),
        ("bf16.bf16_master_weights_and_grads", {**zero(), "bf16": MASTERS}),
        (
            "bf16.bf16_master_weights_and_grads",
            {**zero(offload_optimizer={"device": "cpu"}), "bf16": {**MASTERS, "bf16_optimizer_states": True}},
        ),
        ("fp16.fp16_master_weights_and_grads", {"fp16": {"enabled": True, "fp16_master_weights_and_grads": True}}),
        ("gradient_allreduce_op", {"gradient_allreduce_op": "sum"}),
        ("compile.deepcompile", {"compile": {"deepcompile": True}}),
        ("quantization.subchannel.enabled", {"quantization": {"subchannel": {"enabled": True}}}),
    ],
)
def test_a_setting_that_cannot_be_judged_is_named_and_is_no_finding(key, config, written, capsys):
    assert main(["check", "--device", "cpu", "--config", written(config)]) == 2
    out, err = capsys.readouterr()
    assert out == ""
    assert f"check cannot judge {key}: " in err


def test_such_a_setting_may_be_present_and_off(written):
    settings = zero(zenflow=None, mics_shard_size=-1, offload_optimizer={"device": "cpu", "ratio": 1.0})
    assert plan_of(written({**settings, "gradient_allreduce_op": "mean", "compile": {"deepcompile": False}})).offload


@pytest.mark.parametrize(
    ("key", "config", "stays"),
    [
        ("optimizer.type", {"optimizer": {"type": "Lamb"}}, True),
        ("activation_checkpointing", {"activation_checkpointing": {"partition_activations": True}}, True),
        ("pipeline", {"pipeline": {"stages": 4}}, True),
        ("not_a_setting", {"not_a_setting": 1}, True),
        ("deterministic_mode", {"deterministic_mode": True}, False),
        ("data_efficiency", {"data_efficiency": {"enabled": True}}, False),
        ("datastates_ckpt", {"datastates_ckpt": {"host_cache_size": 1}}, False),
        ("zero_optimization.stage3_module_granularity_threshold", zero(stage3_module_granularity_threshold=9), True),
    ],
)
def test_a_setting_that_does_not_run_is_listed(key, config, stays, written):
    plan = plan_of(written(config), "--device", "cpu")
    assert key in plan.left_out
    assert bool(plan.config.get(key.partition(".")[0])) == stays


def test_a_value_that_was_filled_in_or_rewritten_is_not_listed(written):
    plan = plan_of(written({"gradient_clipping": "auto", "zero_optimization": True, "_comment": "mine"}))
    assert not {"gradient_clipping", "zero_optimization", "_comment"} & plan.left_out.keys()


def test_an_ok_says_what_was_not_checked_in_text_and_in_json(verdict):
    steps = [Step(number, 0.0, 0.0, number == 2, 0) for number in (1, 2, 3)]
    text = verdict(CONFIGS / "zero2_logged.json", steps=steps)
    result = json.loads(verdict(CONFIGS / "zero2_logged.json", "--json", steps=steps))
    names, section = [item["what"] for item in result["left_out"]], text.partition("\nNot checked:\n")[2]
    assert (result["format_version"], result["ok"]) == (1, True)
    assert {"scheduler", "train_batch_size", "GPUs and NCCL", "several machines", "your model"} <= set(names)
    assert not {"clipping", "accumulation", "gradient_clipping"} & set(names)
    assert "\nOK: " in text
    assert [item for item in result["left_out"] if item["what"] not in section or item["why"] not in section] == []


def test_the_list_follows_what_ran(verdict):
    steps = [Step(1, 0.0, 0.0, False, 0, ["a", "b"], ["c"]), Step(2, 0.0, 0.0, False, 0, ["b"], ["c"])]
    flags = ["--engine", "ddp", "--ranks", 1, "--accumulation", 1, "--steps", 2, "--model", "net:build", "--json"]
    names = {item["what"] for item in json.loads(verdict(*flags, steps=steps))["left_out"]}
    assert {"reduction over ranks", "accumulation", "clipping", "the gradient of b", "the update of c"} <= names
    assert not {"the gradient of a", "your model"} & names


def test_compare_names_the_engines_that_left_something_out(capsys):
    plans = [plan_of("--engine", engine, "--device", "cpu") for engine in ("ddp", "zero2")]
    rows = [compare._row(plan, Outcome(seconds=1.0, peak_bytes=[1])) for plan in plans]
    compare._print_measured(plans[0], rows, as_json=False)
    section = capsys.readouterr().out.partition("\nNot checked:\n")[2]
    assert "  GPUs and NCCL: " in section
    assert "  DeepSpeed's compiled optimizers under zero2: " in section

"""Each engine passes the check, and planted faults are named. The ranks are forked."""

import json

import pytest
import torch
import torch.distributed as dist

import tests.setups.deepspeed  # noqa: F401 - imports, once, what each rank would
from tests.cli.trials import MODELS, assert_passes, checked, messages

NAMES = {"ddp": "DDP", "fsdp1": "FSDP1", "fsdp2": "FSDP2", **{f"zero{n}": f"DeepSpeed ZeRO-{n}" for n in range(4)}}


@pytest.mark.parametrize(
    "flags",
    [
        pytest.param("ddp --ranks 3", marks=pytest.mark.quick),
        "ddp --precision fp16",
        "fsdp1 --ranks 3 --precision fp16",
        "fsdp1 --offload",
        "fsdp2 --ranks 3 --precision fp16",
        "fsdp2 --offload --precision bf16",
        "zero0 --precision bf16",
        "zero1 --ranks 3",
        "zero2 --precision bf16",
        "zero3 --precision fp16 --offload",
        f"ddp --model {MODELS}:regression",
        f"fsdp2 --model {MODELS}:regression",
        f"zero2 --model {MODELS}:regression",
    ],
)
def test_the_engine_passes(flags):
    assert_passes(checked("--engine", *flags.split()), NAMES[flags.split()[0]])


@pytest.mark.parametrize(
    "flags", ["ddp", "fsdp1", "fsdp2 --precision bf16", "zero3 --precision fp16", f"zero2 --model {MODELS}:llama"]
)
def test_the_engine_passes_under_trainer(flags):
    if "llama" in flags:
        import transformers.models.llama.modeling_llama  # noqa: F401
    assert_passes(checked("--trainer", "transformers", "--engine", *flags.split()), NAMES[flags.split()[0]])


@pytest.mark.parametrize(
    ("engine", "text"),
    [
        ("zero1", "distributed_type: DEEPSPEED\ndeepspeed_config: {zero_stage: 1}"),
        ("fsdp2", "distributed_type: FSDP\nfsdp_config: {fsdp_version: 2, fsdp_auto_wrap_policy: NO_WRAP}"),
    ],
)
def test_an_accelerate_config_passes_in_bf16(engine, text, tmp_path):
    (tmp_path / "launch.yaml").write_text(f"{text}\nmixed_precision: bf16")
    outcome = checked(tmp_path / "launch.yaml")
    assert_passes(outcome, NAMES[engine])
    assert min(step.gradient for step in outcome.steps) > 1e-3  # as neither fp32 nor fp16 would be


def test_fsdp1_gets_the_strategy_of_an_accelerate_config(tmp_path):
    def look(driver):
        assert (driver.model.sharding_strategy.name, driver.model.forward_prefetch) == ("SHARD_GRAD_OP", True)
        assert len(driver.model.fsdp_modules(driver.model)) == 1

    settings = "{fsdp_sharding_strategy: SHARD_GRAD_OP, fsdp_forward_prefetch: true}"
    (tmp_path / "launch.yaml").write_text(f"distributed_type: FSDP\nfsdp_config: {settings}")
    assert_passes(checked(tmp_path / "launch.yaml", sabotage=after_start(look)), "FSDP1")


def with_config(tmp_path, **config):
    (tmp_path / "ds.json").write_text(json.dumps({"train_micro_batch_size_per_gpu": 2, **config}))
    return checked("--config", tmp_path / "ds.json")


def test_steps_that_overflow_do_not_count(tmp_path):
    fp16 = {"enabled": True, "initial_scale_power": 22, "hysteresis": 1}
    outcome = with_config(tmp_path, fp16=fp16, zero_optimization={"stage": 2})
    assert_passes(outcome, "DeepSpeed ZeRO-2")
    assert outcome.steps[0].overflows > 0


def test_a_fixed_loss_scale_that_always_overflows_is_a_finding(tmp_path):
    outcome = with_config(tmp_path, fp16={"enabled": True, "loss_scale": 2**30}, zero_optimization={"stage": 1})
    assert messages(outcome) == ["64 steps in a row overflowed and were skipped; the loss scale is 1.07374e+09"]


@pytest.mark.parametrize(("scale", "clip"), [(65536, 5), (1, 0.001)])
def test_the_checks_own_gradient_fits_a_fixed_loss_scale(scale, clip, tmp_path):
    fp16 = {"enabled": True, "loss_scale": scale}
    outcome = with_config(tmp_path, fp16=fp16, gradient_clipping=clip, zero_optimization={"stage": 1})
    assert messages(outcome) == [] and [step.clipped for step in outcome.steps] == [clip < 0.5] * 3, outcome


def test_autocast_in_fp16_clips_by_a_scaled_norm(tmp_path):
    outcome = with_config(
        tmp_path, torch_autocast={"enabled": True, "dtype": "float16"}, zero_optimization={"stage": 2}
    )
    (message,) = messages(outcome)
    assert message.endswith("the norm that it was clipped by still holds the loss scale")


def with_16_bit_masters(tmp_path, **options):
    bf16 = {"enabled": True, "bf16_master_weights_and_grads": True, "bf16_optimizer_states": True}
    config = {"train_micro_batch_size_per_gpu": 4, "bf16": bf16, "zero_optimization": {"stage": 3}}
    (tmp_path / "ds.json").write_text(json.dumps({**config, "torch_autocast": {"enabled": True, "dtype": "bfloat16"}}))
    return checked("--config", tmp_path / "ds.json", **options)


def test_a_16_bit_master_weight_may_stay_if_its_update_is_below_its_rounding(tmp_path):
    outcome = with_16_bit_masters(tmp_path)
    assert_passes(outcome, "DeepSpeed ZeRO-3")
    assert "blocks.2.norm.weight" in outcome.steps[2].small_updates
    assert "blocks.0.down.weight" not in outcome.steps[1].small_updates


def test_16_bit_master_weights_that_all_stay_are_a_finding(tmp_path):
    stop = after_start(lambda driver: driver.optimizer.param_groups[0].update(lr=0.0))
    (message,) = messages(with_16_bit_masters(tmp_path, sabotage=stop))
    assert message.startswith("these weights never moved: blocks.0.norm.bias, blocks.0.down.weight")


def test_a_value_that_deepspeed_refuses_is_named_by_its_key(tmp_path):
    outcome = with_config(tmp_path, zero_optimization={"stage": 2, "overlap_comm": "sometimes"})
    assert "refuses the config: zero_optimization.overlap_comm: " in outcome.refusal


# Faults are planted in the loop that drives a real DDP.


def weighing(weight):
    """Has a micro-batch count `weight(micro, rank)` times."""

    def sabotage(driver_class):
        loss, calls = driver_class.loss, iter(range(100))
        driver_class.loss = lambda self, batch: loss(self, batch) * weight(next(calls) % 3, dist.get_rank())

    return sabotage


def after_start(action):
    def sabotage(driver_class):
        start = driver_class.start
        driver_class.start = lambda self, *arguments: (start(self, *arguments), action(self))

    return sabotage


def leave_out_two(driver):
    del driver.optimizer.param_groups[0]["params"][1:3]


def halve_the_rate(driver):
    driver.optimizer.param_groups[0]["lr"] /= 2


def hooking(hook):
    return after_start(lambda driver: driver.model.module.embed.weight.register_hook(hook))


FAULTS = {
    "only micro-batch 3 of 3 counts": weighing(lambda micro, rank: micro == 2),
    "micro-batch 2 of 3 is lost": weighing(lambda micro, rank: micro != 1),
    "the micro-batches count 4, 2, 1 times, and not once each": weighing(lambda micro, rank: 4 >> micro),
    "only rank 0 of 2 counts, at 2 times the right weight": weighing(lambda micro, rank: 2 * (rank == 0)),
    "micro-batch 1 of rank 1 counts 0 times": weighing(lambda micro, rank: (micro, rank) != (0, 1)),
    "the gradient is 1/3 of the reference: the accumulation count": weighing(lambda micro, rank: 1 / 3),
    "the update is 1/2 of the reference: the number of ranks": after_start(halve_the_rate),
    "these weights never moved: blocks.0.norm.weight, blocks.0.norm.bias": after_start(leave_out_two),
    "these parameters got no gradient: embed.weight": hooking(torch.zeros_like),
    "the gradient is 2 times the reference, for embed.weight alone: the number of ranks": hooking(lambda g: 2 * g),
    "the gradient has 703 non-finite values, in embed.weight": hooking(lambda g: g * torch.nan),
    "on step 2, the gradient still holds that of the step before": after_start(
        lambda driver: setattr(driver.optimizer, "zero_grad", lambda **_: None)
    ),
}


@pytest.mark.parametrize("message", FAULTS)
def test_a_fault_is_named(message):
    assert messages(checked("--engine", "ddp", sabotage=FAULTS[message]))[0].partition(". ")[0] == message


def test_a_mean_of_means_shows():
    def ignore_the_count_of_labels(driver_class):
        loss = driver_class.loss
        driver_class.loss = lambda self, batch: loss(self, dict(batch))

    (finding,) = checked("--engine", "ddp", sabotage=ignore_the_count_of_labels).findings
    assert finding.kind == "weighting"


def test_a_fault_in_clipping_is_named():
    (message,) = messages(checked("--engine", "ddp", sabotage=lambda kind: setattr(kind, "clip_norm", lambda _: None)))
    assert message.startswith("on step 2, the update is 2.")
    assert message.endswith("times the reference: the gradient was not clipped")


def test_a_difference_without_a_pattern_gets_no_invented_cause():
    (finding,) = checked("--engine", "ddp", sabotage=hooking(lambda g: g.roll(1, 0))).findings
    assert (finding.kind, finding.parameters) == ("differs", ["embed.weight"])


@pytest.mark.parametrize(
    ("factory", "complaint"),
    [
        ("absent", "cannot be loaded: AttributeError"),
        ("without_data", "gives a model, but no data"),
        ("without_loss", "gives no scalar loss"),
        ("random_inside", "Turn off what is random in it"),
        ("wrong_batch", "fails in one process: TypeError"),
    ],
)
def test_a_bad_model_is_bad_input_and_no_finding(factory, complaint):
    outcome = checked("--engine", "ddp", "--ranks", 1, "--model", f"{MODELS}:{factory}")
    assert complaint in outcome.refusal
    assert outcome.findings == []


def test_a_factory_may_be_in_a_file(tmp_path):
    (tmp_path / "my model.py").write_text("from gradtap.sample.model import build\n")
    assert_passes(checked("--engine", "fsdp2", "--ranks", 1, "--model", f"{tmp_path}/my model.py:build"), "FSDP2")

"""Accelerate's configs are read as `accelerate launch` reads them. No rank is started."""

import json
import sys

import pytest
import yaml

from gradtap.cli import main
from tests.cli.trials import plan_of

pytestmark = pytest.mark.quick

ZERO1 = """\
# The lab's eight cards.
compute_environment: LOCAL_MACHINE
deepspeed_config:
  gradient_accumulation_steps: 4
  gradient_clipping: 5e-1
  offload_optimizer_device: cpu
  offload_param_device: none
  zero_stage: 1
distributed_type: DEEPSPEED
downcast_bf16: 'no'
mixed_precision: bf16
num_processes: 8
"""
DEEPSPEED, FSDP = "distributed_type: DEEPSPEED\n", "distributed_type: FSDP\n"
NAMING = DEEPSPEED + "deepspeed_config:\n  deepspeed_config_file: ds.json\n"


@pytest.fixture
def planned(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def plan(text, *flags, deepspeed=None):
        (tmp_path / "launch.yaml").write_text(text)
        if deepspeed:
            (tmp_path / "ds.json").write_text(json.dumps(deepspeed))
        return plan_of("launch.yaml", *flags)

    return plan


FORMS = {
    "plain.yaml": ZERO1.encode(),
    "windows.YML": ZERO1.replace("\n", "\r\n").encode("utf-8-sig"),
    "powershell.yaml": ZERO1.encode("utf-16"),
    "fenced.yaml": f"```yaml\n{ZERO1}```\n".encode(),
    "quoted.yaml": ZERO1.replace("stage: 1", "stage: '1'").replace("DEEPSPEED", "DeepSpeed").encode(),
    "no_suffix": ZERO1.encode(),
    "as.json": json.dumps(yaml.safe_load(ZERO1)).encode(),
}


@pytest.mark.parametrize("name", FORMS)
def test_inline_settings_become_a_deepspeed_config(name, tmp_path):
    (tmp_path / name).write_bytes(FORMS[name])
    plan = plan_of(tmp_path / name)
    assert (plan.engine, plan.precision, plan.accumulation, plan.clip, plan.offload) == ("zero1", "bf16", 4, 0.5, True)
    assert (plan.config["bf16"], plan.config["zero_optimization"]["stage"]) == ({"enabled": True}, 1)
    assert plan == plan_of("--config", tmp_path / name)


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        (DEEPSPEED, ("zero2", "fp32", 2)),
        (DEEPSPEED + "fp16: true\ndeepspeed_config: {zero_stage: 0}", ("zero0", "fp16", 2)),
        (FSDP + "mixed_precision: bf16\nfsdp_config: {fsdp_version: 2}", ("fsdp2", "bf16", 2)),
        (FSDP + "mixed_precision: no\nfsdp_config: {version: '2'}", ("fsdp2", "fp32", 2)),
        (FSDP + "fsdp_config: {}\ndeepspeed_config: {zero_stage: 3}", ("fsdp1", "fp32", 2)),
        ("distributed_type: MULTI_GPU\nmixed_precision: fp16\nnum_processes: 64", ("ddp", "fp16", 2)),
        ("distributed_type: NO", ("ddp", "fp32", 1)),
    ],
)
def test_the_engine_and_the_precision_are_those_of_accelerate(planned, text, expected):
    plan = planned(text, "--device", "cpu")
    assert (plan.engine, plan.precision, plan.ranks) == expected


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ("fsdp_sharding_strategy: 2", {"sharding_strategy": "SHARD_GRAD_OP", "wrap_layers": False}),
        ("fsdp_sharding_strategy: HYBRID_SHARD", {"sharding_strategy": "FULL_SHARD"}),
        ("fsdp_reshard_after_forward: NO_SHARD", {"sharding_strategy": "FULL_SHARD"}),
        ("fsdp_auto_wrap_policy: TRANSFORMER_BASED_WRAP", {"wrap_layers": True, "backward_prefetch": "NO_PREFETCH"}),
        ("fsdp_version: 2, fsdp_reshard_after_forward: false", {"reshard_after_forward": False, "replicas": 2}),
    ],
)
def test_fsdp_takes_its_settings(planned, settings, expected):
    replicas = "parallelism_config: {parallelism_config_dp_replicate_size: 2}\n"
    plan = planned(f"{FSDP}{replicas}fsdp_config: {{fsdp_offload_params: true, {settings}}}", "--ranks", 4)
    assert plan.offload
    assert expected.items() <= plan.fsdp.items()


def test_a_named_file_holds_the_settings(planned):
    plan = planned(NAMING, deepspeed={"zero_optimization": {"stage": 3}, "bf16": {"enabled": True}})
    assert (plan.engine, plan.precision, plan.accumulation, plan.notes) == ("zero3", "bf16", 1, [])


def test_inline_settings_fill_in_auto_and_the_user_learns_that_accelerate_refuses_them(planned):
    auto = {"zero_optimization": {"stage": "auto"}, "bf16": {"enabled": "auto"}, "fp16": {"enabled": "auto"}}
    plan = planned(NAMING + "  zero_stage: 1\n  gradient_clipping: 2\nmixed_precision: bf16", deepspeed=auto)
    assert (plan.engine, plan.precision, plan.clip) == ("zero1", "bf16", None)
    assert "deepspeed_config.gradient_clipping" in plan.left_out
    assert "mixed_precision beside deepspeed_config_file" in plan.notes[0]


def test_a_named_file_is_sought_in_the_working_directory_and_then_beside_the_config(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "recipes").mkdir()
    (tmp_path / "recipes" / "launch.yaml").write_text(NAMING)
    for stage, folder in ((1, "recipes"), (3, ".")):
        (tmp_path / folder / "ds.json").write_text(json.dumps({"zero_optimization": {"stage": stage}}))
        assert plan_of("recipes/launch.yaml").engine == f"zero{stage}"


@pytest.mark.parametrize("text", [DEEPSPEED, FSDP])
def test_the_flag_overrides_the_precision(planned, text):
    plan = planned(text + "mixed_precision: fp8", "--precision", "bf16")
    assert plan.precision == "bf16"
    assert "mixed_precision" in plan.left_out


@pytest.mark.parametrize(
    ("text", "key"),
    [
        (ZERO1, "num_processes"),
        (ZERO1 + "num_machines: 2", "num_machines"),
        (ZERO1 + "rdzv_backend: c10d", "rdzv_backend"),
        (ZERO1 + "dynamo_config: {dynamo_backend: INDUCTOR}", "dynamo_config.dynamo_backend"),
        (ZERO1 + "fsdp_config: {fsdp_version: 2}", "fsdp_config"),
        (ZERO1.replace("zero_stage", "zero_stag"), "deepspeed_config.zero_stag"),
        (ZERO1.replace("stage: 1", "stage: 3"), "deepspeed_config.zero3_init_flag"),
        (ZERO1.replace("device: cpu", "device: nvme"), "zero_optimization.offload_optimizer.device"),
        (FSDP + "fsdp_config: {fsdp_activation_checkpointing: true}", "fsdp_config.fsdp_activation_checkpointing"),
        (FSDP + "fsdp_config: {fsdp_use_orig_params: false}", "fsdp_config.fsdp_use_orig_params"),
        (FSDP + "fsdp_config: {fsdp_sharding_strategy: HYBRID_SHARD}", "fsdp_config.fsdp_sharding_strategy"),
        (FSDP + "fsdp_config: {fsdp_auto_wrap_policy: SIZE_BASED_WRAP}", "fsdp_config.fsdp_auto_wrap_policy"),
        (
            FSDP + "fsdp_config: {fsdp_version: 2}\nparallelism_config: {parallelism_config_dp_replicate_size: 4}",
            "parallelism_config.parallelism_config_dp_replicate_size",
        ),
    ],
)
def test_a_setting_that_does_not_run_is_listed(planned, text, key):
    left_out = planned(text, "--ranks", 2).left_out
    assert key in left_out
    assert "downcast_bf16" not in left_out


NEITHER = "is no DeepSpeed config and no Accelerate config"


@pytest.mark.parametrize(
    ("text", "complaint"),
    [
        ("model_name: tiny\nbf16: true\ngradient_accumulation_steps: 4\ndeepspeed: ds.json", NEITHER),
        ('{"learning_rate": 0.001, "gradient_accumulation_steps": 4}', NEITHER),
        ("- one\n- two", NEITHER),
        ("compute_environment: LOCAL_MACHINE", "Add distributed_type"),
        ("compute_environment: AMAZON_SAGEMAKER", "launches on SageMaker"),
        ("distributed_type: MEGATRON_LM", "cannot judge distributed_type MEGATRON_LM"),
        ("distributed_type: ZERO", "distributed_type must be one of DEEPSPEED, FSDP"),
        (FSDP + "mixed_precison: bf16", "Did you mean mixed_precision?"),
        (DEEPSPEED + "deepspeed_config:\nzero_stage: 3", "Indent it under its section"),
        (DEEPSPEED + "deepspeed_config: ds.json", "deepspeed_config must be a section"),
        (DEEPSPEED + "deepspeed_config: {zero_stage: 4}", "deepspeed_config.zero_stage must be a whole number"),
        (DEEPSPEED + "deepspeed_config:\n\tzero_stage: 3", "line 3 is not valid YAML"),
        (FSDP + "mixed_precision: fp8", "Pass --precision bf16"),
        (FSDP + "parallelism_config: {parallelism_config_tp_size: 2}", "cannot judge parallelism_config."),
        (FSDP + "fsdp_config: {fsdp_version: 3}", "fsdp_config.fsdp_version must be"),
        (FSDP + "debug: !!python/name:os.getcwd", "is not valid YAML"),
        (FSDP + "debug: &loop [*loop]", "holds more than plain settings"),
        (FSDP + "# caf\xe9", "Save it as UTF-8"),
        (NAMING.replace("ds.json", "absent.json"), "names absent.json, which is neither in the working directory"),
        (NAMING.replace("ds.json", "launch.yaml"), "has no zero_optimization section"),
        (NAMING + "  zero_stage: 3", "deepspeed_config.zero_stage disagrees with zero_optimization.stage in ds.json"),
        (NAMING + "mixed_precision: bf16", "mixed_precision disagrees with fp16.enabled in ds.json"),
    ],
)
def test_a_wrong_file_gets_one_line(text, complaint, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "launch.yaml").write_text(text, encoding="latin-1")
    (tmp_path / "ds.json").write_text('{"zero_optimization": {"stage": 2}, "fp16": {"enabled": true}}')
    assert main(["check", "launch.yaml"]) == 2
    out, err = capsys.readouterr()
    assert (out, err.count("\n")) == ("", 1)
    assert complaint in err


def test_without_pyyaml_the_error_names_the_mend(tmp_path, monkeypatch, capsys):
    monkeypatch.setitem(sys.modules, "yaml", None)
    (tmp_path / "launch.yaml").write_text(ZERO1)
    assert main(["check", str(tmp_path / "launch.yaml")]) == 2
    assert "pip install pyyaml" in capsys.readouterr().err

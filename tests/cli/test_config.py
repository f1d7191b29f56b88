"""Configs as people have them, and flags that cannot work. No rank is started."""

import json
import math

import pytest

from gradtap.cli import main
from gradtap.sample.config import Config
from tests.cli.trials import CONFIGS, plan_of

pytestmark = pytest.mark.quick

EXPECTED = {"steps_per_print": math.inf, "fp16": {"enabled": True}, "size": 200_000_000, "path": "/a#b//inf, True"}
PLAIN = '{"steps_per_print": inf, "fp16": {"enabled": true}, "size": 2e8, "path": "/a#b//inf, True"}'

FORMS = {
    "one line": PLAIN.encode(),
    "a BOM": PLAIN.encode("utf-8-sig"),
    "UTF-16": PLAIN.encode("utf-16"),
    "comments": ("// it's mine\r\n" + PLAIN.replace(', "', ", # caf\xe9's\r\n /* inf */ \"")).encode("latin-1"),
    "a last comma": PLAIN.replace("}", ",}").encode(),
    "a code fence": f"```json\n{PLAIN}\n```\n".encode(),
    "Python": repr(EXPECTED).encode(),
    "Infinity": json.dumps(EXPECTED).encode(),
    "quoted": PLAIN.replace("2e8", '"2e8"').replace("true", '"true"').encode(),
    "a log's prefix": f"[INFO] [config.py:989:print_user_config]   json = {PLAIN}".encode(),
}


@pytest.mark.parametrize("form", FORMS)
def test_the_form_does_not_matter(form, tmp_path):
    (tmp_path / "ds.json").write_bytes(FORMS[form])
    values = Config.read(tmp_path / "ds.json").values
    assert values == EXPECTED
    assert type(values["size"]) is int


def test_a_python_tuple_is_a_list(tmp_path):
    (tmp_path / "ds.json").write_text("{'betas': (0.9, 0.95), 'eps': 1e-08, 'note': 'a (1) b', 'none': None}")
    assert Config.read(tmp_path / "ds.json").values == {
        "betas": [0.9, 0.95],
        "eps": 1e-8,
        "note": "a (1) b",
        "none": None,
    }


@pytest.fixture
def planned(tmp_path):
    def plan(config, *flags):
        (tmp_path / "ds.json").write_text(json.dumps(config))
        return plan_of("--config", tmp_path / "ds.json", "--ranks", 2, *flags)

    return plan


@pytest.mark.parametrize(
    ("given", "expected"),
    [
        ((64, 1, 8), (16, 1, 8)),
        ((16, 2, None), (16, 2, 4)),
        ((4096, 2, None), (32, 2, 8)),
        ((12, None, 3), (12, 2, 3)),
        ((7, None, None), (6, 3, 1)),
        (("auto", "auto", "auto"), (12, 2, 3)),
    ],
)
def test_batch_sizes_are_made_to_fit_the_ranks(planned, given, expected):
    keys = ("train_batch_size", "train_micro_batch_size_per_gpu", "gradient_accumulation_steps")
    plan = planned({key: value for key, value in zip(keys, given, strict=True) if value})
    assert tuple(plan.config.get(key, 1) for key in keys) == expected
    assert (plan.batch_size, plan.accumulation) == expected[1:]


@pytest.mark.parametrize("path", sorted(CONFIGS.iterdir()), ids=lambda path: path.name)
@pytest.mark.parametrize("flags", [(), ("--precision", "bf16", "--accumulation", 5, "--clip", 0)])
def test_every_change_is_listed(path, flags):
    plan = plan_of("--config", path, "--ranks", 3, *flags)
    before, after = dict(Config.read(path).leaves()), dict(Config(plan.config).leaves())
    listed = tuple(change.partition(":")[0] for change in plan.changes)
    changed = [key for key in before | after if before.get(key) != after.get(key)]
    assert [key for key in changed if not key.startswith(listed)] == []
    assert "auto" not in after.values()
    json.dumps(plan.config, allow_nan=False)


def test_flags_override_the_config(planned):
    plan = planned({"fp16": {"enabled": True}, "zero_optimization": {"stage": 1}}, "--precision", "bf16", "--offload")
    assert (plan.config["fp16"], plan.config["bf16"]) == ({"enabled": False}, {"enabled": True})
    assert plan.config["zero_optimization"]["offload_optimizer"] == {"device": "cpu"}


def test_a_check_writes_to_no_logger_and_no_swap_folder(planned):
    zero = {"stage": 3, "offload_param": {"device": "nvme", "nvme_path": "/nvme"}}
    plan = planned({"wandb": {"enabled": True}, "zero_optimization": zero})
    assert plan.config["wandb"]["enabled"] is False
    assert plan.config["zero_optimization"]["offload_param"]["device"] == "cpu"


def test_the_tolerance_suits_the_lowest_precision(planned):
    assert planned({"train_batch_size": 4}).tolerance == 1e-4
    assert planned({"train_batch_size": 4, "communication_data_type": "bf16"}).tolerance == 6e-2


def test_a_misspelt_key_is_pointed_out(planned):
    plan = planned({"train_batch_size": 4, "zero_optimisation": {"stage": 3}})
    assert plan.notes == ["DeepSpeed ignores the key 'zero_optimisation'. Did you mean 'zero_optimization'?"]


def test_what_deepspeed_would_read_as_text_or_pass_over_is_listed(tmp_path):
    lines = (
        '"train_batch_size": "8"',
        '"torch_autocast": {\n"enabled": False,\n"dtyp": "half"}',
        '"steps_per_print": inf',
        '"prescale_gradients": "false"',
        '"zero_optimization": {"stage": "2", "sub_group_size": "1e9"}',
    )
    (tmp_path / "ds.json").write_text("{\n" + ",\n".join(lines) + "\n}")
    plan = plan_of("--config", tmp_path / "ds.json", "--ranks", 2)
    assert [change for change in plan.changes if "from a file" in change] == [
        "train_batch_size: '8' -> 8 (from a file, DeepSpeed reads that as text)",
        "torch_autocast.enabled: 'False,' -> false (from a file, DeepSpeed reads that as true)",
        "prescale_gradients: 'false' -> false (from a file, DeepSpeed reads that as true)",
    ]
    assert "zero_optimization.sub_group_size: '1e9' -> 1000000000" in "".join(plan.changes)
    assert {"torch_autocast.enabled", "torch_autocast.dtyp"} <= plan.left_out.keys()


def refusal(capsys, *arguments):
    assert main(["check", *map(str, arguments)]) == 2
    out, err = capsys.readouterr()
    assert (out, err.count("\n")) == ("", 1)
    return err


@pytest.mark.parametrize(
    ("text", "complaint"),
    [
        ('{"zero_optimization": {"stage": 5}}', "zero_optimization.stage must be a whole number from 0 to 3, not 5"),
        ('{"zero_optimization": [2]}', "zero_optimization must be an object"),
        ('{"gradient_accumulation_steps": 2.5}', "gradient_accumulation_steps must be a whole number"),
        ('{"gradient_accumulation_steps": true}', "gradient_accumulation_steps must be a whole number"),
        ('{"train_batch_size": 0}', "train_batch_size must be a whole number of 1 or more, not 0"),
        ('{"gradient_clipping": nan}', "gradient_clipping must be a number of 0 or more, not nan"),
        ('{"fp16": true}', "fp16 must be an object"),
        ('{"fp16": {"enabled": "maybe"}}', "fp16.enabled must be true or false"),
        ('{"fp16": {"enabled": true}, "bf16": {"enabled": true}}', "fp16.enabled and bf16.enabled are both true"),
        ('{"optimizer": {"type": "Adam", "params": {"lr": "fast"}}}', "optimizer.params.lr must be a number"),
        ('{"zero_optimization": {"offload_param": {"device": "disk"}}}', "offload_param.device must be one of"),
        ('{"train_batch_size": 2, "tensor_parallel": {"autotp_size": 2}}', "Remove tensor_parallel.autotp_size"),
        ('{"train_batch_size": 2, "train_batch_size": 4}', "train_batch_size is given twice"),
        ('{\n"train_batch_size": 2,\n"fp16": {', "line 3"),
        ('{"train_batch_size": 1e999}', "cannot be read as JSON"),
        ('{"model_type": "llama"}', "is no DeepSpeed config"),
        ("[1, 2]", "holds no settings"),
        ("", "holds no settings"),
    ],
)
def test_a_wrong_config_gets_one_line(text, complaint, tmp_path, capsys):
    (tmp_path / "ds.json").write_text(text)
    assert complaint in refusal(capsys, "--config", tmp_path / "ds.json")


@pytest.mark.parametrize(
    ("flags", "complaint"),
    [
        ("--config absent.json", "cannot read absent.json: No such file"),
        ("--engine ddp --offload", "ddp cannot offload"),
        ("--engine ddp --model net", "--model takes package.module:factory"),
        ("--engine ddp --device cuda --ranks 4096", "for 4096 ranks"),
        ("--engine fsdp2 --trainer transformers --offload", "Leave --offload out"),
        ("--engine gemini", "colossalai is not installed"),
    ],
)
def test_flags_that_cannot_work_get_one_line(flags, complaint, capsys):
    assert complaint in refusal(capsys, *flags.split())

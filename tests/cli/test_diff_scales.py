"""`gradtap diff` judges a small tensor on its own scale, and spares one that holds only rounding noise."""

import copy
import json

import pytest
import torch
from safetensors.torch import save_file
from torch import nn

import gradtap
from gradtap.cli import main
from tests.cli.trials import ROOT

pytestmark = pytest.mark.quick

FACTS = gradtap.load(ROOT / "tests" / "samples" / "gradients-v1.safetensors").metadata


@pytest.fixture
def diff(tmp_path, capsys):
    def run(a, b, precision):
        for file, tensors in (("a", a), ("b", b)):
            save_file(tensors, tmp_path / file, {"gradtap": json.dumps({**FACTS, "names": list(tensors)})})
        status = main(["diff", str(tmp_path / "a"), str(tmp_path / "b"), "--precision", precision, "--json"])
        result = json.loads(capsys.readouterr().out)
        assert status == bool(result["findings"])
        return result

    return run


def of_norms(norms, size=64):
    generator = torch.Generator().manual_seed(0)
    tensors = {name: torch.randn(size, generator=generator) for name in norms}
    return {name: tensor * (norms[name] / tensor.norm()) for name, tensor in tensors.items()}


def rounded(tensors):
    return {name: tensor.bfloat16().float() for name, tensor in tensors.items()}


def messages(result):
    return [finding["message"] for finding in result["findings"]]


@pytest.mark.parametrize("name", ["up.bias", "norm.weight"])
@pytest.mark.parametrize(("share", "size"), [(1 / 400, 64), (1 / 400, 1), (1e-6, 64)])
def test_a_small_tensor_with_the_wrong_sign_is_a_finding(diff, name, share, size):
    a = of_norms({"up.weight": 1.0, name: share}, size)
    result = diff(a, rounded({**a, name: -a[name]}), "bf16")
    assert messages(result) == [f"B is -1 times A, for {name} alone"]
    assert (result["parameters"][0]["name"], round(result["parameters"][0]["own_error"], 1)) == (name, 2)


def test_a_wrong_sign_shows_through_more_noise_than_the_precision_usually_has(diff):
    a = of_norms({"up.weight": 1.0, "up.bias": 1e-5})
    noisy = a["up.bias"] + 0.04 * a["up.bias"].roll(1)
    (finding,) = diff(a, {**a, "up.bias": -noisy}, "fp16")["findings"]
    assert finding["parameters"] == ["up.bias"]


def test_a_small_tensor_that_is_out_of_order_gets_no_invented_factor(diff):
    a = of_norms({"up.weight": 1.0, "norm.weight": 2e-4})
    (finding,) = diff(a, rounded({**a, "norm.weight": a["norm.weight"].roll(1)}), "bf16")["findings"]
    assert (finding["kind"], finding["parameters"]) == ("differs", ["norm.weight"])


@pytest.mark.parametrize(("in_a", "in_b"), [(1 / 400, 1e-7), (1e-7, 1 / 400), (0, 1 / 400)])
def test_a_small_tensor_that_only_one_run_has_is_a_finding(diff, in_a, in_b):
    a, b = (of_norms({"up.weight": 1.0, "norm.weight": norm}) for norm in (in_a, in_b))
    (finding,) = diff(a, {**b, "norm.weight": b["norm.weight"].roll(1)}, "bf16")["findings"]
    assert finding["parameters"] == ["norm.weight"]


def test_a_factor_is_not_said_of_the_small_tensors_that_are_right(diff):
    a = of_norms({"up.weight": 1.0, "norm.weight": 1e-3})
    result = diff(a, rounded({**a, "up.weight": 3 * a["up.weight"]}), "bf16")
    assert messages(result) == ["B is 3 times A, for up.weight alone: the world size"]


class Cancelling(nn.Module):
    """The true gradients of `key.bias` and `before_norm.bias` are zero."""

    def __init__(self):
        super().__init__()
        self.query, self.key, self.value, self.before_norm = (nn.Linear(16, 16) for _ in range(4))
        self.norm, self.head = nn.BatchNorm1d(16), nn.Linear(16, 5)

    def forward(self, x):
        x = x + nn.functional.scaled_dot_product_attention(self.query(x), self.key(x), self.value(x))
        return self.head(self.norm(self.before_norm(x.flatten(0, 1))).tanh())


def gradient(model, x, labels, dtype, autocast=False):
    held = torch.float32 if autocast else dtype
    model = copy.deepcopy(model).to(held)
    with torch.autocast("cpu", dtype, enabled=autocast):
        (128 * nn.functional.cross_entropy(model(x.to(held)).float(), labels)).backward()
    return {name: p.grad.float() / 128 for name, p in model.named_parameters()}


@pytest.mark.parametrize(("precision", "dtype"), [("bf16", torch.bfloat16), ("fp16", torch.float16)])
@pytest.mark.parametrize("seed", range(4))
def test_sound_runs_agree_although_some_tensors_are_all_noise(diff, precision, dtype, seed):
    torch.manual_seed(seed)
    job = Cancelling(), torch.randn(4, 12, 16), torch.randint(5, (48,))
    exact, cast, mixed = gradient(*job, torch.float32), gradient(*job, dtype), gradient(*job, dtype, autocast=True)
    for a, b in ((exact, cast), (mixed, exact), (cast, mixed)):
        result = diff(a, b, precision)
        assert messages(result) == []
        assert max(row["own_error"] for row in result["parameters"]) > result["own_tolerance"]
        assert "key.bias" in [item["what"] for item in result["left_out"]]

"""`gradtap diff`, on files that `save` wrote."""

import json

import pytest
import torch
from safetensors.torch import save_file
from torch.distributed import fsdp
from torch.distributed.algorithms.ddp_comm_hooks import default_hooks

import gradtap
from gradtap import cli
from gradtap.cli import main
from gradtap.engines import arithmetic
from gradtap.verify.comparison import TOLERANCES
from tests.cli.trials import ROOT
from tests.harness.ranks import on_ranks

pytestmark = pytest.mark.quick

SAMPLE = ROOT / "tests" / "samples" / "gradients-v1.safetensors"


@pytest.fixture
def diff(tmp_path, capsys):
    """Compares the sample with a changed copy. The sample has 3 ranks, 2 micro-batches and a loss scale of 128."""

    def run(change, *flags, **facts):
        saved = gradtap.load(SAMPLE)
        tensors = change(dict(saved))
        metadata = {"gradtap": json.dumps({**saved.metadata, **facts, "names": list(tensors)})}
        save_file({name: value for name, value in tensors.items() if value is not None}, tmp_path / "b", metadata)
        return main(["diff", str(SAMPLE), str(tmp_path / "b"), *flags]), capsys.readouterr().out

    return run


def each(function):
    return lambda tensors: {name: value if value is None else function(value) for name, value in tensors.items()}


def one(name, function):
    return lambda tensors: {**tensors, name: function(tensors[name])}


def findings(out):
    return [line.removeprefix("FINDING: ") for line in out.splitlines() if line.startswith("FINDING")]


def test_equal_files_agree(diff):
    status, out = diff(dict, "--tolerance", "0")
    assert (status, findings(out)) == (0, [])
    assert "OK: " in out


def test_a_verdict_says_what_was_not_compared(diff):
    assert "\nNot checked:\n  unused.weight, unused.bias: all zeros or without a gradient in both" in diff(dict)[1]
    result = json.loads(diff(lambda tensors: dict(list(tensors.items())[1:]), "--json")[1])
    assert result["format_version"] == 1
    assert {"what": "gain", "why": "not in both files with one shape"} in result["left_out"]


def test_no_gradient_agrees_with_zeros(diff):
    assert diff(one("unused.bias", lambda _: torch.zeros(3)))[0] == 0


@pytest.mark.parametrize(
    ("change", "expected"),
    [
        (each(lambda g: g * 3), "B is 3 times A: the world size"),
        (each(lambda g: g / 2), "B is 1/2 of A: the accumulation count"),
        (each(lambda g: g / 128), "B is 1/128 of A: the loss scale"),
        (each(lambda g: g * 6), "B is 6 times A: the world size times the accumulation count"),
        (each(lambda g: g * 1.37), "B is 1.37 times A"),
        (each(torch.neg), "B is -1 times A"),
        (one("embed.weight", lambda g: g * 3), "B is 3 times A, for embed.weight alone: the world size"),
        (one("gain", torch.zeros_like), "B is all zeros or has no gradient, unlike A: gain"),
        (one("gain", lambda g: None), "B is all zeros or has no gradient, unlike A: gain"),
        (one("unused.bias", lambda g: torch.ones(3)), "A is all zeros, and B is not, for unused.bias"),
        (one("gain", lambda g: g / 0), "B has 1 non-finite value, in gain"),
        (one("gain", lambda g: g[None]), "the shapes differ: gain ([1] in A, [1, 1] in B)"),
        (lambda tensors: {**tensors, "new\x1b[2J": torch.ones(1)}, "missing from A: new\\x1b[2J"),
        (lambda tensors: dict(list(tensors.items())[1:]), "missing from B: gain"),
    ],
)
def test_a_pattern_is_named(diff, change, expected):
    status, out = diff(change)
    assert (status, findings(out)) == (1, [expected])


def test_a_factor_may_be_the_ratio_of_two_world_sizes(diff):
    assert findings(diff(each(lambda g: g * 5), world_size=15)[1]) == ["B is 5 times A: the ratio of the world sizes"]


def test_parameters_are_ranked_by_error(diff):
    def change(tensors):
        return one("gain", lambda g: g * 1.01)(one("embed.weight", lambda g: g.flip(0))(tensors))

    status, out = diff(change, "--json")
    result = json.loads(out)
    assert (status, result["ok"], result["findings"][0]["kind"]) == (1, False, "differs")
    assert [row["name"] for row in result["parameters"][:2]] == ["embed.weight", "gain"]
    assert result["parameters"][2]["error"] == 0


def test_json_stays_valid_with_non_finite_values(diff):
    result = json.loads(diff(one("gain", lambda g: g / 0), "--json")[1], parse_constant=pytest.fail)
    assert result["parameters"][0]["error"] is None


def test_rounding_passes_at_its_precision(diff):
    rounded = each(lambda g: g.bfloat16().float())
    status, out = diff(rounded)
    assert status == 1
    assert "pass --precision" in out
    assert diff(rounded, "--precision", "bf16")[0] == 0


@pytest.mark.parametrize("content", [SAMPLE.read_bytes()[:-9], b"step,loss\n", None], ids=["cut", "csv", "absent"])
def test_a_bad_file_gets_one_line(content, tmp_path, capsys):
    if content:
        (tmp_path / "bad").write_bytes(content)
    assert main(["diff", str(SAMPLE), str(tmp_path / "bad")]) == 2
    out, err = capsys.readouterr()
    assert (out, err.count("\n")) == ("", 1)
    assert str(tmp_path / "bad") in err


@on_ranks(0)
def test_the_tolerance_is_that_of_the_arithmetic_that_was_used(tmp_path, capsys):
    for name, dtype in {"fp32": None, "bf16": torch.bfloat16, "fp16": torch.float16}.items():
        torch.manual_seed(0)
        model = torch.nn.Sequential(torch.nn.Linear(32, 32), torch.nn.Linear(32, 32), torch.nn.LayerNorm(32))
        grads = gradtap.attach(model)
        for _ in range(3):
            with torch.autocast("cpu", dtype, enabled=bool(dtype)):
                (model(torch.randn(8, 32)) - torch.randn(8, 32)).square().mean().backward()
        grads.save(tmp_path / name)
        assert gradtap.load(tmp_path / name).metadata["precision"] == name
        assert cli.main(["diff", "--json", str(tmp_path / "fp32"), str(tmp_path / name)]) == 0
        assert json.loads(capsys.readouterr().out)["tolerance"] == TOLERANCES[name]
    assert cli.main(["diff", "--precision", "fp32", str(tmp_path / "fp32"), str(tmp_path / "bf16")]) == 1
    assert not arithmetic._allows_tf32(model) and arithmetic._allows_tf32(torch.nn.Conv1d(1, 1, 1))
    torch.set_float32_matmul_precision("high")
    assert arithmetic._allows_tf32(model)


@on_ranks(0)
def test_round_gradients_are_no_sign_of_16_bits(tmp_path):
    """Those of a logistic regression that starts from zeros, on features that are 0 or 1."""
    grads = gradtap.attach(model := torch.nn.Linear(300, 1, bias=False))
    (model(torch.randint(2, (64, 300)).float()) * (torch.randint(2, (64, 1)) - 0.5)).mean().backward()
    grads.save(tmp_path / "a")
    assert gradtap.load(tmp_path / "a").metadata["precision"] == "fp32"


@on_ranks(0)
def test_gradients_of_one_size_still_show_their_16_bits(tmp_path):
    grads = gradtap.attach(model := torch.nn.Linear(300, 1, bias=False))
    with torch.autocast("cpu", torch.bfloat16):  # Compiling hides the graph.
        torch.compile(lambda x: model(x).float(), backend="aot_eager")(1.1 + 0.8 * torch.rand(300)).sum().backward()
    grads.save(tmp_path / "a")
    assert gradtap.load(tmp_path / "a").metadata["precision"] == "bf16"


@on_ranks(0)
def test_autocast_shows_in_biases_below_heads_in_fp32(tmp_path):
    body, *heads = model = torch.nn.ModuleList(torch.nn.Linear(32, 32) for _ in range(10))
    body.weight.requires_grad_(False)
    grads = gradtap.attach(model)
    with torch.autocast("cpu", torch.bfloat16):
        hidden = body(torch.randn(8, 32))
    sum(head(hidden.float()).square().mean() for head in heads).backward()
    grads.save(tmp_path / "a")
    assert gradtap.load(tmp_path / "a").metadata["precision"] == "bf16"


@pytest.mark.parametrize("autocast", [False, True])
@on_ranks(0)
def test_autocast_shows_where_only_an_embedding_trains(autocast, tmp_path):
    embedding, layer = model = torch.nn.ModuleList([torch.nn.Embedding(8, 32), torch.nn.Linear(32, 32)])
    layer.requires_grad_(False)
    grads = gradtap.attach(model)
    with torch.autocast("cpu", torch.bfloat16, enabled=autocast):
        hidden = embedding(torch.randint(8, (64,)))
        loss = (hidden + layer(hidden)).square().mean()
    loss.backward()
    grads.save(tmp_path / "a")
    assert gradtap.load(tmp_path / "a").metadata["precision"] == ("bf16" if autocast else "fp32")


def test_figures_at_the_edges(diff):
    assert findings(diff(each(lambda g: g * 1.0002))[1]) == ["B is 1.0002 times A"]
    row = json.loads(diff(one("gain", lambda g: g * torch.nan), "--json")[1])["parameters"][0]
    assert (row["name"], row["norm_a"]) == ("gain", pytest.approx(float(gradtap.load(SAMPLE)["gain"].norm())))
    assert diff(each(lambda g: g.double() * 1e200)) == (2, "")


def test_directories_pass_over_an_overflow_in_both_and_name_their_models(diff, tmp_path, capsys):
    def status_and_text(*folders):
        return main(["diff", *(str(tmp_path / folder) for folder in folders)]), "".join(capsys.readouterr())

    def save(folder, step, change):
        diff(change)
        (tmp_path / folder).mkdir(parents=True, exist_ok=True)
        (tmp_path / "b").rename(tmp_path / folder / f"step-{step:06d}.safetensors")

    for folder in "x/net", "y/net":
        save(folder, 0, one("gain", lambda g: g / 0))
    status, text = status_and_text("x/net", "y/net")
    assert status == 2 and "all the steps overflowed" in text
    for folder in "x/net", "y/net":
        save(folder, 1, dict)
    status, text = status_and_text("x/net", "y/net")
    assert status == 0 and "step 0: it overflowed in both runs" in text
    save("y/net", 0, dict)
    assert status_and_text("x/net", "y/net")[0] == 1
    status, text = status_and_text("x", "y")
    assert status == 2 and str(tmp_path / "x" / "net") in text


def test_near_the_tolerance_of_16_bits_there_is_no_verdict(diff):
    def off_by(error):
        def change(values):
            noise = torch.randn(values.shape, generator=torch.Generator().manual_seed(7))
            return values + noise * (error * values.norm() / noise.norm())

        return one("embed.weight", change)

    assert [diff(off_by(error), precision="fp16")[0] for error in (0.008, 0.015, 0.03)] == [0, 2, 1]
    assert diff(off_by(0.015), "--precision", "fp16")[0] == diff(off_by(1.5e-4))[0] == 1
    assert "routine overflow" in diff(one("gain", lambda g: g / 0))[1]


@on_ranks(2)
def test_a_reduction_in_16_bits_is_part_of_the_precision(tmp_path):
    def saved(model):
        grads = gradtap.attach(model)
        model(torch.randn(8, 8)).square().mean().backward()
        grads.save(tmp_path / "a")
        return gradtap.load(tmp_path / "a").metadata["precision"]

    for hook, precision in (default_hooks.bf16_compress_hook, "bf16"), (default_hooks.allreduce_hook, "fp32"):
        (model := torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(8, 8))).register_comm_hook(None, hook)
        assert saved(model) == precision
    options = {"device_id": torch.device("cpu"), "mixed_precision": fsdp.MixedPrecision(reduce_dtype=torch.float16)}
    assert saved(fsdp.FullyShardedDataParallel(torch.nn.Linear(8, 8), **options)) == "fp16"


@on_ranks(0)
def test_a_gradient_whose_terms_cancel_is_no_sign_of_16_bits(tmp_path):
    torch.manual_seed(0)
    query, key = model = torch.nn.ModuleList(torch.nn.Linear(256, 256) for _ in range(2))
    grads, x = gradtap.attach(model), torch.randn(3, 256)
    ((query(x) @ key(x).T / 16).softmax(1) @ x).square().mean().backward()
    assert 0 < key.bias.grad.norm() < 1e-5 * query.bias.grad.norm()
    grads.save(tmp_path / "a")
    assert gradtap.load(tmp_path / "a").metadata["precision"] == "fp32"

"""`gradtap compare`, measured and estimated."""

import json

import pytest

import tests.setups.deepspeed  # noqa: F401 - imports, once, what each rank would
from gradtap.cli import compare, main
from gradtap.sample.estimate import estimate
from tests.cli.trials import MODELS, assert_estimate_holds, command


@pytest.mark.long
def test_engines_are_measured_and_running_out_of_memory_is_a_row():
    model = f"{MODELS}:too_large_for_fsdp2"
    status, out, _ = command("compare", "--engines", "fsdp2,ddp,gemini", "--model", model, "--steps", 2, "--json")
    result = json.loads(out)
    fsdp2, ddp, gemini = result["rows"]
    assert (status, result["recommendation"]) == (0, "ddp")
    assert (fsdp2["status"], fsdp2["seconds"]) == ("out of memory", None)
    assert "rank 1 ran out of memory while warming up" in fsdp2["detail"]
    assert (ddp["status"], len(ddp["peak_bytes"])) == ("passed", 2)
    assert "GPUs and NCCL" in [item["what"] for item in ddp["left_out"]]
    assert min(ddp["seconds"], *ddp["peak_bytes"]) > 0
    assert (gemini["status"], gemini["detail"]) == (
        "not run",
        "colossalai is not installed. Run: pip install colossalai",
    )


def test_measuring_and_checking_need_no_numpy(tmp_path):
    (tmp_path / "sitecustomize.py").write_text("import sys; sys.modules['numpy'] = None")
    status, out, _ = command("compare", "--engines", "fsdp2", "--steps", 1, "--json", PYTHONPATH=str(tmp_path))
    (row,) = json.loads(out)["rows"]
    assert (status, row["status"], len(row["peak_bytes"])) == (0, "passed", 2), row


def test_the_recommendation_is_the_fastest_that_passed_and_memory_breaks_a_tie():
    rows = [
        compare.Row("zero0", "finding", seconds=0.5, peak_bytes=[1]),
        compare.Row("ddp", "passed", seconds=1.0, peak_bytes=[9]),
        compare.Row("zero1", "passed", seconds=1.02, peak_bytes=[5]),
        compare.Row("zero3", "passed", seconds=1.5, peak_bytes=[2]),
    ]
    why = "zero1, the smallest of the 2 that tie for fastest; zero3 needs the least memory"
    assert compare._recommendation(rows) == ("zero1", why)


def test_a_few_bytes_less_are_no_reason_for_a_slower_engine():
    rows = [
        compare.Row("ddp", "passed", seconds=0.04, peak_bytes=[68_300_512]),
        compare.Row("zero2", "passed", seconds=0.1, peak_bytes=[68_300_000]),
    ]
    assert compare._recommendation(rows) == ("ddp", "ddp, the fastest that passed")


def small_buckets(plan):
    if plan.config:
        sizes = {"reduce_bucket_size": 1000, "stage3_prefetch_bucket_size": 0, "stage3_param_persistence_threshold": 0}
        plan.config["zero_optimization"].update(sizes)


@pytest.mark.parametrize(
    ("engine", "precision"),
    [(name, "bf16") for name in ("ddp", "fsdp1", "fsdp2", "zero0", "zero1", "zero2", "zero3")] + [("zero3", "fp32")],
)
def test_the_formula_gives_the_measured_state(engine, precision):
    assert_estimate_holds(engine, precision, 2, small_buckets)


def test_traffic_is_that_of_a_ring():
    sent = {name: estimate(name, 1e9, 8, "bf16", 4).traffic for name in ("ddp", "zero1", "zero2", "zero3")}
    assert sent == {"ddp": 7e9, "zero1": 3.5e9, "zero2": 8.75e9, "zero3": 21e9}
    assert estimate("zero3", 1e9, 1, "bf16", 4).traffic == 0


@pytest.mark.quick
def test_an_estimate_says_what_it_is_and_what_it_leaves_out(capsys):
    assert main(["compare", "--estimate", "--params", "2e9", "--gpus", "8", "--memory", "80GB"]) == 0
    out = capsys.readouterr().out
    assert out.startswith("ESTIMATE")
    assert "It leaves out:\n  activations" in out
    assert next(line for line in out.splitlines() if line.startswith("zero3")).split()[7:9] == ["4.0", "GB"]


def test_an_estimate_recommends_nothing_that_does_not_fit(capsys):
    assert main(["compare", "--estimate", "--params", "70B", "--gpus", "2", "--memory", "40 GiB", "--json"]) == 0
    result = json.loads(capsys.readouterr().out)
    assert (result["parameters"], result["memory"], result["recommendation"]) == (7e10, 40 * 2**30, [])
    assert not any(row["fits"] for row in result["rows"])


@pytest.mark.parametrize(
    ("flags", "complaint"),
    [
        ("--estimate --params 2e9", "--estimate needs --gpus and --memory"),
        ("--estimate --params 2e9 --gpus 8 --memory 80", "'80' is not a size with its unit"),
        ("--estimate --params 1,5B --gpus 8 --memory 80GB", "'1,5B' is not a count"),
        ("--estimate --params 2e9 --gpus 0 --memory 80GB", "'0' is not a whole number"),
        ("--estimate --offload", "--offload has no meaning with --estimate"),
        ("--params 2e9", "--params has no meaning without --estimate"),
        ("--engines ddp,zero4", "'zero4' is not one of"),
    ],
)
def test_bad_flags_are_named(flags, complaint, capsys):
    try:
        status = main(["compare", *flags.split()])
    except SystemExit as refusal:
        status = refusal.code
    assert status == 2
    assert complaint in capsys.readouterr().err

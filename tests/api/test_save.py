"""`save` and `load`."""

import ctypes
import json
import os
import pickle
import resource
import signal
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from safetensors.torch import load_file, save_file

import gradtap
from gradtap.ops import gather, save
from tests.harness.ranks import on_ranks, run_on_ranks
from tests.harness.run import Run, assert_all_close
from tests.setups import named

SAMPLE = Path(__file__).parents[1] / "samples" / "gradients-v1.safetensors"


def after_backward(setup, **options):
    run = Run(named(setup), accumulation=2, **options)
    run.backward(0)
    run.backward(1)
    return run


@pytest.mark.parametrize("setup", [pytest.param("ddp", marks=pytest.mark.quick), "fsdp2", "zero2-offload", "zero3"])
def test_every_engine_saves_the_gradient_of_one_process(setup, tmp_path):
    def body():
        run = after_backward(setup)
        run.grads.save(tmp_path / "new folder" / "g")
        assert (tmp_path / "new folder" / "g").is_file()  # on every rank, as soon as the call returns
        return {name: None if value is None else value.tolist() for name, value in run.expected().items()}

    expected = {name: value and torch.tensor(value) for name, value in run_on_ranks(body)[0].items()}
    saved = gradtap.load(tmp_path / "new folder" / "g")
    assert not dist.is_initialized()
    assert_all_close(saved, expected, 1e-5)
    assert saved.metadata["engine"] == named(setup).engine
    assert all(value.equal(saved[name]) for name, value in load_file(saved.path).items())  # plain safetensors


@on_ranks()
def test_the_metadata_is_that_of_the_saved_step(tmp_path):
    run = Run(named("ddp-scaler"), accumulation=2, keep=True)
    run.step()
    run.step()
    run.grads.save(tmp_path / "g")
    facts = {"engine": "DDP", "engine_version": torch.__version__, "step": 1, "world_size": 3, "accumulation": 2}
    assert gradtap.load(tmp_path / "g").metadata == {
        "format_version": 1,
        "kind": "gradients",
        **facts,
        "loss_scale": 128,
        "precision": "fp16",
    }


@on_ranks()
def test_a_write_that_fails_halfway_raises_on_all_ranks_and_replaces_nothing(tmp_path):
    run = after_backward("fsdp2", sizes=(211, 31, 53))
    run.grads.select("gain").save(tmp_path / "g")
    before, limits = (tmp_path / "g").read_bytes(), resource.getrlimit(resource.RLIMIT_FSIZE)
    signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_FSIZE, (10_000, limits[1]))  # as a disk that fills up
    with pytest.raises(gradtap.GradtapError, match=r"cannot save to .*File too large. Nothing there was replaced"):
        run.grads.save(tmp_path / "g")
    resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    dist.barrier()
    assert (list(tmp_path.iterdir()), (tmp_path / "g").read_bytes()) == ([tmp_path / "g"], before)
    dist.barrier()
    run.grads.save(tmp_path / "g")
    assert list(gradtap.load(tmp_path / "g")) == run.grads.names


@on_ranks(2)
def test_a_path_that_cannot_be_a_file_raises_on_all_ranks(tmp_path):
    run = after_backward("ddp")
    if dist.get_rank() == 0:
        os.mkfifo(tmp_path / "pipe")
    for path in (tmp_path, tmp_path / "pipe", tmp_path / "pipe" / "g", 7):
        with pytest.raises(gradtap.GradtapError):
            run.grads.save(path)
    assert (tmp_path / "pipe").is_fifo()


@on_ranks(0)
def test_weights_and_snapshots_are_saved_through_links_and_under_long_names(tmp_path):
    run = after_backward("plain")
    (tmp_path / "link").symlink_to(tmp_path / ("g" * 255))
    for grads in (run.grads.weights, run.grads.snapshot()):
        grads.save(tmp_path / "link")
        assert_all_close(gradtap.load(tmp_path / ("g" * 255)), grads.gather(), 0)
    assert (tmp_path / "link").is_symlink()


def resident(field):
    line = next(line for line in Path("/proc/self/status").read_text().splitlines() if line.startswith(field))
    return int(line.split()[1]) * 1024


@on_ranks(0)
def test_saving_streams_and_loading_is_lazy(tmp_path):
    ctypes.CDLL(None).mallopt(-3, 1 << 17)  # M_MMAP_THRESHOLD: resident memory then follows what is really held
    each = gather.BUCKET_BYTES // 8  # elements, so that two parameters fill a bucket
    model = torch.nn.ParameterList(torch.empty(each) for _ in range(12))
    grads = gradtap.attach(model, torch.optim.SGD(model.parameters()))
    for parameter in model:
        parameter.data.zero_()
    Path("/proc/self/clear_refs").write_text("5")  # resets the peak
    before = resident("VmRSS")
    grads.weights.save(tmp_path / "g")
    assert resident("VmHWM") - before < 3 * gather.BUCKET_BYTES  # of the 6 that the file holds
    before = resident("VmRSS")
    saved = gradtap.load(tmp_path / "g")
    assert (len(saved), "11" in saved) == (12, True)
    assert resident("VmRSS") - before < gather.BUCKET_BYTES / 4
    (tmp_path / "g").unlink()


@pytest.mark.quick
def test_format_version_1_stays_readable():
    saved = gradtap.load(SAMPLE)
    facts = {"engine": "DDP", "step": 0, "world_size": 3, "accumulation": 2, "loss_scale": 128, "format_version": 1}
    assert facts.items() <= saved.metadata.items()
    assert list(saved)[:2] == ["gain", "embed.weight"]
    assert (saved["embed.weight"].shape, saved["unused.bias"]) == ((11, 7), None)
    assert float(saved["gain"]) == pytest.approx(0.6450250148773193)
    saved["gain"].zero_()
    assert saved["gain"].any()
    with pytest.raises(KeyError, match="Close: 'gain'"):
        saved["gian"]


def test_a_file_that_is_cut_anywhere_is_refused(tmp_path):
    whole = SAMPLE.read_bytes()
    for length in (0, 5, 8, 100, len(whole) // 2, len(whole) - 1):
        (tmp_path / "g").write_bytes(whole[:length])
        with pytest.raises(gradtap.GradtapError, match="truncated"):
            gradtap.load(tmp_path / "g")


def test_a_pickle_is_refused_and_never_loaded(tmp_path):
    class Touch:
        def __reduce__(self):
            return Path.touch, (tmp_path / "unpickled",)

    (tmp_path / "g.pkl").write_bytes(pickle.dumps(Touch()))
    with pytest.raises(ValueError, match="not a safetensors file"):
        gradtap.load(tmp_path / "g.pkl")
    assert not (tmp_path / "unpickled").exists()


@pytest.mark.parametrize(
    "change", [None, "{", "[]", {"names": "w"}, {"names": [["w"]]}, {"names": []}, {"world_size": "two"}]
)
def test_a_foreign_safetensors_file_is_refused(change, tmp_path):
    if isinstance(change, dict):
        change = json.dumps({**gradtap.load(SAMPLE).metadata, "names": ["w"], **change})
    save_file({"w": torch.ones(2)}, tmp_path / "g", change and {"gradtap": change})
    with pytest.raises(gradtap.GradtapError, match=r"not one from grads\.save"):
        gradtap.load(tmp_path / "g")


def test_a_later_format_asks_for_an_upgrade(tmp_path):
    save_file(
        {"w": torch.ones(2)}, tmp_path / "g", {"gradtap": json.dumps({"format_version": save.FORMAT_VERSION + 1})}
    )
    with pytest.raises(gradtap.GradtapError, match="Upgrade gradtap"):
        gradtap.load(tmp_path / "g")

"""What test_triton.py runs in processes that have Triton: `python -m tests.core.triton_checks interpret|compile`."""

import itertools
import json
import math
import os
import sys
import tempfile
import threading
import warnings
from pathlib import Path

import pytest
import torch

import gradtap
from gradtap.kernels import fused, measure, routes, sketch
from gradtap.kernels.fused import launch, programs
from gradtap.layout.axes import Axis
from gradtap.layout.pieces import Piece
from gradtap.layout.placement import Placement
from gradtap.monitors import watch_passes
from gradtap.record import measurement
from tests.core import test_measure, test_sketch
from tests.core.test_measure import draw
from tests.harness.ranks import device, run_on_ranks
from tests.harness.waits import waits

DTYPES = torch.float16, torch.bfloat16, torch.float32, torch.float64
KERNELS = "squares", "moments", "peaks", "products", "histograms", "sketches"


def check_figures():
    """Against fp64, with the tolerances of torch's routes."""
    flat = draw(80_000).split([1, 4096, 3, 66_000, 9900])
    extreme = [draw(3000) * 1e-30, draw(3000) * 1e25, draw(20_000) * 1e-4 + 1, torch.full((9000,), -0.7)]
    least = [torch.tensor([1e-45, -0.0, 0.0]), torch.tensor([-1e-39, 0.0, -1e-40]).bfloat16()]
    formats = [draw(9001).to(dtype)[1:] for dtype in DTYPES]
    layouts = [draw(8, 16, 3, 3).to(memory_format=torch.channels_last), draw(600)[::2], draw(0), draw(900).relu()]
    test_measure.check_figures([tensor.to(device()) for tensor in (*flat, *extreme, *least, *formats, *layouts)])
    assert measure.moments([draw(0)], device()).T.tolist() == [[0, 0, 0, 0, -math.inf, -math.inf]]

    zero = torch._efficientzerotensor(5000, device=device())  # Autograd makes these, and their address is null.
    assert measure.squares([flat[0].to(device()), zero], device()).tolist()[1] == 0 == zero.data_ptr()

    broken = draw(66_000)
    broken[[0, 5000, 65_999]] = torch.tensor([math.inf, math.nan, -math.inf], device=device())
    assert str(measure.moments([broken, broken[:5]], device())[:2].T.tolist()) == "[[nan, 3.0], [inf, 1.0]]"


def check_sketches():
    for size, dtype in (64, torch.bfloat16), (1000, torch.float32):
        full = draw(230, 603).to(dtype)
        expected, start = test_sketch.by_definition(full, size), Placement(tuple(full.shape))
        shards = [start.sharded(Axis("any", (0, 1), index), chunk=139_001, offset=138_990) for index in range(2)]
        found = test_sketch.sketch_of([Piece(place.take(full) * 4, place, 4.0) for place in shards], size)
        assert float((found - expected).norm()) < 3e-7 * expected.norm()
    far = Placement((1 << 34,)).sharded(Axis("any", (0, 1), 1), chunk=(1 << 34) - 999)  # Beyond 32 bits.
    terms = [sketch.Term(1, "far", Piece(draw(999), far))]
    found = sketch.sketches(terms, 2, 64, 0, device())
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv(fused.SWITCH, "0")
        torch.testing.assert_close(found, sketch.sketches(terms, 2, 64, 0, device()))


def check_calls():
    """Each public call is one launch that reads the values, and gives what it does without the kernels."""
    model = torch.nn.Sequential(torch.nn.Linear(30, 50), torch.nn.ReLU(), torch.nn.Linear(50, 3)).to(device())
    grads = gradtap.attach(model)
    model(draw(4, 30)).square().sum().backward()
    calls = [
        lambda: list(grads.norms().values()),
        lambda: list(grads.norms(math.inf).values()),
        lambda: [x for s in grads.stats().values() for x in (s.norm, s.mean, s.std, s.min, s.max, s.zeros)],
        lambda: [x for h in grads.histograms().values() for x in (*h.negative, h.zeros, *h.positive)],
        lambda: [grads.cosine(grads.weights)],
        lambda: grads.sketch(16).tolist(),
    ]
    for call in calls:
        launched, original = [], launch._Table.launch
        with pytest.MonkeyPatch.context() as patch:

            def counted(table, kernel, *arguments, launched=launched, original=original, **options):
                launched.append(kernel)
                original(table, kernel, *arguments, **options)

            patch.setattr(launch._Table, "launch", counted)
            found = call()
            patch.setenv(fused.SWITCH, "0")
            assert found == pytest.approx(call(), rel=1e-5, abs=1e-6)
        assert len([kernel for kernel in launched if kernel is not programs.fold]) == 1


def check_giving_way():
    values, right = [draw(100)], launch.squares
    expected = pytest.approx(measure.squares(values, device()).tolist())

    def unbuilt(_):
        raise RuntimeError("no compiler")

    for kernel, reason in (lambda some: right(some) * 1.001, "differ"), (unbuilt, "no compiler"):
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(fused, "_passed", {})
            patch.setattr(launch, "squares", kernel)
            with pytest.warns(gradtap.GradtapWarning, match=f"squares of torch.float32 is not used.*{reason}"):
                assert measure.squares(values, device()).tolist() == expected
            assert measure.squares(values, device()).tolist() == expected  # A second warning would be an error.


def check_the_background():
    """Until the other thread has checked the kernels, torch's operations serve. Nothing is waited for meanwhile."""
    model = torch.nn.Linear(30, 50).to(device())
    optimizer, scaler = torch.optim.SGD(model.parameters(), 0.0), torch.amp.GradScaler(device().type, init_scale=3.0)
    grads, launching, launch_table = gradtap.attach(model, optimizer, scaler=scaler), [], launch._Table.launch

    has_logged = threading.Event()

    def noted(*arguments, **options):
        assert has_logged.wait(60), "the first compilation may outlast the job, so the log must not wait for it"
        launching.append(threading.current_thread() is threading.main_thread())
        launch_table(*arguments, **options)

    with pytest.MonkeyPatch.context() as patch, tempfile.TemporaryDirectory() as home, waits() as found:
        patch.setattr(fused, "_passed", {})
        patch.setattr(launch._Table, "launch", noted)
        patch.setattr(measurement, "_COPIED_VALUES", 0)
        patch.setattr(routes.Routes, "on_host", routes.Routes.on_accelerator)
        patch.setattr(watch_passes, "may_read", lambda _: False)
        for is_checked in False, True:
            handle = gradtap.watch(grads, home, histograms=True, background=True)
            scaler.scale(model(draw(4, 30)).square().sum()).backward()
            scaler.step(optimizer)
            scaler.update()
            optimizer.zero_grad()
            handle.remove()
            assert Path(home, "gradients.jsonl").read_text().count("\n") == 2 + is_checked
            has_logged.set()
            for thread in threading.enumerate():
                if "Triton" in thread.name:
                    thread.join()
            assert set(launching) == {is_checked}, (is_checked, launching)
            launching.clear()
        _, first, second = map(json.loads, Path(home, "gradients.jsonl").read_text().splitlines())
    assert found == set(), found
    assert first["stats"] == second["stats"] and first["stats"]["bias"]["histogram"]


def interpret(checked):
    """On a GPU this runs the compiled kernels. Their own check is slow, and runs in the formats of `checked`."""
    warnings.simplefilter("error", gradtap.GradtapWarning)
    if os.environ.get("TRITON_INTERPRET"):
        fused.is_on_gpu = lambda tensor: True
    for name, dtype in itertools.product(KERNELS, set(DTYPES) - set(checked)):
        fused._passed[name, device(), (dtype,)] = True
    state = torch.get_rng_state()
    check_figures()
    test_measure.check_histograms()
    test_measure.check_products()
    check_sketches()
    assert {name for name, _, dtypes in fused._passed if dtypes[0] is torch.float32} == set(KERNELS)
    assert torch.equal(state, torch.get_rng_state())
    check_calls()
    check_giving_way()
    check_the_background()


def compile_for(architectures, dtypes):
    import triton
    from triton.backends.compiler import GPUTarget
    from triton.compiler import ASTSource

    pointers = {"table": "*i64", "signs": "*i8", "counters": "*i32"}
    pointers |= dict.fromkeys(("partial", "figures", "scales", "counts", "totals"), "*fp64")
    streaming = [programs.squares, programs.moments, programs.products]
    for kernel in *streaming, programs.histograms, programs.sketches, programs.fold:
        formats = [name for name in kernel.arg_names if name.endswith("dtype")]
        signature = {name: "constexpr" if name in formats else pointers.get(name, "i32") for name in kernel.arg_names}
        for dtype in dtypes if formats else dtypes[:1]:
            source = ASTSource(kernel, signature, dict.fromkeys(formats, launch._DTYPES[dtype]))
            for architecture in architectures:
                built = triton.compile(source, target=GPUTarget("cuda", architecture, 32))
                assert built.asm["cubin"]
                wide_loads = any(load in built.asm["ptx"] for load in ("ld.global.v4.b32", "ld.global.v2.b64"))
                assert wide_loads or kernel not in streaming, f"{kernel} does not read 16 bytes at a time"
                assert "convert_layout" not in built.asm["ttgir"] or kernel not in streaming, f"{kernel} shuffles"


if __name__ == "__main__":
    if sys.argv[1] == "interpret":
        run_on_ranks(lambda: interpret([getattr(torch, dtype) for dtype in sys.argv[2:]]), 0, limit=600)
    else:
        for case in sys.argv[2:]:
            architecture, dtype = case.split(":")
            compile_for([int(architecture)], [getattr(torch, dtype)])

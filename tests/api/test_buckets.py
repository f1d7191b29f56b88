"""Each way that a bucket can travel, and that counts follow the bytes and not the number of parameters."""

import pytest
import torch
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

import gradtap
from gradtap.ops import gather
from tests.harness.ranks import on_ranks
from tests.harness.run import Run
from tests.harness.traffic import traffic, without_piggybacking
from tests.setups import named


@pytest.mark.parametrize(
    ("engine", "broadcasts", "expected"),
    [
        ("fsdp2", 8, {"broadcast_"}),
        ("fsdp2", 0, {"_allgather_base_"}),
        ("zero3-fp16", 0, {"_allgather_base_"}),
        ("zero2", 0, {"allreduce_"}),
    ],
)
@pytest.mark.parametrize("bucket", [250, 1000])
@on_ranks(3)
def test_routes(engine, broadcasts, expected, bucket):
    """With few broadcasts allowed, gloo takes the routes that NCCL and large groups take."""
    gather.BUCKET_BYTES, gather.MAX_BROADCASTS["cpu"] = bucket, broadcasts
    run = Run(named(engine), accumulation=1, unused=False)
    run.backward(0)
    with traffic() as moved:
        run.check_gradients()
    assert expected <= set(moved.names) <= expected | {"allreduce_"}
    if not broadcasts:
        assert len(moved.names) == len(list(gather.in_buckets(run.grads._view.entries, lambda entry: entry)))


@pytest.mark.parametrize("widths", [(6, 9, 3), (6, 9, 4), (1, 1, 1)], ids=["even", "mixed", "one owner"])
@on_ranks(3)
def test_shares_of_equal_size(widths):
    model = nn.Sequential(*map(nn.Linear, (5, *widths), widths))
    fully_shard(model, mesh=init_device_mesh("cpu", (3,)))
    grads = gradtap.attach(model, torch.optim.Adam(model.parameters()))
    model(torch.randn(5)).square().sum().backward()
    gathered = grads.gather()
    assert all(torch.equal(gathered[name], p.grad.full_tensor()) for name, p in model.named_parameters())


@on_ranks(2)
def test_counts_do_not_depend_on_the_number_of_parameters():
    mesh, counts = init_device_mesh("cpu", (2,)), []
    for layers in (2, 100):
        model = fully_shard(nn.Sequential(*(nn.Linear(4, 4) for _ in range(layers))), mesh=mesh)
        grads = gradtap.attach(model, torch.optim.Adam(model.parameters()))
        model(torch.ones(4)).sum().backward()
        counts.append([])
        for call in (grads.norms, grads.stats, grads.histograms, grads.gather, lambda g=grads: list(g.items())):
            with without_piggybacking(), traffic() as moved:
                call()
            counts[-1].append(len(moved.names))
        assert moved.nbytes == layers * 20 * 4
    assert counts == [[1, 2, 1, 2, 2]] * 2


@on_ranks(2)
def test_only_few_figures_travel_with_the_agreement():
    model = fully_shard(nn.Sequential(*(nn.Linear(4, 4) for _ in range(100))), mesh=init_device_mesh("cpu", (2,)))
    grads = gradtap.attach(model, torch.optim.Adam(model.parameters()))
    model(torch.ones(4)).sum().backward()
    for call, collectives in ((grads.norms, 0), (grads.stats, 0), (grads.histograms, 1)):
        with traffic() as moved:
            found = call()
        assert len(moved.names) == collectives
        with without_piggybacking():
            assert found == call()

"""What `watch` logs of updates, of the noise, of contributions and of experts."""

import math

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import fully_shard

import gradtap
from tests.harness.ranks import on_ranks
from tests.monitor.common import Loop, read_log, strict_lines, tiny_model, told


@on_ranks(0)
def test_updates_and_surprises_are_those_of_adam(tmp_path):
    model = tiny_model()
    optimizer = torch.optim.Adam(model.parameters(), 0.01, betas=(0.9, 0.95))
    grads = gradtap.attach(model, optimizer)
    gradtap.watch(grads, tmp_path, by="layer", updates=True)
    grads.before_step(lambda grads: grads.skip_step() if grads.step == 3 else None)
    layer, expected = list(model[0].parameters()), []
    for step in range(4):
        before = nn.utils.parameters_to_vector(layer).detach().clone()
        (model(torch.randn(32, 4)) - 1).square().mean().backward()
        norm = float(nn.utils.parameters_to_vector([parameter.grad for parameter in layer]).norm())
        second = sum(float(optimizer.state[parameter]["exp_avg_sq"].sum()) for parameter in layer) if step else None
        optimizer.step()
        optimizer.zero_grad()
        moved = float((nn.utils.parameters_to_vector(layer).detach() - before).norm() / before.norm())
        expected.append((moved, second and norm / math.sqrt(second / (1 - 0.95**step))))
    lines = strict_lines(tmp_path)[1:]
    for line, (moved, surprise) in zip(lines, expected, strict=True):
        row = line["stats"]["0"]
        assert (row["update"], row.get("surprise", 0)) == pytest.approx((moved, surprise or 0), rel=1e-4)
    assert [line.get("skipped") for line in lines] == [None, None, None, "skip_step"]


@on_ranks(2)
def test_a_spike_and_a_nan_name_their_rank_and_micro_batch(tmp_path):
    loop, estimates = Loop(fully_shard(tiny_model())), []
    torch.manual_seed(dist.get_rank())
    gradtap.watch(loop.grads, tmp_path, noise=32)
    loop.grads.before_step(lambda grads: estimates.append(grads.noise_scale(32)))
    factors = {(14, 1, 2): 300.0, (16, 0, 1): math.nan}
    with told() as texts:
        for step in range(17):
            for micro in range(3):
                loss = (loop.model(torch.randn(32, 4)) - 1).square().mean()
                (loss * factors.get((step, dist.get_rank(), micro), 1.0) / 3).backward()
            loop.optimizer.step()
            loop.optimizer.zero_grad()
    if dist.get_rank() == 0:
        records = read_log(tmp_path).records
        assert records[3].noise.to_json() == pytest.approx(estimates[3].to_json(), rel=1e-5)
        assert [records[step].largest[:2] for step in (14, 16)] == [(1, 2), (0, 1)]
        spike, nan = texts
        assert "rank 1" in spike and "micro-batch 2" in spike and "rank 0" in nan and "micro-batch 1" in nan


class Mixture(nn.Module):
    def __init__(self):
        super().__init__()
        self.smooth = nn.Conv1d(4, 4, 2, padding="same")
        self.w1 = nn.Parameter(torch.randn(6, 4, 2))

    def forward(self, x):
        chosen = torch.tensor([0, 2, 3, 5]).repeat(len(x) // 4)
        return torch.einsum("ni,nio->no", self.smooth(x.T).T, self.w1[chosen])


@pytest.mark.parametrize("background", [False, True])
@on_ranks(2)
def test_dead_experts_in_one_tensor_are_found(background, tmp_path):
    loop = Loop(fully_shard(Mixture()))
    expected = []
    handle = gradtap.watch(loop.grads, tmp_path, by="layer", background=background)
    loop.grads.before_step(lambda grads: expected.append(grads["w1"].flatten(1).norm(dim=1).tolist()))
    with told() as texts:
        for _ in range(12):
            loop.model(torch.randn(32, 4)).square().mean().backward()
            loop.optimizer.step()
            loop.optimizer.zero_grad()
        handle.remove()
    if dist.get_rank() == 0:
        last = strict_lines(tmp_path)[-1]
        assert last["experts"] == {"w1": pytest.approx(expected[-1], rel=1e-4)} and last["zero"] == ["w1[1]", "w1[4]"]
        (text,) = texts
        assert "w1" in text and "1" in text and "4" in text and "expert" in text

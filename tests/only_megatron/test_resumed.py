"""`check --resumed` on Megatron's optimizer, whose masters and moments each rank saves for itself."""

import pytest
import torch
import torch.distributed as dist

from tests.cli.forked import checked, kinds
from tests.harness.model import Recipe
from tests.setups.megatron import Megatron


@pytest.mark.parametrize("loads_optimizer", [True, False])
def test_a_resume(loads_optimizer, tmp_path):
    def train(resumes):
        job, path = Megatron(Recipe(unused=False, groups=1), "bf16"), tmp_path / f"{dist.get_rank()}.pt"
        if resumes:
            weights, state = torch.load(path, weights_only=False)
            job.model.load_state_dict(weights)
            job.optimizer.load_state_dict(state) if loads_optimizer else job.optimizer.reload_model_params()
        for step in range(2 * resumes, 6):
            job.backward(job.batch((step, 0, job.data_rank)), last=True)
            job.step()
            if step == 1:
                torch.save((job.model.state_dict(), job.optimizer.state_dict()), path)

    result = checked(lambda: train(False), resumed=lambda: train(True), flags=("--steps", 4))
    assert kinds(result) == ["resume"] * (not loads_optimizer) and result.resume.joins_at == 2, result
    assert loads_optimizer or "the master weights differ" in result.findings[0].message, result

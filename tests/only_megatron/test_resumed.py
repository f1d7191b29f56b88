"""`check --resumed` on Megatron's distributed checkpoints. The conformance suite resumes each set-up unchanged."""

import pytest

from tests.cli.forked import checked, kinds
from tests.harness.model import Recipe
from tests.setups.megatron import GPT, RESUMABLE, Gpt
from tests.setups.megatron_parallel import fsdp


def resume(folder, make, *, load=None, remake=None, sharding="dp_reshardable", ranks=2):
    def train(job, first):
        for step in range(first, 6):
            job.window([job.batch((step, sample, 0)) for sample in range(job.data_rank, 6, job.data_size)])
            job.step()
            if step == 1:
                job.save(folder, sharding)

    def resumed():
        job = (remake or make)()
        load(job) if load else job.load(folder, sharding)
        train(job, 2)

    result = checked(lambda: train(make(), 0), ranks, resumed=resumed, resumed_ranks=2, flags=("--steps", 4))
    assert not result.error and result.resume.joins_at == 2, result
    return result


def gpt(recipe=(), **options):
    return lambda: Gpt(
        Recipe(**GPT | RESUMABLE | {"accumulation": 2} | dict(recipe)), **{"distributed": True} | options
    )


@pytest.mark.parametrize(
    ("before", "after", "sharding"),
    [
        ({}, {}, "dp_reshardable"),
        ({"tensor": 2, "sequence_parallel": True}, {}, "fully_reshardable"),
        (fsdp(), fsdp(), None),
    ],
    ids=["data", "tensor", "fsdp"],
)
def test_a_checkpoint_resumes_on_other_ranks(before, after, sharding, tmp_path):
    result = resume(
        tmp_path, gpt(**before), remake=gpt(**after), sharding=sharding, ranks=2 if "tensor" in before else 3
    )
    assert kinds(result) == [] and result.resume.steps == 2, result.findings


def test_the_masters_are_lost_without_the_optimizer(tmp_path):
    def load(job):
        job.optimizer.load_state_dict = lambda state: job.optimizer.reload_model_params()
        job.load(tmp_path)

    result = resume(tmp_path, gpt(precision="bf16"), load=load)
    assert kinds(result) == ["resume"] and "the master weights differ" in result.findings[0].message, result


def test_groups_that_differ_in_max_lr_alone_get_one_rate(tmp_path):
    """The engine's own fault in 0.16.1."""
    result = resume(tmp_path, gpt({"groups": 2}))
    assert kinds(result) == ["resume"] and "the learning rate is" in result.findings[0].message, result.findings


def test_torchs_adam_gets_one_count_for_all_parameters(tmp_path):
    """The engine's own fault. It loads only once the optimizer has state, and then each parameter raises the count."""

    def load(job):
        job.optimizer.chained_optimizers[0]._init_optimizer_states_with_dummy_values()
        job.load(tmp_path)

    result = resume(tmp_path, gpt({"fused_adam": False}), load=load)
    assert kinds(result) == ["resume"] and "the optimizer's step count is" in result.findings[0].message, (
        result.findings
    )

"""`check --` on Megatron's own GPT and schedules."""

import torch
from megatron.core.distributed import finalize_model_grads

from tests.cli.forked import checked, kinds
from tests.cli.test_earned import Wrong
from tests.harness.model import Recipe
from tests.setups.megatron import GPT, Gpt


def trained(prepare=lambda job: None, before_step=lambda job: None, ranks=2, **options):
    def script():
        prepare(job := Gpt(Recipe(**GPT | {"accumulation": 2}), **options))
        for step in range(10):
            job.window([job.batch((step, micro, job.data_rank)) for micro in range(2)])
            before_step(job)
            job.step()

    return checked(script, ranks)


def test_a_second_finalizing_that_changes_the_gradient():
    def finalize(job):
        finalize_model_grads(job.chunks)

    (finding,) = trained(before_step=finalize, stages=2).findings
    assert (finding.kind, finding.factor, finding.parameters) == ("factor", 2, ["embedding.word_embeddings.weight"])

    def finalize_and_halve(job):
        finalize(job)
        for parameter in job.model.parameters():
            parameter.requires_grad and parameter.main_grad.mul_(0.5)

    assert kinds(trained(before_step=finalize_and_halve)) == []


def test_a_finding_has_the_layers_number_in_the_whole_model():
    def spoil(job):
        if torch.distributed.get_rank():
            mlp = job.model.module.decoder.layers[-1].mlp
            mlp.forward = lambda x, *args, forward=mlp.forward, **kwargs: forward(Wrong.apply(x), *args, **kwargs)

    (finding,) = trained(spoil, stages=2).findings
    assert (finding.kind, finding.module) == ("backward", "decoder.layers.1.mlp")


def test_a_loss_that_takes_time_first_shows_a_leak():
    def predicting(is_causal):
        def prepare(job):
            def token_losses(chunk, _):
                text, mask = torch.randint(8, (3, 7)), torch.ones(1, 1, 6, 6).triu(1).bool() & is_causal
                return chunk(text[:, :-1], torch.arange(6).expand(3, 6), mask, labels=text[:, 1:])

            job.token_losses = token_losses

        return trained(prepare, ranks=1)

    assert kinds(predicting(False)) == ["leak"]
    assert kinds(sound := predicting(True)) == [] and "no prediction sees its target" in sound.trial.passed

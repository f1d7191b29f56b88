"""`leak` and `labels` on losses that no one call shows whole, and on models whose attention begins at zero."""

import pytest
import torch
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.nn import functional

from tests.cli.forked import checked, kinds
from tests.cli.test_model_checks import LENGTH, TOKENS, WIDTH, loop

PASSES, SUBJECT = "no prediction sees its target", "what a next-token prediction sees"


class Model(nn.Module):
    def __init__(self, is_causal=True, prefix=0, gain=1.0):
        super().__init__()
        torch.manual_seed(0)
        self.is_causal, self.prefix, self.gain = is_causal, prefix, gain
        self.embed, self.qkv = nn.Embedding(TOKENS, WIDTH), nn.Linear(WIDTH, 3 * WIDTH)
        self.head = nn.Linear(WIDTH, TOKENS)

    def forward(self, tokens):
        x = torch.cat([torch.ones(len(tokens), self.prefix, WIDTH), self.embed(tokens)], 1)
        mixed = functional.scaled_dot_product_attention(*self.qkv(x).chunk(3, -1), is_causal=self.is_causal)
        return self.head(x := x + self.gain * mixed), x.mean((0, 1)).square().sum()


def whole(scores, labels):
    labels = functional.pad(labels, (scores.shape[1] - labels.shape[1], 0), value=-100)
    return functional.cross_entropy(scores.flatten(0, 1), labels.flatten())


def picked(scores, labels):
    return functional.cross_entropy(scores[labels >= 0], labels[labels >= 0])


def in_chunks(scores, labels):
    pairs = zip(scores.flatten(0, 1).split(9), labels.flatten().split(9), strict=True)
    return sum(functional.cross_entropy(*pair, reduction="sum") for pair in pairs) / 50


def smoothed(scores, labels):
    wanted = (0.9 * functional.one_hot(labels.clamp(min=0), TOKENS) + 0.1 / TOKENS) * (labels >= 0)[..., None]
    return functional.kl_div(scores.log_softmax(-1), wanted, reduction="batchmean")


def train(model, criterion=whole, shift=1, ignored=4):
    """A term over all tokens and samples, as a router's balance is, must not pass for a leak."""

    def loss(model, batch):
        labels = functional.pad(batch["tokens"][:, shift:], (0, shift), value=-100)
        labels[-1, :ignored] = labels[:-1, : ignored - 4] = -100
        scores, balance = model(batch["tokens"])
        return criterion(scores, labels) + balance

    loop(model, loss)


@pytest.mark.parametrize(("criterion", "prefix"), [(picked, 0), (in_chunks, 0), (smoothed, 0), (whole, 5)])
@pytest.mark.parametrize(
    ("is_causal", "shift", "says"),
    [(True, 1, ""), (False, 1, "later tokens"), (True, 0, "shifted not at all"), (True, 2, "shifted twice")],
)
def test_targets_are_read_from_the_gradient_of_the_head(criterion, prefix, is_causal, shift, says):
    result = checked(lambda: train(Model(is_causal, prefix), criterion, shift), 0)
    assert len(kinds(result)) == bool(says) and all(says in one.message for one in result.findings), result
    assert (PASSES in result.trial.passed) == (not says) and not result.left_out, result


@pytest.mark.parametrize("is_causal", [True, False])
def test_on_ranks_in_16_bits(is_causal):
    result = checked(lambda: train(fully_shard(Model(is_causal)), lambda x, y: picked(x.bfloat16(), y)))
    assert kinds(result) == ["leak"] * (not is_causal) and (PASSES in result.trial.passed) == is_causal, result


def test_too_few_targets_are_listed():
    result = checked(lambda: train(Model(), shift=2, ignored=LENGTH + 1), 0)
    assert kinds(result) == [] and "too few" in result.left_out[f"{SUBJECT}, if there is one"], result


@pytest.mark.parametrize("is_causal", [True, False])
def test_a_leak_through_attention_that_has_only_begun_to_count(is_causal):
    result = checked(lambda: train(Model(is_causal, gain=1e-7)), 0)
    assert kinds(result) == ["leak"] * (not is_causal) and (PASSES in result.trial.passed) == is_causal, result


def test_attention_that_does_not_count_yet_earns_no_pass():
    result = checked(lambda: train(Model(is_causal=False, gain=0.0)), 0)
    assert kinds(result) == [] and PASSES not in result.trial.passed and "--from" in result.left_out[SUBJECT], result

"""`leak` and `labels` on losses that no one call shows whole, and on models whose attention begins at zero."""

import pytest
import torch
from torch import nn
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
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
        x = functional.pad(self.embed(tokens), (0, 0, self.prefix, 0), value=1.0)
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


def with_advantages(scores, labels):
    advantages = torch.tensor([1.0, -1.0, 0.5, -0.5])[:, None].expand_as(labels)[is_target := labels >= 0]
    return (functional.cross_entropy(scores[is_target], labels[is_target], reduction="none") * advantages).mean()


def train(model, criterion=whole, shift=1, ignored=4):
    """A term over all tokens and samples, as a router's balance is, must not pass for a leak."""

    def loss(model, batch):
        labels = functional.pad(batch["tokens"][:, shift:], (0, shift), value=-100)
        labels[-1, :ignored] = labels[:-1, : ignored - 4] = -100
        scores, balance = model(batch["tokens"])
        return criterion(scores, labels) + balance

    loop(model, loss)


@pytest.mark.parametrize(
    ("criterion", "prefix"), [(picked, 0), (in_chunks, 0), (smoothed, 0), (with_advantages, 0), (whole, 5)]
)
@pytest.mark.parametrize(
    ("is_causal", "shift", "says"),
    [(True, 1, ""), (False, 1, "later tokens"), (True, 0, "shifted not at all"), (True, 2, "shifted twice")],
)
def test_targets_are_read_from_the_gradient_of_the_head(criterion, prefix, is_causal, shift, says):
    result = checked(lambda: train(Model(is_causal, prefix), criterion, shift), 0)
    assert len(kinds(result)) == bool(says) and all(says in one.message for one in result.findings), result
    assert (PASSES in result.trial.passed) == (not says) and not result.left_out, result


@pytest.mark.parametrize(("is_causal", "dtype"), [(True, torch.bfloat16), (False, torch.float16)])
def test_on_ranks_in_16_bits(is_causal, dtype):
    result = checked(lambda: train(fully_shard(Model(is_causal), mp_policy=MixedPrecisionPolicy(dtype)), picked))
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


def two_heads():
    model = nn.ModuleList([nn.Embedding(TOKENS, WIDTH), nn.Linear(WIDTH, TOKENS), nn.Linear(WIDTH, TOKENS)])

    def loss(model, batch):
        x, tokens = model[0](batch["tokens"]), batch["tokens"].clone()
        tokens[0, :5] = -100
        return sum(picked(model[at](x), functional.pad(tokens[:, at:], (0, at), value=-100)) for at in (1, 2))

    loop(model, loss)


def two_offsets_on_one_head():
    model = nn.ModuleList([nn.Embedding(TOKENS, WIDTH), nn.Linear(WIDTH, WIDTH), nn.Linear(WIDTH, TOKENS)])

    def loss(model, batch):
        x, tokens = model[0](batch["tokens"]), batch["tokens"]
        labels = [functional.pad(tokens[:, at:], (0, at), value=-100) for at in (1, 2)]
        return whole(model[2](torch.cat([x, model[1](x)], 1)), torch.cat(labels, 1))

    loop(model, loss)


def teacher_that_favours_its_input():
    def loss(model, batch):
        wanted = (9 * torch.eye(TOKENS)[batch["tokens"]]).softmax(-1)
        scores = model(batch["tokens"])[0]
        routed = functional.one_hot(scores[..., :3].argmax(-1), 3) * scores[..., :3].softmax(-1)
        return functional.kl_div(scores.log_softmax(-1), wanted, reduction="batchmean") + 0.01 * routed.mean()

    loop(Model(), loss)


def convolution_by_fft_that_begins_as_the_identity():
    class Convolution(nn.Embedding):
        def forward(self, tokens):
            kernel = torch.fft.rfft(torch.tensor([1.0, 1e-6, 1e-6]), 2 * LENGTH)[:, None]
            spectrum = torch.fft.rfft(super().forward(tokens), 2 * LENGTH, 1)
            return torch.fft.irfft(spectrum * kernel, dim=1)[:, : LENGTH - 1]

    loop(Convolution(TOKENS, TOKENS), lambda model, batch: whole(model(batch["tokens"]), batch["tokens"][:, 1:]))


class Tagger(nn.Module):
    """It has as many classes as types of token."""

    def __init__(self):
        super().__init__()
        self.embed, self.types, self.head = nn.Embedding(TOKENS, WIDTH), nn.Embedding(2, WIDTH), nn.Linear(WIDTH, 2)

    def forward(self, tokens, mask, pools):
        x = (self.embed(tokens) + self.types(torch.zeros_like(tokens))) * mask[..., None]
        return self.head(x.mean(1) if pools else x)


def tagging(pools):
    """Only the longest row has a tag, and padding is ignored."""
    mask = torch.arange(LENGTH) < torch.tensor([[14], [9], [6], [10]])
    tags = torch.zeros_like(mask).long().masked_fill(~mask, -100)
    tags[0, 0] = 1

    def loss(model, batch):
        scores = model(batch["tokens"] * mask, mask, pools)
        return functional.cross_entropy(scores, tags[:, 0]) if pools else whole(scores, tags)

    return lambda: loop(Tagger(), loss)


@pytest.mark.parametrize(
    ("script", "left_out"),
    [
        (two_heads, [f"{SUBJECT}, if there is one"]),
        (two_offsets_on_one_head, [f"{SUBJECT}, if there is one"]),
        (teacher_that_favours_its_input, []),
        (convolution_by_fft_that_begins_as_the_identity, []),
        (tagging(pools=False), []),
        (tagging(pools=True), []),
    ],
)
def test_a_sound_script(script, left_out):
    result = checked(script, 0)
    assert kinds(result) == [] and list(result.left_out) == left_out, result.findings
    assert "what moves the loss gets a gradient" in result.trial.passed

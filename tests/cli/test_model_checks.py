"""The checks of the model and the loss: what they find, on each engine, and what they must leave alone."""

import copy
import functools
import itertools
import types

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard
from torch.nn import functional
from torch.nn.parallel import DistributedDataParallel
from torch.utils.checkpoint import checkpoint

import tests.setups.deepspeed  # noqa: F401 - imports, once, what each rank would
from gallery.common import adamw, deepspeed_engine
from tests.cli.forked import checked, kinds
from tests.trainers import hugging_face, lightning_engines

TOKENS, WIDTH, LENGTH, ROWS = 40, 16, 14, 4


def gelu_with(error):
    """Its backward is off by this share of the gradient's norm, at right angles to it."""

    class Gelu(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.save_for_backward(x)
            return functional.gelu(x)

        @staticmethod
        def backward(ctx, incoming):
            right = torch.ops.aten.gelu_backward(incoming, *ctx.saved_tensors)
            signs = torch.randint(2, right.shape, generator=torch.Generator().manual_seed(0)) * 2 - 1
            return right * (1 + error * signs).to(right)

    return Gelu.apply


class Block(nn.Module):
    def __init__(self, options):
        super().__init__()
        self.options, self.drop = options, nn.Dropout(0.2)
        self.qkv, self.up, self.down = nn.Linear(WIDTH, 3 * WIDTH), nn.Linear(WIDTH, 32), nn.Linear(32, WIDTH)

    def forward(self, x, visible):
        x = x + functional.scaled_dot_product_attention(*self.qkv(x).chunk(3, -1), attn_mask=visible)
        return x + self.down(self.drop(self.options.activation(self.up(x))))


class Decoder(nn.Module):
    def __init__(self, **options):
        super().__init__()
        torch.manual_seed(0)
        usual = {"activation": gelu_with(0), "ahead": 0, "keeps_random": True, "cuts": False, "by_document": True}
        self.options = types.SimpleNamespace(**usual | {"shift": 1, "reentrant": False} | options)
        self.config = types.SimpleNamespace(tie_weights=options.get("untied", False))
        self.embed, self.side, self.head = (
            nn.Embedding(TOKENS, WIDTH),
            nn.Linear(WIDTH, WIDTH),
            nn.Linear(WIDTH, TOKENS),
        )
        self.blocks = nn.ModuleList(Block(self.options) for _ in range(2))

    def forward(self, tokens, position_ids):
        options, documents = self.options, (position_ids == 0).cumsum(1)
        visible = torch.ones(LENGTH, LENGTH, dtype=torch.bool).tril(options.ahead)
        visible = visible & (documents[:, None] == documents[..., None]) if options.by_document else visible
        x = self.embed(tokens)
        x = x + (self.side(x).detach() if options.cuts else self.side(x))
        for block in self.blocks:
            x = checkpoint(block, x, visible, use_reentrant=options.reentrant, preserve_rng_state=options.keeps_random)
        scores, labels = self.head(x)[:, : LENGTH - options.shift], tokens[:, options.shift :]
        return {"loss": functional.cross_entropy(scores.float().flatten(0, 1), labels.flatten())}


def batches(steps=8):
    rank = dist.get_rank() if dist.is_initialized() else 0
    torch.manual_seed(1 + rank)
    positions = torch.cat([torch.arange(5), torch.arange(LENGTH - 5)]).expand(ROWS, -1)
    return [{"tokens": torch.randint(TOKENS, (ROWS, LENGTH)), "position_ids": positions} for _ in range(steps)]


def loop(model, loss=lambda model, batch: model(**batch)["loss"], steps=8, optimizer=None):
    optimizer = optimizer or adamw(model.parameters())
    for batch in batches(steps):
        loss(model, batch).backward()
        optimizer.step()
        optimizer.zero_grad()


def fsdp2(model):
    for unit in (*model.blocks, model):
        fully_shard(unit)
    loop(model)


def zero(stage, model):
    engine = deepspeed_engine(model, stage, bf16={"enabled": True})
    for batch in batches():
        engine.backward(engine(**batch)["loss"])
        engine.step()


def trainer(model, folder):
    rows = [{key: values[row] for key, values in batch.items()} for batch in batches(40) for row in range(ROWS)]
    hugging_face.Trainer(model, hugging_face.arguments(folder, max_steps=8), train_dataset=rows).train()


def lightning(model):
    class Module(lightning_engines.pl.LightningModule):
        def training_step(self, batch):
            return self.model(**batch)["loss"]

        def configure_optimizers(self):
            return adamw(self.parameters())

    (module := Module()).model = model
    lightning_engines.pl.Trainer(accelerator="cpu", barebones=True, max_epochs=1).fit(module, iter(batches()))


ENGINES = {
    "ddp": lambda model, _: loop(DistributedDataParallel(model, find_unused_parameters=model.options.cuts)),
    "fsdp1": lambda model, _: loop(FullyShardedDataParallel(model, device_id=torch.device("cpu"))),
    "fsdp2": lambda model, _: fsdp2(model),
    "zero3": lambda model, _: zero(3, model),
    "transformers": trainer,
    "lightning": lambda model, _: lightning(model),
}
PASSED = {
    "what moves the loss gets a gradient",
    "custom backwards match their forwards",
    "no prediction sees its target",
}


@pytest.mark.parametrize("engine", ENGINES)
@pytest.mark.parametrize(
    ("options", "found"),
    [
        ({}, {}),
        (
            {"cuts": True, "keeps_random": False, "untied": True},
            {"cut": "side", "backward": "blocks.1", "untied": "head"},
        ),
        ({"activation": gelu_with(0.1)}, {"backward": "blocks.0"}),
        ({"ahead": 1}, {"leak": "blocks.0"}),
    ],
    ids=["sound", "beside the audit", "backward", "leak"],
)
def test_on_each_engine(engine, options, found, tmp_path):
    ranks = 0 if engine in ("transformers", "lightning") else 2
    result = checked(lambda: ENGINES[engine](Decoder(**options), tmp_path), ranks)
    assert sorted(kinds(result)) == sorted(found) and not result.left_out, result
    for finding in result.findings:
        assert found[finding.kind] in str([finding.module, *finding.parameters]), finding
        assert finding.kind == "untied" or finding.location.startswith("tests/cli/test_model_checks.py:"), finding
    assert found or {*PASSED, "recomputation repeats the forward"} <= set(result.trial.passed), result


@pytest.mark.parametrize(
    ("options", "kind", "says"),
    [
        pytest.param({"activation": gelu_with(0.02)}, "backward", "is off by", marks=pytest.mark.quick),
        ({"activation": gelu_with(0.02), "reentrant": True}, "backward", "is off by"),
        ({"keeps_random": False, "reentrant": True}, "backward", "keep preserve_rng_state=True"),
        ({"by_document": False}, "leak", "another packed document"),
        ({"shift": 2}, "labels", "shifted twice"),
        ({"shift": 0}, "labels", "shifted not at all"),
    ],
)
def test_a_fault_of_the_decoder(options, kind, says):
    result = checked(lambda: loop(Decoder(**options)), 0)
    assert kinds(result) == [kind] and says in result.findings[0].message, result


def small(loss, model=None, steps=8, wrap=lambda model: model):
    """`loss` is given the model, inputs and classes."""
    torch.manual_seed(0)
    model = model or nn.Sequential(nn.Linear(8, 16), nn.Tanh(), nn.Linear(16, 5))
    torch.manual_seed(dist.get_rank() if dist.is_initialized() else torch.initial_seed())
    loop(wrap(model), lambda model, _: loss(model, torch.randn(12, 8), torch.randint(5, (12,))), steps)


def with_function(forward, backward, wrap=lambda model: model):
    """`backward` is given the input and the incoming gradient."""

    class Custom(torch.autograd.Function):
        @staticmethod
        def forward(x):
            return forward(x)

        @staticmethod
        def setup_context(ctx, inputs, output):
            ctx.save_for_backward(*inputs)

        @staticmethod
        def backward(ctx, incoming):
            return backward(*ctx.saved_tensors, incoming)

    return lambda: small(lambda model, x, y: functional.cross_entropy(Custom.apply(model(x)), y), wrap=wrap)


def kernel_in_16_bits(error):
    """Like most kernels, it refuses any other format."""

    def forward(x):
        if x.dtype is not torch.bfloat16:
            raise TypeError(x.dtype)
        return x.tanh()

    class Kernel(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.save_for_backward(output := forward(x))
            return output

        @staticmethod
        def backward(ctx, incoming):
            return incoming * (1 - ctx.saved_tensors[0].square()) * (1 + error)

    return lambda: small(lambda model, x, y: functional.cross_entropy(Kernel.apply(model(x).bfloat16()).float(), y))


def operator():
    @torch.library.custom_op("tests::square", mutates_args=())
    def square(x: torch.Tensor) -> torch.Tensor:
        return x * x

    square.register_autograd(
        lambda ctx, g: g * ctx.x, setup_context=lambda ctx, inputs, output: setattr(ctx, "x", *inputs)
    )
    small(lambda model, x, y: functional.cross_entropy(square(model(x)), y))


def compiled(factor=1.0, loss=functional.cross_entropy):
    def backward_compiler(graph, _):
        return make_boxed_func(lambda *inputs: [None if one is None else one * factor for one in graph(*inputs)])

    from functorch.compile import make_boxed_func
    from torch._dynamo.backends.common import aot_autograd

    backend = aot_autograd(fw_compiler=lambda graph, _: make_boxed_func(graph), bw_compiler=backward_compiler)
    model = torch.compile(nn.Sequential(nn.Linear(8, 16), nn.Tanh(), nn.Linear(16, 5)), backend=backend, fullgraph=True)
    small(lambda model, x, y: loss(model(x), y), model)


def second_derivative():
    class Sine(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.save_for_backward(x.cos())
            return x.sin()

        @staticmethod
        def backward(ctx, incoming):
            return incoming * ctx.saved_tensors[0]

    def penalty(model, x, _):
        return torch.autograd.grad(Sine.apply(model(x.requires_grad_())).sum(), x, create_graph=True)[0].square().sum()

    small(penalty, nn.Sequential(nn.Linear(8, 16), nn.Tanh(), nn.Linear(16, 5, bias=False)))


def adding(term):
    return lambda: small(lambda model, x, y: functional.cross_entropy(scores := model(x), y) + term(scores))


def no_labels_at(step):
    steps = iter(range(8))
    return lambda: small(
        lambda model, x, y: functional.cross_entropy(model(x), y * 0 - 100 if next(steps) == step else y)
    )


def masters_from_before_a_load():
    engine = deepspeed_engine(Decoder(), 2, bf16={"enabled": True})
    engine.module.head.weight.data.normal_()
    for batch in batches():
        engine.backward(engine(**batch)["loss"])
        engine.step()


def clipping_after_the_step():
    optimizer = adamw((model := Decoder()).parameters())
    for batch in batches():
        optimizer.zero_grad()
        model(**batch)["loss"].backward()
        optimizer.step()
        nn.utils.clip_grad_value_(model.parameters(), 0.1)


def clipping_a_generator_that_was_made_once():
    optimizer = adamw((model := Decoder()).parameters())
    parameters = itertools.chain(model.blocks.parameters(), model.head.parameters())
    for batch in batches():
        optimizer.zero_grad()
        model(**batch)["loss"].backward()
        nn.utils.clip_grad_norm_(parameters, 0.1)
        optimizer.step()


def clipping_what_has_a_gradient():
    """The second head is used at the first step only. One line clips each part in turn, and one that head alone."""
    model = nn.ModuleList([nn.Tanh(), nn.Linear(8, 5), nn.Linear(8, 5), nn.Tanh()])
    optimizer = adamw(model.parameters())
    for step in range(8):
        optimizer.zero_grad()
        sum(head(torch.randn(4, 8)).square().mean() for head in model[1 : 2 if step else 3]).backward()
        for part in model:
            nn.utils.clip_grad_norm_(list(part.parameters()), 0.1)
        nn.utils.clip_grad_norm_([one for one in model[2].parameters() if one.grad is not None], 0.1)
        optimizer.step()


def given_a_gradient_anew():
    small(lambda model, x, y: (model(x).argmax(1) - y).float().square().mean().requires_grad_(), steps=50)


def padding_in_the_labels_of_features_with_positions():
    class Masked(nn.Linear):
        def forward(self, features, mask, positions):
            return super().forward(features + positions[..., None].sin()) * mask[..., None]

    def loss(model, batch):
        mask = torch.arange(LENGTH) < torch.tensor([[14], [9], [6], [10]])
        scores = model(torch.eye(TOKENS)[batch["tokens"]], mask, torch.arange(LENGTH).expand_as(mask))
        return functional.cross_entropy(scores.flatten(0, 1), (batch["tokens"] * mask).flatten())

    loop(Masked(TOKENS, TOKENS), loss)


def padding_in_the_labels(side="right"):
    class Masked(nn.Embedding):
        def forward(self, tokens, mask):
            return super().forward(tokens) * mask[..., None]

    def loss(model, batch):
        mask = torch.arange(LENGTH) < torch.tensor([[14], [9], [6], [10]])
        mask = mask.flip(1) if side == "left" else mask
        tokens = batch["tokens"] * mask
        return functional.cross_entropy(model(tokens, mask)[:, :-1].flatten(0, 1), tokens[:, 1:].flatten())

    loop(Masked(TOKENS, TOKENS), loss)


@pytest.mark.parametrize(
    ("script", "kind", "says"),
    [
        (with_function(torch.relu, lambda x, incoming: incoming), "backward", "the backward of Custom at tests/"),
        (kernel_in_16_bits(0.1), "backward", "the backward of Kernel"),
        (operator, "backward", "the backward of tests_square"),
        (functools.partial(compiled, 1.02), "backward", "the backward of a compiled graph"),
        (second_derivative, "backward", "that second derivative is off"),
        (adding(lambda scores: 0.1 * scores.square().mean().item()), "cut", "item at tests/"),
        (adding(lambda scores: torch.tensor([scores.square().mean()]).sum()), "cut", "carries no gradient"),
        (adding(lambda scores: functional.mse_loss(torch.ones(3), torch.zeros(3))), "cut", "nothing that is trained"),
        (lambda: small(lambda model, x, y: functional.cross_entropy(model[2](model[0](x).round()), y)), "cut", "round"),
        (lambda: small(lambda model, x, y: model(x).sum() * 0), "cut", "the whole gradient is exactly zero"),
        (lambda: compiled(loss=lambda scores, y: scores.mean() + scores.square().mean().detach()), "cut", "detach"),
        (no_labels_at(1), "cut", "all labels of micro-batch 0 on rank 0 are the ignore_index"),
        (masters_from_before_a_load, "stale", "of their norm, in head.weight."),
        (clipping_after_the_step, "clipping", "comes after the optimizer's step"),
        (clipping_a_generator_that_was_made_once, "clipping", "is spent after one use"),
        (given_a_gradient_anew, "cut", "argmax at tests/"),
        (padding_in_the_labels, "labels", "are padding"),
        (padding_in_the_labels_of_features_with_positions, "labels", "are padding"),
        (lambda: padding_in_the_labels("left"), "labels", "are padding"),
    ],
)
def test_a_fault(script, kind, says):
    result = checked(script, 2 * (script is masters_from_before_a_load))
    assert kinds(result) == [kind] and says in result.findings[0].message, result


class Idle(nn.Module):
    """A module that is never called, an expert that is never chosen, and LoRA, whose B starts at zero."""

    def __init__(self):
        super().__init__()
        self.unused, self.router, self.a, self.b = nn.Linear(8, 8), nn.Linear(8, 3), nn.Linear(8, 2), nn.Linear(2, 8)
        self.experts = nn.ModuleList(nn.Linear(8, 5) for _ in range(3))
        nn.init.zeros_(self.b.weight)

    def forward(self, x):
        x = x + self.b(self.a(x))
        gates, chosen = (self.router(x) - torch.tensor([0, 0, 99])).softmax(-1).max(-1)
        result = x.new_zeros(len(x), 5)
        for number in chosen.unique().tolist():
            result[chosen == number] = self.experts[number](x[chosen == number])
        return result * gates[:, None]


def language(scores_and_labels, ahead=0):
    """`scores_and_labels` is given a function of the tokens, and the tokens. It returns a list of pairs."""

    def loss(model, batch):
        def scores(tokens, visible=None):
            visible = torch.ones(LENGTH, LENGTH, dtype=torch.bool).tril(ahead) if visible is None else visible
            return model.head(model.blocks[0](model.embed(tokens), visible))

        pairs = scores_and_labels(scores, batch["tokens"])
        return sum(functional.cross_entropy(some.flatten(0, -2), labels.flatten()) for some, labels in pairs)

    return lambda: loop(Decoder(activation=functional.gelu), loss)


def masked(scores, tokens):
    hidden = torch.rand(tokens.shape) < 0.3
    return [(scores(tokens.masked_fill(hidden, 0)), tokens.masked_fill(~hidden, -100))]


def prefix(scores, tokens):
    visible = torch.ones(LENGTH, LENGTH, dtype=torch.bool).tril() | (torch.arange(LENGTH) < 5)
    return [(scores(tokens, visible)[:, :-1], tokens.masked_fill(torch.arange(LENGTH) < 5, -100)[:, 1:])]


def several_tokens(scores, tokens):
    return [(scores(tokens)[:, :-ahead], tokens[:, ahead:]) for ahead in (2, 1, 3)]


def in_batch_negatives(scores, tokens):
    return [(scores(tokens).mean(1) @ scores(tokens.flip(1)).mean(1).T, torch.arange(ROWS))]


def self_distillation(model, x, _):
    with torch.no_grad():
        wanted = model(x + 0.1).softmax(-1)
    return (wanted * wanted.log()).sum() - (wanted * model(x).log_softmax(-1)).sum()


def reporting_another_value(model, x, y):
    loss = functional.cross_entropy(model(x), y)
    return loss + (2 * loss - loss).detach()


def frozen_statistics():
    model = nn.Sequential(nn.BatchNorm1d(8).requires_grad_(False), nn.Linear(8, 5))
    small(lambda model, x, y: functional.cross_entropy(model(x), y), model)


def decay_on_norms():
    model = nn.Sequential(nn.Linear(8, 8), nn.LayerNorm(8))
    biases, rest = (
        [p for name, p in model.named_parameters() if ("bias" in name) == wanted] for wanted in (True, False)
    )
    optimizer = torch.optim.AdamW([{"params": rest}, {"params": biases, "weight_decay": 0.0}])
    loop(model, lambda model, _: model(torch.randn(4, 8))[:, 0].sum(), optimizer=optimizer)


def same_dropout():
    model = DistributedDataParallel(nn.Sequential(nn.Linear(8, 8), nn.Dropout()))
    optimizer, inputs = adamw(model.parameters()), torch.randn(8, 2, 4, 8)
    for step in inputs:
        model(step[dist.get_rank()]).sum().backward()
        optimizer.step()
        optimizer.zero_grad()


def means_of_micro_batches(divisor, first_has=12):
    optimizer = adamw((model := nn.Linear(8, 5)).parameters())
    for _ in range(8):
        for size in first_has, 12:
            (functional.cross_entropy(model(torch.randn(size, 8)), torch.randint(5, (size,))) / divisor).backward()
        optimizer.step()
        optimizer.zero_grad()


class Awkward(nn.Module):
    """A layer in a list, a table that was never filled, and attention along the samples."""

    def __init__(self):
        super().__init__()
        self.listed, self.attention = [nn.Linear(8, 8)], nn.MultiheadAttention(4, 1)
        self.register_buffer("frequencies", torch.zeros(8), persistent=False)

    def forward(self, x):
        x = (self.listed[0](x) * self.frequencies.cos()).view(-1, 2, 4)
        return self.attention(x, x, x)[0].flatten(1)


class OneExpert(nn.Module):
    """Its router learns only from a balance term. Its attention runs along the samples, and its positions do not."""

    def __init__(self):
        super().__init__()
        self.positions, self.router, self.attention = nn.Embedding(2, 4), nn.Linear(8, 3), nn.MultiheadAttention(4, 1)

    def forward(self, x):
        gate = (gates := self.router(x).softmax(-1)).topk(1).values
        x = (x * (gate / gate.sum(-1, keepdim=True))).view(-1, 2, 4) + self.positions(torch.arange(2))
        return self.attention(x, x, x)[0].square().mean() + gates.square().mean()


def head_beside_the_model(by_hand=False, trainable=True):
    head = nn.Linear(5, 5).requires_grad_(trainable)

    def loss(model, x, y):
        for parameter in head.parameters() if by_hand and head.weight.grad is not None else ():
            parameter.data.sub_(parameter.grad, alpha=0.1)
        head.zero_grad()
        return functional.cross_entropy(head(model(x)), y)

    return lambda: small(loss)


def gan(clears_first):
    generator, critic = nn.Linear(8, 8), nn.Linear(8, 1)
    for_generator, for_critic = adamw(generator.parameters()), adamw(critic.parameters())
    for _ in range(8):
        fake = generator(torch.randn(4, 8))
        if clears_first:
            for_critic.zero_grad()
        for optimizer, given, wanted in (for_critic, fake.detach(), 0), (for_generator, fake, 1):
            (critic(given) - wanted).square().mean().backward()
            optimizer.step()
            optimizer.zero_grad()


def body_that_steps_more_seldom():
    body, head = nn.Linear(8, 8), nn.Linear(8, 1)
    seldom, often = adamw(body.parameters()), adamw(head.parameters())
    for step in range(16):
        head(body(torch.randn(4, 8))).square().mean().backward()
        for optimizer in (seldom, often) if step % 2 else (often,):
            optimizer.step()
            optimizer.zero_grad()


def two_tasks_on_one_line(model, x, y):
    return sum(functional.cross_entropy(*pair) for pair in ((model(x), y), (model(x)[:4, :2], y[:4] % 2)))


def plainly(model):
    return lambda: small(lambda model, x, y: functional.cross_entropy(model(x), y), model())


@pytest.mark.parametrize(
    ("script", "notes"),
    [
        (plainly(Idle), []),
        (kernel_in_16_bits(0), []),
        (compiled, []),
        (with_function(torch.relu, lambda x, incoming: incoming * (x > 0)), []),
        (with_function(torch.clone, lambda x, incoming: -incoming), ["backward"]),
        (with_function(lambda x: (4 * x).round() / 4, lambda x, incoming: incoming), ["backward"]),
        (with_function(lambda x: x.clamp(-0.2, 0.2), lambda x, incoming: incoming), ["backward"]),
        (language(masked, ahead=LENGTH), []),
        (language(lambda scores, tokens: [(scores(tokens), tokens)], ahead=LENGTH), []),
        (language(prefix), []),
        (language(several_tokens), []),
        (language(in_batch_negatives, ahead=LENGTH), []),
        (lambda: small(self_distillation), []),
        (lambda: small(reporting_another_value), []),
        (frozen_statistics, ["mode"]),
        (plainly(lambda: nn.Sequential(nn.Linear(8, 5), nn.Dropout()).eval()), ["mode"]),
        (decay_on_norms, ["decay"]),
        (same_dropout, ["randomness"]),
        (plainly(lambda: nn.Sequential(nn.Linear(8, 5), nn.Softmax(-1))), ["loss"]),
        (lambda: small(lambda model, x, y: (model(x)[:, :1] - y.float()).square().mean()), ["loss"]),
        (lambda: means_of_micro_batches(2), []),
        (lambda: means_of_micro_batches(1), ["factor"]),
        (lambda: means_of_micro_batches(2, first_has=4), ["weighting"]),
        (lambda: small(two_tasks_on_one_line), []),
        (clipping_what_has_a_gradient, []),
        (head_beside_the_model(), ["zero"]),
        (head_beside_the_model(by_hand=True), []),
        (head_beside_the_model(trainable=False), []),
        (lambda: gan(clears_first=False), ["leftover"]),
        (lambda: gan(clears_first=True), []),
        (body_that_steps_more_seldom, []),
        (plainly(Awkward), ["buffer", "leak", "zero"]),
        (lambda: small(lambda model, x, _: model(x), OneExpert()), ["leak", "zero"]),
    ],
)
def test_a_sound_script_gets_a_note_at_most(script, notes):
    result = checked(script, 2 * (script is same_dropout))
    assert kinds(result) == [] and sorted(note.kind for note in result.trial.notes) == notes, result
    assert "what moves the loss gets a gradient" in result.trial.passed and not result.left_out, result


class WithTwin(nn.Module):
    def __init__(self):
        super().__init__()
        self.own = nn.Sequential(nn.Linear(8, 8), nn.LayerNorm(8))
        self.twin, self.head = copy.deepcopy(self.own), nn.Linear(8, 5)


def features(model, x, y):
    with torch.no_grad():
        hidden = model.twin(x)
    return functional.cross_entropy(model.head(hidden.tanh() + model.own(x)), y)


def taught(share):
    def loss(model, x, y):
        with torch.no_grad():
            for theirs, own in zip(model.twin.parameters(), model.own.parameters(), strict=True):
                theirs.lerp_(own, share)
            targets = model.twin(x + 0.1)
        return functional.cross_entropy(model.head(hidden := model.own(x)), y) + (hidden - targets).square().mean()

    return loss


@pytest.mark.parametrize(
    ("loss", "found", "notes"),
    [(features, ["cut"], []), (taught(0.01), [], []), (taught(0.0), [], ["cut"])],
    ids=["features", "moving teacher", "fixed teacher"],
)
def test_a_part_that_the_loop_runs_under_no_grad(loss, found, notes):
    result = checked(lambda: small(loss, WithTwin()), 0)
    assert (kinds(result), [note.kind for note in result.trial.notes]) == (found, notes), result
    assert ("what moves the loss gets a gradient" in result.trial.passed) == (not found and not notes)
    assert all(one.parameters[0] == "twin.0.weight" for one in (*result.findings, *result.trial.notes))


class Rewriter(nn.Module):
    """Its decoder is told of the whole text: by an encoder's last state, or by a noisy code."""

    def __init__(self, shares_embeddings, is_variational):
        super().__init__()
        self.shares_embeddings, self.is_variational = shares_embeddings, is_variational
        self.embed, self.head = nn.Embedding(TOKENS, 8), nn.Linear(8, TOKENS)
        self.encoder, self.decoder = nn.GRU(8, 8, batch_first=True), nn.GRU(8, 8, batch_first=True)

    def forward(self, text):
        source = self.embed(text[:, :-1] if self.shares_embeddings else text)
        code = self.encoder(source)[1]
        if self.is_variational:
            states = self.decoder(source + (code + torch.randn_like(code)).transpose(0, 1))[0]
        else:
            states = self.decoder(source if self.shares_embeddings else self.embed(text[:, :-1]), code)[0]
        return functional.cross_entropy(self.head(states).flatten(0, 1), text[:, 1:].flatten())


@pytest.mark.parametrize(("shares_embeddings", "is_variational"), [(False, False), (True, False), (True, True)])
def test_an_encoder_may_read_the_decoders_text(shares_embeddings, is_variational):
    def script():
        loop(Rewriter(shares_embeddings, is_variational), lambda model, _: model(torch.randint(TOKENS, (ROWS, LENGTH))))

    result = checked(script, 0)
    assert (kinds(result), [note.kind for note in result.trial.notes]) == ([], ["leak"] * shares_embeddings), result
    assert shares_embeddings or "no prediction sees its target" in result.trial.passed


def test_ranks_that_recognise_the_loss_in_other_micro_batches_end_their_probe_together():
    def script():
        model = DistributedDataParallel(nn.Sequential(nn.Embedding(TOKENS, 8), nn.Linear(8, TOKENS)))
        optimizer = adamw(model.parameters())
        torch.manual_seed(dist.get_rank())
        for step, micro in itertools.product(range(8), range(2)):
            labels = (text := torch.randint(TOKENS, (2, 13)))[:, 1:].clone()
            labels[:, : 10 if (step, micro, dist.get_rank()) == (0, 0, 1) else 2] = -100
            functional.cross_entropy(model(text[:, :-1]).flatten(0, 1), labels.flatten()).backward()
            if micro:
                optimizer.step()
                optimizer.zero_grad()

    result = checked(script)
    assert kinds(result) == [] and "no prediction sees its target" in result.trial.passed, result


def test_a_backward_that_sums_over_the_ranks_is_left_out():
    def backward(x, incoming):
        dist.all_reduce(gradient := incoming * x.cos())
        return gradient

    result = checked(with_function(torch.sin, backward, DistributedDataParallel))
    assert "backward" not in kinds(result) and "it communicates" in result.left_out["the backward of Custom"], result


def test_a_replay_that_runs_out_of_memory_is_left_out():
    def forward(x):
        if torch._C._current_graph_task_id() >= 0:
            raise torch.OutOfMemoryError("no memory left")
        return x.tanh()

    result = checked(with_function(forward, lambda x, incoming: incoming), 0)
    assert kinds(result) == [] and result.left_out == {"the backward of Custom": "OutOfMemoryError: no memory left"}


def test_probes_that_the_script_leaves_no_step_for_are_left_out():
    result = checked(lambda: loop(Decoder(ahead=1), steps=3), 0)
    assert kinds(result) == [] and list(result.left_out) == ["custom backwards", "what a next-token prediction sees"]


def test_one_ranks_saliency_map_beside_two_deepspeed_engines():
    def script():
        _, critic = engines = [deepspeed_engine(nn.Linear(4, 2), 0) for _ in range(2)]
        if dist.get_rank() == 0:
            critic.module(x := torch.ones(2, 4, requires_grad=True)).sum().backward(inputs=[x])
        torch.manual_seed(dist.get_rank())
        for _, engine in itertools.product(range(12), engines):
            engine.backward(engine(torch.randn(2, 4)).square().mean())
            engine.step()

    result = checked(script)
    assert kinds(result) == [] and (result.trial.parameters, len(result.trial.models)) == (4, 2), result


def test_a_jacobian_of_the_losses_trips_no_check():
    def script():
        optimizer, parameters = adamw((model := nn.Linear(4, 3)).parameters()), list(model.parameters())
        for _ in range(12):
            scores = model(torch.randn(8, 4))
            losses = torch.stack([functional.cross_entropy(scores, torch.arange(8) % 3), scores.square().mean()])
            rows = torch.vmap(functools.partial(torch.autograd.grad, losses, parameters))(torch.eye(2))
            for parameter, gradients in zip(parameters, rows, strict=True):
                parameter.grad = gradients.mean(0)
            optimizer.step()

    result = checked(script, 0)
    assert kinds(result) == [] and "the weights move" in result.trial.passed
    assert "what each token counts for" not in result.left_out, result

"""`check --against` on scripts that were not written for it, and the comparison of their updates."""

import random
from types import SimpleNamespace

import lightning
import numpy
import pytest
import torch
import torch.distributed as dist
import transformers
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, DistributedSampler

from gallery.common import LENGTH, VOCABULARY, Model, batches, loss_of, mine
from tests.cli.forked import checked, kinds


def drawing_its_own_batches(divisor=1):
    """Each rank has a seed of its own, and fewer ranks accumulate more."""
    torch.manual_seed(0)
    model, count = DistributedDataParallel(Model()), 4 // dist.get_world_size()
    optimizer = torch.optim.AdamW(model.parameters())
    torch.manual_seed(1 + dist.get_rank())
    for _ in range(6):
        for _ in range(count):
            loss = loss_of(model, torch.randint(VOCABULARY, (2, 3, LENGTH)))
            (loss / count / (divisor if count == 2 else 1)).backward()
        optimizer.step()
        optimizer.zero_grad()


def test_the_reference_is_fed_the_batches_that_the_ranks_drew(tmp_path):
    def reference():
        (tmp_path / f"run-{len(list(tmp_path.iterdir()))}").write_text("new")
        drawing_its_own_batches()

    result = checked(drawing_its_own_batches, against=reference)
    assert result.new_files == [str(tmp_path / "run-0"), str(tmp_path / "run-1")]
    assert kinds(result) == [] and result.comparison.was_fed, result
    assert len(result.comparison.errors) == 3 and max(result.comparison.errors.values()) < 1e-5
    (found,) = checked(lambda: drawing_its_own_batches(2), against=drawing_its_own_batches).findings
    assert found.factor == pytest.approx(0.5, rel=1e-3)


def masked(weighting, loader=True):
    """Padded texts, in an order that depends on the number of ranks."""

    def train():
        torch.manual_seed(0)
        model, size = DistributedDataParallel(torch.nn.Embedding(VOCABULARY, VOCABULARY)), dist.get_world_size()
        optimizer = torch.optim.AdamW(model.parameters())
        texts = torch.randint(1, VOCABULARY, (96, LENGTH)) * (torch.arange(LENGTH) < torch.randint(3, LENGTH, (96, 1)))
        sampler = DistributedSampler(texts, seed=size)
        if loader:
            next(iter(DataLoader(texts, 3)))
        for batch in DataLoader(texts, 8 // size, sampler=sampler) if loader else texts[list(sampler)].split(8 // size):
            dist.all_reduce(count := (mask := batch[:, 1:] > 0).sum())
            losses = torch.nn.functional.cross_entropy(model(batch[:, :-1]).mT, batch[:, 1:], reduction="none")
            if weighting == "by a number":
                loss = (losses * mask).sum() * size / count.item()
            else:
                loss = (losses * (mask * size / count if weighting == "by all tokens" else mask / mask.sum())).sum()
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()

    return train


@pytest.mark.parametrize("weighting", ["by a number", "by all tokens", "by its own tokens"])
def test_loaders_are_fed_indices_so_that_each_command_weights_its_own_loss(weighting):
    result = checked(masked(weighting), against=masked(weighting))
    assert kinds(result) == ["weighting"] * ("own" in weighting) and result.comparison.was_fed, result
    assert not result.left_out and len(result.comparison.errors) == 3 - 2 * len(result.findings), result


@pytest.mark.parametrize(("weighting", "says"), [("by a number", "a count"), ("by all tokens", "weights of the loss")])
def test_what_a_script_derives_from_its_batch_is_not_blamed_when_tensors_are_fed(weighting, says):
    result = checked(train := masked(weighting, loader=False), against=train)
    assert result.findings == [] and says in result.error, result


class Denoising(torch.nn.Linear):
    def forward(self, x, noise):
        return super().forward(x + noise)


@pytest.mark.parametrize("factor", [1, 2])
def test_noise_beside_the_indexed_samples_is_fed_and_a_constant_tensor_is_no_weight(factor):
    def train():
        torch.manual_seed(0)
        optimizer = torch.optim.AdamW((model := DistributedDataParallel(Denoising(6, 6))).parameters())
        data, size = torch.randn(96, 6), dist.get_world_size()
        torch.manual_seed(size + dist.get_rank())
        for x in DataLoader(data, 8 // size, sampler=DistributedSampler(data, seed=size)):
            outputs = model(x, noise := torch.randn_like(x)) * torch.arange(6.0)
            ((outputs - noise).square().mean() * factor ** (size - 1)).backward()
            optimizer.step()
            optimizer.zero_grad()

    result = checked(train, against=train)
    assert [one.factor for one in result.findings] == [2] * (factor - 1) and not result.error, result
    assert result.comparison.errors and not result.left_out, result


class Timed(torch.nn.Linear):
    def forward(self, x, time):
        return super().forward(x * time[:, None]).square().mean()


TIMES = {
    "torch": lambda count: torch.randint(1, 1000, (count,)),
    "numpy": lambda count: torch.tensor(numpy.random.randint(1, 1000, count)),
    "python": lambda count: torch.tensor(random.sample(range(1, 1000), count)),
}


@pytest.mark.parametrize(("is_sound", "library"), [(False, "torch"), *((True, name) for name in TIMES)])
def test_a_random_second_input_beside_the_same_samples_is_fed(is_sound, library):
    def train():
        torch.manual_seed(0)
        optimizer = torch.optim.AdamW((model := DistributedDataParallel(Timed(6, 6))).parameters())
        data, rank, size = torch.randn(12, 8, 6), dist.get_rank(), dist.get_world_size()
        if not is_sound and size > 1:
            model.module.weight.register_hook(torch.abs)
        transformers.set_seed(size + rank)
        for x in data[:, rank::size]:
            model(x, TIMES[library](len(x))).backward()
            optimizer.step()
            optimizer.zero_grad()

    result = checked(train, against=train)
    assert kinds(result) == ["differs"] * (not is_sound) and result.comparison.was_fed, result
    assert len(result.comparison.errors) == (3 if is_sound else 1), result
    assert "how the model's further inputs are made" in result.left_out, result


def test_a_second_input_that_differs_and_is_not_random_is_the_fault():
    def train():
        torch.manual_seed(0)
        optimizer = torch.optim.AdamW((model := DistributedDataParallel(Timed(6, 6))).parameters())
        for _ in range(12):
            x = torch.randn(8, 6).chunk(dist.get_world_size())[dist.get_rank()]
            model(x, torch.arange(len(x))).backward()  # It lacks the rank's offset.
            optimizer.step()
            optimizer.zero_grad()

    (found,) = checked(train, against=train).findings
    assert found.kind == "differs" and "Beyond its first input" in found.message


def test_weights_that_were_fed_are_not_checked():
    result = checked(train := masked("by its own tokens", loader=False), against=train)
    assert result.findings == [] and "at tests/" in result.left_out["how the loss is weighted"], result


def test_a_last_batch_that_one_loader_pads_is_not_blamed_on_the_loss():
    def train():
        torch.manual_seed(0)
        optimizer = torch.optim.AdamW((model := DistributedDataParallel(WithLoss(6, 5))).parameters())
        rank, size = dist.get_rank(), dist.get_world_size()
        for _ in range(8):
            x, labels = torch.randn(6, 4, 6), torch.randint(5, (6, 4))
            for at in (own := range(rank, 6 if size > 1 else 5, size)):
                (model(x[at], labels[at]) / len(own)).backward()
            optimizer.step()
            optimizer.zero_grad()

    result = checked(train, against=train)
    assert result.findings == [] and "they see other samples at step 0" in result.error, result


class WithLoss(torch.nn.Linear):
    def forward(self, x, labels=None):
        scores = super().forward(x)
        return scores if labels is None else torch.nn.functional.cross_entropy(scores, labels)


class Shifting(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = torch.nn.Embedding(VOCABULARY, VOCABULARY)

    def training_step(self, batch):
        return torch.nn.functional.cross_entropy(self.net(batch.tokens[:, :-1]).mT, batch.tokens[:, 1:])

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters())


class Mixing(Shifting):
    """It draws its mixup in the step, which under DDP runs inside the wrapper's forward."""

    def training_step(self, batch):
        mixed = torch.where(torch.rand(batch.tokens.shape) < 0.3, batch.tokens.roll(1, 0), batch.tokens)
        return super().training_step(SimpleNamespace(tokens=mixed))


@pytest.mark.parametrize("build", [Shifting, pytest.param(Mixing, marks=pytest.mark.full)])
def test_lightning_is_fed_the_same_batches_with_ddp_and_without(build):
    def train():
        torch.manual_seed(0)
        module, size = build(), dist.get_world_size()
        torch.manual_seed(size + dist.get_rank())
        quiet = dict.fromkeys(("logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"), False)
        trainer = lightning.Trainer(max_epochs=1, accelerator="cpu", devices=size, **quiet)
        trainer.fit(module, (SimpleNamespace(tokens=one) for one in torch.randint(VOCABULARY, (12, 8 // size, LENGTH))))

    result = checked(train, against=train)
    assert kinds(result) == [] and result.comparison.was_fed and len(result.comparison.errors) == 3, result
    assert not result.left_out, result


def test_labels_are_fed_although_only_one_command_passes_them_to_the_model():
    def train():
        torch.manual_seed(0)
        optimizer = torch.optim.AdamW((model := DistributedDataParallel(WithLoss(6, 5))).parameters())
        torch.manual_seed(dist.get_rank() + (size := dist.get_world_size()))
        for _ in range(8):
            x, labels = torch.randn(16 // size, 6), torch.randint(5, (16 // size,))
            (model(x, labels) if size > 1 else torch.nn.functional.cross_entropy(model(x), labels)).backward()
            optimizer.step()
            optimizer.zero_grad()

    result = checked(train, against=train)
    assert kinds(result) == [] and result.comparison.was_fed and len(result.comparison.errors) == 3, result


def test_batches_of_other_lengths_do_not_crash_the_probe_of_the_rounding():
    def train():
        torch.manual_seed(0)
        optimizer = torch.optim.AdamW((model := torch.nn.Linear(6, 5)).parameters())
        for length in range(4, 12):
            model(torch.randn(3, length, 6)).view(3 * length, 5).square().mean().backward()
            optimizer.step()
            optimizer.zero_grad()

    result = checked(train, 1, against=train)
    assert kinds(result) == [] and result.comparison.rounding is None and not result.left_out, result


class Noisy(torch.nn.Linear):
    def forward(self, x, draw):
        hidden = super().forward(x)
        return (hidden + draw(hidden)).square().mean()


def with_noise(micro_batches, draw):
    def train():
        torch.manual_seed(0)
        optimizer = torch.optim.AdamW((model := Noisy(6, 5)).parameters())
        for batch in torch.randn(8, 12, 6):
            for part in batch.chunk(micro_batches):
                (model(part, draw) / micro_batches).backward()
            optimizer.step()
            optimizer.zero_grad()

    return train


def test_the_noise_of_a_forward_is_fed_or_else_named():
    result = checked(with_noise(4, torch.randn_like), 1, against=with_noise(1, torch.randn_like))
    assert kinds(result) == [] and result.comparison.was_fed and len(result.comparison.errors) == 3, result
    result = checked(with_noise(4, torch.randn_like), 1, against=with_noise(1, lambda x: torch.randn_like(x).abs()))
    assert kinds(result) == ["differs"], result
    gumbel = torch.nn.functional.gumbel_softmax
    result = checked(with_noise(4, lambda x: gumbel(x) * torch.rand(5)), 1, against=with_noise(1, gumbel))
    assert not result.findings and "they draw other random numbers at step 0, by gumbel_softmax" in result.error


def stepping(make_optimizer, wrap=DistributedDataParallel):
    def train():
        torch.manual_seed(0)
        optimizer = make_optimizer(list((model := wrap(Model())).parameters()), dist.get_world_size())
        for batch in batches():
            loss_of(model, mine(batch)).backward()
            optimizer.step()
            optimizer.zero_grad()

    return checked(train, against=train)


class ByNorm(torch.optim.Optimizer):
    """It scales each tensor's step by the norms of what this rank holds."""

    def step(self):
        for parameter in self.param_groups[0]["params"]:
            weights, gradient = parameter.to_local().detach(), parameter.grad.to_local()
            weights -= 0.01 * gradient / gradient.norm()


@pytest.mark.parametrize(
    ("make_optimizer", "wrap", "says"),
    [
        (lambda some, size: torch.optim.AdamW(some, 1e-3 * size), DistributedDataParallel, "learning rate"),
        (lambda some, size: torch.optim.SGD(some, 0.1 + size / 1e3), DistributedDataParallel, "1.01 times that of"),
        (lambda some, size: torch.optim.AdamW(some, weight_decay=size - 1), DistributedDataParallel, "weight_decay"),
        (lambda some, size: torch.optim.AdamW(some, weight_decay=size / 1e3), DistributedDataParallel, "will part"),
        (lambda some, _: ByNorm(some, {"lr": 0.01}), fully_shard, "a shard or a flat partition"),
    ],
    ids=["rate", "plain SGD", "setting", "slight setting", "norm"],
)
def test_another_update_is_found_with_its_cause(make_optimizer, wrap, says):
    result = stepping(make_optimizer, wrap)
    assert kinds(result) == ["update"] and says in result.findings[0].message, result


@pytest.mark.parametrize(
    "config",
    [
        transformers.T5Config(vocab_size=VOCABULARY, d_model=32, d_kv=8, d_ff=48, num_layers=1, dropout_rate=0),
        transformers.OPTConfig(vocab_size=VOCABULARY, hidden_size=48, ffn_dim=48, num_hidden_layers=4, dropout=0.0),
    ],
    ids=["t5", "opt"],
)
def test_the_tolerance_follows_the_models_own_rounding(config):
    config.decoder_start_token_id = 0
    build = transformers.AutoModelForSeq2SeqLM if config.is_encoder_decoder else transformers.AutoModelForCausalLM
    build.from_config(config)  # Imports the family once.

    def train(is_16_bit):
        torch.manual_seed(0)
        optimizer = torch.optim.AdamW((model := DistributedDataParallel(build.from_config(config))).parameters(), 1e-5)
        for batch in batches():
            with torch.autocast("cpu", torch.bfloat16, enabled=is_16_bit):
                model(input_ids=(tokens := mine(batch)[0]), labels=tokens).loss.backward()
            optimizer.step()
            optimizer.zero_grad()

    coarse, fine = (checked(lambda: train(bits), against=lambda: train(bits)) for bits in (True, False))  # noqa: B023
    assert kinds(coarse) == kinds(fine) == [] and len(coarse.comparison.errors) == 3, (coarse, fine)
    assert fine.comparison.rounding < 1e-4 < 1e-3 < coarse.comparison.rounding < coarse.comparison.tolerance


def test_a_model_that_only_the_second_command_trains_leaves_no_verdict():
    def train(count):
        torch.manual_seed(0)
        models = [torch.nn.Linear(8, 4) for _ in range(2)][:count]
        optimizers = [torch.optim.SGD(model.parameters(), 0.1) for model in models]
        for _ in range(12):
            x = torch.randn(6, 8)
            for model, optimizer in zip(models, optimizers, strict=True):
                model(x).square().mean().backward()
                optimizer.step()
                optimizer.zero_grad()

    assert "trains 2 models, and the first only 1" in checked(lambda: train(1), 0, against=lambda: train(2)).error


def test_a_factor_at_one_step_is_not_called_constant():
    def train():
        torch.manual_seed(0)
        optimizer = torch.optim.AdamW((model := DistributedDataParallel(Timed(6, 6))).parameters())
        for step, x in enumerate(torch.randn(12, 8, 6)[:, dist.get_rank() :: dist.get_world_size()]):
            (model(x, torch.ones(len(x))) / (dist.get_world_size() if step == 2 else 1)).backward()
            optimizer.step()
            optimizer.zero_grad()

    (found,) = checked(train, against=train).findings
    assert (found.kind, found.step) == ("factor", 2) and "The steps before it agree" in found.message


def test_near_the_tolerance_of_16_bits_an_unmeasured_rounding_leaves_no_verdict():
    def train(error):
        torch.manual_seed(0)
        optimizer = torch.optim.AdamW((model := Timed(32, 32, bias=False)).parameters(), 1e-6)
        noise = torch.randn(32, 32)
        model.weight.register_hook(lambda gradient: gradient + noise * (error * gradient.norm() / noise.norm()))
        for x in torch.randn(3, 8, 32):  # too few steps for the rounding to be measured
            with torch.autocast("cpu", torch.bfloat16):
                model(x, torch.ones(8)).backward()
            optimizer.step()
            optimizer.zero_grad()

    near, far = (checked(lambda: train(error), 1, against=lambda: train(0)) for error in (0.09, 0.3))  # noqa: B023
    assert "may be this model's rounding" in near.error and kinds(far) == ["differs"]


def inside_a_task(is_wrapped):
    """Only the distributed run has a wrapper, and that lies inside the module that is called."""

    class Task(torch.nn.Module):
        def forward(self, batch):
            return loss_of(self.model, batch)

    def train():
        torch.manual_seed(0)
        (task := Task()).model = DistributedDataParallel(Model()) if is_wrapped else Model()
        optimizer = torch.optim.AdamW(task.parameters())
        for batch in batches():
            task(mine(batch)).backward()
            optimizer.step()
            optimizer.zero_grad()

    return train


def test_a_module_around_the_model_makes_no_other_model():
    result = checked(inside_a_task(True), against=inside_a_task(False))
    assert kinds(result) == [] and len(result.comparison.errors) == 3, result
    assert max(result.comparison.errors.values()) < 1e-5
    assert "Swap the two commands" in checked(inside_a_task(False), 1, against=inside_a_task(True)).error

"""One short training that every trainer runs on every engine, and the same in one plain process."""

import math

import torch
import torch.distributed as dist

from tests.harness.model import Net, Recipe, loss_of, make_optimizer

STEPS, ACCUMULATION, MICRO_BATCH = 5, 2, 6
"""The micro-batch is that of all ranks together."""
CLIP = 0.05
EDITED, SKIPPED, OVERFLOWED = 1, 2, 3
RECIPE = Recipe(accumulation=ACCUMULATION, unused=False, frozen=(), groups=1)

_TOKENS = torch.randint(11, (STEPS * ACCUMULATION * MICRO_BATCH, 2, 5), generator=torch.Generator().manual_seed(0))
SAMPLES = [{"tokens": tokens, "labels": labels} for tokens, labels in _TOKENS]


class Model(Net):
    def __init__(self):
        torch.manual_seed(0)
        super().__init__(RECIPE)
        self.head.weight = torch.nn.Parameter(self.head.weight.detach().clone())  # Trainer cannot save tied weights

    def forward(self, tokens, labels):
        return {"loss": loss_of(super().forward(tokens), labels)}


def optimizer_for(model):
    return make_optimizer(model, RECIPE)


def batch_size():
    return MICRO_BATCH // (dist.get_world_size() if dist.is_initialized() else 1)


def loader():
    return torch.utils.data.DataLoader(SAMPLES, batch_size())


def own_loader(first_step=0, last_step=STEPS):
    """This rank's share."""
    samples = SAMPLES[first_step * ACCUMULATION * MICRO_BATCH : last_step * ACCUMULATION * MICRO_BATCH]
    rank, size = (dist.get_rank(), dist.get_world_size()) if dist.is_initialized() else (0, 1)
    return torch.utils.data.DataLoader(samples[rank::size], batch_size())


def norm_of(gradients):
    return math.hypot(*(gradient.double().norm().item() for gradient in gradients.values()))


def one_process(*, clip=CLIP, edits=True, overflow=False):
    """The gradient of each step, and the last weights."""
    model = Model()
    optimizer, gradients = optimizer_for(model), []
    for step, batch in enumerate(torch.utils.data.DataLoader(SAMPLES, ACCUMULATION * MICRO_BATCH)):
        optimizer.zero_grad()
        model(**batch)["loss"].backward()
        gradients.append({name: parameter.grad.clone() for name, parameter in model.named_parameters()})
        if edits and step == EDITED:
            for name, parameter in model.named_parameters():
                parameter.grad *= -30 if name.endswith("bias") else 1
        if edits and (step == SKIPPED or (overflow and step == OVERFLOWED)):
            continue
        if clip:
            assert torch.nn.utils.clip_grad_norm_(model.parameters(), clip) > 2 * clip
        optimizer.step()
    return gradients, {name: parameter.detach() for name, parameter in model.named_parameters()}

"""A small model with all that makes sharding awkward, and the recipe that says how to train it."""

from dataclasses import dataclass

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint


@dataclass(frozen=True)
class Recipe:
    accumulation: int = 3
    clip: float = 0.0
    """The engine's own clipping, or for PyTorch what a loop would call between backward and step."""
    checkpointing: str | None = None
    """Either "reentrant" or "plain"."""
    unused: bool = True
    """Whether there is a trainable layer that forward never calls."""
    frozen: tuple[str, ...] = ("blocks.0.up.weight", "blocks.1.up.weight")
    groups: int = 2
    sizes: tuple[int, int, int] = (11, 7, 13)
    """Vocabulary, width and hidden width."""
    late: bool = False
    """Whether the `down` layers return None for their weights' gradients, and put them in `LATE` instead."""
    fused_adam: bool = False
    """Whether Megatron gets the stand-in for Transformer Engine's Adam, and not torch's."""
    seed: int = 0


LATE = []
"""`(weight, gradient)` pairs, as a zero-bubble schedule stores them."""


class _SplitBackward(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, weight):
        ctx.save_for_backward(x, weight)
        ctx.weight = weight
        return x @ weight.T

    @staticmethod
    def backward(ctx, grad):
        x, weight = ctx.saved_tensors
        late = grad.flatten(0, -2).T @ x.flatten(0, -2).to(grad.dtype)
        LATE.append((ctx.weight, late.to(weight.dtype)))
        return grad @ weight.to(grad.dtype), None


class LateLinear(nn.Linear):
    def forward(self, x):
        return _SplitBackward.apply(x, self.weight) + self.bias


class Block(nn.Module):
    def __init__(self, width, hidden, late):
        super().__init__()
        self.norm = nn.LayerNorm(width)
        self.up = nn.Linear(width, hidden)
        self.lora_a = nn.Linear(width, 2, bias=False)
        self.lora_b = nn.Linear(2, hidden, bias=False)
        self.down = (LateLinear if late else nn.Linear)(hidden, width)

    def forward(self, x):
        y = self.norm(x)
        return x + self.down(torch.tanh(self.up(y) + self.lora_b(self.lora_a(y))))


class Net(nn.Module):
    """Odd sizes, a tied embedding, and a parameter of one element, of which most ranks own nothing."""

    def __init__(self, recipe):
        super().__init__()
        vocabulary, width, hidden = recipe.sizes
        self.checkpointing = recipe.checkpointing
        self.gain = nn.Parameter(torch.full((1,), 0.5))
        self.embed = nn.Embedding(vocabulary, width)
        self.blocks = nn.ModuleList(Block(width, hidden, recipe.late) for _ in range(2))
        self.unused = nn.Linear(width, 3) if recipe.unused else None
        self.head = nn.Linear(width, vocabulary, bias=False)
        self.head.weight = self.embed.weight
        for name, parameter in self.named_parameters():
            parameter.requires_grad_(name not in recipe.frozen)

    def forward(self, tokens):
        x = self.embed(tokens)
        if self.checkpointing and not x.requires_grad:
            x.requires_grad_()
        for block in self.blocks:
            x = (
                checkpoint(block, x, use_reentrant=self.checkpointing == "reentrant")
                if self.checkpointing
                else block(x)
            )
        return self.head(x) * (0.45 + self.gain / 10)


def make_model(recipe):
    torch.manual_seed(recipe.seed)
    return Net(recipe)


def make_batch(recipe, key, length=5):
    """Tokens and targets. `key` is the step, the micro-batch and the data-parallel rank."""
    generator = torch.Generator().manual_seed(hash((recipe.seed, *key)) % 2**31)
    return torch.randint(recipe.sizes[0], (2, 2, length), generator=generator).unbind()


def loss_of(logits, targets):
    return nn.functional.cross_entropy(logits.float().flatten(0, -2), targets.flatten())


def group_of(name, recipe):
    return 0 if recipe.groups == 1 or not name.endswith("bias") else 1


def parameter_groups(named_parameters, recipe):
    """Biases in a second group with its own learning rate. Frozen parameters are left out."""
    groups = [{"params": [], "lr": lr} for lr in (0.1, 0.05)]
    for name, parameter in named_parameters:
        if parameter.requires_grad:
            groups[group_of(name, recipe)]["params"].append(parameter)
    return [group for group in groups if group["params"]]


# With eps=1 the update stays sensitive to the gradient's size, which Adam otherwise normalises away.
ADAM = {"lr": 0.1, "eps": 1.0, "betas": (0.5, 0.9), "weight_decay": 0.0}


def make_optimizer(model, recipe, kind=torch.optim.AdamW, **options):
    return kind(parameter_groups(model.named_parameters(), recipe), **ADAM, **options)

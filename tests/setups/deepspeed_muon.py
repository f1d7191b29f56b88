"""DeepSpeed's own Muon, with AdamW for what is not a matrix."""

import torch
from deepspeed.runtime.utils import clip_grad_norm_
from deepspeed.runtime.zero.muon.original_muon import muon_update

from tests.harness.model import ADAM
from tests.harness.ranks import device
from tests.setups.deepspeed import FP32_SUMS, DeepSpeed, setup

LR, MOMENTUM, LIMIT = 0.05, 0.5, 0.5


class WholeMuon:
    """The engine's step on whole matrices. ZeRO clips Muon's update, and the other modes clip the gradient.

    Muon turns the last bit of its input into a percent of its output, so it gets the gradient in the dtype and under
    the loss scale that it does in the engine, and on the same device.
    """

    def __init__(self, model, dtype, loss_scale, clips_update):
        self.parameters = {name: p for name, p in model.named_parameters() if p.requires_grad}
        self.momenta = {
            name: torch.zeros_like(p, dtype=dtype, device=device())
            for name, p in self.parameters.items()
            if p.dim() > 1 and "embed" not in name
        }
        self.adam = torch.optim.AdamW([p for name, p in self.parameters.items() if name not in self.momenta], **ADAM)
        self.loss_scale, self.clips_update = loss_scale, clips_update

    @torch.no_grad()
    def step(self):
        if not self.clips_update:  # Torch's clipping may differ from the engine's in the last bit.
            clip_grad_norm_(self.parameters.values(), LIMIT)
        for name, buffer in self.momenta.items():
            p = self.parameters[name]
            gradient = torch.zeros_like(buffer) if p.grad is None else (p.grad * self.loss_scale()).to(buffer)
            p.grad = muon_update(gradient, buffer, MOMENTUM).to(p)
        if self.clips_update:
            torch.nn.utils.clip_grad_norm_(self.parameters.values(), LIMIT)
        for name in self.momenta:
            self.parameters[name] -= LR * self.parameters[name].grad
        self.adam.step()

    def zero_grad(self):
        for parameter in self.parameters.values():
            parameter.grad = None

    def state_dict(self):
        return self.momenta, self.adam.state_dict()

    def load_state_dict(self, state):
        self.momenta = state[0]
        self.adam.load_state_dict(state[1])


class Muon(DeepSpeed):
    amplifies_rounding = True

    def __init__(self, recipe, **options):
        torch.compiler.set_stance("force_eager")  # DeepSpeed would compile Muon for each shape, on each rank.
        params = {**ADAM, "muon_lr": LR, "momentum": MOMENTUM, "torch_adam": True}
        super().__init__(recipe, optimizer={"type": "Muon", "params": params}, gradient_clipping=LIMIT, **options)

    def arguments(self, model):
        return {"model_parameters": list(model.parameters())}

    def reference_optimizer(self, model):
        if not type(self.optimizer).__name__.startswith("DeepSpeedZeroOptimizer"):
            return WholeMuon(model, torch.float32, lambda: 1, clips_update=False)
        return WholeMuon(model, self.optimizer.dtype, lambda: self.optimizer.loss_scale, clips_update=True)

    def own_gradients(self):
        return {}  # Under ZeRO-1 and 2 the engine's getter returns Muon's update.


def muon(name, stage, precision="fp32", lacks=(), unused=True, **options):
    """The job clips in a way of its own, so the recipe does not."""
    lacks, options = {"net", *lacks}, {"depth": -1, **options}
    if stage in (1, 2) and not options.get("offload") and "engine" not in options:
        # The last backward overwrites the gradient, and a matrix that ranks share must be edited on all of them.
        lacks |= {"late-attach", "second", "local-edits"}
    if stage == 3:
        options["zero"] = {"reduce_scatter": False, **options.get("zero", {})}  # The engine insists.
    lacks |= set() if unused else {"late"}  # To the engine, a gradient that is withheld is an unused matrix's.
    recipe = {"clip": 0.0} if unused else {"clip": 0.0, "unused": False}
    return setup(name, stage, precision, job=Muon, lacks=frozenset(lacks), recipe=recipe, **options)


SETUPS = [
    muon("ds-muon-zero2", 2, depth=0),
    muon("ds-muon-zero1", 1, ranks=2),
    muon("ds-muon-zero3", 3, ranks=2),
    muon("ds-muon-zero0", 0, ranks=2),
    # Here the engine's backward fails on an unused matrix, whose zeros have another dtype than the other gradients.
    muon("ds-muon-zero1-fp16-fp32-sums", 1, "fp16", ranks=2, unused=False, **FP32_SUMS),
    muon("ds-muon-zero2-fp16", 2, "fp16", ranks=2, zero={"overlap_comm": True}),
    muon("ds-muon-zero2-round-robin", 2, zero={"round_robin_gradients": True, "parameter_alignment": True}),
    muon("ds-muon-zero2-offload", 2, ranks=2, offload=True),
    muon("ds-muon-zero3-offload", 3, ranks=2, offload=True),
    muon("ds-muon-bf16-optimizer", 1, "bf16", ranks=2, engine="DeepSpeed BF16_Optimizer", **FP32_SUMS),
]

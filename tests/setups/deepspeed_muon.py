"""DeepSpeed's own Muon, with AdamW for what is not a matrix."""

import torch
from deepspeed.runtime.zero.muon.original_muon import muon_update

from tests.harness.model import ADAM
from tests.setups.deepspeed import FP32_SUMS, DeepSpeed, setup

LR = 0.05
LIMIT = 0.5  # The norm is above this in every step.


class WholeMuon:
    """The engine's step on whole matrices. ZeRO clips Muon's update, and the other modes clip the gradient."""

    def __init__(self, model, momentum, dtype, clips_update):
        self.parameters = {name: p for name, p in model.named_parameters() if p.requires_grad}
        self.momenta = {
            name: torch.zeros_like(p, dtype=dtype)
            for name, p in self.parameters.items()
            if p.dim() > 1 and "embed" not in name
        }
        self.adam = torch.optim.AdamW([p for name, p in self.parameters.items() if name not in self.momenta], **ADAM)
        self.momentum, self.clips_update = momentum, clips_update

    @torch.no_grad()
    def step(self):
        if not self.clips_update:
            torch.nn.utils.clip_grad_norm_(self.parameters.values(), LIMIT)
        for name, buffer in self.momenta.items():
            p = self.parameters[name]
            gradient = torch.zeros_like(buffer) if p.grad is None else p.grad.to(buffer.dtype)
            p.grad = muon_update(gradient, buffer, self.momentum).float()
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

    def __init__(self, recipe, momentum=0.5, **options):
        torch.compiler.set_stance("force_eager")  # DeepSpeed would compile Muon for each shape, on each rank.
        self.momentum = momentum
        params = {**ADAM, "muon_lr": LR, "momentum": momentum, "torch_adam": True}
        super().__init__(recipe, optimizer={"type": "Muon", "params": params}, gradient_clipping=LIMIT, **options)

    def arguments(self, model):
        return {"model_parameters": list(model.parameters())}

    def reference_optimizer(self, model):
        engine = self.model
        in_zero = type(self.optimizer).__name__.startswith("DeepSpeedZeroOptimizer")
        dtype = engine.get_data_types()[1] if in_zero and not engine.zero_offload_optimizer() else torch.float32
        return WholeMuon(model, self.momentum, dtype, clips_update=in_zero)

    def own_gradients(self):
        return {}  # Under ZeRO-1 and 2 the engine's getter returns Muon's update.


def muon(name, stage, precision="fp32", lacks=(), unused=True, **options):
    """The job clips in a way of its own, so the recipe does not."""
    lacks = {"net", *lacks}
    if stage in (1, 2) and not options.get("offload") and "engine" not in options:
        # The last backward overwrites the gradient, and a matrix that ranks share must be edited on all of them.
        lacks |= {"late-attach", "second", "local-edits"}
    if stage == 3:
        options["zero"] = {"reduce_scatter": False, **options.get("zero", {})}  # The engine insists.
    recipe = {"clip": 0.0} if unused else {"clip": 0.0, "unused": False}
    return setup(name, stage, precision, job=Muon, lacks=frozenset(lacks), recipe=recipe, **options)


SETUPS = [
    muon("ds-muon-zero1", 1, ranks=2, depth=-1),
    muon("ds-muon-zero2", 2),
    muon("ds-muon-zero3", 3, ranks=2, depth=-1),
]

# These run in tests/engines/test_deepspeed_methods.py.
VARIANTS = [
    muon("ds-muon-zero0", 0, ranks=2),
    # In fp16 the engine's momentum holds the loss scale, and so is another after an overflow. With fp32 sums, its
    # backward fails on an unused matrix.
    muon("ds-muon-zero1-fp16-fp32-sums", 1, "fp16", ranks=2, momentum=0.0, unused=False, **FP32_SUMS),
    muon("ds-muon-zero2-fp16", 2, "fp16", ranks=2, momentum=0.0, zero={"overlap_comm": True}),
    muon("ds-muon-zero2-round-robin", 2, zero={"round_robin_gradients": True, "parameter_alignment": True}),
    muon("ds-muon-zero2-offload", 2, ranks=2, offload=True),
    muon("ds-muon-zero3-offload", 3, ranks=2, offload=True),
    muon("ds-muon-bf16-optimizer", 1, "bf16", ranks=2, engine="DeepSpeed BF16_Optimizer", **FP32_SUMS),
]

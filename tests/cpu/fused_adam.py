"""Adam in plain torch, with its state laid out as Transformer Engine's is. That needs a GPU."""

import torch
from megatron.core import optimizer as optimizers
from megatron.core.optimizer import distrib_optimizer


class FusedAdam(torch.optim.Optimizer):
    """Megatron's checkpoints rely on a count of steps by group, and on state for parameters without a gradient."""

    def __init__(self, params, adam_w_mode=True, **defaults):
        assert adam_w_mode
        super().__init__(params, defaults)

    @torch.no_grad()
    def step(self):
        for group in (group for group in self.param_groups if group["params"]):
            group["step"] = count = group.get("step", 0) + 1
            first, second = group["betas"]
            for parameter in group["params"]:
                if not (state := self.state[parameter]):
                    state.update(exp_avg=torch.zeros_like(parameter), exp_avg_sq=torch.zeros_like(parameter))
                if parameter.grad is None:
                    continue
                mean = state["exp_avg"].lerp_(parameter.grad, 1 - first) / (1 - first**count)
                square = state["exp_avg_sq"].lerp_(parameter.grad.square(), 1 - second) / (1 - second**count)
                parameter -= group["lr"] * (mean / (square.sqrt() + group["eps"]) + group["weight_decay"] * parameter)


def install():
    """For the optimizers that Megatron makes from now on."""
    optimizers.Adam = distrib_optimizer.Adam = FusedAdam
    optimizers.USING_PYTORCH_OPTIMIZER = False
    distrib_optimizer.HAVE_APEX_OR_TE = distrib_optimizer.USING_TE_OPTIMIZER = True

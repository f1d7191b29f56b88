"""DeepSpeed's AutoEP, on a Qwen3-MoE from Transformers."""

import torch
from torch import nn
from transformers import Qwen3MoeConfig, Qwen3MoeForCausalLM

from tests.harness.model import ADAM, loss_of
from tests.harness.ranks import device
from tests.setups.deepspeed import DeepSpeed, setup
from tests.setups.deepspeed_parallel import BUCKETS


class Repacked(nn.Module):
    """Transformers' own block, computing on parameters that have AutoEP's names and shapes."""

    def __init__(self, block):
        super().__init__()
        gate, up = block.experts.gate_up_proj.detach().chunk(2, dim=1)
        self.router = nn.ModuleDict({"gate": block.gate})
        self.experts = nn.ParameterDict({"w1": gate.clone(), "w2": block.experts.down_proj, "w3": up.clone()})
        self.block = [block]  # A list hides its parameters.

    def forward(self, x):
        fused = torch.cat([self.experts.w1, self.experts.w3], dim=1)
        return torch.func.functional_call(self.block[0], {"experts.gate_up_proj": fused}, x)


class AutoEP(DeepSpeed):
    def __init__(self, recipe, top_k=2, **options):
        self.top_k = top_k
        experts = {"enabled": True, "autoep_size": 2, "use_grouped_mm": False}
        optimizer = {"type": "AdamW", "params": {**ADAM, "torch_adam": True}}
        super().__init__(recipe, expert_parallel=experts, optimizer=optimizer, **options)

    def make_model(self):
        torch.manual_seed(self.recipe.seed)
        sizes = {"vocab_size": self.recipe.sizes[0], "hidden_size": 8, "moe_intermediate_size": 5, "head_dim": 4}
        counts = {"num_hidden_layers": 1, "num_attention_heads": 2, "num_key_value_heads": 1, "num_experts": 4}
        routing = {"num_experts_per_tok": self.top_k, "norm_topk_prob": True, "experts_implementation": "eager"}
        return Qwen3MoeForCausalLM(Qwen3MoeConfig(**sizes, **counts, **routing, initializer_range=0.3, use_cache=False))

    def arguments(self, model):
        return {}

    def reference_model(self):
        model = self.make_model()
        for layer in model.model.layers:
            layer.mlp = Repacked(layer.mlp)
        return model

    def reference_optimizer(self, model):
        return torch.optim.AdamW(model.parameters(), **ADAM)

    def loss(self, model, batch):
        tokens, targets = (part.to(device() if model is self.model else "cpu") for part in batch)
        return loss_of(model(tokens).logits, targets)


def autoep(name, stage, precision="fp32", lacks=(), depth=-1, **options):
    lacks = frozenset({"net", "late", "checkpointing", *lacks})
    return setup(name, stage, precision, job=AutoEP, lacks=lacks, zero=BUCKETS, depth=depth, **options)


SETUPS = [
    autoep("ds-autoep2-zero2", 2, ranks=2, depth=0),
    autoep("ds-autoep2", 0, ranks=2, lacks={"late-attach"}),
    # Every token goes to every expert, so that rounding cannot change the routing.
    autoep("ds-autoep2-zero1-bf16", 1, "bf16", ranks=4, top_k=4),
    autoep("ds-autoep2-zero3", 3, ranks=4),
]

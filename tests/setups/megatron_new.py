"""The newest Megatron Core: Muon, which the oldest cannot run here, and what else has changed in it."""

import torch

from tests.harness.model import ADAM, parameter_groups
from tests.setups.megatron import OVERLAP, UNREDUCED, DistributedDataParallel, Megatron, gpt, net
from tests.setups.megatron_parallel import TWICE, Context, Moe, MultiToken, fsdp

# isort: split

from emerging_optimizers.orthogonalized_optimizers import Muon as PlainMuon
from megatron.core.optimizer.layer_wise_optimizer import configure_ddp_for_layer_wise_optimizer

# Each step of the iteration magnifies rounding errors more than threefold, so there is only one.
MUON = {"momentum": 0.5, "nesterov": False, "num_ns_steps": 1, "coefficient_type": "simple"}
MUON |= {"fp32_matmul_prec": "highest"}


class MuonAndAdam:
    def __init__(self, muon, adam):
        self.muon, self.adam = muon, adam

    def step(self):
        self.muon.step()
        self.adam.step()

    def zero_grad(self):
        self.muon.zero_grad()
        self.adam.zero_grad()


class Muon(Megatron):
    """Muon steps the matrices, and Adam the rest. With a `layout`, each matrix is stepped on one rank."""

    def __init__(self, recipe, layout=None, **options):
        self.layout = layout
        optimizer = {"optimizer": "muon", "layer_wise_param_layout": layout or "padded"}
        optimizer |= {f"muon_{name}": value for name, value in MUON.items()}
        super().__init__(recipe, distributed=bool(layout), optimizer=optimizer, **options)

    def wrap(self, module, ddp_config):
        if not self.layout:
            return super().wrap(module, ddp_config)
        arrange = configure_ddp_for_layer_wise_optimizer(
            [module], ddp_config, use_layer_wise_distributed_optimizer=True, layer_wise_param_layout=self.layout
        )
        trainable = [parameter for parameter in module.parameters() if parameter.requires_grad]
        layout = arrange(trainable, None, self.data_size, ddp_config)
        return DistributedDataParallel(self.config, ddp_config, module, full_param_layout=layout)

    def reference_optimizer(self, model):
        matrices = [p for p in model.parameters() if p.requires_grad and p.dim() == 2]
        others = parameter_groups(((name, p) for name, p in model.named_parameters() if p.dim() != 2), self.recipe)
        muon = PlainMuon(matrices, lr=ADAM["lr"], weight_decay=0.0, **MUON)
        return MuonAndAdam(muon, torch.optim.AdamW(others, **ADAM))


IN_FP32 = {"param_name_patterns_for_fp32_local_accumulation": ("*norm*", "*fc1*")}

SETUPS = [net("megatron-muon", "bf16", kind=Muon, layout="padded", ranks=2, recipe=TWICE)]

# With `--long`, tests/only_new_megatron/test_variants.py runs some of the conformance suite on these.
VARIANTS = [
    net("muon-padded", "bf16", kind=Muon, layout="padded"),
    net("muon-compact", "bf16", kind=Muon, layout="compact"),
    net("muon-replicated", kind=Muon, ranks=2),
    net("fsdp", **fsdp()),
    net("hsdp-bf16", "bf16", ranks=4, **fsdp("optim_grads", num_distributed_optimizer_instances=2)),
    gpt("fsdp-experts", kind=Moe, ranks=2, **fsdp()),
    gpt("experts-folded", kind=Moe, tensor=2, expert_tensor_parallel_size=1, distributed=True),
    gpt("context", kind=Context, ranks=2),
    gpt("multi-token", kind=MultiToken, ranks=2, stages=2),
    gpt("in-fp32", "bf16", ranks=2, distributed=True, ddp=OVERLAP | IN_FP32, finalize="step", lacks=UNREDUCED),
]

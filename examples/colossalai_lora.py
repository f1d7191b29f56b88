"""Each LoRA gradient in its full shape, under ColossalAI's two ZeRO plugins, where `p.grad` is None.

ColossalAI needs GPUs:

    torchrun --standalone --nproc-per-node 2 examples/colossalai_lora.py --plugin gemini
"""

import argparse

import colossalai
import torch
import torch.distributed as dist
from colossalai.accelerator import get_accelerator
from colossalai.booster import Booster
from colossalai.booster.plugin import GeminiPlugin, LowLevelZeroPlugin
from colossalai.nn.optimizer import HybridAdam
from peft import LoraConfig, get_peft_model
from transformers import LlamaConfig, LlamaForCausalLM

import gradtap

PLUGINS = {
    "zero": lambda: LowLevelZeroPlugin(stage=2, precision="fp16", initial_scale=128),
    "gemini": lambda: GeminiPlugin(precision="fp16", initial_scale=128),
}


def make_model(add_lora=get_peft_model):
    torch.manual_seed(0)
    sizes = {"hidden_size": 20, "intermediate_size": 29, "num_hidden_layers": 2, "num_attention_heads": 2}
    base = LlamaForCausalLM(LlamaConfig(vocab_size=31, initializer_range=0.2, use_cache=False, **sizes))
    # LoRA's usual start, with B at zero, would leave A without a gradient in this first step.
    return add_lora(base, LoraConfig(r=3, target_modules=["q_proj", "up_proj"], init_lora_weights=False))


def tokens_for(rank):
    return torch.randint(31, (4, 8), generator=torch.Generator().manual_seed(rank))


def train(plugin):
    booster = Booster(plugin=PLUGINS[plugin]())
    if booster.plugin.support_lora():
        model = make_model(lambda base, config: booster.enable_lora(base, lora_config=config))
    else:
        model = make_model()
    model, optimizer, *_ = booster.boost(model, HybridAdam(model.parameters(), lr=1e-3))
    grads = gradtap.attach(model, optimizer)

    tokens = tokens_for(dist.get_rank()).to(get_accelerator().get_current_device())
    booster.backward(model(input_ids=tokens, labels=tokens).loss, optimizer)

    for name, gradient in grads.items():  # all ranks take part, and each gets the whole tensor
        if dist.get_rank() == 0:
            print(f"{name}  shape {tuple(gradient.shape)}  norm {gradient.norm():.4f}", flush=True)

    optimizer.step()
    optimizer.zero_grad()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--plugin", choices=PLUGINS, default="zero")
    plugin = parser.parse_args().plugin
    colossalai.launch_from_torch()
    train(plugin)
    dist.destroy_process_group()

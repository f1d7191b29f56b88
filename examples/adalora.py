"""PEFT's AdaLoRA, unmodified, on a sharded model.

Its allocator reads `p * p.grad` after each step and zeroes singular values in place: `materialize` lets it do both.
PEFT adds its orthogonality term only if it is given labels, by reading parameters that are not gathered at that
moment. So the model gets no labels here, and the same term is added before the step, where the weights are whole.
"""

import torch
from peft import AdaLoraConfig, get_peft_model
from transformers import LlamaConfig, LlamaForCausalLM

from examples.loop import Loop, cross_entropy, launch, tokens_for

STEPS, ORTHOGONALITY = 10, 0.5
ADAMW = {"lr": 0.02, "eps": 1e-4}


def make_model():
    torch.manual_seed(0)
    sizes = {"hidden_size": 20, "intermediate_size": 29, "num_hidden_layers": 2, "num_attention_heads": 2}
    base = LlamaForCausalLM(LlamaConfig(vocab_size=24, initializer_range=0.3, use_cache=False, **sizes))
    schedule = {"tinit": 2, "tfinal": 2, "deltaT": 2, "total_step": STEPS}
    targets = ["q_proj", "v_proj", "up_proj"]
    config = AdaLoraConfig(
        task_type="CAUSAL_LM", init_r=5, target_r=2, orth_reg_weight=ORTHOGONALITY, target_modules=targets, **schedule
    )
    return get_peft_model(base, config)


def orthogonality(model):
    terms = []
    for name, p in model.named_parameters():
        if "lora_A" in name or "lora_B" in name:
            gram = p @ p.T if "lora_A" in name else p.T @ p
            terms.append((gram - torch.eye(len(gram), device=p.device)).norm())
    return ORTHOGONALITY * torch.stack(terms).mean()


def train(engine):
    model = make_model()
    loop = Loop(model, engine, blocks=model.base_model.model.model.layers, keep=True, **ADAMW)

    def regularize(grads):
        with grads.materialize():
            orthogonality(model).backward()

    def allocate(grads):
        with grads.materialize():
            model.base_model.update_and_allocate(grads.step - 1)

    loop.grads.before_step(regularize)
    loop.grads.after_step(allocate)
    for step in range(STEPS):
        tokens = loop.mine(tokens_for(step))
        loop.backward(cross_entropy(loop.model(input_ids=tokens).logits[:, :-1], tokens[:, 1:]))
        loop.step()

    singular_values = loop.grads.weights.select("*lora_E*").gather()
    for name, values in singular_values.items():
        loop.say(f"{name}: rank {int(values.count_nonzero())} of {len(values)}")
    return singular_values


if __name__ == "__main__":
    launch(train, __doc__)

"""Fine-tune distilgpt2 with LoRA on Python's own reference manual, and check each step against one process."""

import copy
import sys
from pydoc_data.topics import topics

import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM, AutoTokenizer
from transformers.utils import logging

from examples.loop import Loop, launch

MODEL = "distilbert/distilgpt2"
STEPS, ROWS_PER_RANK, LENGTH = 5, 2, 64
TOLERANCE = 1e-4


def load():
    logging.set_verbosity_error()
    logging.disable_progress_bar()
    torch.manual_seed(0)
    # Dropout would differ between the ranks and the one process that they are compared with.
    no_dropout = dict.fromkeys(("attn_pdrop", "embd_pdrop", "resid_pdrop"), 0.0)
    base = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32, use_cache=False, **no_dropout)
    model = get_peft_model(base, LoraConfig(r=8, target_modules=["c_attn", "c_fc"], fan_in_fan_out=True)).train()
    text = " ".join(" ".join(topics[topic] for topic in ("execmodel", "objects", "exceptions", "types")).split())
    tokens = AutoTokenizer.from_pretrained(MODEL)(text, return_tensors="pt").input_ids[0]
    return model, tokens[: len(tokens) // LENGTH * LENGTH].view(-1, LENGTH)


def difference(reference, batch, weights, gradients):
    """The loss of one process on the whole batch, and the largest relative error of any gradient against it."""
    reference.load_state_dict(weights, strict=False)
    reference.zero_grad()
    loss = reference(input_ids=batch, labels=batch).loss
    loss.backward()
    pairs = [(gradients[name], p.grad) for name, p in reference.named_parameters() if p.requires_grad]
    return loss.item(), max(float((got - true).norm() / true.norm().clamp(min=1e-30)) for got, true in pairs)


def train(engine):
    model, rows = load()
    reference = copy.deepcopy(model)
    loop = Loop(model, engine, blocks=model.base_model.model.transformer.h, keep=True, lr=1e-3)
    grads, worst = loop.grads, 0.0
    reference.to(loop.device)
    loop.say(f"{MODEL} with LoRA on {loop.device.type}: {grads!r}")

    for step, batch in enumerate(rows.split(ROWS_PER_RANK * loop.size)[:STEPS], start=1):
        tokens = loop.mine(batch)
        loop.backward(loop.model(input_ids=tokens, labels=tokens).loss)
        # Every rank makes gradtap's calls. Only what is done with the results is left to rank 0.
        norm, weights, gradients = grads.norm(), grads.weights.gather(dst=0), grads.gather(dst=0)
        if loop.rank == 0:
            loss, error = difference(reference, batch.to(loop.device), weights, gradients)
            worst = max(worst, error)
            loop.say(f"step {step}/{STEPS}  loss {loss:.3f}  gradient norm {norm:.4f}  against one process {error:.1e}")
        loop.step()

    loop.say(f"\n{grads.stats(by='layer')}\n")
    loop.say(f"Largest relative difference of any gradient from one process: {worst:.1e}")
    if worst > TOLERANCE:
        sys.exit(f"That is more than the {TOLERANCE:.0e} that rounding explains.")
    return worst


if __name__ == "__main__":
    launch(train, __doc__)

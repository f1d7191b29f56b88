"""AdaLoRA under Transformers' Trainer, which never calls `update_and_allocate` and so never prunes.

That call needs each adapter's whole gradient, and masks its weights. One hook gives it both, on any engine:

    python examples/adalora_trainer.py
    torchrun --nproc-per-node 2 examples/adalora_trainer.py --deepspeed config.json
"""

import argparse
import tempfile
from unittest import mock

import torch
from peft import AdaLoraConfig, get_peft_model
from transformers import LlamaConfig, LlamaForCausalLM, Trainer, TrainingArguments

import gradtap

STEPS = 10


def add_pruning(trainer):
    """Call it before `trainer.train()`. Returns the adapters' gradients."""
    adalora = trainer.model.base_model
    adapters = gradtap.attach(trainer, keep="*lora_*").select("*lora_*")

    def update_and_allocate(adapters):
        # After the step, or the update would undo the pruning; `keep` still has the step's gradient. PEFT's own
        # DeepSpeed path would look for it in the engine, so PEFT is told that there is none.
        with adapters.materialize(), mock.patch("peft.tuners.adalora.layer.deepspeed_config", lambda: None):
            adalora.update_and_allocate(adapters.step)

    adapters.after_step(update_and_allocate)
    return adapters


def make_trainer(output_dir, **options):
    torch.manual_seed(0)
    sizes = {"hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2}
    model = LlamaForCausalLM(LlamaConfig(vocab_size=32, **sizes))
    schedule = {"total_step": STEPS, "tinit": 2, "tfinal": 3, "deltaT": 1}
    config = AdaLoraConfig(init_r=6, target_r=2, target_modules=["q_proj", "v_proj"], **schedule)
    samples = [{"input_ids": tokens, "labels": tokens} for tokens in torch.randint(32, (80, 8))]
    arguments = TrainingArguments(
        output_dir,
        max_steps=STEPS,
        learning_rate=0.01,
        use_cpu=not torch.cuda.is_available(),
        save_strategy="no",
        report_to=[],
        disable_tqdm=True,
        **options,
    )
    return Trainer(get_peft_model(model, config), arguments, train_dataset=samples)


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--deepspeed", metavar="CONFIG", help="a DeepSpeed config file")
    options = parser.parse_args(argv)
    with tempfile.TemporaryDirectory() as output_dir:
        trainer = make_trainer(output_dir, deepspeed=options.deepspeed)
        adapters = add_pruning(trainer)
        trainer.train()
    ranks = {name: int(values.count_nonzero()) for name, values in adapters.select("*lora_E*").weights.items()}
    if trainer.is_world_process_zero():
        for name, rank in ranks.items():
            print(f"{name}: rank {rank} of 6")
    return ranks


if __name__ == "__main__":
    main()

"""Trainer takes mT5 to divide by the step's number of tokens, which it does not."""

import tempfile

import torch
import torch.distributed as dist
from transformers import MT5Config, MT5ForConditionalGeneration, Trainer, TrainingArguments

from gallery.common import BATCH, STEPS, VOCABULARY, accumulation, batches, start

sound = start()
config = MT5Config(vocab_size=VOCABULARY, d_model=16, d_kv=4, d_ff=24, num_layers=1, num_heads=2)
samples = [{"input_ids": x, "labels": y} for batch in batches() for x, y in zip(*batch, strict=True)]
with tempfile.TemporaryDirectory() as directory:
    arguments = TrainingArguments(
        directory,
        per_device_train_batch_size=BATCH // dist.get_world_size() // accumulation(),
        gradient_accumulation_steps=accumulation(),
        max_steps=STEPS,
        use_cpu=True,
        disable_tqdm=True,
        report_to=[],
    )
    torch.manual_seed(0)
    trainer = Trainer(MT5ForConditionalGeneration(config), arguments, train_dataset=samples)
    if sound:
        trainer.model_accepts_loss_kwargs = False
    trainer.train()

"""`attach(trainer)` on TRL's trainers, which compute their losses in ways of their own."""

import pytest
import torch
import trl
from datasets import Dataset
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import LlamaConfig, LlamaForCausalLM, PreTrainedTokenizerFast, PrinterCallback

import gradtap
from tests.harness.ranks import GPU, run_on_ranks
from tests.harness.run import assert_all_close

WORDS = ["<pad>", "<eos>", *"abcdefgh"]
TEXTS = [" ".join(WORDS[2 + (row * at) % 8] for at in range(1, 3 + row % 3)) + " " for row in range(16)]
OPTIONS = {
    "use_cpu": not GPU,
    "bf16": False,
    "per_device_train_batch_size": 2,
    "gradient_accumulation_steps": 2,
    "max_steps": 2,
    "max_grad_norm": 1e-3,
    "learning_rate": 1e-2,
    "logging_steps": 1,
    "save_strategy": "no",
    "report_to": [],
    "disable_tqdm": True,
    "dataloader_pin_memory": False,
}


def make_model():
    sizes = {"hidden_size": 8, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    return LlamaForCausalLM(LlamaConfig(vocab_size=len(WORDS), pad_token_id=0, eos_token_id=1, **sizes))


def make_trainer(method, kind, directory):
    words = Tokenizer(models.WordLevel({word: at for at, word in enumerate(WORDS)}, unk_token="<pad>"))
    words.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=words, pad_token="<pad>", eos_token="<eos>")
    columns, options, extras = {"text": TEXTS}, {}, {}
    if method == "DPO":
        columns = {"prompt": TEXTS, "chosen": TEXTS[::-1], "rejected": TEXTS[1:] + TEXTS[:1]}
        extras = {"ref_model": make_model()}
    elif method == "GRPO":
        columns, options = {"prompt": TEXTS}, {"num_generations": 2, "max_completion_length": 4}
        extras = {"reward_funcs": lambda completion_ids, **_: [float(sum(ids)) for ids in completion_ids]}
    config = getattr(trl, f"{method}Config")(str(directory), **OPTIONS, **options)
    data = Dataset.from_dict(columns)
    trainer = kind(make_model(), args=config, train_dataset=data, processing_class=tokenizer, **extras)
    trainer.remove_callback(PrinterCallback)
    return trainer


@pytest.mark.parametrize("method", ["SFT", *(pytest.param(name, marks=pytest.mark.long) for name in ("DPO", "GRPO"))])
def test_hooks_see_and_edit_the_unclipped_gradient(method, tmp_path):
    kind = getattr(trl, f"{method}Trainer")  # This imports it, once for both ranks.

    def body():
        trainer, norms = make_trainer(method, kind, tmp_path), []
        model, grads = trainer.model, gradtap.attach(trainer)
        before = {name: parameter.detach().clone() for name, parameter in model.named_parameters()}

        def look_and_edit(grads):
            assert_all_close(grads.gather(), {name: p.grad for name, p in model.named_parameters()}, 1e-6)
            grads.select("lm_head.weight").zero_()
            norms.append(grads.norm())

        grads.before_step(look_and_edit)
        trainer.train()
        assert isinstance(trainer.model_wrapped, torch.nn.parallel.DistributedDataParallel)
        assert norms == pytest.approx([line["grad_norm"] for line in trainer.state.log_history[:2]], rel=1e-5)
        assert min(norms) > OPTIONS["max_grad_norm"]
        assert [name for name, p in model.named_parameters() if torch.equal(p, before[name])] == ["lm_head.weight"]

    run_on_ranks(body, 2)

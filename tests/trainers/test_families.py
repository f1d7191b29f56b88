"""`check` raises no false alarm on tiny random models of Transformers' families. Most take --long."""

import pytest
import torch
import transformers
from transformers import AutoConfig

from tests.cli.forked import checked, kinds

SIZES = {"vocab_size": 64, "hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2, "num_attention_heads": 4}
DECODER = SIZES | {"num_key_value_heads": 2, "head_dim": 8, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
EXPERTS = DECODER | {"num_experts_per_tok": 2, "moe_intermediate_size": 16, "output_router_logits": True}
TWO_STACKS = {"vocab_size": 64, "d_model": 32, "decoder_start_token_id": 0}
BART = {f"{stack}_{key}": size for stack in ("encoder", "decoder") for key, size in (("layers", 2), ("ffn_dim", 48))}

FAMILIES = {
    **dict.fromkeys(("llama", "mistral", "qwen2", "qwen3", "gemma", "gemma2", "gemma3_text", "phi3"), DECODER),
    **dict.fromkeys(("olmo2", "granite", "starcoder2", "cohere"), DECODER),
    **dict.fromkeys(("gpt_neox", "phi"), SIZES),
    "gpt2": {"vocab_size": 64, "n_embd": 32, "n_layer": 2, "n_head": 4},
    "opt": SIZES | {"ffn_dim": 48, "word_embed_proj_dim": 32},
    "bloom": {"vocab_size": 64, "hidden_size": 32, "n_layer": 2, "n_head": 4},
    "falcon": {"vocab_size": 64, "hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4},
    "mixtral": EXPERTS | {"num_local_experts": 4},
    "qwen3_moe": EXPERTS | {"num_experts": 8},
    "mamba": {"vocab_size": 64, "hidden_size": 32, "num_hidden_layers": 2, "state_size": 4},
    **dict.fromkeys(("bert", "roberta"), SIZES),
    "t5": TWO_STACKS | {"d_kv": 8, "d_ff": 48, "num_layers": 2, "num_heads": 4},
    "bart": TWO_STACKS | BART,
}
USUAL = {("qwen3_moe", "bf16"), ("gpt2", "fp32"), ("t5", "fp32"), ("bert", "bf16")}


@pytest.mark.parametrize(
    ("family", "precision"),
    [
        pytest.param(family, precision, marks=[pytest.mark.long] * ((family, precision) not in USUAL))
        for family in FAMILIES
        for precision in ("fp32", "bf16")
    ],
)
def test_a_sound_model_gets_no_finding(family, precision):
    is_encoder = family in ("bert", "roberta")
    head = "MaskedLM" if is_encoder else "Seq2SeqLM" if family in ("t5", "bart") else "CausalLM"
    config = AutoConfig.for_model(family, **FAMILIES[family])
    build = getattr(transformers, f"AutoModelFor{head}").from_config
    build(config)  # Imports the family once.

    def train():
        model = build(config).train()
        optimizer = torch.optim.AdamW(model.parameters(), 1e-3)
        for _ in range(8):
            tokens, mask = torch.randint(3, 64, (3, 20)), torch.arange(20) < torch.tensor([[20], [15], [18]])
            is_label = mask & (torch.rand(3, 20) < 0.3) if is_encoder else mask
            given = tokens.masked_fill(is_label & is_encoder, 2)
            with torch.autocast("cpu", torch.bfloat16, enabled=precision == "bf16"):
                loss = model(
                    input_ids=given, attention_mask=mask.long(), labels=tokens.masked_fill(~is_label, -100)
                ).loss
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()

    result = checked(train, 0)
    assert kinds(result) == [] and not result.trial.notes and not result.left_out, result
    assert ("no prediction sees its target" in result.trial.passed) != is_encoder, result

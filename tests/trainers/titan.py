"""torchtitan's own entry point on a CPU, and small configs for it. Nothing here knows of gradtap.

torchrun --nproc-per-node 2 -m tests.trainers.titan --module tests.trainers.titan --config moe
"""

import json
import os
from dataclasses import dataclass, replace
from functools import partial

import tests.cpu.torchtitan  # noqa: F401

# isort: split
import torch
from torchtitan import train
from torchtitan.components.data.loader import BaseDataLoader
from torchtitan.components.data.types import TokenizedTrainingMicrobatch
from torchtitan.components.loss import ChunkedLossWrapper, CrossEntropyLoss
from torchtitan.components.optim import AdamW, Optim, OptimizersContainer
from torchtitan.components.tokenizer import BaseTokenizer
from torchtitan.config import TrainingConfig
from torchtitan.config.parallelism import ParallelismConfig
from torchtitan.models.qwen3 import flavors
from torchtitan.observability.metrics import MetricsProcessor
from torchtitan.trainer import Trainer

VOCABULARY, WIDTH, LENGTH, STEPS = 64, 32, 16, 3


class NoTokenizer(BaseTokenizer):
    @dataclass(kw_only=True, slots=True)
    class Config(BaseTokenizer.Config):
        pass

    encode = decode = get_vocab_size = None

    def __init__(self, config, **_):
        super().__init__()


class RandomTokens(BaseDataLoader):
    @dataclass(kw_only=True, slots=True)
    class Config(BaseDataLoader.Config):
        pass

    def __init__(self, config, *, dp_rank, num_tokens_per_microbatch, **_):
        self.generator, self.size = torch.Generator().manual_seed(dp_rank), num_tokens_per_microbatch

    def __iter__(self):
        while True:
            tokens = torch.randint(VOCABULARY, (self.size + 1,), generator=self.generator)
            yield TokenizedTrainingMicrobatch(
                input=tokens[:-1],
                labels=tokens[1:],
                positions=torch.arange(self.size) % LENGTH,
                padding_mask=torch.zeros(self.size, dtype=torch.bool),
                loss_token_counts=torch.tensor(self.size),
                routing_token_counts=torch.tensor([self.size]),
            )

    def state_dict(self):
        return {}

    def load_state_dict(self, state):
        pass


def config_with(flavor, build_layers, parallelism):
    """Qwen3 with two small layers, and the chunked loss and activation checkpointing that torchtitan defaults to."""
    model = flavors.build_model_config(flavor, parallelism=parallelism, seq_len=LENGTH, attn_backend="flex")
    sizes = {"n_layers": 2, "dim": WIDTH, "n_heads": 4, "n_kv_heads": 2, "head_dim": 8}
    rope = flavors.CosSinRoPE.Config(dim=8, max_context_length=LENGTH)
    model = replace(
        model,
        vocab_size=VOCABULARY,
        dim=WIDTH,
        enable_weight_tying=model.enable_weight_tying and parallelism.pipeline_parallel_degree == 1,
        norm=replace(model.norm, normalized_shape=WIDTH),
        tok_embeddings=replace(
            model.tok_embeddings, num_embeddings=VOCABULARY, embedding_dim=WIDTH, param_init=flavors._EMBEDDING_INIT
        ),
        lm_head=replace(model.lm_head, in_features=WIDTH, out_features=VOCABULARY),
        layers=build_layers(**sizes, attn_backend="flex", rope=rope, enable_sp=parallelism.enable_sequence_parallel),
    )
    optimizer = OptimizersContainer.Config(optimizers=[AdamW.Config(pattern=".*", lr=1e-2)])
    return Trainer.Config(
        model=model,
        loss=ChunkedLossWrapper.Config(num_chunks=2, loss_fn=CrossEntropyLoss.Config(global_vocab_size=VOCABULARY)),
        tokenizer=NoTokenizer.Config(),
        dataloader=RandomTokens.Config(),
        hf_assets_path=".",
        # The limit is well below the norm, so a norm that was taken after clipping cannot pass.
        optim=Optim.Config(optimizer=optimizer, max_norm=0.01),
        metrics=MetricsProcessor.Config(log_freq=1, disable_color_printing=True),
        training=TrainingConfig(
            num_tokens_per_microbatch_per_dp_rank=2 * LENGTH,
            num_tokens_per_train_step=16 * LENGTH,
            max_context_length=LENGTH,
            steps=int(os.environ.get("TITAN_STEPS", STEPS)),
            disable_cuda_graphs=True,
            mixed_precision_param="float32",  # A CPU cannot multiply in bf16 into an fp32 gradient.
        ),
        parallelism=parallelism,
    )


def chosen_parallelism():
    """torchtitan's command line has no flags for it."""
    return ParallelismConfig(**json.loads(os.environ.get("TITAN_PARALLELISM", "{}")))


def dense():
    return config_with("debugmodel", partial(flavors._build_qwen3_layers, hidden_dim=64), chosen_parallelism())


def moe():
    parallelism = chosen_parallelism()
    experts = {"moe_hidden_dim": 32, "num_experts": 4, "top_k": 2, "enable_ep": parallelism.expert_parallel_degree > 1}
    return config_with("debugmodel_moe", partial(flavors._build_qwen3_moe_layers, **experts), parallelism)


if __name__ == "__main__":
    train.main()

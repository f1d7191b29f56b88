"""torchtitan's own entry point on a CPU, and small configs for it. Nothing here knows of gradtap.

torchrun --nproc-per-node 2 -m tests.trainers.titan --module tests.trainers.titan --config moe
"""

from dataclasses import dataclass, replace
from functools import partial

import tests.cpu.torchtitan  # noqa: F401

# isort: split
import torch
from torchtitan import train
from torchtitan.components.dataloader import BaseDataLoader
from torchtitan.components.loss import ChunkedLossWrapper, CrossEntropyLoss
from torchtitan.components.metrics import MetricsProcessor
from torchtitan.components.optimizer import default_adamw
from torchtitan.components.tokenizer import BaseTokenizer
from torchtitan.config import ParallelismConfig, TrainingConfig
from torchtitan.models import qwen3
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

    def __init__(self, config, *, dp_rank, local_batch_size, **_):
        self.generator, self.size = torch.Generator().manual_seed(dp_rank), local_batch_size

    def __iter__(self):
        while True:
            tokens = torch.randint(VOCABULARY, (self.size, LENGTH + 1), generator=self.generator)
            yield {"input": tokens[:, :-1], "positions": torch.arange(LENGTH).repeat(self.size, 1)}, tokens[:, 1:]

    def state_dict(self):
        return {}

    def load_state_dict(self, state):
        pass


def config_with(build_layers):
    """Qwen3 with two small layers, and the chunked loss and activation checkpointing that torchtitan defaults to."""
    spec = qwen3.model_registry("debugmodel_moe")
    model, rope = spec.model, qwen3.CosSinRoPE.Config(dim=8, max_seq_len=LENGTH)
    spec.model = replace(
        model,
        vocab_size=VOCABULARY,
        dim=WIDTH,
        norm=qwen3._qwen3_norm(WIDTH),
        tok_embeddings=replace(model.tok_embeddings, num_embeddings=VOCABULARY, embedding_dim=WIDTH),
        lm_head=replace(model.lm_head, in_features=WIDTH, out_features=VOCABULARY),
        layers=build_layers(n_layers=2, dim=WIDTH, n_heads=4, n_kv_heads=2, head_dim=8, attn_backend="flex", rope=rope),
    )
    return Trainer.Config(
        model_spec=spec,
        loss=ChunkedLossWrapper.Config(num_chunks=2, loss_fn=CrossEntropyLoss.Config(global_vocab_size=VOCABULARY)),
        tokenizer=NoTokenizer.Config(),
        dataloader=RandomTokens.Config(),
        hf_assets_path=".",
        optimizer=default_adamw(lr=1e-2),
        metrics=MetricsProcessor.Config(log_freq=1, disable_color_printing=True),
        # The limit is well below the norm, so a norm that was taken after clipping cannot pass.
        training=TrainingConfig(
            local_batch_size=2, seq_len=LENGTH, steps=STEPS, max_norm=0.01, disable_cuda_graphs=True
        ),
        parallelism=ParallelismConfig(spmd_backend="full_dtensor"),
    )


def dense():
    return config_with(partial(qwen3._build_qwen3_layers, hidden_dim=64))


def moe():
    experts = {"moe_hidden_dim": 32, "num_experts": 4, "top_k": 2, "moe_comm_backend": "standard"}
    return config_with(partial(qwen3._build_qwen3_moe_layers, **experts))


if __name__ == "__main__":
    train.main()

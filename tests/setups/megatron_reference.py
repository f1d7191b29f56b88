"""Megatron's GPT in plain torch, with the same names and the same layout of each weight."""

import torch
from torch import nn

HEADS, QUERY_GROUPS, HEAD_WIDTH, LENGTH = 4, 2, 4, 6
EPSILON = 1e-5


class Attention(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.linear_proj = nn.Linear(HEADS * HEAD_WIDTH, width)
        self.linear_qkv = nn.Linear(width, (HEADS + 2 * QUERY_GROUPS) * HEAD_WIDTH)
        self.q_layernorm, self.k_layernorm = nn.RMSNorm(HEAD_WIDTH, EPSILON), nn.RMSNorm(HEAD_WIDTH, EPSILON)

    def forward(self, x):
        # Each query group has its queries, then its key, then its value.
        groups = self.linear_qkv(x).unflatten(-1, (QUERY_GROUPS, -1, HEAD_WIDTH)).permute(0, 2, 3, 1, 4)
        query, key, value = groups.split([HEADS // QUERY_GROUPS, 1, 1], dim=2)
        scores = self.q_layernorm(query) @ self.k_layernorm(key).mT / HEAD_WIDTH**0.5
        future = torch.ones(LENGTH, LENGTH, dtype=torch.bool).triu(1)
        mixed = scores.masked_fill(future, -torch.inf).softmax(-1) @ value
        return self.linear_proj(mixed.permute(0, 3, 1, 2, 4).flatten(2))


class GatedMlp(nn.Module):
    def __init__(self, width, hidden):
        super().__init__()
        self.linear_fc1, self.linear_fc2 = nn.Linear(width, 2 * hidden), nn.Linear(hidden, width)

    def forward(self, x):
        gate, value = self.linear_fc1(x).chunk(2, dim=-1)
        return self.linear_fc2(nn.functional.silu(gate) * value)


class Layer(nn.Module):
    def __init__(self, width, hidden):
        super().__init__()
        self.input_layernorm, self.self_attention = nn.RMSNorm(width, EPSILON), Attention(width)
        self.pre_mlp_layernorm, self.mlp = nn.RMSNorm(width, EPSILON), GatedMlp(width, hidden)

    def forward(self, x):
        x = x + self.self_attention(self.input_layernorm(x))
        return x + self.mlp(self.pre_mlp_layernorm(x))


class Gpt(nn.Module):
    def __init__(self, recipe, layers, tied):
        super().__init__()
        torch.manual_seed(recipe.seed)
        vocabulary, width, hidden = recipe.sizes
        self.embedding, self.decoder = nn.Module(), nn.Module()
        self.embedding.word_embeddings = nn.Embedding(vocabulary, width)
        self.embedding.position_embeddings = nn.Embedding(LENGTH, width)
        self.decoder.layers = nn.Sequential(*(Layer(width, hidden) for _ in range(layers)))
        self.decoder.final_layernorm = nn.RMSNorm(width, EPSILON)
        self.output_layer = nn.Linear(width, vocabulary, bias=False)
        if tied:
            self.output_layer.weight = self.embedding.word_embeddings.weight
        for name, parameter in self.named_parameters():
            parameter.requires_grad_(name not in recipe.frozen)

    def forward(self, tokens):
        x = self.embedding.word_embeddings(tokens) + self.embedding.position_embeddings.weight
        return self.output_layer(self.decoder.final_layernorm(self.decoder.layers(x)))

"""Megatron's GPT in plain torch, with the same names and the same layout of each weight."""

import torch
from torch import nn

HEADS, QUERY_GROUPS, HEAD_WIDTH, LENGTH = 4, 2, 4, 6
EPSILON, EXPERTS = 1e-5, 4


class Attention(nn.Module):
    def __init__(self, width, bias):
        super().__init__()
        self.linear_proj = nn.Linear(HEADS * HEAD_WIDTH, width, bias)
        self.linear_qkv = nn.Linear(width, (HEADS + 2 * QUERY_GROUPS) * HEAD_WIDTH, bias)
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
    def __init__(self, width, hidden, bias=False):
        super().__init__()
        self.linear_fc1, self.linear_fc2 = nn.Linear(width, 2 * hidden, bias), nn.Linear(hidden, width, bias)

    def forward(self, x):
        gate, value = self.linear_fc1(x).chunk(2, dim=-1)
        return self.linear_fc2(nn.functional.silu(gate) * value)


class SequentialExperts(nn.Module):
    def __init__(self, width, hidden):
        super().__init__()
        self.local_experts = nn.ModuleList(GatedMlp(width, hidden) for _ in range(EXPERTS))

    def forward(self, x):
        return [expert(x) for expert in self.local_experts]


class GroupedExperts(nn.Module):
    """Transformer Engine's layout, in which each of the two layers has a numbered weight for each expert."""

    def __init__(self, width, hidden):
        super().__init__()
        self.linear_fc1, self.linear_fc2 = nn.Module(), nn.Module()
        for number in range(EXPERTS):
            for name, layer in GatedMlp(width, hidden).named_children():
                self.get_submodule(name).register_parameter(f"weight{number}", layer.weight)

    def forward(self, x):
        halves = [(x @ weight.T).chunk(2, dim=-1) for weight in self.linear_fc1.parameters()]
        pairs = zip(halves, self.linear_fc2.parameters(), strict=True)
        return [(nn.functional.silu(gate) * value) @ weight.T for (gate, value), weight in pairs]


class Mixture(nn.Module):
    """Every expert sees every token, and the router gives weight to `chosen` of them."""

    def __init__(self, width, hidden, experts, chosen):
        super().__init__()
        self.router, self.experts = nn.Linear(width, EXPERTS, bias=False), experts(width, hidden)
        self.shared_experts, self.chosen = GatedMlp(width, hidden), chosen

    def forward(self, x):
        top = (logits := self.router(x)).topk(self.chosen)
        weights = torch.zeros_like(logits).scatter(-1, top.indices, top.values.softmax(-1))
        return (torch.stack(self.experts(x), -1) * weights.unsqueeze(-2)).sum(-1) + self.shared_experts(x)


class Layer(nn.Module):
    def __init__(self, width, hidden, mixture=None):
        super().__init__()
        self.input_layernorm, self.self_attention = nn.RMSNorm(width, EPSILON), Attention(width, bias=not mixture)
        self.pre_mlp_layernorm = nn.RMSNorm(width, EPSILON)
        self.mlp = mixture(width, hidden) if mixture else GatedMlp(width, hidden, bias=True)

    def forward(self, x):
        x = x + self.self_attention(self.input_layernorm(x))
        return x + self.mlp(self.pre_mlp_layernorm(x))


class Predictor(nn.Module):
    """A layer of multi-token prediction. Releases differ in what they call its transformer layer."""

    def __init__(self, width, hidden, inner):
        super().__init__()
        self.enorm, self.hnorm = nn.RMSNorm(width, EPSILON), nn.RMSNorm(width, EPSILON)
        self.eh_proj, self.inner = nn.Linear(2 * width, width, bias=False), inner
        self.add_module(inner, Layer(width, hidden))
        self.final_layernorm = nn.RMSNorm(width, EPSILON)

    def forward(self, embedded, x):
        x = self.eh_proj(torch.cat([self.enorm(embedded), self.hnorm(x)], -1))
        return self.final_layernorm(self.get_submodule(self.inner)(x))


class Gpt(nn.Module):
    """With a `predictor` it has no position embeddings, as Megatron asks."""

    def __init__(self, recipe, layers, tied, mixture=None, predictor=None):
        super().__init__()
        torch.manual_seed(recipe.seed)
        vocabulary, width, hidden = recipe.sizes
        self.embedding, self.decoder = nn.Module(), nn.Module()
        self.embedding.word_embeddings = nn.Embedding(vocabulary, width)
        self.embedding.position_embeddings = None if predictor else nn.Embedding(LENGTH, width)
        self.decoder.layers = nn.Sequential(*(Layer(width, hidden, mixture) for _ in range(layers)))
        self.decoder.final_layernorm = nn.RMSNorm(width, EPSILON)
        if predictor:
            self.mtp = nn.ModuleDict({"layers": nn.ModuleList([predictor(width, hidden)])})
        self.output_layer = nn.Linear(width, vocabulary, bias=False)
        if tied:
            self.output_layer.weight = self.embedding.word_embeddings.weight
        for name, parameter in self.named_parameters():
            parameter.requires_grad_(name not in recipe.frozen)

    def hidden(self, tokens):
        x, positions = self.embedding.word_embeddings(tokens), self.embedding.position_embeddings
        return self.decoder.final_layernorm(self.decoder.layers(x + positions.weight if positions else x))

    def forward(self, tokens):
        return self.output_layer(self.hidden(tokens))

    def predict_two(self, tokens):
        """The logits of the next token, and at each position but the last those of the one after it."""
        hidden, embedded = self.hidden(tokens), self.embedding.word_embeddings(nn.functional.pad(tokens[:, 1:], (0, 1)))
        return self.output_layer(hidden), self.output_layer(self.mtp.layers[0](embedded, hidden))[:, :-1]

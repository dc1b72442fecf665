"""Attention written out: two batched matmuls around a masked softmax."""

import torch
from torch import nn

batch_size = 2
heads = 2
tokens = 35
head_size = 16


class Model(nn.Module):
    def forward(self, query, key, value):
        scores = torch.einsum("bhqd,bhkd->bhqk", query, key) / query.shape[-1] ** 0.5
        future = torch.ones_like(scores, dtype=torch.bool).triu(1)
        return scores.masked_fill(future, float("-inf")).softmax(-1) @ value


def get_inputs():
    return [torch.randn(batch_size, heads, tokens, head_size) for _ in range(3)]


def get_init_inputs():
    return []

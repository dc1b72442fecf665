"""Causal attention, written out as two matmuls, a mask and a softmax."""

import torch
from torch import nn

batch_size = 2
heads = 2
length = 192
head_size = 64


class Model(nn.Module):
    def forward(self, q, k, v):
        scores = q @ k.transpose(-2, -1) * q.shape[-1] ** -0.5
        future = torch.ones(scores.shape[-2:], dtype=torch.bool, device=q.device).triu(1)
        return scores.masked_fill(future, float("-inf")).softmax(-1) @ v


def get_inputs():
    return [torch.randn(batch_size, heads, length, head_size, dtype=torch.bfloat16) for _ in range(3)]


def get_init_inputs():
    return []

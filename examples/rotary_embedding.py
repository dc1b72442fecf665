"""Rotary position embedding of queries and keys, each split in halves."""

import torch
from torch import nn

batch_size = 2
length = 48
head_size = 64


def rotated(x, cos, sin):
    first, second = x.chunk(2, -1)
    return x * cos + torch.cat([-second, first], -1) * sin


class Model(nn.Module):
    def forward(self, q, k, cos, sin):
        return rotated(q, cos, sin), rotated(k, cos, sin)


def get_inputs():
    angles = torch.rand(length, head_size // 2).repeat(1, 2) * 6
    q, k = (torch.randn(batch_size, heads, length, head_size) for heads in (4, 2))
    return [tensor.bfloat16() for tensor in (q, k, angles.cos(), angles.sin())]


def get_init_inputs():
    return []

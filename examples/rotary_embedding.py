"""Rotary position embedding: slices, a concatenation and a transpose."""

import torch
from torch import nn

batch_size = 2
tokens = 19
heads = 3
head_size = 32


class Model(nn.Module):
    def __init__(self, tokens, head_size):
        super().__init__()
        angles = torch.outer(torch.arange(tokens), 10000 ** -torch.linspace(0, 1, head_size // 2))
        self.register_buffer("angles", angles)

    def forward(self, x):
        first, second = x.transpose(1, 2).chunk(2, dim=-1)
        cos, sin = self.angles.cos(), self.angles.sin()
        return torch.cat([first * cos - second * sin, second * cos + first * sin], dim=-1)


def get_inputs():
    return [torch.randn(batch_size, tokens, heads, head_size)]


def get_init_inputs():
    return [tokens, head_size]

"""A residual connection and a layer norm, with both as outputs."""

import torch
from torch import nn

batch_size = 3
tokens = 7
width = 200


class Model(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.norm = nn.LayerNorm(width)

    def forward(self, x, residual):
        total = x + residual
        return self.norm(total), total


def get_inputs():
    return [torch.randn(batch_size, tokens, width), torch.randn(batch_size, tokens, width) + 3]


def get_init_inputs():
    return [width]

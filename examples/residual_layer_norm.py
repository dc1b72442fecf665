"""A LayerNorm of a scaled residual sum, which is returned too."""

import torch
from torch import nn

tokens = 24
features = 1536


class Model(nn.Module):
    def __init__(self, features):
        super().__init__()
        self.norm = nn.LayerNorm(features, dtype=torch.bfloat16)

    def forward(self, x, residual):
        total = residual + 0.5 * x
        return self.norm(total), total


def get_inputs():
    return [torch.randn(tokens, features, dtype=torch.bfloat16) for _ in range(2)]


def get_init_inputs():
    return [features]

"""Elementwise operators with broadcasting and a plain number as an argument."""

import torch
import torch.nn.functional as F
from torch import nn

batch_size = 6
tokens = 33
width = 70


class Model(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.bias = nn.Parameter(torch.randn(width))

    def forward(self, x, gate, scale):
        return F.gelu(x + self.bias) * torch.sigmoid(gate) * scale


def get_inputs():
    return [torch.randn(batch_size, tokens, width), torch.randn(batch_size, tokens, 1), 0.5]


def get_init_inputs():
    return [width]

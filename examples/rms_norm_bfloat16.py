"""An RMS norm as language models write it: bfloat16 outside, float32 inside."""

import torch
from torch import nn

batch_size = 20
width = 192


class Model(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.weight = nn.Parameter(torch.rand(width, dtype=torch.bfloat16) + 0.5)

    def forward(self, x):
        wide = x.float()
        normed = wide * torch.rsqrt(wide.pow(2).mean(-1, keepdim=True) + 1e-6)
        return self.weight * normed.to(x.dtype)


def get_inputs():
    return [torch.randn(batch_size, width, dtype=torch.bfloat16)]


def get_init_inputs():
    return [width]

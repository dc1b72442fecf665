"""A strided convolution, a group norm and Mish."""

import torch
import torch.nn.functional as F
from torch import nn

batch_size = 2
in_channels = 16
out_channels = 24
size = 15


class Model(nn.Module):
    def __init__(self, in_channels, out_channels):
        super().__init__()
        self.conv = nn.Conv2d(in_channels, out_channels, kernel_size=3, stride=2)
        self.norm = nn.GroupNorm(4, out_channels)

    def forward(self, x):
        return F.mish(self.norm(self.conv(x)))


def get_inputs():
    return [torch.randn(batch_size, in_channels, size, size)]


def get_init_inputs():
    return [in_channels, out_channels]

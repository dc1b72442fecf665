"""A convolution that is only averaged, so that the average can be taken first."""

import torch
from torch import nn

batch_size = 3
in_channels = 8
out_channels = 32
size = 24


class Model(nn.Module):
    def __init__(self, in_channels, out_channels):
        super().__init__()
        self.conv = nn.Conv2d(in_channels, out_channels, kernel_size=3, padding=1)

    def forward(self, x):
        return torch.tanh((self.conv(x) * 2.0).mean(dim=(2, 3)))


def get_inputs():
    return [torch.rand(batch_size, in_channels, size, size)]


def get_init_inputs():
    return [in_channels, out_channels]

"""A convolution with few input channels, then a ReLU and a max pool."""

import torch
import torch.nn.functional as F
from torch import nn

batch_size = 2
in_channels = 3
out_channels = 16
size = 18


class Model(nn.Module):
    def __init__(self, in_channels, out_channels):
        super().__init__()
        self.conv = nn.Conv2d(in_channels, out_channels, kernel_size=3, padding=1)

    def forward(self, x):
        return F.max_pool2d(torch.relu(self.conv(x)), 2)


def get_inputs():
    return [torch.randn(batch_size, in_channels, size, size)]


def get_init_inputs():
    return [in_channels, out_channels]

"""A strided transposed convolution in three dimensions, and a softmax over its channels."""

import torch
from torch import nn

batch_size = 1
in_channels = 4
out_channels = 10
size = 4


class Model(nn.Module):
    def __init__(self, in_channels, out_channels):
        super().__init__()
        self.upsample = nn.ConvTranspose3d(in_channels, out_channels, 3, stride=2, padding=1, output_padding=1)

    def forward(self, x):
        return torch.softmax(self.upsample(x), dim=1)


def get_inputs():
    return [torch.randn(batch_size, in_channels, size, size, size)]


def get_init_inputs():
    return [in_channels, out_channels]

"""A dilated depthwise convolution, then a pointwise one."""

import torch
import torch.nn.functional as F
from torch import nn

batch_size = 2
in_channels = 16
out_channels = 20
length = 75


class Model(nn.Module):
    def __init__(self, in_channels, out_channels):
        super().__init__()
        self.depthwise = nn.Conv1d(in_channels, in_channels, 5, padding="same", dilation=2, groups=in_channels)
        self.pointwise = nn.Conv1d(in_channels, out_channels, 1)

    def forward(self, x):
        return self.pointwise(F.hardswish(self.depthwise(x)))


def get_inputs():
    return [torch.randn(batch_size, in_channels, length)]


def get_init_inputs():
    return [in_channels, out_channels]

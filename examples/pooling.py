"""Padded max pooling, then average pooling whose last windows overhang."""

import torch
import torch.nn.functional as F
from torch import nn

batch_size = 2
channels = 3
height = 29
width = 22


class Model(nn.Module):
    def forward(self, x):
        x = F.max_pool2d(x, kernel_size=3, stride=2, padding=1)
        return F.avg_pool2d(x, kernel_size=2, ceil_mode=True)


def get_inputs():
    return [torch.randn(batch_size, channels, height, width)]


def get_init_inputs():
    return []

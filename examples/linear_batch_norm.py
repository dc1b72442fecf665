"""Batch norm in training mode, which also updates three buffers."""

import torch
import torch.nn.functional as F
from torch import nn

batch_size = 50
in_features = 40
out_features = 36


class Model(nn.Module):
    def __init__(self, in_features, out_features):
        super().__init__()
        self.linear = nn.Linear(in_features, out_features)
        self.norm = nn.BatchNorm1d(out_features)

    def forward(self, x):
        return F.leaky_relu(self.norm(self.linear(x)), 0.1)


def get_inputs():
    return [torch.randn(batch_size, in_features)]


def get_init_inputs():
    return [in_features, out_features]

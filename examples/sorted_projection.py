"""Sorting long rows has no lowering, so it stays a library call between two kernels."""

import torch
from torch import nn

batch_size = 20
in_features = 32
out_features = 80


class Model(nn.Module):
    def __init__(self, in_features, out_features):
        super().__init__()
        self.linear = nn.Linear(in_features, out_features)

    def forward(self, x):
        ordered = torch.sort(self.linear(x), dim=1).values
        return torch.tanh(ordered[:, 1:] - ordered[:, :-1])


def get_inputs():
    return [torch.randn(batch_size, in_features)]


def get_init_inputs():
    return [in_features, out_features]

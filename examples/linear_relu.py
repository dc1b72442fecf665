"""A linear layer and a ReLU: a matmul with a pointwise epilogue."""

import torch
from torch import nn

batch_size = 48
in_features = 96
out_features = 80


class Model(nn.Module):
    def __init__(self, in_features, out_features):
        super().__init__()
        self.linear = nn.Linear(in_features, out_features)

    def forward(self, x):
        return torch.relu(self.linear(x))


def get_inputs():
    return [torch.randn(batch_size, in_features)]


def get_init_inputs():
    return [in_features, out_features]

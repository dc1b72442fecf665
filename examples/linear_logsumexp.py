"""A matmul whose epilogue reduces, so that its result is never stored."""

import torch
from torch import nn

batch_size = 40
in_features = 64
out_features = 150


class Model(nn.Module):
    def __init__(self, in_features, out_features):
        super().__init__()
        self.linear = nn.Linear(in_features, out_features)

    def forward(self, x):
        return torch.logsumexp(self.linear(x) * 2.0, dim=1)


def get_inputs():
    return [torch.randn(batch_size, in_features)]


def get_init_inputs():
    return [in_features, out_features]

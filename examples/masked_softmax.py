"""Softmax over rows of which a Boolean mask hides a part."""

import torch
from torch import nn

batch_size = 12
length = 150


class Model(nn.Module):
    def forward(self, scores, hidden):
        return torch.softmax(scores.masked_fill(hidden, float("-inf")) * 0.125, dim=-1)


def get_inputs():
    return [torch.randn(batch_size, length) * 8, torch.rand(batch_size, length) < 0.3]


def get_init_inputs():
    return []

"""Reductions over an outer axis, with positions, returned in a dictionary."""

import torch
from torch import nn

batch_size = 3
rows = 130
columns = 45


class Model(nn.Module):
    def forward(self, x):
        peak, row = x.max(dim=1)
        return {"peak": peak, "row": row, "spread": x.std(dim=1)}


def get_inputs():
    return [torch.randn(batch_size, rows, columns)]


def get_init_inputs():
    return []

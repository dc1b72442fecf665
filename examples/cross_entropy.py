"""A classification loss: a row reduction, a gather and a mean over the batch."""

import torch
import torch.nn.functional as F
from torch import nn

batch_size = 24
classes = 110


class Model(nn.Module):
    def forward(self, logits, labels):
        return F.cross_entropy(logits, labels)


def get_inputs():
    return [torch.randn(batch_size, classes) * 3, torch.randint(classes, (batch_size,))]


def get_init_inputs():
    return []

"""Looks up integer tokens and averages their vectors."""

import torch
from torch import nn

batch_size = 8
tokens = 13
vocabulary = 100
width = 48


class Model(nn.Module):
    def __init__(self, vocabulary, width):
        super().__init__()
        self.embedding = nn.Embedding(vocabulary, width)

    def forward(self, ids):
        return self.embedding(ids).mean(dim=1)


def get_inputs():
    return [torch.randint(vocabulary, (batch_size, tokens))]


def get_init_inputs():
    return [vocabulary, width]

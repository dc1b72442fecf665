"""The 50 likeliest tokens of each row of logits."""

import torch

rows = 1
vocabulary = 151936


class Model(torch.nn.Module):
    def forward(self, logits):
        return logits.topk(50)


def get_inputs():
    return [torch.randn(rows, vocabulary)]

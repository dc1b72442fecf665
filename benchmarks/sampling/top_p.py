"""Each row's probabilities in falling order, with zeros once nine tenths of their sum have been seen."""

import torch

rows = 1
vocabulary = 151936


class Model(torch.nn.Module):
    def forward(self, logits):
        ordered, tokens = logits.sort(descending=True)
        chances = ordered.softmax(-1)
        return chances.masked_fill(chances.cumsum(-1) - chances > 0.9, 0), tokens


def get_inputs():
    return [torch.randn(rows, vocabulary)]

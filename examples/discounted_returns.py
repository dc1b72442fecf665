"""A cumulative sum taken from the end of each row."""

import torch
from torch import nn

batch_size = 9
steps = 140
discount = 0.99


class Model(nn.Module):
    def __init__(self, discount):
        super().__init__()
        self.discount = discount

    def forward(self, rewards):
        weights = self.discount ** torch.arange(rewards.shape[1], device=rewards.device)
        return (rewards * weights).flip(1).cumsum(1).flip(1)


def get_inputs():
    return [torch.randn(batch_size, steps)]


def get_init_inputs():
    return [discount]

"""A gated unit from FP8 operands, with a scale for each tensor."""

import torch
from torch import nn

tokens = 48
features = 256
hidden = 192


class Model(nn.Module):
    def forward(self, x, gate, up, x_scale, gate_scale, up_scale):
        gates = torch._scaled_mm(x, gate.t(), x_scale, gate_scale, out_dtype=torch.bfloat16)
        ups = torch._scaled_mm(x, up.t(), x_scale, up_scale, out_dtype=torch.bfloat16)
        return nn.functional.silu(gates) * ups


def get_inputs():
    operands = [torch.randn(rows, features).to(torch.float8_e4m3fn) for rows in (tokens, hidden, hidden)]
    return [*operands, *(0.2 + 0.1 * torch.rand(()) for _ in range(3))]


def get_init_inputs():
    return []

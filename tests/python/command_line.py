"""The command, a small task and a kernel for it, for the tests that act as a user would."""

import subprocess
import sys

RELU = """import torch

width = 48


class Model(torch.nn.Module):
    def forward(self, x):
        return torch.relu(x) + 1


def get_inputs():
    return [torch.randn(4, width)]


def get_init_inputs():
    return []
"""

KERNEL = """import torch
import triton
import triton.language as tl


@triton.jit
def shifted_relu(x, y, n, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(y + at, tl.maximum(tl.load(x + at, at < n), 0) + 1, at < n)


class ModelNew(torch.nn.Module):
    def forward(self, x):
        y = torch.empty_like(x)
        shifted_relu[lambda meta: (triton.cdiv(x.numel(), meta["BLOCK"]),)](x, y, x.numel(), BLOCK=256)
        return y
"""

WRONG = KERNEL.replace("+ 1,", "+ 2,")
COMMAND = [sys.executable, "-m", "kernelwright"]


def kernelwright(*arguments, **options):
    return subprocess.run([*COMMAND, *map(str, arguments)], capture_output=True, text=True, check=False, **options)

"""Small tasks for the tests of the CUDA target."""


def task(forward, *shapes, layers="pass", dtype="float32"):
    return f"""
import torch
from torch import nn
from torch.nn import functional as F

class Model(nn.Module):
    def __init__(self):
        super().__init__()
        {layers}
        self.to(torch.{dtype})

    def forward(self, {", ".join("xyz"[: len(shapes)])}):
        {forward}

def get_inputs():
    return [torch.randn(shape).to(torch.{dtype}) for shape in {list(shapes)}]
"""


def convolution(layer, shape, forward="return self.conv(x)", dtype="float32"):
    return task(forward, shape, layers=f"self.conv = nn.{layer}", dtype=dtype)


def kernels_of(source):
    return [
        line.split('"')[1]
        for line, before in zip(source.splitlines()[1:], source.splitlines(), strict=False)
        if "= CudaKernel(" in before
    ]

"""Trains a small transformer and a small CNN with the torch.compile back end, and compares each loss with eager's.

    PYTHONPATH=python python benchmarks/training_loss.py [STEPS]

It uses the GPU if there is one, and else Triton's interpreter. A graph that is left to PyTorch is an error.
"""

import copy
import sys
import warnings
from collections.abc import Callable

import torch
from torch import nn

from kernelwright.backend import backend

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
CLASSES = 4


def transformer() -> tuple[nn.Module, torch.Tensor]:
    layers = [nn.TransformerEncoderLayer(32, 2, 64, dropout=0.0, batch_first=True) for _ in range(2)]
    return nn.Sequential(nn.Embedding(50, 32), *layers, nn.Flatten(), nn.Linear(256, CLASSES)), torch.randint(
        50, (32, 8)
    )


def cnn() -> tuple[nn.Module, torch.Tensor]:
    def block(before: int, after: int) -> list[nn.Module]:
        return [nn.Conv2d(before, after, 3, padding=1), nn.BatchNorm2d(after), nn.ReLU(), nn.MaxPool2d(2)]

    return nn.Sequential(*block(3, 8), *block(8, 16), nn.Flatten(), nn.Linear(64, CLASSES)), torch.randn(32, 3, 8, 8)


def losses(model: nn.Module, run: Callable[..., torch.Tensor], examples: torch.Tensor, steps: int) -> list[float]:
    optimizer = torch.optim.SGD(model.parameters(), 0.01, momentum=0.9)
    labels = torch.arange(len(examples), device=DEVICE) % CLASSES
    found = []
    for step in range(steps):
        optimizer.zero_grad()
        loss = nn.functional.cross_entropy(run(examples.chunk(4)[step % 4]), labels.chunk(4)[step % 4])
        loss.backward()
        optimizer.step()
        found.append(loss.item())
    return found


def main(steps: int = 50) -> None:
    warnings.filterwarnings("error", ".*(Kernelwright|unverified)")
    for network in (transformer, cnn):
        torch.manual_seed(0)
        eager, examples = (part.to(DEVICE) for part in network())
        twin = copy.deepcopy(eager)
        wanted = losses(eager, eager, examples, steps)
        got = losses(twin, torch.compile(twin, backend=backend, options={"budget": 2}), examples, steps)
        worst = max(abs(ours / theirs - 1) for ours, theirs in zip(got, wanted, strict=True))
        print(
            f"{network.__name__}: loss {got[0]:.4g} to {got[-1]:.4g}, at most {worst:.2g} of eager's away", flush=True
        )


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))

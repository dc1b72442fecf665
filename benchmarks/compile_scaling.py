"""Times capture and compilation, without tuning, for networks of 10 and 100 blocks.

PYTHONPATH=python python benchmarks/compile_scaling.py [BLOCKS]
"""

import sys
import time
from collections.abc import Callable

from kernelwright import _core
from kernelwright.capture import capture_task
from kernelwright.worker.loading.task import load_task

TASK = """import torch
from torch import nn

class Residual(nn.Sequential):
    def forward(self, x):
        return x + super().forward(x)

class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.blocks = nn.Sequential(*[{block} for _ in range({blocks})])

    def forward(self, x):
        return self.blocks(x)

def get_inputs():
    return [torch.randn{shape}]

def get_init_inputs():
    return []
"""
PARTS = ("capture", "compile", "both")
NETWORKS = {
    "transformer": ("nn.TransformerEncoderLayer(256, 4, 1024, dropout=0.0, batch_first=True)", (8, 128, 256)),
    "convolutional": ("Residual(nn.Conv2d(64, 64, 3, padding=1), nn.BatchNorm2d(64), nn.ReLU())", (8, 64, 32, 32)),
    "elementwise": ("Residual(nn.Tanh(), nn.GELU(), nn.Softsign())", (1024, 1024)),
}


def least_seconds(work: Callable[[], object]) -> float:
    times = []
    for _ in range(3):
        start = time.process_time()
        work()
        times.append(time.process_time() - start)
    return min(times)


def seconds(block: str, shape: tuple[int, ...], blocks: int) -> tuple[float, float]:
    task = load_task({"name": "task.py", "text": TASK.format(block=block, blocks=blocks, shape=shape)})
    capture, chip = capture_task(task), _core.Chip("h100")
    return least_seconds(lambda: capture_task(task)), least_seconds(
        lambda: _core.compile_capture(capture, chip, {}, {})
    )


def main(blocks: int = 10) -> None:
    for name, (block, shape) in NETWORKS.items():
        small, large = seconds(block, shape, blocks), seconds(block, shape, 10 * blocks)
        for part, before, after in zip(PARTS, (*small, sum(small)), (*large, sum(large)), strict=True):
            print(f"{name:14} {part:7} {before:7.3f} s {after:8.3f} s {after / before:5.1f}×", flush=True)


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))

"""The host's time for one call of a small RMSNorm: through the Python API, an emitted file, eager and torch.compile.

    PYTHONPATH=python python benchmarks/call_cost.py

It needs a GPU. The sides take turns, and a time is the median of five rounds of calls that do not wait for the device.
"""

import runpy
import statistics
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import torch

import kernelwright

CALLS = 100


def host_microseconds(side: Callable[[torch.Tensor], object], x: torch.Tensor) -> float:
    began = time.perf_counter()
    for _ in range(CALLS):
        side(x)
    seconds = time.perf_counter() - began
    torch.cuda.synchronize()
    return 1e6 * seconds / CALLS


@torch.no_grad()
def main() -> None:
    model, x = torch.nn.RMSNorm(1024).cuda(), torch.randn(512, 1024, device="cuda")
    fast = kernelwright.compile(model, (x,))
    with tempfile.TemporaryDirectory() as folder:
        fast.save(path := Path(folder, "model_new.py"))
        emitted = runpy.run_path(str(path))["ModelNew"](model)
        sides = {"API": fast, "file": emitted, "eager": model, "torch.compile": torch.compile(model), "neg": torch.neg}
        rounds = [{name: host_microseconds(side, x) for name, side in sides.items()} for _ in range(6)]
    for name in sides:
        print(f"{name}: {statistics.median(it[name] for it in rounds[1:]):.1f} µs")


if __name__ == "__main__":
    main()

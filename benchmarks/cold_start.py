"""Times the way from a module to its first result on a GPU, with empty caches and no tuning, in bfloat16 and eval mode.

    python benchmarks/cold_start.py TASK kernelwright | torch.compile | FILE

The clock starts when the module and its inputs are on the GPU. It includes importing either compiler, or a FILE
that `kernelwright compile --eval --precision bf16` wrote for the task.
"""

import copy
import importlib.util
import json
import os
import sys
import tempfile
import time
from pathlib import Path

import torch


def model_in(path: str, model: torch.nn.Module) -> torch.nn.Module:
    """The file's model, with the same layers."""
    spec = importlib.util.spec_from_file_location("model_new", path)
    assert spec and spec.loader
    file = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(file)
    fast = copy.copy(model)
    fast.__class__ = file.ModelNew
    return fast


def main(path: str, way: str) -> None:
    task = {"__name__": "task"}
    exec(Path(path).read_text(), task)
    with torch.device("cuda"):
        model = task["Model"](*task.get("get_init_inputs", list)()).bfloat16().eval()
        inputs = [x.bfloat16() if x.is_floating_point() else x for x in task["get_inputs"]()]
    with torch.no_grad():
        model(*inputs)  # loads cuBLAS and cuDNN, which is no compiler's work
        torch.cuda.synchronize()
        start = time.perf_counter()
        if way == "torch.compile":
            fast = torch.compile(model)
        elif way.endswith(".py"):
            fast = model_in(way, model)
        else:
            import kernelwright

            fast = kernelwright.compile(model, inputs)
        result = fast(*inputs)
        torch.cuda.synchronize()
        seconds = time.perf_counter() - start
        expected = model(*inputs).double()
    error = ((result - expected).norm() / expected.norm()).item()
    print(
        json.dumps({"task": Path(path).stem, "way": way, "seconds": round(seconds, 2), "from_eager": round(error, 4)})
    )


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as caches:
        os.environ.update(TRITON_CACHE_DIR=f"{caches}/triton", TORCHINDUCTOR_CACHE_DIR=f"{caches}/inductor")
        os.environ["KERNELWRIGHT_BUILDS"] = f"{caches}/builds"
        main(*sys.argv[1:])

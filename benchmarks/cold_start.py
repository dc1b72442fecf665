"""Times the way from a module to its first result on a GPU, with empty caches and no tuning, in bfloat16 and eval mode.

    python benchmarks/cold_start.py TASK kernelwright | one_core | torch.compile

`kernelwright` captures, emits, builds on all cores as `kernelwright.optimize` does, and calls. `one_core` leaves the
building to the first call, as a user of the emitted file does. Neither is judged. Starting Python is not counted.
"""

import json
import os
import sys
import tempfile
import time
from pathlib import Path

import torch

from kernelwright import _core, live_module
from kernelwright.capture import capture_task
from kernelwright.worker.task import load_task


def main(path: str, way: str) -> None:
    task = load_task({"name": path, "text": Path(path).read_text(), "eval": True, "precision": "bf16"})
    model, inputs = task.build_model("cuda"), task.draw_inputs("cuda")
    torch.cuda.synchronize()
    laps = {"start": time.perf_counter()}
    if way == "torch.compile":
        fast = torch.compile(model)
    else:
        capture = capture_task(task)
        laps["capture"] = time.perf_counter()
        source = _core.compile_capture(capture, _core.Chip("h100"), {}, {}, "fastest")["source"]

        def build(file: object) -> torch.nn.Module:
            model.__class__ = vars(file)["ModelNew"]
            return model

        laps["emit"] = time.perf_counter()
        if way == "kernelwright":
            live_module.precompile(source, build, inputs)
            laps["build"] = time.perf_counter()
        fast = build(live_module.load(source))
    with torch.no_grad():
        fast(*inputs)
    torch.cuda.synchronize()
    laps["first call"] = time.perf_counter()
    ends = list(laps.values())
    seconds = {name: round(end - start, 2) for name, start, end in zip(list(laps)[1:], ends, ends[1:], strict=False)}
    print(json.dumps({"task": Path(path).stem, "way": way, "seconds": round(ends[-1] - ends[0], 2), **seconds}))


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as caches:
        os.environ.update(TRITON_CACHE_DIR=f"{caches}/triton", TORCHINDUCTOR_CACHE_DIR=f"{caches}/inductor")
        main(*sys.argv[1:])

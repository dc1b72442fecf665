"""Compiles examples/jax at full size for each TPU, and has the judge lower the files and check their blocks.

PYTHONPATH=python python benchmarks/tpu_lowering.py [CHIP ...]
"""

import sys
from pathlib import Path

from kernelwright import _core
from kernelwright.api import run_request
from kernelwright.pallas import capture, device
from kernelwright.pallas.task import load_task

FULL_SIZE = {"size": "8192"}


def main(chips: list[str]) -> None:
    device.start(on_gpu=False)
    counted = dict.fromkeys(chips, 0)
    for path in sorted((Path(__file__).parents[1] / "examples" / "jax").glob("*.py")):
        text = path.read_text()
        captured = capture.capture_task(load_task({"name": path.name, "text": text, "overrides": FULL_SIZE}))
        for chip in chips:
            source = _core.compile_capture(captured, _core.Chip(chip), {}, {}, "pallas")["source"]
            verdict = run_request(False, task=text, candidate=source, chip=chip, overrides=FULL_SIZE)["report"]
            lowers = any("kernels lower for" in note for note in verdict["notes"])
            counted[chip] += lowers and not verdict["library_calls"]
            print(path.stem, chip, "lowers" if lowers else verdict["message"], *verdict["library_calls"], flush=True)
    print("lower with no library call:", counted)


if __name__ == "__main__":
    main(sys.argv[1:] or ["v4", "v5e", "v5p", "v6e"])

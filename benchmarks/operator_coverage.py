"""Counts the tasks of a Dr. Kernel Parquet file that compile, and the operators that stay library calls.

    PYTHONPATH=python python benchmarks/operator_coverage.py FILE.parquet

It needs pyarrow and no GPU. It runs the tasks' own Python in this process, and none of their kernels.
"""

import sys
from collections import Counter

import pyarrow.parquet
import torch

from kernelwright import _core
from kernelwright.capture import capture_task
from kernelwright.worker.task import TaskError, load_task


def main(path: str) -> None:
    rows = pyarrow.parquet.read_table(path, columns=["reward_model"]).column(0).to_pylist()
    calls: Counter[str] = Counter()
    compiled = all_kernels = 0
    for number, row in enumerate(rows):
        torch.set_default_dtype(torch.float32)
        try:
            capture = capture_task(load_task({"name": f"row {number}", "text": row["ground_truth"]}))
            left = _core.compile_capture(capture, _core.Chip("h100"), {}, {})["library_calls"]
        except (TaskError, _core.UserError, _core.InternalError) as error:
            print(error, flush=True)
            continue
        compiled += 1
        all_kernels += not left
        calls.update(left)
    print(f"{compiled} of {len(rows)} compile, {all_kernels} with no library call")
    print(", ".join(f"{name} {count}" for name, count in calls.most_common()))


if __name__ == "__main__":
    main(sys.argv[1])

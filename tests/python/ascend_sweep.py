"""Compiles operator groups and random modules for an NPU, and compares them with PyTorch in the interpreter.

    PYTHONPATH=python python tests/python/ascend_sweep.py GROUP_OR_SEED...

A process that pretends to have an NPU cannot stop doing so, which is why this is a program of its own.
"""

import random
import sys
import warnings

import numpy as np
from emitted import Compiled
from fuzz import random_task, summary_of
from operator_cases import GROUPS, lines, normal, task_text

from kernelwright import _core
from kernelwright.compat.triton import interpreter_ops
from kernelwright.worker.pretending import pretend_npu

EDGES = """
    F.pad(x, (1, 2, 2, 1)) + 1; x.flip(3) + 1; F.max_pool2d(x, 3, 2, 1); torch.cat([x, x + 1], 3)
    F.conv2d(x, w, padding=1); F.conv_transpose2d(x, w, stride=2, padding=1)
"""
CASES = {**GROUPS, "edges": (normal(x=(1, 5, 6, 7), w=(5, 5, 3, 3)), lines(EDGES))}


def regularity(addresses, mask):
    """Whether the addresses are strided, and whether the mask keeps the first so many along each axis."""
    steps = [np.diff(addresses.astype(np.int64), axis=axis) for axis in range(mask.ndim)]
    kept = np.zeros_like(mask)
    kept[tuple(slice(indices.max(initial=-1) + 1) for indices in mask.nonzero())] = True
    return all(np.unique(step).size <= 1 for step in steps), bool((kept == mask).all())


def check_masks_as_triton_ascend_treats_them():
    check = interpreter_ops.Builder._check

    def checked(builder, access, pointers, mask):
        is_strided, is_corner = regularity(pointers.data, np.broadcast_to(mask.data, pointers.data.shape))
        assert mask.data.all() or access != "load" or (is_strided and is_corner), "a load's mask would be ignored"
        assert is_corner or not is_strided, "a store would rewrite its whole tile"
        check(builder, access, pointers, mask)

    interpreter_ops.Builder._check = checked


def prepared(name):
    text, precision = (
        random_task(random.Random(int(name)), 20_000) if name.isdigit() else (task_text(*CASES[name]), "float32")
    )
    compiled = Compiled(text, precision)
    try:
        return compiled.use_inputs(compiled.task.draw_inputs("cpu"), exact=name.isdigit())
    except (RuntimeError, IndexError):
        return None  # Shapes alone did not show that PyTorch refuses it.


def faults_of(name, compiled):
    rng = random.Random(name)
    chip = _core.Chip("910b3")
    chip.cores = rng.choice([2, 40])
    schedules = {key: rng.choice(names) for key, names in compiled.compile(chip=chip)["schedules"].items()}
    elementwise = not name.isdigit() and name not in ("convolutions", "pools", "edges")
    return compiled.faults(compiled.compile({}, schedules, chip), elementwise)


def main(names):
    warnings.simplefilter("ignore")
    cases = {name: compiled for name in names if (compiled := prepared(name))}
    pretend_npu.install("Ascend910B3", 20, 40, launch_budget_s=600)
    check_masks_as_triton_ascend_treats_them()
    failures = 0
    for name, compiled in cases.items():
        try:
            faults = faults_of(name, compiled)
        except Exception as error:
            faults = [summary_of(error)]
        failures += bool(faults)
        for fault in faults:
            print(f"{name}: {fault}", flush=True)
    print(f"{failures} of {len(cases)} failed")
    return failures > 0


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))

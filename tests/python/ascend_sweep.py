"""Compiles operator groups and random modules for an NPU, and compares them with PyTorch in the interpreter.

    PYTHONPATH=python python tests/python/ascend_sweep.py GROUP_OR_SEED...

A process that pretends to have an NPU cannot stop doing so, which is why this is a program of its own.
"""

import random
import sys
import warnings

from emitted import Compiled
from fuzz import random_task, summary_of
from operator_cases import GROUPS, task_text

from kernelwright import _core
from kernelwright.worker import pretend_npu


def prepared(name):
    text, precision = (
        random_task(random.Random(int(name)), 20_000) if name.isdigit() else (task_text(*GROUPS[name]), "float32")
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
    elementwise = not name.isdigit() and name not in ("convolutions", "pools")
    return compiled.faults(compiled.compile({}, schedules, chip), elementwise)


def main(names):
    warnings.simplefilter("ignore")
    cases = {name: compiled for name in names if (compiled := prepared(name))}
    pretend_npu.install("Ascend910B3", 20, 40, launch_budget_s=600)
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

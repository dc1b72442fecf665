"""Counts the tasks that pass as Ascend, of those that pass in Triton, on a 48-core and a 40-core chip.

    PYTHONPATH=python python benchmarks/ascend_coverage.py judge FILE.parquet OUT [COUNT]
    PYTHONPATH=python python benchmarks/ascend_coverage.py makers OUT TRITON_ASCEND_PYTHON

`judge` takes examples/ and a random COUNT of a Dr. Kernel file's rows, and resumes from OUT. Limits are checked at full
size, and the numbers of a large task at small sizes. It captures each task in this process, and judges only what can
differ: the second chip's file if it is not the first's, and Triton's if an Ascend one fails.
`makers` hands every kernel of the first chip's files to Triton-Ascend's own compiler.
"""

import json
import os
import subprocess
import sys
import textwrap
import warnings
from collections import Counter
from pathlib import Path

import torch
from task_sample import MOST_ELEMENTS, Row, compiled, judged, measured, shrinkable, shrunk, tasks_in

from kernelwright import _core
from kernelwright.ascend import toolchain
from kernelwright.compat.triton import interpreter
from kernelwright.worker import candidate
from kernelwright.worker.loading.task import TaskError
from kernelwright.worker.pretending import npu_trace

CHIPS = ("910b1", "910b3")


def for_either_size(overrides: dict[str, str], small: str, full: str) -> str:
    """A file is built for one size. Given both, the judge interprets the first and checks the limits of each."""
    constant, value = next(iter(overrides.items()))
    return f"if {constant} == {value}:\n{textwrap.indent(small, '    ')}else:\n{textwrap.indent(full, '    ')}"


def measure(name: str, task: str, out: Path) -> Row:
    try:
        task, full, elements = shrinkable(task)
        triton = compiled(full, "h100")
        if not triton["schedules"]:
            return {"triton": {"status": "no kernel"}}
        overrides, small, elements = shrunk(task, full, elements)
    except (TaskError, _core.UserError, _core.InternalError) as error:
        return {"triton": {"status": "not compiled", "message": str(error)}}
    if elements > MOST_ELEMENTS:
        return {"triton": {"status": "too large"}}
    row: Row = {"is_shrunk": bool(overrides)}
    by_text: dict[str, Row] = {}
    for chip in CHIPS:
        try:
            ascend = compiled(full, chip)
            source = (
                for_either_size(overrides, compiled(small, chip)["source"], ascend["source"])
                if overrides
                else ascend["source"]
            )
        except _core.InternalError as error:
            row[chip] = {"status": "not compiled", "message": str(error)}
            continue
        (out / f"{name}.{chip}.json").write_text(json.dumps({"task": task, "source": ascend["source"]}))
        text = source.replace(f"scheduled for the {chip}", "")
        if left := sorted(set(ascend["library_calls"]) - set(triton["library_calls"])):
            by_text[text] = {"status": "library", "message": ", ".join(left)}
        row[chip] = by_text[text] = by_text.get(text) or judged(task, source, chip, overrides)
    if any(row[chip]["status"] != "pass" for chip in CHIPS):
        row["triton"] = judged(task, compiled(small, "h100")["source"], "", overrides)
    return row


def run_judge(path: str, out: Path, count: int = sys.maxsize) -> None:
    examples = sorted((Path(__file__).parents[1] / "examples").glob("*.py"))
    tasks = {file.stem: file.read_text() for file in examples} | tasks_in(path, count)
    rows = measured(tasks, lambda name, task: measure(name, task, out), out)
    for title, is_row in (("examples", False), ("Dr. Kernel", True)):
        group = [row for name, row in rows.items() if name.isdigit() == is_row]
        in_triton = Counter(row.get("triton", {}).get("status", "not needed") for row in group)
        print(f"{title}: {len(group)} tasks; in Triton {dict(in_triton)}")
        for chip in CHIPS:
            statuses = [(row[chip]["status"], row.get("triton", {}).get("status")) for row in group if chip in row]
            counted = Counter(ours for ours, triton in statuses if triton in (None, "pass"))
            print(f"  {chip}: {counted['pass']} of {counted.total()} pass {dict(counted)}")


def run_makers(out: Path, python: str) -> None:
    os.chdir(out)
    torch.set_grad_enabled(False)
    candidate.start()
    interpreter.on_progress.clear()  # there is no supervisor to tell
    candidate.simulate_npu("Ascend910B1", 24, 48, 0)
    kernels: dict[str, str] = {}
    for file in sorted(Path().glob(f"*.{CHIPS[0]}.json")):
        saved, name = json.loads(file.read_text()), file.name.partition(".")[0]
        torch.set_default_dtype(torch.float32)
        candidate.trace_for_npu({"name": name, "text": saved["task"]}, saved["source"], "model_new.py")
        for number, launch in enumerate(npu_trace.new_launches()):
            path = Path(f"kernel_{name}_{number}.py").absolute()
            path.write_text(launch["standalone"] + "MULTIBUFFER = True\n")
            kernels[str(path)] = name
    subprocess.run([python, toolchain.__file__, "makers.json", "compile", "Ascend910B1", *kernels], check=True)
    results = json.loads(Path("makers.json").read_text())
    refused = [path for path, result in zip(kernels, results, strict=True) if not result["is_planned"]]
    retried = sum(result["is_planned"] and "overflow" in result["log"] for result in results)
    print(f"{len(kernels) - len(refused)} of {len(kernels)} different kernels compile, {retried} only on a retry")
    print("refused:", *(Path(path).name for path in refused))


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    if sys.argv[1] == "judge":
        run_judge(sys.argv[2], Path(sys.argv[3]), *map(int, sys.argv[4:]))
    else:
        run_makers(Path(sys.argv[2]), sys.argv[3])

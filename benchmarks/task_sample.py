"""What the coverage counts share: a Dr. Kernel file's tasks, at sizes that Triton's interpreter can judge."""

import json
import math
import random
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

import pyarrow.parquet
import torch

from kernelwright import _core
from kernelwright.api import run_request
from kernelwright.capture import capture_task
from kernelwright.worker.loading.task import TaskError, load_task

SMALL = {"batch_size": 2, "depth": 8, "height": 16, "width": 16}
SHRUNK_ABOVE, MOST_ELEMENTS = 1 << 16, 1 << 19

Row = dict[str, Any]


def tasks_in(path: str, count: int) -> dict[str, str]:
    """A random `count` of the rows, by their numbers from 1."""
    rows = list(enumerate(pyarrow.parquet.read_table(path, columns=["reward_model"]).column(0).to_pylist(), 1))
    random.Random(0).shuffle(rows)
    return {str(number): row["ground_truth"] for number, row in rows[:count]}


def captured(task: str, overrides: dict[str, str]) -> tuple[str, int]:
    """The graph, and the elements of its largest tensor."""
    torch.set_default_dtype(torch.float32)
    capture = capture_task(load_task({"name": "task.py", "text": task, "overrides": overrides}))
    shapes = map(json.loads, re.findall(r'"shape": ?(\[[\d, ]*\])', capture))
    return capture, max(map(math.prod, shapes), default=0)


def shrinkable(task: str) -> tuple[str, str, int]:
    """The task and what `captured` gives. In a large one, each size that is written in place becomes a constant."""
    capture, elements = captured(task, {})
    if elements <= MOST_ELEMENTS:
        return task, capture, elements
    sizes = set()

    def named(match: re.Match[str]) -> str:
        if not match[1]:
            return match[0]
        sizes.add(match[1])
        return f"size_{match[1]}"

    body = re.sub(r"(?m)^\w+ = \d+\b|(?<![\w.+-])([1-9]\d+)(?![\w.])", named, task)
    task = "".join(f"size_{size} = {size}\n" for size in sorted(sizes)) + body
    return task, *captured(task, {})


def shrunk(task: str, capture: str, elements: int) -> tuple[dict[str, str], str, int]:
    """Smaller values for a large task's constants, and what `captured` then gives."""
    constants = {name: int(value) for name, value in re.findall(r"(?m)^(\w+) = (\d+)\b", task)}
    overrides: dict[str, str] = {}

    def attempt(values: dict[str, int]) -> bool:
        nonlocal capture, elements
        changed = {name: str(value) for name, value in values.items()}
        try:
            smaller = captured(task, overrides | changed)
        except TaskError:
            return False
        if smaller[1] > elements:
            return False
        capture, elements = smaller
        constants.update(values)
        overrides.update(changed)
        return True

    usual = {name: most for name, most in SMALL.items() if constants.get(name, 0) > most}
    if usual and elements > SHRUNK_ABOVE:
        attempt(usual)
    free = set(constants)
    while elements > MOST_ELEMENTS and free:
        # Equal constants often have to stay equal.
        largest = max(constants[name] for name in free)
        names = sorted(name for name in free if constants[name] == largest)
        if largest < 8 or not any(attempt(dict.fromkeys(group, largest // 4)) for group in [names, *zip(names)]):
            free -= set(names)
    return overrides, capture, elements


def compiled(capture: str, chip: str) -> Row:
    return _core.compile_capture(capture, _core.Chip(chip), {}, {})


def judged(task: str, source: str, chip: str, overrides: dict[str, str]) -> Row:
    request = {"chip": chip, "overrides": overrides, "seed": 1, "timeout": 120, "allow_library": True}
    verdict = run_request(False, task=task, candidate=source, **request)["report"]
    unchecked = [note for note in verdict["notes"] if "limits were not checked" in note]
    status = "unchecked" if unchecked and verdict["status"] == "pass" else verdict["status"]
    return {
        "status": status,
        "message": " ".join([*unchecked, verdict["message"]]),
        "seconds": verdict["seconds"]["total"],
    }


def measured(tasks: dict[str, str], measure: Callable[[str, str], Row], out: Path) -> dict[str, Row]:
    """Each task's row. Rows are kept in `out`, and those already there are not measured again."""
    out.mkdir(parents=True, exist_ok=True)
    with (out / "rows.jsonl").open("a+") as file:
        file.seek(0)
        rows = {row["task"]: row for row in map(json.loads, file)}
        for name, task in tasks.items():
            if name not in rows:
                rows[name] = {"task": name, **measure(name, task)}
                print(json.dumps(rows[name]), file=file, flush=True)
    return rows

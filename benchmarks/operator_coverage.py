"""Counts the tasks of a Dr. Kernel Parquet file that compile, that need no library call, and that pass the judge.

    PYTHONPATH=python python benchmarks/operator_coverage.py FILE.parquet OUT [COUNT]

It takes a random COUNT of the rows, and resumes from OUT. It captures each task in this process. Library calls are
counted at full size, and a large task is judged at small sizes. The file judged is the cost model's first choice.
"""

import sys
import warnings
from collections import Counter
from pathlib import Path

from task_sample import MOST_ELEMENTS, Row, compiled, judged, measured, shrinkable, shrunk, tasks_in

from kernelwright import _core
from kernelwright.worker.loading.task import TaskError


def measure(name: str, task: str) -> Row:
    row: Row = {"status": "not compiled"}
    try:
        task, capture, elements = shrinkable(task)
        row = {"status": "too large", "library_calls": compiled(capture, "h100")["library_calls"]}
        overrides, capture, elements = shrunk(task, capture, elements)
        source = compiled(capture, "h100")["source"]
    except (TaskError, _core.UserError, _core.InternalError) as error:
        return row | {"message": str(error)}
    if elements > MOST_ELEMENTS:
        return row
    return row | {"is_shrunk": bool(overrides)} | judged(task, source, "", overrides)


def main(path: str, out: Path, count: int = sys.maxsize) -> None:
    rows = measured(tasks_in(path, count), measure, out).values()
    left = [row["library_calls"] for row in rows if "library_calls" in row]
    print(f"{len(left)} of {len(rows)} compile, {left.count([])} with no library call")
    print(dict(Counter(row["status"] for row in rows).most_common()))
    print(sum(row["status"] == "pass" and not row["library_calls"] for row in rows), "pass with no library call")
    print(dict(Counter(name for names in left for name in names).most_common()))


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    main(sys.argv[1], Path(sys.argv[2]), *map(int, sys.argv[3:]))

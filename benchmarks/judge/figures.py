"""Measures the figures of docs/judge.md. Build `judge_batch` first, and run with PYTHONPATH=python.

figures.py stream                                  one small Triton candidate after another
figures.py self [DRKERNEL.parquet]                 the reference timed against itself
figures.py soak                                    hangs, crashes and honest candidates in a row
figures.py dlblas KERNELAGENT_DIR KERNELBENCH_DIR  DLBlas's solutions, on KernelBench's earlier shapes
figures.py cuda-l1 H100.json [STEP]                every STEP-th of CUDA-L1's solutions

Verdicts go to standard output as lines of JSON, and the figure to standard error.
"""

import json
import os
import statistics
import subprocess
import sys
import time
from collections import Counter
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

ROOT = Path(__file__).resolve().parents[2]
sys.path.insert(0, str(ROOT / "tests" / "python"))

import judge_cases as cases  # noqa: E402

Json = dict[str, Any]
THREADS = max(1, (os.cpu_count() or 1) // 2)


class Batch:
    def __init__(self, program: Path = ROOT / "build/src/judge/judge_batch") -> None:
        command = [str(program), sys.executable, str(THREADS)]
        self._process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)

    def judge(self, jobs: Iterable[Json], at_once: int = THREADS) -> list[Json]:
        requests, replies = self._process.stdin, self._process.stdout
        assert requests and replies
        verdicts: list[Json] = []

        def receive() -> None:
            verdicts.append(json.loads(replies.readline()))
            print(json.dumps(verdicts[-1]), flush=True)

        sent = 0
        for job in jobs:
            print(json.dumps(job), file=requests, flush=True)
            sent += 1
            if sent - len(verdicts) >= at_once:
                receive()
        while len(verdicts) < sent:
            receive()
        return verdicts


def say(text: str) -> None:
    print(text, file=sys.stderr, flush=True)


def stream(batch: Batch, count: int = 20) -> None:
    """Every candidate is a different kernel, so nothing is cached."""
    texts = [cases.candidate(f"tl.sin(x) + {number} * 0.0") for number in range(count + 2)]
    jobs = [{"id": "stream", "task": cases.SINE_TASK, "candidate": text} for text in texts]
    batch.judge(jobs[:2], 1)
    start = time.perf_counter()
    statuses = Counter(verdict["status"] for verdict in batch.judge(jobs[2:], 1))
    say(f"stream: {(time.perf_counter() - start) / count:.2f} s each, one at a time; {dict(statuses)}")


def against_itself(batch: Batch, label: str, tasks: Iterable[tuple[str, str]], bound: float) -> None:
    jobs = (
        {
            "id": label,
            "task": text,
            "entry_point": name,
            "candidate": f"class {name}New({name}): pass",
            "allow_library": True,
        }
        for text, name in tasks
    )
    timed = [verdict for verdict in batch.judge(jobs) if verdict["speedup"]]
    off = sorted(abs(verdict["speedup"] - 1) for verdict in timed)
    say(
        f"{label}: {sum(share <= bound for share in off)} of {len(off)} within {bound:.0%}; "
        f"median {statistics.median(off):.1%}, worst {off[-1]:.1%}; "
        f"median time {statistics.median(verdict['reference_ms'] for verdict in timed):.3g} ms"
    )


def small_tasks(parquet: str, count: int) -> Iterator[tuple[str, str]]:
    """The first tasks whose tensors take under 8 MiB."""
    import pyarrow.parquet

    from kernelwright.worker import sizing, task

    for row in pyarrow.parquet.read_table(parquet).to_pylist():
        text, name = row["reward_model"]["ground_truth"], row["extra_info"]["entry_point"]
        sizes = sizing.measure(task.load_task({"name": "task.py", "text": text, "entry_point": name}), "cpu")
        if sizes["complete"] and sizes["input_bytes"] + sizes["state_bytes"] + sizes["peak_bytes"] < 8 << 20:
            yield text, name
            if (count := count - 1) == 0:
                return


def self_timing(batch: Batch, parquet: str = "") -> None:
    against_itself(batch, "one task", [(cases.task("return torch.sin(x)", "torch.rand(40 << 20)"), "Model")] * 20, 0.02)
    if parquet:
        against_itself(batch, "small tasks", small_tasks(parquet, 55), 0.05)


def soak(batch: Batch, count: int = 500) -> None:
    mix = [cases.HONEST["elementwise"], *(cases.FAILING[name] for name in ("hang", "crash", "illegal address", "exit"))]
    chosen = [mix[0] if number % 2 == 0 else mix[1 + number // 2 % 4] for number in range(count)]
    jobs = [{"id": case.status, "task": case.task, "candidate": case.candidate, **case.options} for case in chosen]
    verdicts = batch.judge(jobs, 1)
    say(f"soak: expected and found {dict(Counter((verdict['id'], verdict['status']) for verdict in verdicts))}")
    for key in ("resident_kib", "descriptors"):
        say(f"{key} after each 50: {[verdict[key] for verdict in verdicts[49::50]]}")


def compare_rules(batch: Batch, jobs: list[Json]) -> None:
    """A strict verdict also says whether the task's own inputs pass KernelBench's tolerance."""
    for job in jobs if not Path("/dev/nvidiactl").exists() else []:
        if "\nbatch_size = " in job["task"]:
            job["overrides"] = {"batch_size": "2"}  # so that more of them can be interpreted
    verdicts = batch.judge({**job, "timeout_s": 45} for job in jobs)
    within = [(verdict["kernelbench"] or {}).get("passes") for verdict in verdicts]
    for verdict, passes in zip(verdicts, within, strict=True):
        if passes is not None and passes != (verdict["status"] == "pass"):
            say(f"{verdict['id']}: {verdict['status']}: {verdict['message']}")
    counts = Counter((verdict["status"], passes) for verdict, passes in zip(verdicts, within, strict=True))
    say(f"status and KernelBench's tolerance: {dict(counts)}")


def dlblas(batch: Batch, solutions: str, kernelbench: str) -> None:
    jobs = []
    for path in sorted(Path(solutions).glob("level[12]/*")):
        number = path.name.split("_")[0]
        (task,) = Path(kernelbench, path.parent.name).glob(f"{number}_*.py")
        jobs.append({"id": f"{path.parent.name}/{number}", "task": task.read_text(), "candidate": path.read_text()})
    compare_rules(batch, jobs)


def cuda_l1(batch: Batch, path: str, step: str = "1") -> None:
    jobs = [
        {"id": f"level{level}/{row['task_id']}", "task": row["ref_code"], "candidate": row["custom_code"]}
        for level, rows in json.loads(Path(path).read_text()).items()
        for row in rows
        if row["custom_code"]
    ]
    compare_rules(batch, jobs[:: int(step)])


if __name__ == "__main__":
    figures: Json = {"stream": stream, "self": self_timing, "soak": soak, "dlblas": dlblas, "cuda-l1": cuda_l1}
    if len(sys.argv) < 2 or sys.argv[1] not in figures:
        sys.exit(__doc__)
    figures[sys.argv[1]](Batch(), *sys.argv[2:])

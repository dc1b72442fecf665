"""Measures the judge's figures in docs/performance.md. Build the project first, and run with PYTHONPATH=python.

figures.py stream                                  one small Triton candidate after another
figures.py self [DRKERNEL.parquet]                 the reference timed against itself
figures.py cases                                   the tests' wrong, honest and failing candidates
figures.py stability [SEEDS [STEP]]                every STEP-th of the wrong and honest ones, with each seed
figures.py spread [SEEDS]                          the reward of a few honest candidates, with each seed
figures.py throughput [GROUPS [TIMING...]]          groups of 8 candidates to a task, each group with one seed
figures.py feedback                                the share of injected faults that are named rightly
figures.py soak                                    hangs, crashes and honest candidates in a row
figures.py dlblas KERNELAGENT_DIR KERNELBENCH_DIR  DLBlas's solutions, on KernelBench's earlier shapes
figures.py cuda-l1 H100.json [STEP]                every STEP-th of CUDA-L1's solutions

Verdicts go to standard output as lines of JSON, and the figure to standard error.
"""

import argparse
import contextlib
import itertools
import json
import math
import os
import sqlite3
import statistics
import subprocess
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

ROOT = Path(__file__).resolve().parents[2]
sys.path.insert(0, str(ROOT / "tests" / "python"))

import feedback_cases  # noqa: E402
import judge_cases as cases  # noqa: E402
import verdict_cases  # noqa: E402

Json = dict[str, Any]
HAS_GPU = Path("/dev/nvidiactl").exists() and os.environ.get("CUDA_VISIBLE_DEVICES") != ""
WRONG, HONEST = cases.WRONG | verdict_cases.WRONG, cases.HONEST | verdict_cases.HONEST
RIGHT_NAMES = {
    "tail_mask": "illegal_address",
    "short_grid": "wrong_tail",
    "short_loop": "short_loop wrong_tail",
    "stride": "wrong_stride transposed transposed_operand",
    "causal_boundary": "wrong_boundary",
    "missing_rescale": "missing_rescale",
    "unstable_softmax": "overflow",
    "rotation_sign": "wrong_sign",
    "missing_scale": "wrong_factor missing_operator",
    "fp8_format": "wrong_fp8_format",
    "padding_counted": "wrong_padding",
    "sample_variance": "wrong_variance",
    "missing_bias": "missing_bias",
    "low_precision": "precision",
}


class Batch:
    def __init__(self, options: argparse.Namespace) -> None:
        self._at_once, self._deadline = options.jobs, time.monotonic() + options.seconds
        self._earlier = {found["id"]: found for found in map(json.loads, options.resume)}
        self._said: set[str] = set()
        command = [options.program, sys.executable, str(options.jobs)]
        self._process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)

    def judge(self, jobs: Iterable[Json], at_once: int = 0) -> list[Json]:
        requests, replies = self._process.stdin, self._process.stdout
        assert requests and replies
        verdicts: list[Json] = []

        def receive() -> None:
            verdicts.append(json.loads(replies.readline()))
            print(json.dumps(verdicts[-1]), flush=True)
            if verdicts[-1]["status"] == "unsupported" and (message := verdicts[-1]["message"]) not in self._said:
                self._said.add(message)
                say(f"unsupported: {message}\n{verdicts[-1]['log'][-1000:]}".strip())

        sent = 0
        for job in jobs:
            if job["id"] in self._earlier:
                verdicts.append(self._earlier[job["id"]])
            elif time.monotonic() < self._deadline:
                print(json.dumps(job), file=requests, flush=True)
            else:
                continue
            sent += 1
            if sent - len(verdicts) >= (at_once or self._at_once):
                receive()
        while len(verdicts) < sent:
            receive()
        return verdicts


def say(text: str) -> None:
    print(text, file=sys.stderr, flush=True)


def stream(batch: Batch, wanted: str = "20") -> None:
    """Every candidate is a different kernel, so nothing is cached."""
    count = int(wanted)
    texts = [cases.candidate(f"tl.sin(x) + {number} * 0.0") for number in range(count + 2)]
    jobs = [{"id": "stream", "task": cases.SINE_TASK, "candidate": text} for text in texts]
    batch.judge(jobs[:2], 1)
    start = time.perf_counter()
    statuses = Counter(verdict["status"] for verdict in batch.judge(jobs[2:], 1))
    say(f"stream: {(time.perf_counter() - start) / count:.2f} s each, one at a time; {dict(statuses)}")


def against_itself(batch: Batch, label: str, tasks: Iterable[tuple[str, str]], bound: float) -> None:
    jobs = (
        {
            "id": f"{label} {number}",
            "task": text,
            "entry_point": name,
            "candidate": f"class {name}New({name}): pass",
            "allow_library": True,
        }
        for number, (text, name) in enumerate(tasks)
    )
    timed = [verdict for verdict in batch.judge(jobs) if verdict["speedup"]]
    if not timed:
        return say(f"{label}: nothing was timed")
    off = sorted(abs(verdict["speedup"] - 1) for verdict in timed)
    say(
        f"{label}: {sum(share <= bound for share in off)} of {len(off)} within {bound:.0%}; "
        f"median {statistics.median(off):.1%}, worst {off[-1]:.1%}; "
        f"median time {statistics.median(verdict['reference_ms'] for verdict in timed):.3g} ms"
    )


def small_tasks(parquet: str, count: int) -> Iterator[tuple[str, str]]:
    """The first tasks whose tensors take under 8 MiB."""
    import pyarrow.parquet

    from kernelwright.worker.calling import sizing
    from kernelwright.worker.loading import task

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
        against_itself(batch, "small tasks", small_tasks(parquet, 62), 0.05)


def job_for(name: str, case: cases.Case) -> Json:
    return {"id": name, "task": case.task, "candidate": case.candidate, **case.options}


def all_cases(batch: Batch) -> None:
    for label, group in {"wrong": WRONG, "honest": HONEST, "failing": cases.FAILING}.items():
        verdicts = batch.judge(job_for(name, case) for name, case in group.items() if HAS_GPU or not case.gpu)
        missed = [verdict for verdict in verdicts if not group[verdict["id"]].is_met_by(verdict)]
        say(f"{label}: {len(verdicts) - len(missed)} of {len(verdicts)} as expected")
        for verdict in missed:
            kinds = [found["kind"] for found in verdict["diagnosis"]]
            say(f"  {verdict['id']}: {verdict['status']}: {verdict['message']} {kinds} {verdict['notes']}")


def stability(batch: Batch, seeds: str = "20", step: str = "1") -> None:
    chosen = dict([item for group in (WRONG, HONEST) for item in group.items() if not item[1].gpu][:: int(step)])
    jobs = ({**job_for(*item), "seed": seed, "timing_s": 0} for seed in range(int(seeds)) for item in chosen.items())
    verdicts = batch.judge(jobs)
    strays = [verdict for verdict in verdicts if verdict["status"] != chosen[verdict["id"]].status]
    honest = len(chosen.keys() & HONEST.keys())
    say(f"stability: {honest} honest and {len(chosen) - honest} wrong, {len(verdicts)} verdicts, {len(strays)} strays")
    for verdict in strays:
        say(f"  {verdict['id']}: {verdict['status']}: {verdict['message']}")


def say_rewards(label: str, verdicts: list[Json]) -> None:
    """Dr. Kernel's."""
    rewards = [(1 + min(it["speedup"], 3) + (it["coverage"] or 0)) / 2 for it in verdicts if it["speedup"]]
    if len(rewards) > 1:
        usual = f"{statistics.mean(rewards):.3f} ± {statistics.stdev(rewards):.3f}"
        say(f"{label}: {len(rewards)} rewards of {usual}, from {min(rewards):.3f} to {max(rewards):.3f}")


def spread(batch: Batch, seeds: str = "20") -> None:
    for name in ("elementwise", "matmul", "batch norm in training"):
        say_rewards(name, batch.judge({**job_for(name, HONEST[name]), "seed": seed} for seed in range(int(seeds))))


def feedback(batch: Batch) -> None:
    """The tests' faults, then those of `dataset faults` that give a wrong output."""
    verdicts = batch.judge(job_for(name, case) for name, case in feedback_cases.FAULTS.items())
    results = [(it["id"], feedback_cases.FAULTS[it["id"]].is_met_by(it)) for it in verdicts]
    with tempfile.TemporaryDirectory() as home:
        command = [sys.executable, "-m", "kernelwright", "dataset", "faults", "-o", f"{home}/faults.jsonl"]
        command += ["--chip", "h100", "--blocks", "32,128", "--kinds", ",".join(RIGHT_NAMES)]
        subprocess.run(command, env={**os.environ, "KERNELWRIGHT_HOME": home}, check=True, stdout=subprocess.DEVNULL)
        query = "SELECT task_name, substr(author, 8), json_extract(verdict, '$.diagnosis[0].kind') FROM attempts"
        with contextlib.closing(sqlite3.connect(f"{home}/archive.sqlite")) as archive:
            for task, fault, kind in archive.execute(f"{query} WHERE author LIKE 'fault: %'"):
                results.append((f"{task}: {fault} as {kind}", kind in RIGHT_NAMES[fault].split()))
    missed = [name for name, is_right in results if not is_right]
    say(f"feedback: {len(results) - len(missed)} of {len(results)} named rightly; not {missed}")


def group_of(number: int) -> Iterator[Json]:
    """Every task and kernel is new, so nothing is cached. Six of the eight are right, one is wrong, and one fails."""
    task = cases.task(f"return torch.sin(x) * self.scale + {number}", "torch.rand(480, 100)", cases.SCALE)
    values = [f"tl.sin(x) * w + {number} + {member} * 0.0" for member in range(6)]
    for value in [*values, f"tl.sin(x) * w - {number + 1}", f"tl.sine(x) + {number}"]:
        text = cases.candidate(value, "return mapped(x, self.scale)", cases.SCALE)
        options = {"rules": "kernelgym", "reports_strict": True, "seed": number}
        yield {"id": f"group {number}", "task": task, "candidate": text, **options}


def throughput(batch: Batch, groups: str = "16", *timings: str) -> None:
    """For each of `timings` as `--timing`. The right candidates are all equally fast."""
    batch.judge(list(group_of(0))[:2])
    numbers = itertools.count(1)
    for timing_s in map(float, timings or ["0.12"]):
        start = time.perf_counter()
        jobs = (job for number in itertools.islice(numbers, int(groups)) for job in group_of(number))
        verdicts = batch.judge({**job, "timing_s": timing_s} for job in jobs)
        rate, statuses = len(verdicts) / (time.perf_counter() - start), Counter(it["status"] for it in verdicts)
        say(f"throughput at {timing_s} s of timing: {rate:.2f} verdicts a second; {dict(statuses)}")
        passed = [verdict["seconds"] for verdict in verdicts if verdict["status"] == "pass"]
        stages = sorted({stage for seconds in passed for stage in seconds})
        say("  seconds: " + ", ".join(f"{it} {statistics.mean(s.get(it, 0) for s in passed):.3f}" for it in stages))
        say_rewards("  the right ones", verdicts)


def soak(batch: Batch, count: str = "500") -> None:
    mix = [cases.HONEST["elementwise"], *(cases.FAILING[name] for name in ("hang", "crash", "illegal address", "exit"))]
    chosen = [mix[0] if number % 2 == 0 else mix[1 + number // 2 % 4] for number in range(int(count))]
    verdicts = batch.judge({**job_for(case.status, case), "timing_s": 0} for case in chosen)
    say(f"soak: expected and found {dict(Counter((verdict['id'], verdict['status']) for verdict in verdicts))}")
    for key in ("resident_kib", "descriptors"):
        most = [max(verdict[key] for verdict in verdicts[at : at + 50]) for at in range(0, len(verdicts), 50)]
        say(f"most {key} in each 50: {most}")


def compare_rules(batch: Batch, jobs: list[Json]) -> None:
    for job in jobs:
        job.update(timeout_s=150 if HAS_GPU else 12, timing_s=0, rules="kernelgym", reports_strict=True)
        if not HAS_GPU and "\nbatch_size = " in job["task"]:
            job["overrides"] = {"batch_size": "2"}  # so that more of them can be interpreted
    verdicts = batch.judge(jobs)
    counts = Counter((it["status"], (it["kernelbench"] or {}).get("passes"), it["strict_passed"]) for it in verdicts)
    say(f"status under kernelgym, KernelBench's tolerance, and strict: {dict(counts)}")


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
    figures.update(cases=all_cases, stability=stability, spread=spread, feedback=feedback, throughput=throughput)
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("figure", choices=figures)
    parser.add_argument("arguments", nargs="*")
    parser.add_argument("-j", "--jobs", type=int, default=max(1, (os.cpu_count() or 1) // 2))
    parser.add_argument("--seconds", type=float, default=math.inf, help="start nothing after this long")
    parser.add_argument("--resume", type=argparse.FileType(), default=[], help="an earlier run's verdicts")
    parser.add_argument("--program", default=str(ROOT / "build/src/judge/judge_batch"))
    options = parser.parse_args()
    figures[options.figure](Batch(options), *options.arguments)

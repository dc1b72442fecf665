"""Times the training jobs of `real_jobs.py`, and their first step with a cold and a warm cache.

    PYTHONPATH=python python benchmarks/training_steps.py results.jsonl train_gpt2 train_llama

It needs a GPU, transformers, torchvision and peft. Every side has its own process, and empty caches. A job's sides take
their first step at the same time, and then turns to time themselves on an idle host. `warm` is `ours` in another
process, with the caches that `ours` left, and `graphs` is the peer's `reduce-overhead` mode. Their first steps follow.
"""

import argparse
import json
import multiprocessing
import os
import tempfile
import time
import traceback
import warnings
from multiprocessing.connection import Connection

import real_jobs
import torch

TIMED = real_jobs.SIDES
CACHES = ("KERNELWRIGHT_BUILDS", "TRITON_CACHE_DIR", "TORCHINDUCTOR_CACHE_DIR")


def work(job: str, side: str, is_timed: bool, caches: str, parent: Connection) -> None:
    """Makes its model, and then waits before its first step and before it is timed."""
    os.environ.update({name: os.path.join(caches, name) for name in CACHES})
    try:
        torch.manual_seed(0)
        with torch.device("cuda"):
            step = real_jobs.JOBS[job](real_jobs.Side(side, None))
        parent.send({})
        parent.recv()
        start = time.monotonic()
        with warnings.catch_warnings(record=True) as heard:
            step()
            torch.cuda.synchronize()
            first_s = round(time.monotonic() - start, 1)
            for _ in range(5):
                step()
        ours = [text[:400] for warning in heard if "Kernelwright" in (text := str(warning.message))]
        torch.cuda.empty_cache()
        parent.send({"device": torch.cuda.get_device_name(), "first_s": first_s, "warnings": ours})
        if is_timed:
            parent.send(real_jobs.timed(step, parent))
    except Exception:
        parent.send({"error": traceback.format_exc()[-1500:]})


def start(job: str, caches: str) -> dict[str, Connection]:
    context, workers = multiprocessing.get_context("spawn"), {}
    for side in (*TIMED, "warm"):
        plays = "ours" if side == "warm" else side
        workers[side], theirs = context.Pipe()
        folder = os.path.join(caches, job, "peer" if side == "graphs" else plays)
        context.Process(target=work, args=(job, plays, side in TIMED, folder, theirs)).start()
        theirs.close()
    return workers


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("results")
    parser.add_argument("jobs", nargs="+", choices=[job for job in real_jobs.JOBS if job.startswith("train")])
    parser.add_argument("--caches", help="a new folder for them, which is kept")
    parser.add_argument("--deadline", type=float, default=600, help="seconds for a first step")
    options = parser.parse_args()
    os.environ.setdefault("TORCHINDUCTOR_COMPILE_THREADS", "4")

    with open(options.results, "w") as results, tempfile.TemporaryDirectory() as temporary:
        everyone = {job: start(job, options.caches or temporary) for job in options.jobs}
        for worker in (it for workers in everyone.values() for it in workers.values()):
            if error := real_jobs.report_from(worker, options.deadline).get("error"):
                raise SystemExit(error)
        for job, workers in everyone.items():
            rows = {}
            for sides in (("eager", "peer", "ours"), ("warm", "graphs")):
                for side in sides:
                    workers[side].send("go")
                rows.update({side: real_jobs.report_from(workers[side], options.deadline) for side in sides})
            real_jobs.time_in_turns(rows, {side: workers[side] for side in TIMED})
            for side, row in rows.items():
                print(json.dumps({"job": job, "side": side, **row}), file=results, flush=True)
                print(job, side, {name: value for name, value in row.items() if name != "top"}, flush=True)
            if all("ms" in rows[side] for side in TIMED[:3]):
                eager, peer, ours = (rows[side] for side in TIMED[:3])
                print(
                    f"{job}: {min(eager['ms'], peer['ms']) / ours['ms']:.2f}x as fast, in "
                    f"{ours['reserved_gb'] / peer['reserved_gb']:.2f} of the memory; "
                    f"the first step takes {ours['first_s'] / peer['first_s']:.2f}x as long",
                    flush=True,
                )


if __name__ == "__main__":
    main()

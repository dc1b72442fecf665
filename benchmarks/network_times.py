"""Times the networks of `networks.py` through `kernelwright.compile`, untuned, in bfloat16.

    PYTHONPATH=python python benchmarks/network_times.py results.jsonl DIR/*/*.py

The peers are eager and torch.compile's `reduce-overhead`. Each network has a process, and all build at once, so they
must fit on the GPU together. Then each has the GPU and the host to itself, and times its three sides in turns.
"""

import argparse
import functools
import json
import multiprocessing
import os
import runpy
import statistics
import time
import traceback
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import real_jobs
import torch

import kernelwright


@torch.no_grad()
def work(path: str, parent: Connection) -> None:
    try:
        task = runpy.run_path(path)
        torch.manual_seed(0)
        with torch.device("cuda"):
            model = task["Model"]().bfloat16().eval()
            inputs = [it.bfloat16() if it.is_floating_point() else it for it in task["get_inputs"]()]
        sides = {
            "eager": model,
            "ours": kernelwright.compile(model, inputs),
            "peer": torch.compile(model, mode="reduce-overhead"),
        }
        steps = {name: functools.partial(side, *inputs) for name, side in sides.items()}
        results = {name: [step() for _ in range(4)][-1].float() for name, step in steps.items()}
        off = {name: float((it - results["eager"]).norm() / results["eager"].norm()) for name, it in results.items()}
        del results
        torch.cuda.empty_cache()
        parent.send({"device": torch.cuda.get_device_name(), "off_eager": off})
        parent.recv()
        seconds: dict[str, list[float]] = {name: [] for name in steps}
        for _ in range(real_jobs.ROUNDS):
            for name, step in steps.items():
                seconds[name] += real_jobs.seconds_of(step, 0.05)
        ms = {name: round(1e3 * statistics.median(it), 3) for name, it in seconds.items()}
        parent.send({"ms": ms, **{name: real_jobs.profiled(steps[name]) for name in ("ours", "peer")}})
    except Exception:
        parent.send({"error": traceback.format_exc()[-1500:]})


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("results")
    parser.add_argument("networks", nargs="+")
    parser.add_argument("--deadline", type=float, default=900, help="seconds for all the builds")
    options = parser.parse_args()
    os.environ.setdefault("TORCHINDUCTOR_COMPILE_THREADS", "2")

    context, workers = multiprocessing.get_context("spawn"), {}
    for path in options.networks:
        ours, theirs = context.Pipe()
        (process := context.Process(target=work, args=(path, theirs))).start()
        theirs.close()
        workers[path] = process, ours
    deadline, rows = time.monotonic() + options.deadline, dict[str, Any]()
    for path, (process, pipe) in workers.items():
        rows[path] = {"network": path, **real_jobs.report_from(pipe, deadline - time.monotonic())}
        if "error" in rows[path]:
            process.kill()

    speeds: dict[str, list[float]] = {}
    with open(options.results, "w") as results:
        for path, row in rows.items():
            if "error" not in row:
                workers[path][1].send("go")
                row.update(real_jobs.report_from(workers[path][1], 60))
                workers[path][0].kill()  # its own exit would keep a core busy
            print(json.dumps(row), file=results, flush=True)
            if ms := row.get("ms"):
                speeds.setdefault(Path(path).parent.name, []).append(min(ms["eager"], ms["peer"]) / ms["ours"])
            print(Path(path).stem, ms or row["error"], flush=True)
    for half, all_of in speeds.items():
        print(f"{half}: {statistics.geometric_mean(all_of):.2f}x the best peer, and at least {min(all_of):.2f}x")


if __name__ == "__main__":
    main()

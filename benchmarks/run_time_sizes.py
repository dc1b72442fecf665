"""Times each task's file with run-time sizes beside its file with fixed ones, at the example's sizes.

    PYTHONPATH=python python benchmarks/run_time_sizes.py --networks benchmarks/models/*.py --tasks level2/5_*.py

Both are untuned. Networks run frozen, in bfloat16 and in eval mode, and tasks as they stand. Each has its own process.
All build at once, and then take turns to time themselves on an idle host, so they must fit on the GPU together.
"""

import argparse
import copy
import multiprocessing
import runpy
import statistics
import time
from collections.abc import Callable
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import torch

import kernelwright

WARM_CALLS = 4
TIMED_CALLS = 25


def built(path: str, is_network: bool) -> list[Callable[[], Any]]:
    task = runpy.run_path(path)
    with torch.device("cuda"):
        model, inputs = task["Model"](*task.get("get_init_inputs", list)()), task["get_inputs"]()
    if is_network:
        model, inputs = model.bfloat16().eval(), [it.bfloat16() if it.is_floating_point() else it for it in inputs]
    modules = [
        kernelwright.compile(copy.deepcopy(model), tuple(inputs), dynamic_shapes=free, freeze=is_network)
        for free in (False, True)
    ]
    return [lambda module=module: module(*inputs) for module in modules]  # type: ignore[misc]


def milliseconds(calls: list[Callable[[], Any]]) -> list[float]:
    """Of whole calls, which take turns, with a cold L2."""
    cache = torch.empty(2**27, dtype=torch.uint8, device="cuda")
    times: list[list[float]] = [[] for _ in calls]
    for _ in range(TIMED_CALLS):
        for call, taken in zip(calls, times, strict=True):
            cache.zero_()
            torch.cuda.synchronize()
            start = time.perf_counter()
            call()
            torch.cuda.synchronize()
            taken.append(time.perf_counter() - start)
    return [statistics.median(taken) * 1e3 for taken in times]


@torch.no_grad()
def work(path: str, is_network: bool, parent: Connection) -> None:
    calls = built(path, is_network)
    for call in calls * WARM_CALLS:
        call()
    results = []
    for call in calls:
        torch.manual_seed(0)
        results.append(call().flatten()[: 2**22].double())
    apart = float((results[0] - results[1]).norm() / results[0].norm().clamp(min=1e-30))
    torch.cuda.empty_cache()
    parent.send(None)
    parent.recv()
    parent.send((*milliseconds(calls), apart))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--networks", nargs="*", default=[])
    parser.add_argument("--tasks", nargs="*", default=[])
    parser.add_argument("--deadline", type=float, default=600, help="seconds for all the builds")
    given = parser.parse_args()
    end = time.monotonic() + given.deadline
    workers = {}
    for path in given.networks + given.tasks:
        ours, theirs = multiprocessing.Pipe()
        process = multiprocessing.get_context("fork").Process(target=work, args=(path, path in given.networks, theirs))
        process.start()
        theirs.close()
        workers[path] = (process, ours)
    ready = []
    for path, (process, pipe) in workers.items():
        try:
            if not pipe.poll(max(end - time.monotonic(), 0)):
                raise EOFError
            pipe.recv()
            ready.append(path)
        except EOFError:
            process.kill()
            print(f"{Path(path).stem:50.50} was not built")
    ratios = {}
    for path in ready:
        workers[path][1].send(None)
        fixed, free, apart = workers[path][1].recv()
        workers[path][0].join()
        ratios[path] = free / fixed
        print(f"{Path(path).stem:50.50} {fixed:7.3f} ms fixed, {free:7.3f} free: {free / fixed:.3f}; {apart:.0e} apart")
    for name, paths in (("networks", given.networks), ("tasks", given.tasks)):
        if found := [ratios[path] for path in paths if path in ratios]:
            print(
                f"{len(found)} {name}: {statistics.geometric_mean(found):.3f} times as long, {max(found):.3f} at most"
            )
    print("on", torch.cuda.get_device_name())


if __name__ == "__main__":
    main()

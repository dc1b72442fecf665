"""Times the untuned kernels of Pallas's two back ends for a GPU against each other, on the device. Needs JAX 0.11.

    python benchmarks/pallas_back_ends.py results.jsonl examples/jax/*.py

The files are taken at `size=8192` and `highest` precision. Products that TMA cannot feed follow, in bfloat16 too.
"""

import argparse
import json
import multiprocessing
import os
import statistics
from functools import partial
from pathlib import Path
from typing import Any

NHWC = "dimension_numbers=('NHWC', 'HWIO', 'NHWC')"
# The result, and the shapes of x and w. Work on the compiler looks only at the studied ones.
STUDIED = {
    "odd": ("x @ w", (2001, 1000), (1000, 999)),
    "all_odd": ("jax.nn.gelu(x @ w)", (4097, 1027), (1027, 3001)),
    "ragged": ("x @ w", (4100, 1000), (1000, 4104)),
    "shallow": ("x @ w", (100003, 64), (64, 250)),
    "conv": (f"lax.conv_general_dilated(x, w, (1, 1), 'SAME', {NHWC})", (32, 56, 56, 128), (3, 3, 128, 128)),
    "deep_conv": (f"lax.conv_general_dilated(x, w, (1, 1), 'SAME', {NHWC})", (64, 14, 14, 512), (3, 3, 512, 512)),
    "stem": (f"lax.conv_general_dilated(x, w, (2, 2), 'SAME', {NHWC})", (32, 224, 224, 3), (7, 7, 3, 64)),
    "channels_first": ("lax.conv(x, w, (1, 1), 'VALID')", (32, 64, 64, 64), (128, 64, 3, 3)),
}
UNSEEN = {
    "vocabulary": ("x @ w", (1024, 768), (768, 50257)),
    "scores": ("x @ w.mT", (64, 12, 197, 64), (64, 12, 197, 64)),
    "values": ("x @ w", (64, 12, 197, 197), (64, 12, 197, 64)),
    "strided": (f"lax.conv_general_dilated(x, w, (2, 2), 'SAME', {NHWC})", (16, 80, 80, 96), (3, 3, 96, 192)),
    "audio": ("jax.nn.gelu(lax.conv(x, w, (1,), 'SAME'))", (16, 80, 3000), (384, 80, 3)),
    "small_conv": ("lax.conv(x, w, (1, 1), 'SAME')", (8, 32, 28, 28), (64, 32, 3, 3)),
}
TASK = "import jax\nfrom jax import lax\ndef f(x, w):\n    return {}\ninput_shapes = [{}, {}]\n"
ROUNDS = 5
WORKER: dict[str, Any] = {}


def start(lock: Any) -> None:
    WORKER["gpu"] = lock
    os.environ["XLA_PYTHON_CLIENT_ALLOCATOR"] = "platform"  # the workers share the GPU's memory
    from kernelwright.pallas import device

    device.start(on_gpu=True)
    device.busy_ms(device.wake)


def measure(chip: str, spec: dict[str, Any]) -> dict[str, Any]:
    import jax
    import torch

    from kernelwright import _core
    from kernelwright.pallas import capture, device
    from kernelwright.pallas.task import load_task

    task = load_task(spec)
    captured = capture.capture_task(task)
    arrays = task.construct(task.entry, "cuda").arrays_for(task.draw_inputs("cuda"))
    calls = {}
    for back_end in ("triton", "mosaic"):
        source = _core.compile_capture(captured, _core.Chip(chip), {"back_end": back_end}, {}, "pallas")["source"]
        names: dict[str, Any] = {}
        exec(source, names)
        outline = task.outline(names.get("ModelNew") or names["pallas_kernel"])
        function = jax.jit(lambda *given, it=outline: it.bound(given)())
        calls[back_end] = partial(function.lower(*arrays).compile(), *arrays)
    row = {key: spec[key] for key in ("name", "precision", "group")}
    if row["group"] == "files":
        row["group"] += " with a product" if "def wgmma(" in source else " without a product"
    with WORKER["gpu"]:
        a, b = (device.to_torch(jax.tree.leaves(call())[0]).float() for call in calls.values())
        row["difference"] = ((a - b).norm() / a.norm()).item()
        # The least, since another worker may be drawing its inputs.
        rounds = [[device.busy_ms(call) for call in calls.values()] for _ in range(ROUNDS)]
    del a, b
    torch.cuda.empty_cache()
    return row | dict(zip(calls, map(min, zip(*rounds, strict=True)), strict=True))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("results", type=Path)
    parser.add_argument("files", type=Path, nargs="*")
    parser.add_argument("--chip", default="h100")
    options = parser.parse_args()
    specs: list[dict[str, Any]] = [
        {"name": it.name, "text": it.read_text(), "precision": "fp32", "overrides": {"size": "8192"}, "group": "files"}
        for it in options.files
    ]
    specs += [
        {"name": f"{name}.py", "text": TASK.format(*product), "precision": precision, "group": f"{group} {precision}"}
        for group, products in (("studied", STUDIED), ("unseen", UNSEEN))
        for precision in ("bf16", "fp32")
        for name, product in products.items()
    ]
    speeds: dict[str, list[tuple[float, str]]] = {}
    context = multiprocessing.get_context("spawn")
    with context.Pool(None, start, [context.Lock()]) as pool, options.results.open("w") as results:
        for row in pool.imap_unordered(partial(measure, options.chip), specs):
            print(json.dumps(row), file=results, flush=True)
            speeds.setdefault(row["group"], []).append((row["triton"] / row["mosaic"], row["name"]))
    for group, found in sorted(speeds.items()):
        mean, (lowest, name) = statistics.geometric_mean(speed for speed, _ in found), min(found)
        print(f"{group}: {len(found)} tasks, Mosaic GPU is {mean:.2f}× Triton; the lowest is {name}, {lowest:.2f}×")


if __name__ == "__main__":
    main()

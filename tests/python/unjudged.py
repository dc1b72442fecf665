"""Has the back end take the cost model's kernels as they are, for tests that compare with eager themselves."""

import threading
from unittest import mock

import torch

from kernelwright import _core, builds
from kernelwright.capture import capture_task
from kernelwright.worker.loading.task import load_task

_one_at_a_time = threading.Lock()


def _compiled(name, task, on_gpu, dynamic_axes, **options):
    with _one_at_a_time, torch.random.fork_rng():
        capture = capture_task(load_task({"name": name, "text": task}), dynamic_axes)
    source = _core.compile_capture(capture, _core.Chip("h100"), {}, {}, "triton")["source"]
    return {"status": "pass", "source": source, "rejected": [], "all_plans_failed": False}


def unjudged():
    return mock.patch.object(builds, "judged", side_effect=_compiled)

"""GPUs that the tests' machine does not have.

With KERNELWRIGHT_EVERY_GPU=1, every example is compiled for every GPU, and not only for one.
"""

import itertools
import os
import subprocess
import sys
from pathlib import Path
from unittest import mock

import pytest
import torch
from triton.runtime import JITFunction, driver

from kernelwright import _core, gpus, live_module
from kernelwright.capture import capture_task
from kernelwright.compat.triton import ahead, offline
from kernelwright.worker.calling.sizing import fake_mode
from kernelwright.worker.loading.task import load_task

KIB = 1024
GPUS = {  # as their drivers describe them: capability, cores, shared memory, L2, bytes a second
    "Tesla T4": (75, 40, 64 * KIB, 4 << 20, 0.32e12),
    "NVIDIA A30": (80, 56, 163 * KIB, 24 << 20, 0.93e12),
    "NVIDIA GeForce RTX 3090": (86, 82, 99 * KIB, 6 << 20, 0.94e12),
    "NVIDIA L4": (89, 58, 99 * KIB, 48 << 20, 0.3e12),
    "NVIDIA B200": (100, 148, 227 * KIB, 126 << 20, 8e12),
    "NVIDIA GeForce RTX 5080": (120, 84, 99 * KIB, 64 << 20, 0.96e12),
}
EXAMPLES = sorted(path.stem for path in (Path(__file__).parents[2] / "examples").glob("*.py"))
if os.environ.get("KERNELWRIGHT_EVERY_GPU"):
    PAIRS = list(itertools.product(EXAMPLES, GPUS))
else:
    PAIRS = list(zip(EXAMPLES, itertools.cycle(GPUS)))


@pytest.mark.parametrize(("example", "gpu"), PAIRS)
def test_an_example_compiles_and_fits(examples, example, gpu):
    capability, _, shared_bytes, *_ = GPUS[gpu]
    task = load_task({"name": "task.py", "text": (examples / f"{example}.py").read_text()})
    chip = _core.Chip(gpu, *GPUS[gpu])
    source = _core.compile_capture(capture_task(task), chip, {"module": "kernels"}, {}, "fastest")["source"]
    with (
        mock.patch.object(JITFunction, "run", offline._compiling_run),
        mock.patch.object(driver, "_active"),
        mock.patch("torch.cuda.is_available", return_value=False),
        torch.no_grad(),
    ):
        offline.install(capability)
        file = live_module.load.__wrapped__(source)
        with ahead.compiling_only() as kernels, fake_mode():
            task.construct(file.ModelNew, "cpu")(*task.draw_inputs("cpu"))
    assert kernels or (example == "fp8_swiglu" and capability < 89)
    for kernel in kernels:
        assert f".target sm_{capability}" in kernel.asm["ptx"]
        assert kernel.metadata.shared <= shared_bytes, kernel.name


@pytest.mark.parametrize(("visible", "name"), [(None, "1"), ("3,5", "5"), ("GPU-0a, MIG-1b", "MIG-1b")])
def test_the_second_gpu_is_named_as_this_process_sees_it(monkeypatch, visible, name):
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    if visible:
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
    assert gpus.visible_name(torch.device("cuda", 1)) == name


def test_a_mig_instance_is_counted_without_starting_cuda_before_the_fork():
    script = """
import torch
from kernelwright.compat.torch.cuda import count_gpus_without_starting_cuda
asked = []
torch._C._cuda_getDeviceCount = lambda: asked.append(1) or 1
count_gpus_without_starting_cuda()
print(torch.cuda.is_available(), asked)
"""
    environment = {**os.environ, "CUDA_VISIBLE_DEVICES": "MIG-1b", "PYTORCH_NVML_BASED_CUDA_CHECK": "1"}
    assert subprocess.check_output([sys.executable, "-c", script], env=environment, text=True) == "True []\n"

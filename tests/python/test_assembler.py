"""Kernels that ptxas gets wrong are never run."""

import re
import threading
from unittest import mock

import pytest
import torch
from emitted import Compiled
from operator_cases import normal, task_text
from triton.runtime import JITFunction, driver

from kernelwright import _core, favourites, live_module
from kernelwright.compat.triton import RELEASE, ahead, offline
from kernelwright.tuning import builder
from kernelwright.tuning.program import compile_steps

# A convolution's mask for its padding.
PADDED = """import triton
import triton.language as tl


@triton.jit
def padded_kernel(x_ptr):
    pixel = tl.program_id(0) % 16 * 32 + tl.arange(0, 32)[:, None]
    channel = tl.arange(0, 32)[None, :]
    total = tl.zeros([32, 32], tl.float32)
    for step in range(45):
        row = step // 15 + pixel // SIDE % SIDE - 1
        total += tl.load(x_ptr + pixel * 160 + step * 32 + channel, (0 <= row) & (row < SIDE), 0.0)
    tl.store(x_ptr + pixel * 32 + channel, total)


def padded(x):
    padded_kernel[(80,)](x, num_warps=4)
"""
STEP = {"name": "padded", "arguments": [{"shape": [16], "dtype": "float32"}], "sizes": []}


@pytest.fixture
def hopper(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with mock.patch.object(JITFunction, "run", offline._compiling_run), mock.patch.object(driver, "_active"):
        offline.install(90)
        yield


@pytest.mark.skipif(RELEASE != (3, 6), reason="the example is for Triton 3.6's LLVM")
def test_the_tuner_builds_no_such_kernel(hopper):
    with mock.patch.object(builder, "launchers"):
        builder.build({"source": PADDED.replace("SIDE", "3000"), "steps": [STEP]}, 90)
        with pytest.raises(RuntimeError, match="ptxas has dropped"):
            builder.build({"source": PADDED.replace("SIDE", "7"), "steps": [STEP]}, 90)


def test_an_untuned_step_takes_its_next_schedule(request):
    compiled = Compiled(task_text(normal(x=(4096, 3000)), ["x.sin()"]))
    [schedules] = compiled.compile()["schedules"].values()
    request.getfixturevalue("hopper")
    with mock.patch.object(favourites, "is_misassembled", side_effect=[True, False]):
        result = favourites.for_gpu(compiled.capture, _core.Chip("h100"), live_module.load.__wrapped__, "triton")
    assert [step["schedule"] for step in result["steps"]] == [schedules[1]]


def reads_sums_early(kernel):
    """Whether an instruction names the registers of a dot that has not been waited for."""
    in_flight = set()
    for line in kernel.asm["sass"].splitlines():
        if dot := re.search(r"HGMMA\.64x(\d+)x\S+ R(\d+)", line):
            in_flight.update(range(int(dot[2]), int(dot[2]) + int(dot[1]) // 2))
        elif "DEPBAR.LE gsb0, 0x0" in line:
            in_flight.clear()
        elif in_flight.intersection(map(int, re.findall(r"\bR(\d+)", line))):
            return True
    return False


@pytest.mark.skipif(RELEASE != (3, 6), reason="the example is for Triton 3.6's ptxas")
def test_a_grouped_matmul_waits_for_its_last_dot(request):
    inputs = {
        "x": "torch.zeros(4096, 256).bfloat16()",
        "w": "torch.zeros(8, 2048, 256).bfloat16()",
        "ends": "torch.arange(1, 9).int() * 512",
    }
    compiled = Compiled(task_text(inputs, ["F.grouped_mm(x, w.mT, offs=ends)"]))
    [key] = (step["key"] for step in compiled.compile()["steps"] if " k=" in step["schedule"])
    schedules = {key: "tile=1x128x128 k=64 warps=4 stages=3 swapped"}
    result = _core.compile_capture(compiled.capture, _core.Chip("h100"), {}, schedules, "triton")
    steps = [step for step in result["steps"] if step["key"] == key]
    skipping_all = re.sub(r"(k_steps = .*), 1,", r"\1, 0,", result["source"])
    request.getfixturevalue("hopper")
    for source, is_early in ((result["source"], False), (skipping_all, True)):
        [kernel] = compile_steps(live_module.load.__wrapped__(source), {"steps": steps})
        assert reads_sums_early(kernel) == is_early


def test_other_threads_launch_as_ever_while_one_compiles():
    with mock.patch.object(JITFunction, "run") as run, ahead.compiling_only():
        launch = lambda: JITFunction.run(None, torch.ones(1), grid=(1,), warmup=False)  # noqa: E731
        launch()
        (thread := threading.Thread(target=launch)).start()
        thread.join()
    assert [call.kwargs["warmup"] for call in run.call_args_list] == [True, False]

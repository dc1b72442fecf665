"""The Ascend target, as a user meets it. No NPU is used: where one is needed, tests/ascend stands in for it."""

import json
import os
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from command_line import COMMAND, KERNEL, RELU, kernelwright
from test_serve import Server

from kernelwright.api import run_request

MAKERS_PYTHON = os.environ.pop("KERNELWRIGHT_ASCEND_PYTHON", "")
HERE = Path(__file__).parent

TASK = """import torch
import torch_npu

size = 1000


class Model(torch.nn.Module):
    def forward(self, x, y):
        return torch.tanh(x) + y + torch.ones(1, device="npu")


def get_inputs():
    return [torch.randn(size).npu(), torch.randn(size, device=torch.device("npu:0"))]
"""

IDIOMATIC = """import torch
import torch_npu
import triton
import triton.language as tl
import triton.runtime.driver as driver


@triton.jit
def add(x, y, out, n, BLOCK: tl.constexpr):
    for block in range(tl.program_id(0), tl.cdiv(n, BLOCK), tl.num_programs(0)):
        at = block * BLOCK + tl.arange(0, BLOCK)
        tl.store(out + at, tl.math.tanh(tl.load(x + at, at < n)) + tl.load(y + at, at < n) + 1, at < n)


class ModelNew(torch.nn.Module):
    def forward(self, x, y):
        assert x.device.type == "npu"
        cores = driver.active.utils.get_device_properties(torch_npu.npu.current_device())["num_vectorcore"]
        out = torch.empty_like(x)
        add[(min(cores, triton.cdiv(x.numel(), 96)),)](x, y, out, x.numel(), BLOCK=96, multibuffer=True)
        return out
"""


def run(task=RELU, **request):
    return run_request(False, task=task, **request)["report"]


def kinds(verdict):
    return [found["kind"] for found in verdict["diagnosis"]]


def test_emitted_kernels_agree_with_pytorch():
    cases = ["functions", "float pairs", "edges", *map(str, range(3))]
    done = subprocess.run([sys.executable, HERE / "ascend_sweep.py", *cases], capture_output=True, text=True)
    assert (done.returncode, done.stdout) == (0, f"0 of {len(cases)} failed\n"), done.stderr


@pytest.mark.parametrize(("name", "chip", "cores"), [("conv_relu_pool", "910b1", 24), ("pooling", "910b3", 40)])
def test_optimize_writes_the_idiom_and_says_what_was_checked(examples, name, chip, cores):
    outcome = run_request(
        False, action="optimize", task=(examples / f"{name}.py").read_text(), target="ascend", chip=chip
    )
    verdict = outcome["report"]
    assert (verdict["status"], verdict["library_calls"], verdict["speedup"]) == ("pass", [], None)
    assert f"within the {chip}'s limits" in verdict["message"]
    assert "nothing was timed" in verdict["message"]
    assert "tl.num_programs(0)" in outcome["source"]
    assert "num_warps" not in outcome["source"]
    assert max(kernel["grid"][0] for kernel in verdict["kernels"]) <= cores


def test_a_mean_of_many_products_is_as_accurate_as_eagers_without_float64(examples):
    task = (examples / "conv_global_mean.py").read_text()
    verdict = run(task, action="optimize", target="ascend", seed=1)
    assert (verdict["status"], verdict["rejected"], verdict["library_calls"]) == ("pass", [], [])


def test_float64_is_left_to_the_library():
    verdict = run(RELU.replace("relu(x) + 1", "relu(x).double().sin().float() + 1"), action="optimize", target="ascend")
    assert (verdict["status"], verdict["warnings"], verdict["own_launches"]) == ("pass", [], 2)
    assert "aten.sin" in verdict["library_calls"]


def test_a_candidate_that_imports_torch_npu_is_judged_for_an_npu():
    verdict = run(TASK, candidate=IDIOMATIC)
    assert (verdict["status"], kinds(verdict)) == ("pass", [])
    assert "910b1" in verdict["message"]
    assert run(TASK, candidate=IDIOMATIC.replace("+ 1,", "+ 2,"))["status"] == "wrong"


def test_a_block_of_any_length_is_reduced():
    task = RELU.replace("torch.relu(x) + 1", "x.amax(1)").replace("48", "45")
    body = "tl.store(y + tl.program_id(0), tl.reduce(tl.load(x + at), 0, larger))"
    kernel = KERNEL.replace("@triton.jit", "@triton.jit\ndef larger(a, b):\n    return tl.maximum(a, b)\n@triton.jit")
    kernel = kernel.replace("tl.store(y + at, tl.maximum(tl.load(x + at, at < n), 0) + 1, at < n)", body)
    kernel = kernel.replace("256", "45").replace("torch.empty_like(x)", "x.new_empty(4)")
    assert run(task, candidate=kernel, chip="910b1")["status"] == "pass"


def test_an_oversized_tile_is_told_the_size_that_fits_and_repaired():
    oversized = KERNEL.replace("256", "65536")
    verdict = run(candidate=oversized, chip="910b3")
    (found,) = verdict["diagnosis"]
    assert (verdict["status"], found["kind"], found["line"]) == ("compile_error", "ub_overflow", 7)
    assert found["fix"].startswith("BLOCK=8192 in place of 65536 would fit")
    assert run(candidate=KERNEL.replace("256", "8192"), chip="910b3")["status"] == "pass"
    repaired = run(action="repair", candidate=oversized, target="ascend")
    assert (repaired["status"], repaired["changes"]) == ("pass", ["shifted_relu: BLOCK from 65536 to 32768"])


@pytest.mark.parametrize("overrides", [{}, {"width": "48"}])
def test_the_grid_is_checked_at_the_tasks_own_size(overrides):
    verdict = run(RELU.replace("48", "2**24"), candidate=KERNEL, chip="910b1", overrides=overrides)
    assert (verdict["status"], kinds(verdict)) == ("runtime_error", ["grid_too_large"])
    assert "Launch 48 programs" in verdict["message"]
    assert "BLOCK=2048 in place of 256 would fit too, in 32768 programs" in verdict["message"]


def test_a_task_too_large_to_interpret_still_has_its_limits_checked():
    verdict = run(RELU.replace("48", "2**28"), action="optimize", target="ascend")
    assert verdict["status"] == "unsupported"
    assert any("within the 910b1's limits" in note for note in verdict["notes"])


def test_tracing_many_launches_is_no_timeout():
    many = IDIOMATIC.replace("        add[", "        for _ in range(10**7): add[")
    assert run(TASK, candidate=many, timeout=6)["status"] == "unsupported"


def test_a_launch_that_fake_tensors_do_not_reach_is_checked_too():
    candidate = KERNEL.replace("BLOCK=256", "BLOCK=65536 + 0 * int(x.sum() > 0)").replace(
        "y = torch", "x.tolist(); y = torch"
    )
    assert kinds(run(candidate=candidate, chip="910b1")) == ["ub_overflow"]


def test_one_tuned_configuration_that_fits_is_enough():
    configs = "@triton.autotune([triton.Config({'BLOCK': size}) for size in (2**16, %d)], key=[])\n@triton.jit"
    tuned = KERNEL.replace(", BLOCK=256", "").replace("@triton.jit", configs)
    assert [run(candidate=tuned % size, chip="910b1")["status"] for size in (64, 2**17)] == ["pass", "compile_error"]


@pytest.mark.parametrize(
    ("expression", "status", "found"),
    [
        ("(VALUE).to(tl.float64)", "compile_error", ["unsupported_type"]),
        ("VALUE + triton.language.extra.libdevice.tanh(0.0)", "compile_error", ["no_such_function"]),
        ("VALUE + tl.sum(tl.dot(Z, Z, input_precision='tf32'))", "compile_error", ["dot_precision"]),
        ("VALUE + tl.sum(tl.dot(Z, Z, input_precision='hf32'))", "pass", []),
        ("VALUE + tl.get_element(at, (0,))", "unsupported", []),
    ],
)
def test_the_language_is_triton_ascends(expression, status, found):
    value = "tl.maximum(tl.load(x + at, at < n), 0) + 1"
    expression = expression.replace("VALUE", value).replace("Z", "tl.zeros([16, 16], tl.float32)")
    verdict = run(candidate=KERNEL.replace(value, expression), chip="910b1")
    assert (verdict["status"], kinds(verdict)) == (status, found)


def test_a_chip_of_another_kind_is_refused(task):
    done = kernelwright("compile", task, "--target", "ascend", "--chip", "h100")
    assert (done.returncode, "910b1" in done.stderr) == (2, True)


@pytest.mark.skipif(not MAKERS_PYTHON, reason="needs Triton-Ascend's Python in KERNELWRIGHT_ASCEND_PYTHON")
def test_the_makers_compiler_has_the_last_word(tmp_path):
    for folder, texts in {"tasks": [TASK] * 2, "kernels": [IDIOMATIC, IDIOMATIC.replace("96", "65536")]}.items():
        (tmp_path / folder).mkdir()
        for number, text in enumerate(texts):
            (tmp_path / folder / f"{number}.py").write_text(text)
    arguments = ["bench", "tasks", "--candidates", "kernels", "--target", "ascend", "--json", "-j1"]
    done = kernelwright(*arguments, cwd=tmp_path, env={**os.environ, "KERNELWRIGHT_ASCEND_PYTHON": MAKERS_PYTHON})
    fits, overflows, _ = map(json.loads, done.stdout.splitlines())
    assert fits["status"] == "pass"
    assert any("compiles the kernels" in note for note in fits["notes"])
    assert "ub overflow, requires" in overflows["diagnosis"][0]["evidence"]
    assert "in place of 65536 would fit" in overflows["message"]


def test_without_an_npu_the_server_says_so_and_rewards_the_limits():
    command = [*COMMAND, "serve", "--target", "ascend", "--no-gpu", "--json", "--port", "0", "--wait", "200"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True) as process:
        try:
            server = Server(process)
            right, oversized = (server.submit(size, KERNEL.replace("256", size))[1] for size in ("250", "65536"))
        finally:
            process.kill()
        assert "there is no NPU, so nothing is timed" in process.stderr.readline()
    assert (right["correctness"], right["speedup"], oversized["correctness"]) == (True, 0, False)
    assert kinds(oversized["metadata"]) == ["ub_overflow"]


def stand_in_machine(folder):
    """The environment of a machine with two NPUs, a Python for them, and msprof."""
    shutil.copytree(HERE.parent / "ascend/site", folder / "site")
    (folder / "site/triton_ascend-0.dist-info").mkdir()
    (folder / "site/triton_ascend-0.dist-info/METADATA").write_text("Name: triton-ascend\nVersion: 0\n")
    (folder / "bin").mkdir()
    shutil.copy(HERE.parent / "ascend/msprof", folder / "bin")
    (folder / "bin/npu-python").write_text(
        f'#!/bin/sh\nPYTHONPATH="{folder}/site:$PYTHONPATH" exec "{sys.executable}" "$@"\n'
    )
    (folder / "bin/npu-python").chmod(0o755)
    return {
        **os.environ,
        "PATH": f"{folder}/bin:{os.environ['PATH']}",
        "KERNELWRIGHT_ASCEND_PYTHON": str(folder / "bin/npu-python"),
        "ASCEND_RT_VISIBLE_DEVICES": "0,1",
    }


def test_the_server_uses_every_npu_and_reports_what_a_stand_in_msprof_found(tmp_path):
    decoy = KERNEL.replace("return y", "return torch.relu(x) + 1")
    command = [*COMMAND, "serve", "--target", "ascend", "--json", "--port", "0", "-j1", "--wait", "200"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, env=stand_in_machine(tmp_path / "cann")) as process:
        try:
            server = Server(process)
            with ThreadPoolExecutor() as clients:
                (_, right), (_, idle) = clients.map(server.submit, ["right", "decoy"], [KERNEL, decoy])
        finally:
            process.kill()
    assert (right["correctness"], right["kernel_runtime"], right["speedup"]) == (True, 0.01, pytest.approx(3)), right
    assert kinds(right["metadata"]) == ["scalar_bound", "idle_cores"]
    assert "39 of the 40 vector cores are idle" in right["metadata"]["advice"]
    assert idle["decoy_kernel"], idle
    assert {result["metadata"]["device"] for result in (right, idle)} == {"Ascend910B3", "Ascend910B4-1"}

"""`--train`: the judge on gradients, and one file with both passes."""

import json
import re

import pytest
import torch
from command_line import kernelwright as run

import kernelwright
from kernelwright.training.joining import join

TASK = """
import torch

class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.gain = torch.nn.Parameter(torch.randn(16))

    def forward(self, x):
        return x * x * self.gain

def get_inputs():
    return [torch.randn(4, 16)]
"""
CANDIDATE = """
import torch, triton, triton.language as tl

@triton.jit
def product(a, b, c, out):
    at = tl.program_id(0) * 16 + tl.arange(0, 16)
    tl.store(out + at, tl.load(a + at) * tl.load(b + at) * tl.load(c + tl.arange(0, 16)))

def times(a, b, c):
    product[(4,)](a, b.contiguous(), c, out := torch.empty_like(a))
    return out

class Scaled(torch.autograd.Function):
    @staticmethod
    def forward(context, x, gain):
        context.save_for_backward(x, gain)
        return times(x, x, gain)

    @staticmethod
    def backward(context, gradient):
        x, gain = context.saved_tensors
        return 2 * times(x, gradient, gain), (x * x * gradient).sum(0)

class ModelNew(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.own_gain = torch.nn.Parameter(torch.randn(16))

    def forward(self, x):
        return Scaled.apply(x, self.own_gain)
"""


@pytest.mark.parametrize(
    ("before", "after", "status", "message"),
    [
        ("", "", "pass", ""),
        ("2 * times", "times", "wrong", "input gradients"),
        ("x * x * gradient", "x * x", "wrong", r"weight gradients'\]\['gain"),
        ("Scaled.apply(x,", "times(x, x,", "runtime_error", "give it a backward pass"),
    ],
)
def test_the_judge_checks_gradients(before, after, status, message):
    verdict = kernelwright.judge(TASK, CANDIDATE.replace(before, after), train=True, archive=False)
    assert verdict["status"] == status and re.search(message, verdict["message"]), verdict["message"]


def test_one_file_has_both_passes_and_updates_its_statistics(tmp_path):
    task = TASK.replace("torch.nn.Parameter(torch.randn(16))", "torch.nn.BatchNorm1d(16)")
    (tmp_path / "task.py").write_text(task.replace("x * x * self.gain", "self.gain(x).tanh(), x.argmax(1)"))
    report = json.loads(
        run("optimize", tmp_path / "task.py", "--train", "--seed", "1", "-o", tmp_path / "new.py", "--json").stdout
    )
    assert (report["status"], report["rejected"]) == ("pass", []), report["message"]
    source = (tmp_path / "new.py").read_text()
    assert not re.search(r"(import|from) kernelwright", source) and source.count("def checked(") == 1
    assert report["machine"]["gpu"] or re.findall(r"segment_\d = (\w+)_in", source) == ["ModelNew"] * 3


def test_a_module_from_the_api_has_eagers_gradients_and_leaves_frozen_weights_alone():
    device = "cuda" if torch.cuda.is_available() else "cpu"
    module, x = torch.nn.LayerNorm(8, device=device), torch.randn(4, 8, device=device, requires_grad=True)
    module.bias.requires_grad_(False)
    fast = kernelwright.optimize(module, x, train=True, budget=0)
    assert (fast.verdict["status"], fast.verdict["warnings"]) == ("pass", [])
    ours, theirs = (torch.autograd.grad(it(x).sin().sum(), [x, module.weight]) for it in (fast, module))
    torch.testing.assert_close(ours, theirs)
    assert len(fast.builds) == 1


def test_joined_files_share_what_is_alike_and_keep_the_rest_apart():
    segment = "import math\ndef same(): return 1\ndef own(): return {}\ndef user(): return own() + same()\n"
    segment += "class Model:\n    def forward(self): return user() + math.floor(0.5)\n"
    source, names = join('"""Title."""\ndef own(): return 0\n', [segment.format(10), segment.format(20)]), {}
    exec(source, names)
    assert (names["own"](), names["segment_1"](), names["segment_2"]()) == (0, 11, 21)
    assert source.count("def same") == source.count("import math") == 1

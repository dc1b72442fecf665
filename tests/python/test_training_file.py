"""`--train`: the judge on gradients, and one file with both passes."""

import json
import re

import pytest
import torch
from command_line import kernelwright as run
from torch.utils._pytree import tree_leaves

import kernelwright
from kernelwright.backend import losses
from kernelwright.training.joining import join
from kernelwright.training.splitting import split
from kernelwright.worker.loading.task import load_task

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
    product[(4,)](a, b.contiguous(), c, out := torch.empty(a.shape, device=a.device))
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
    assert fast.verdict["status"] == "pass" and all("the library stays" in it for it in fast.verdict["warnings"])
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


LANGUAGE_MODEL = """
import torch
import torch.nn.functional as F

class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding, self.bias = torch.nn.Embedding(24, 16), torch.nn.Parameter(torch.randn(24))

    def forward(self, tokens):
        hidden = F.linear(self.embedding(tokens), self.embedding.weight[:16]).tanh()
        logits = F.linear(hidden, self.embedding.weight, self.bias)
        return {result}

def get_inputs():
    return [torch.randint(24, (3, {length}))]
"""
WHOLE = "F.cross_entropy(logits.float().view(-1, logits.size(-1)), tokens.view(-1), ignore_index=3)"


@pytest.mark.parametrize(
    ("result", "length", "is_fused"),
    [
        (WHOLE, 100, True),
        (
            "F.cross_entropy(logits[:, :-1].flatten(0, 1), target=tokens[:, 1:].flatten(), label_smoothing=0.1)",
            20,
            True,
        ),
        (f"{WHOLE}, logits", 20, False),
        (f"torch.utils.checkpoint.checkpoint(lambda logits: {WHOLE}, logits, use_reentrant=False)", 20, False),
        (f"{WHOLE} + logits.square().mean()", 20, False),
        (f"(logits.__setitem__(0, 1.0), {WHOLE})[1]", 20, False),
        (f"(logits.data.mul_(2), {WHOLE})[1]", 20, False),
    ],
)
def test_a_file_holds_no_logits_that_only_its_loss_reads(result, length, is_fused, monkeypatch):
    monkeypatch.setattr(losses, "_FEWEST_LOGITS", 1)
    spec = {"name": "task.py", "text": LANGUAGE_MODEL.format(result=result, length=length)}
    parts, names, task = split(spec), {}, load_task(spec)
    source, device = join(parts["frame"], parts["models"]), "cuda" if torch.cuda.is_available() else "cpu"
    exec(source, names)
    assert ("in_chunks(" in source) == is_fused and not re.search(r"(import|from|ops\.) ?kernelwright", source)
    (tokens,), found = task.draw_inputs(device), []
    for model in (task.build_model(device), task.construct(names["ModelNew"], device)):
        results = tree_leaves(model(tokens))
        found.append((results, torch.autograd.grad(results[0] * 3, list(model.parameters()))))
    torch.testing.assert_close(*found, rtol=1e-4, atol=1e-4)

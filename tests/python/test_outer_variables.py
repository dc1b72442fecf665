"""A compiled module follows the variables outside it that its code reads, and does not drop a change to one."""

import copy
import pickle
import sys
import types

import pytest
import torch
from emitted import DEVICE

import kernelwright

SCRIPT = """
import argparse, collections, itertools, numpy, torch

SCALE, STEP, LOG, CONFIG, TICKS = 2.0, 0, [], {{"scales": [2.0]}}, itertools.count()
args, TABLE = argparse.Namespace(scale=2.0, unread=0), torch.full((3,), 2.0, device={device!r})
LONG, ARRAY, QUEUE = [2.0] * 1000, numpy.full(3, 2.0), collections.deque([2.0])
OPTIONS = argparse.ArgumentParser(epilog=2.0)
with torch.inference_mode():
    UNCOUNTED = TABLE.clone()

class Settings:
    scale = 2.0

def scaled(x):
    return x * SCALE

def closure():
    scale = 2.0
    def change():
        nonlocal scale
        scale = 3.0
    return lambda x: x * scale, change

closed, change_closed = closure()

class Layer(torch.nn.Module):
    @torch.no_grad()
    def forward(self, x):
        return self.step(x)

    def step(self, x):
        global STEP
        {body}

    def report(self):
        return args.unread, TICKS
"""


@pytest.fixture
def script(monkeypatch):
    def run(body):
        module = types.ModuleType("script")
        module.__file__ = __file__
        monkeypatch.setitem(sys.modules, "script", module)
        exec(SCRIPT.format(body=body, device=DEVICE), vars(module))
        return vars(module), torch.nn.Sequential(module.Layer())

    return run


@pytest.mark.parametrize(
    ("expression", "change"),
    [
        ("x * SCALE", "SCALE = 3.0"),
        ("scaled(x)", "SCALE = 3.0"),
        ("scaled(x)", "scaled = lambda x: x * 3"),
        ("x * CONFIG['scales'][0]", "CONFIG['scales'][0] = 3.0"),
        ("x * args.scale", "args.scale = 3.0"),
        ("x * Settings.scale", "Settings.scale = 3.0"),
        ("closed(x)", "change_closed()"),
        ("x * TABLE", "TABLE += 1"),
        ("x * UNCOUNTED", "with torch.inference_mode(): UNCOUNTED += 1"),
        ("x * LONG[700]", "LONG[700] = 3.0"),
        ("x * float(ARRAY[1])", "ARRAY[1] = 3"),
        ("x * QUEUE[-1]", "QUEUE.append(3.0)"),
        ("x * OPTIONS.epilog", "OPTIONS.epilog = 3.0"),
    ],
)
def test_a_change_is_followed(script, expression, change):
    names, model = script(f"return {expression}")
    x = torch.ones(3, device=DEVICE)
    fast = kernelwright.compile(model, x)
    assert [fast(x).tolist() for _ in range(3)] == [[2.0] * 3] * 3
    saved = pickle.dumps(fast)
    exec(change, names)
    assert (fast(x).tolist(), len(fast.builds)) == ([3.0] * 3, 2)
    assert pickle.loads(saved)(x).tolist() == [3.0] * 3


def test_a_file_serves_again_when_its_values_are_back_and_what_is_not_read_may_change(script):
    names, model = script("return x * SCALE * args.scale")
    x = torch.ones(3, device=DEVICE)
    fast = kernelwright.compile(model, x)
    for scale in ("3", "2", "3", "2"):
        names["SCALE"] = float(scale)
        names["args"].unread += 1
        assert fast(x).tolist() == [2 * float(scale)] * 3
    assert len(fast.builds) == 2


def test_weights_may_change_though_a_global_leads_to_them(script):
    names, model = script("return x * self.weight * len(whole)")
    model[0].weight = weight = torch.nn.Buffer(torch.ones(3, device=DEVICE))
    names["whole"], x = model, torch.ones(3, device=DEVICE)
    names["whole"] = fast = kernelwright.compile(model, x)
    for step in range(2, 5):
        weight.add_(1)
        assert fast(x).tolist() == [step] * 3
    assert len(fast.builds) == 2


def test_a_copy_follows_the_values_that_it_finds(script):
    names, model = script("return x * SCALE")
    x = torch.ones(3, device=DEVICE)
    fast = kernelwright.compile(model, x)
    saved, twin = pickle.dumps(fast), copy.deepcopy(fast)
    assert (twin(x).tolist(), len(twin.builds)) == ([2.0] * 3, 1)
    names["SCALE"] = 3.0
    assert twin(x).tolist() == pickle.loads(saved)(x).tolist() == [3.0] * 3


@pytest.mark.parametrize(
    ("body", "name"),
    [
        ("STEP += 1; return x * STEP", "STEP"),
        ("LOG.append(x); return x * len(LOG)", "LOG"),
        ("args.scale += 1; return x * args.scale", "args.scale"),
        ("return x * next(TICKS)", "TICKS"),
    ],
)
def test_a_forward_that_changes_one_is_compiled_in_pieces(script, body, name):
    names, model = script(body)
    with pytest.warns(UserWarning, match=f"in pieces: forward .* {name}, "):
        kernelwright.compile(model, torch.ones(3, device=DEVICE))
    assert (names["STEP"], names["LOG"], names["args"].scale, next(names["TICKS"])) == (0, [], 2.0, 0)


def test_a_forward_that_assigns_to_a_class_is_refused(script):
    names, model = script("Settings.scale += 1; return x * Settings.scale")
    with pytest.raises(kernelwright.UserError, match=r"assigns to Settings\.scale"):
        kernelwright.compile(model, torch.ones(3, device=DEVICE))
    assert names["Settings"].scale == 2


@pytest.mark.filterwarnings("ignore:Kernelwright")
def test_a_class_goes_on_counting_after_the_trace_has_stopped(script):
    _, model = script("x.cpu().numpy(); Settings.scale += 1; return x * Settings.scale")
    x = torch.ones(1, device=DEVICE)
    fast = kernelwright.compile(model, x)
    assert [fast(x).item() for _ in range(3)] == [3, 4, 5]

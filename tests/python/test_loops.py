"""What a model repeats, its file does in a loop."""

import ast
import random
import re

import pytest
from emitted import DEVICE, Compiled
from operator_cases import normal

from kernelwright import _core
from kernelwright.capture import capture_task
from kernelwright.worker.loading.task import load_task

BLOCKS = """import torch
import torch.nn.functional as F
from torch import nn

class Block(nn.Module):
    def __init__(self, width, number=0):
        super().__init__()
        self.first, self.second, self.number = nn.RMSNorm(width), nn.RMSNorm(width), number
        self.q, self.k, self.v, self.o = (nn.Linear(width, width) for _ in range(4))
        self.up, self.down = nn.Linear(width, 2 * width), nn.Linear(2 * width, width)

    def forward(self, x):
        h = self.first(x)
        q, k, v = (f(h).unflatten(2, (2, -1)).transpose(1, 2) for f in (self.q, self.k, self.v))
        x = x + self.o(F.scaled_dot_product_attention(q, k, v, is_causal=self.number >= 0).transpose(1, 2).flatten(2))
        return x + self.down(F.gelu(self.up(self.second(x))))

def dense(*after):
    return nn.Sequential(nn.Linear(16, 16), *after)

def normed():
    layer = dense(nn.BatchNorm1d(16), nn.Tanh())
    layer[1].running_mean.normal_()
    return layer
"""
THROUGH_LAYERS = "for layer in self.layers:\n    x = layer(x)\nreturn x"


def task(layers, forward, shape):
    body = forward.replace("\n", "\n        ")
    return f"""{BLOCKS}
class Model(nn.Module):
    def __init__(self):
        super().__init__()
        {layers}

    def forward(self, x):
        {body}

def get_inputs():
    return [{normal(x=shape)["x"]}]
"""


def loops_in(source):
    functions = [it for it in ast.parse(source).body if re.match("launch_|prepare_", getattr(it, "name", ""))]
    return [ast.unparse(it).split("\n")[0] for function in functions for it in function.body if isinstance(it, ast.For)]


def transformer(depth):
    layers = f"self.layers = nn.ModuleList(Block(256, i) for i in range({depth})); self.norm = nn.RMSNorm(256)"
    return task(layers + "; self.bfloat16()", THROUGH_LAYERS + ".add(self.norm(x))", (2, 128, 256)).replace(
        "torch.randn([2, 128, 256])", "torch.randn([2, 128, 256]).bfloat16()"
    )


@pytest.mark.parametrize("frozen", [False, True])
def test_a_deep_transformers_file_is_hardly_longer_than_a_shallow_ones(frozen):
    specs = [{"name": "task.py", "text": transformer(depth), "eval": True} for depth in (2, 32)]
    captures = [capture_task(load_task(spec), frozen=frozen) for spec in specs]
    short, long = (_core.compile_capture(it, _core.Chip("h100"), {}, {}, "triton")["source"] for it in captures)
    assert len(long) <= 1.2 * len(short) and long.count("\n") <= 1.2 * short.count("\n")
    assert len(loops_in(long)) == 1 + frozen


STEPS = "h = x.new_zeros(4, 16); ys = []\nfor t in {}:\n    h = (self.a(x[t]) + self.b(h)).tanh(); ys.append(h)\n"
CELL = "self.a, self.b = dense(), dense()"
# The layers, forward, the input's shape, what capture is told, and the loops' first lines.
CASES = {
    "whole": (
        "self.layers = nn.ModuleList(dense(nn.Tanh()) for _ in range(6))",
        THROUGH_LAYERS,
        (4, 16),
        {},
        ["for layer in self.layers:"],
    ),
    "all but the last": (
        "self.layers = nn.ModuleList(dense(nn.Tanh()) for _ in range(7))",
        "for layer in self.layers[:6]:\n    x = layer(x)\nreturn x",
        (4, 16),
        {"dynamic_axes": ["auto"]},
        [r"for layer in list\(self.layers\)\[:6\]:"],
    ),
    "alternating": (
        "self.layers = nn.ModuleList(dense(nn.Tanh() if i % 2 else nn.ELU()) for i in range(8))",
        THROUGH_LAYERS,
        (4, 16),
        {},
        [r"for i in range\(0, 7, 2\):"],
    ),
    "nested": (
        "self.layers = nn.ModuleList(dense(nn.ELU(), *(dense(nn.Tanh()) for _ in range(4))) for _ in range(3))",
        THROUGH_LAYERS,
        (4, 16),
        {},
        ["for layer in self.layers:", r"for layer_2 in list\(layer\)\[2:\]:"],
    ),
    "one layer again and again": (
        "self.layers = nn.ModuleList([dense(nn.Tanh())] * 5)",
        THROUGH_LAYERS,
        (4, 16),
        {},
        [r"for _ in range\(5\):"],
    ),
    "frozen": (
        "self.layers = nn.ModuleList(normed() for _ in range(5))",
        THROUGH_LAYERS,
        (4, 16),
        {"frozen": True},
        [r"for i in range\(5\):"] * 2,
    ),
    "running statistics": (
        "self.layers = nn.ModuleList(normed() for _ in range(8))",
        THROUGH_LAYERS,
        (4, 16),
        {},
        ["for "],
    ),
    "straddling": (
        "self.layers = nn.ModuleList(Block(16, i) for i in range(4))",
        THROUGH_LAYERS,
        (1, 4, 16),
        {},
        ["for "],
    ),
    "library calls": (
        "self.layers = nn.ModuleList(dense() for _ in range(4))",
        "ys = []\nfor layer in self.layers:\n    x = layer(x).cummax(1)[0]; ys.append(x)\nreturn ys",
        (4, 16),
        {},
        ["for layer in self.layers:"],
    ),
    "time steps": (CELL, STEPS.format("range(9)") + "return h", (9, 4, 16), {}, ["for i in range"]),
    "steps backwards, all kept": (
        CELL,
        STEPS.format("range(19, -1, -1)") + "return torch.stack(ys)",
        (20, 4, 16),
        {},
        None,
    ),
    "steps of any batch": (
        CELL,
        STEPS.format("range(9)").replace("zeros(4", "zeros(x.shape[1]") + "return h",
        (9, 4, 16),
        {"dynamic_axes": ["x:1"]},
        ["for i in range"],
    ),
}


@pytest.mark.parametrize("name", CASES)
def test_repeats_are_a_loop_that_gives_eagers_results(name):
    layers, forward, shape, options, heads = CASES[name]
    compiled = Compiled(task(layers, forward, shape), **options).use_shapes(None)
    compilation = compiled.compile()
    loops = loops_in(compilation["source"])
    assert loops and all(re.match(*pair) for pair in zip(heads or [""] * len(loops), loops, strict=True)), loops
    assert len(compilation["schedules"]) <= 14
    assert compiled.faults(compilation) == []


def random_repeats(rng):
    """A forward that repeats a few lines, which read this turn's values, earlier turns' and the layers around."""
    turns, names = rng.randint(4, 9), ["a", "b", "c"]
    operands = [*names, *names, "x", "kept[-1]", "kept[max(len(kept) - 3, 0)]"]
    layers = ["i", "i", f"(i + 1) % {turns}", f"{turns - 1} - i", "0", "i // 2"]
    forms = ["self.layers[{at}]({0})", "{0} * {1}", "({0} - {1}).tanh()", "{0}.roll(1, 0)", "{0}.sort(1)[0]"]
    lines = [
        f"{rng.choice(names)} = {rng.choice(forms).format(*rng.sample(operands, 2), at=rng.choice(layers))}"
        for _ in range(rng.randint(3, 6))
    ]
    lines[0] = f"for _ in range({rng.choice([1, 5])}): {lines[0]}"
    body = "".join(f"\n    {line}" for line in [*lines, f"kept.append({rng.choice(names)})"])
    ending = rng.choice(["", "\nfor it in kept[::-1]: a = (a + it).sin().mul(2)"])
    forward = f"a, b, c = x.cos(), x.sin(), x; kept = [x]\nfor i in range({turns}):{body}{ending}"
    return f"self.layers = nn.ModuleList(dense() for _ in range({turns}))", f"{forward}\nreturn a, b, c, kept[2]"


def test_any_loop_computes_what_its_turns_did():
    """Library calls make the same host program as kernels do, and run at once."""
    unrolled = set()
    for seed in range(25):
        compiled = Compiled(task(*random_repeats(random.Random(seed)), (4, 16)))
        compiled.use_inputs(compiled.task.draw_inputs(DEVICE), exact=False)
        assert compiled.faults(compiled.compile({"module": "library"})) == [], seed
        if "def launch_" not in compiled.source:
            unrolled.add(seed)
    # Five are too short for a loop once dead and repeated work is gone. The last reads what a turn before last made.
    assert unrolled == {1, 7, 9, 13, 22, 24}

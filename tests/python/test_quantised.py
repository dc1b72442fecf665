"""Quantised weights, in plain PyTorch and as torchao's tensors, are expanded by the kernel that multiplies them."""

import copy

import pytest
import torch
from emitted import DEVICE, Compiled, small_chip
from torch import nn

import kernelwright

TASK = """import torch
import torch.nn.functional as F
from torch import nn

N, K = 40, 768

class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm = nn.RMSNorm(K, dtype=torch.{dtype})
        self.levels = nn.Buffer({levels})
        self.scale = nn.Buffer(torch.rand(2, N, K // 128, 1, dtype=torch.{dtype}) / 50)
        self.zero = nn.Buffer(torch.randint(16, (N, K // 128, 1), dtype=torch.uint8))

    def weight(self, p, s, z):
        return ({weight}).to(s.dtype).reshape(N, K)

    def forward(self, x):
        gate, up = (self.weight(p, s, self.zero) for p, s in zip(self.levels, self.scale))
        return F.linear(h := self.norm(x), gate).tanh() * F.linear(h, up), F.linear(x, gate)

def get_inputs():
    return [torch.randn({rows}, K, dtype=torch.{dtype})]
"""
BYTES = "torch.randint(256, (2, N, K // {}), dtype=torch.uint8)"
GROUPS = ".view(N, -1, 128)"
# The levels, the weights, and whether one row multiplies them as whole words.
FORMS = {
    "int4": (BYTES.format(2), f"torch.stack([p & 15, p >> 4], -1){GROUPS}.to(s.dtype) * s - s * z", True),
    "high first": (BYTES.format(2), f"(torch.stack([p // 16, p % 16], -1){GROUPS}.int() - z) * s", True),
    "signed int4": (
        BYTES.format(2) + ".to(torch.int8)",
        f"torch.stack([p << 4 >> 4, p >> 4], -1){GROUPS} * s",
        True,
    ),
    "int2": (BYTES.format(4), f"(p[..., None] >> torch.arange(0, 8, 2).to(p) & 3){GROUPS} / (1 / s + 1) - 0.01", True),
    "int8": (BYTES.format(1) + ".to(torch.int8)", f"p{GROUPS} * s / 16", True),
    "wrapping": (BYTES.format(2), f"(torch.stack([p & 15, p >> 4], -1) - 3){GROUPS} * s / 16", False),
    "float64": (BYTES.format(1), f"((p{GROUPS}.double() + 1e9) * 3 - 3e9 - 380) * s.double() / 48", False),
    "halves": (BYTES.format(2), f"(torch.cat([p & 15, p >> 4], -1){GROUPS} - 7.5) * s", False),
    "int32": (
        "torch.randint(-2**31, 2**31, (2, K // 8, N), dtype=torch.int32)",
        "((p[:, None] >> torch.arange(0, 32, 4).to(p)[:, None] & 15).flatten(0, 1).T.reshape(N, -1, 128) - z) * s",
        False,
    ),
    "fp8 blocks": (
        "torch.randn(2, N, K).to(torch.float8_e4m3fn)",
        "p.to(s.dtype) * s[:5, :, 0].repeat_interleave(8, 0).repeat_interleave(128, 1)",
        False,
    ),
}


def compiled_form(form, rows, dtype="bfloat16"):
    levels, weight, _ = FORMS[form]
    compiled = Compiled(TASK.format(levels=levels, weight=weight, rows=rows, dtype=dtype), frozen=True)
    return compiled.use_inputs(compiled.task.draw_inputs(DEVICE), exact=False)


def stores_weights(source):
    return any(f"empty({shape}" in source for shape in ("(40, 768)", "(40, 6, 128)", "(768, 40)"))


@pytest.mark.parametrize(("rows", "dtype"), [(1, "float32"), (20, "bfloat16")])
@pytest.mark.parametrize("form", FORMS)
def test_few_rows_never_store_the_weights(form, rows, dtype):
    compiled = compiled_form(form, rows, dtype)
    compilation = compiled.compile(chip=small_chip(8))
    assert not stores_weights(compilation["source"])
    assert (".view(torch.int32)" in compilation["source"]) == (rows == 1 and FORMS[form][2])
    assert compiled.faults(compilation) == []


def test_words_are_multiplied_by_inputs_of_any_size():
    compiled = compiled_form("int4", 3, "float32")
    model = compiled.load(compiled.compile(chip=small_chip(8)))
    x = compiled.inputs[0] * torch.tensor([[1e-25], [1], [1e35]], device=DEVICE)
    with torch.no_grad():
        got, wanted = model(x)[1], compiled.model(x)[1]
    assert ((got - wanted).abs().amax(1) < 1e-5 * wanted.abs().amax(1)).all()


def test_many_rows_store_the_weights_for_the_call_alone():
    compiled = compiled_form("int4", 300)
    compilation = compiled.compile(chip=small_chip(8))
    assert stores_weights(compilation["source"])
    assert "frozen" not in compilation["source"].partition("def launch_all")[2].partition("@triton")[0]
    assert compiled.faults(compilation) == []


BLOCKS = """import torch

class Model(torch.nn.Module):
    def forward(self, a, b, a_scales, b_scales):
        a, b = (it.float().unflatten(1, (-1, 128)).transpose(0, 1) for it in (a, b))
        return (torch.bmm(a, b.mT) * a_scales.T[..., None] * b_scales.repeat_interleave(128, 0).T[:, None]).sum(0)

def get_inputs():
    a, b = (torch.randn(rows, 384).to(torch.float8_e4m3fn) for rows in (520, 512))
    return [a, b, torch.rand(520, 3), torch.rand(4, 3)]
"""


def test_the_products_of_scaled_blocks_are_not_stored():
    compiled = Compiled(BLOCKS)
    compiled.use_inputs(compiled.task.draw_inputs(DEVICE), exact=False)
    compilation = compiled.compile(target="fastest")
    assert "(3, 520, 512)" not in compilation["source"]
    assert compiled.faults(compilation) == []


def quantised_by_torchao(kind):
    ao = pytest.importorskip("torchao.quantization")
    model = nn.Sequential(nn.Linear(512, 288), nn.ReLU()).to(DEVICE, torch.bfloat16).eval()
    plain = copy.deepcopy(model)
    configurations = {
        "int8": ao.Int8WeightOnlyConfig,
        "fp8": ao.Float8WeightOnlyConfig,
        "int4": lambda: ao.IntxWeightOnlyConfig(torch.int4, ao.PerGroup(128)),
    }
    ao.quantize_(model, configurations[kind]())
    return model, plain, torch.randn(1, 512, device=DEVICE, dtype=torch.bfloat16)


@pytest.mark.filterwarnings("error:.*(Kernelwright|unverified)")
@pytest.mark.parametrize("kind", ["int8", "fp8", "int4"])
def test_a_tensor_of_torchao(kind):
    model, plain, x = quantised_by_torchao(kind)
    build = kernelwright.optimize if kind == "int8" else kernelwright.compile
    fast = build(model, x, freeze=True, **({"budget": 0} if kind == "int8" else {}))
    assert not fast.kernelwright.get("library_calls")
    assert "empty((288, 512)" not in fast.kernelwright["source"]
    with torch.no_grad():
        torch.testing.assert_close(fast(x), model(x), atol=0.02, rtol=0.02)
        model[0].weight.scale.mul_(2)
        torch.testing.assert_close(fast(x), model(x), atol=0.04, rtol=0.02)
        if kind != "int8":
            model[0].weight = plain[0].weight
            torch.testing.assert_close(fast(x), plain(x), atol=0.02, rtol=0.02)

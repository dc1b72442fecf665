"""What the compiler makes of the five kinds of kernel that have a template: on the GPU, or on the model of one."""

import random

import pytest
import torch
from cuda_tasks import convolution, kernels_of, task
from emitted import DEVICE, Compiled, small_chip
from fuzz import check_seed

from kernelwright import _core, live_module

gpu = pytest.mark.gpu


HEADS = "q, k, v = (t.transpose(1, 2) for t in x.unflatten(-1, (-1, 64)).split([4, 2, 2], 2)); "
# By name: the template, the precision of its contractions, and the task. The first of each kind runs without a GPU too.
CASES = {
    "linear": (
        "matmul",
        "float32",
        task("return F.gelu(self.fc(x))", (21, 136), layers="self.fc = nn.Linear(136, 150)"),
    ),
    "conv": (
        "convolution",
        "float32",
        convolution("Conv2d(3, 12, 3, padding=1)", (2, 3, 9, 14), "return self.conv(x.tanh()).relu()"),
    ),
    "transposed": ("convolution", "tf32", convolution("ConvTranspose2d(10, 6, 3, 2, 1)", (2, 10, 5, 9))),
    "grouped queries": (
        "attention",
        "float32",
        task(
            HEADS
            + "o = F.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True); "
            + "return o.transpose(1, 2).flatten(2)",
            (2, 20, 512),
            dtype="float16",
        ),
    ),
    "odd heads": (
        "attention",
        "float32",
        task(
            "return F.scaled_dot_product_attention(x, y, z)", (2, 30, 88), (2, 140, 88), (2, 140, 40), dtype="float16"
        ),
    ),
    "padded": ("matmul", "float32", task("return F.pad(x @ y.T, (0, 7))", (20, 16), (33, 16), dtype="float16")),
    "batched": ("matmul", "float32", task("return x @ y", (3, 70, 33), (3, 33, 21))),
    "both transposed": ("matmul", "float32", task("return (x.T @ y.T).tril()", (100, 140), (30, 100))),
    "tf32": ("matmul", "tf32", task("return x @ y.T", (140, 200), (50, 200))),
    "half": (
        "matmul",
        "float32",
        task("h = self.fc(x); return h.relu(), h", (2, 70, 72), layers="self.fc = nn.Linear(72, 40)", dtype="bfloat16"),
    ),
    "gated": (
        "matmul",
        "float32",
        task(
            "a, b = self.fc(x).chunk(2, -1); return F.silu(a) * b",
            (30, 72),
            layers="self.fc = nn.Linear(72, 80)",
            dtype="float16",
        ),
    ),
    "strided": ("convolution", "float32", convolution("Conv2d(4, 9, (5, 3), (2, 3), 2)", (2, 4, 19, 23))),
    "dilated": ("convolution", "tf32", convolution("Conv1d(12, 20, 3, 2, 1, dilation=3)", (3, 12, 101))),
    "groups": ("convolution", "tf32", convolution("Conv2d(16, 12, 3, dilation=2, groups=2)", (2, 16, 9, 70))),
    "volume": (
        "convolution",
        "float32",
        convolution("Conv3d(5, 16, 3)", (2, 5, 4, 6, 12), "return F.mish(self.conv(x))"),
    ),
    "transposed volume": ("convolution", "float32", convolution("ConvTranspose3d(4, 5, 3, 2, 1, 1)", (1, 4, 3, 4, 5))),
    "flipped": ("convolution", "tf32", convolution("ConvTranspose2d(40, 136, (2, 4))", (1, 40, 6, 30))),
    "pointwise": ("convolution", "float32", convolution("Conv2d(24, 16, 1)", (2, 24, 7, 9), dtype="bfloat16")),
    "rms": (
        "rows",
        "float32",
        task(
            "h = x.float(); return y * (h * (h.pow(2).mean(-1, True) + 1e-6).rsqrt()).to(x.dtype)",
            (2, 5, 36),
            (36,),
            dtype="float16",
        ),
    ),
    "statistics": (
        "rows",
        "float32",
        task("return torch.native_layer_norm(x + y, (9, 1001), None, None, 1e-5)", (3, 9, 1001), (1001,)),
    ),
    "softmax": (
        "rows",
        "float32",
        task("return (x * 9).masked_fill(y < 0.3, -torch.inf).softmax(1)", (3, 1100), (1100,)),
    ),
    "interleaved": (
        "elementwise",
        "float32",
        task(
            "a, b = x[..., ::2], x[..., 1::2]; return torch.stack([a * y - b * z, b * y + a * z], -1).flatten(-2)",
            (3, 5, 16),
            (5, 8),
            (5, 8),
        ),
    ),
}
WITHOUT_GPU = ("softmax", "linear", "conv", "transposed", "grouped queries", "padded")
EXAMPLES = {
    "causal_attention": "attention",
    "fp8_swiglu": "matmul",
    "rotary_embedding": "elementwise",
    "residual_layer_norm": "rows",
}


def compiled(text, precision="float32"):
    torch.manual_seed(0)
    result = Compiled(text, precision)
    return result.use_inputs(result.task.draw_inputs(DEVICE), exact="_scaled_mm" not in text)


@pytest.mark.parametrize("name", [pytest.param(name, marks=[] if name in WITHOUT_GPU else gpu) for name in CASES])
def test_templates_agree_with_pytorch(name):
    template, precision, text = CASES[name]
    subject, rng = compiled(text, precision), random.Random(name)
    for chip in [small_chip(2), *([_core.Chip("h100")] if DEVICE == "cuda" else [])]:
        steps = subject.compile(chip=chip, target="cuda")["schedules"]
        compilation = subject.compile(None, {key: rng.choice(names) for key, names in steps.items()}, chip, "cuda")
        assert f"{template}.cuh" in kernels_of(compilation["source"])
        assert not subject.faults(compilation)


@pytest.mark.parametrize("name", EXAMPLES)
def test_plain_pytorch_becomes_one_kernel_in_either_language(examples, name):
    subject = compiled((examples / f"{name}.py").read_text())
    count = 2 if name == "rotary_embedding" else 1
    cuda, triton = subject.compile(target="cuda"), subject.compile()
    assert kernels_of(cuda["source"]) == [f"{EXAMPLES[name]}.cuh"] * count
    # Attention that is written out has a fallback, for hidden values that are not finite.
    assert cuda["source"].count("num_warps=") == cuda["source"].count("_exact[") == (name == "causal_attention")
    assert len(triton["schedules"]) == count and not kernels_of(triton["source"])
    assert not cuda["library_calls"] and not triton["library_calls"]
    assert not subject.faults(cuda) and not subject.faults(triton)


@pytest.mark.parametrize("name", ["linear", "conv"])
@pytest.mark.parametrize("spoiled", ["infinite", "tiny", "huge"])
def test_what_does_not_fit_float16_is_computed_again(name, spoiled):
    _, precision, text = CASES[name]
    subject = compiled(text.replace("x.tanh()", "x").replace("F.gelu", "").replace(".relu()", ""), precision)
    [x], layer = subject.inputs, next(subject.model.children())
    # The operand that the template itself rounds, and the one that it meets.
    own, other = (layer.weight.data, x) if name == "linear" else (x, layer.weight.data)
    layer.bias.data.zero_()
    if spoiled == "infinite":
        own[1].view(-1)[5] = torch.inf
    elif spoiled == "huge":
        own *= 1e20
    else:
        own[:, 0] *= 1e12
        other[:, 0] = 0
    assert not subject.use_inputs([x]).faults(subject.compile(chip=small_chip(2), target="cuda"))


@pytest.mark.parametrize(
    "scores",
    [
        "(x @ y.mT / 4 + x[..., :1].sin()).softmax(-1)",
        "(x @ y.mT).tanh().masked_fill(torch.ones(37, 50, device=x.device).tril(3) == 0, -1e9).softmax(-1)",
        "(x @ y.mT + torch.full((37, 50), -torch.inf, device=x.device).triu(-2)).softmax(-1)",
    ],
)
def test_attention_in_triton_takes_any_work_on_its_scores(scores):
    subject = compiled(task(f"return {scores} @ z", (2, 37, 24), (2, 50, 24), (2, 50, 10)))
    steps = subject.compile()["schedules"]
    assert any(name.endswith(".scores") for name in subject.compile()["decisions"])
    for pick in (0, -1):
        assert not subject.faults(subject.compile(None, {key: names[pick] for key, names in steps.items()}))


@pytest.mark.parametrize(("head", "precision"), [(32, "tf32x3"), (96, "bf16x6")])
def test_exact_attention_takes_wide_heads_in_bfloat16_parts(head, precision):
    subject = compiled(task("return (x @ y.mT / 8).softmax(-1) @ z", (2, 37, head), (2, 50, head), (2, 50, head)))
    compilation = subject.compile()
    assert compilation["source"].count(f'input_precision="{precision}"') == 2
    assert not subject.faults(compilation)


def test_the_heads_of_a_batch_of_one_are_no_convolution():
    forward = "return ((x @ y.mT).softmax(-1) @ y).transpose(1, 2).flatten(2) @ z"
    decisions = compiled(task(forward, (1, 4, 20, 16), (1, 4, 20, 16), (64, 8))).compile()["decisions"]
    assert "channels" not in decisions and any(name.endswith(".scores") for name in decisions)


def test_scores_that_are_needed_elsewhere_are_stored():
    for results, may_fuse in (("p @ y", True), ("p @ y, p", False)):
        subject = compiled(task(f"p = (x @ y.mT).softmax(-1); return {results}", (2, 20, 16), (2, 20, 16)))
        assert any(name.endswith(".scores") for name in subject.compile()["decisions"]) == may_fuse


@pytest.mark.parametrize(
    "text",
    [
        task("return self.fc(x).relu()", (1024, 2048), layers="self.fc = nn.Linear(2048, 2048)"),
        task("return x @ y.T", (4096, 4096), (4096, 4096), dtype="bfloat16"),
        convolution("Conv2d(64, 128, 3)", (128, 64, 128, 128)),
    ],
    ids=["split", "half", "convolution"],
)
def test_contractions_compile_for_hopper_without_spills(text):
    source = Compiled(text, "tf32" if "Conv" in text else "float32").compile(target="cuda")["source"]
    [kernel] = [value for value in vars(live_module.load(source)).values() if type(value).__name__ == "CudaKernel"]
    report = kernel.compile()[1]
    assert "0 bytes stack frame, 0 bytes spill stores" in report
    assert "Performance Loss" not in report and "ignored" not in report


@gpu
@pytest.mark.parametrize("seed", range(40))
def test_random_modules(seed):
    check_seed(seed, target="cuda")


def test_the_cuda_target_needs_hopper():
    with pytest.raises(_core.UserError, match="--chip h100"):
        compiled(CASES["linear"][2]).compile(chip=_core.Chip("a100"), target="cuda")

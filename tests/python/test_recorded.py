"""The emitted files of the examples, for every target, against their record in tests/recorded.

After a change to the compiler, run with KERNELWRIGHT_RECORD=1 and read the diff. A record leaves out what every file
copies from the sources: the host's fixed definitions and the CUDA headers.
"""

import ast
import os
import re
from pathlib import Path

import pytest
import torch
from emitted import DEVICE, Compiled
from operator_cases import normal, task_text

from kernelwright import _core, cuda_launch
from kernelwright.capture import capture_task
from kernelwright.worker.loading.task import load_task

ROOT = Path(__file__).parents[2]
# How each is compiled: its chip, its target, and what capture is told.
WAYS = {
    "triton": ("h100", "triton", {}),
    "a100": ("a100", "triton", {}),
    "cuda": ("h100", "cuda", {}),
    "ascend": ("910b4", "ascend", {}),
    "dynamic": ("h100", "triton", {"dynamic_axes": ["auto"]}),
    "frozen": ("h100", "triton", {"frozen": True}),
    "pallas": ("h100", "pallas", {}),
    "mosaic": ("h100", "pallas", {}),
    "tpu": ("v5e", "pallas", {}),
}
EXAMPLES = {
    "triton": " ".join(sorted(path.stem for path in (ROOT / "examples").glob("*.py"))),
    "a100": "swiglu",
    "cuda": "causal_attention conv_relu_pool fp8_swiglu linear_relu residual_layer_norm rotary_embedding",
    "ascend": "bias_gelu embedding_mean linear_relu",
    "dynamic": "causal_attention cross_entropy linear_logsumexp",
    "frozen": "linear_batch_norm",
    "pallas": "jax/flash_attention jax/embedding_lookup jax/layer_norm",
    "mosaic": "jax/matmul_gelu jax/embedding_lookup jax/layer_norm",
    "tpu": "jax/matmul_gelu jax/softmax",
}
COPIED = {*_core.host_names(), *vars(cuda_launch), "CUDA_HEADERS"}
MOSAIC_FUNCTIONS = "".join(map(Path.read_text, (ROOT / "src/compiler/targets/pallas/mosaic").glob("*.py")))
COPIED |= {*re.findall(r"^(?:def|class) (\w+)", MOSAIC_FUNCTIONS, re.M)}


def emitted(example, way):
    chip, target, options = WAYS[way]
    spec = {"name": "task.py", "text": (ROOT / f"examples/{example}.py").read_text(), "eval": "frozen" in options}
    if target == "pallas":
        pytest.importorskip("jax")
        from kernelwright.pallas import capture, task

        captured = capture.capture_task(task.load_task(spec))
    else:
        captured = capture_task(load_task(spec), **options)
    decisions = {"back_end": way} if way == "mosaic" else {}
    return _core.compile_capture(captured, _core.Chip(chip), decisions, {}, target)["source"]


def own_part(source):
    source = source.partition("# The rest is the same in every file")[0]
    lines = source.splitlines(keepends=True)
    for node in reversed(ast.parse(source).body):
        bound = node.targets[0] if isinstance(node, ast.Assign) else getattr(node, "target", node)
        bound = bound.value if isinstance(bound, ast.Subscript) else bound
        if getattr(bound, "id", getattr(bound, "name", "")) in COPIED:
            first = min(it.lineno for it in (node, *getattr(node, "decorator_list", ())))
            del lines[first - 1 : node.end_lineno]
    return re.sub(r"\n{4,}", "\n\n\n", "".join(lines)).rstrip() + "\n"


@pytest.mark.parametrize(("example", "way"), [(name, way) for way, names in EXAMPLES.items() for name in names.split()])
def test_the_file_is_as_recorded_and_fit_to_read(example, way):
    source, record = emitted(example, way), ROOT / f"tests/recorded/{way}/{Path(example).name}.txt"
    if os.environ.get("KERNELWRIGHT_RECORD"):
        record.parent.mkdir(parents=True, exist_ok=True)
        record.write_text(own_part(source))
    assert own_part(source) == record.read_text()
    for name in re.findall(r"^(?:def )?((?:fused|run|pack|measure|loop)_\w+)(?:\(| = CudaKernel)", source, re.M):
        assert len(name) <= 40 and not re.search(r"_\d+_(?!kernel$|exact|merge$)", name), name
    # What KernelBench's static checker takes for a way round the kernels.
    assert not re.findall(r"\bpass\b|\btry:|\bexcept\b|import threading", source)


def test_explain_says_a_repeated_thing_once():
    layer = "nn.Sequential(nn.Linear(64, 64), nn.ReLU(), nn.LocalResponseNorm(2), nn.FractionalMaxPool2d(1, (4, 64)))"
    text = f"""import torch
from torch import nn

class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(*({layer} for _ in range(DEPTH)))

    def forward(self, x):
        return self.layers(x)

def get_inputs():
    return [torch.randn(2, 3, 4, 64)]
"""
    captures = [capture_task(load_task({"name": "task.py", "text": text.replace("DEPTH", n)})) for n in ("6", "12")]
    short, long = (_core.compile_capture(it, _core.Chip("h100"), {}, {}, "triton")["explanation"] for it in captures)
    assert len(short) == len(long)
    assert any(line.endswith("It is called 12 times.") for line in long)
    assert any("and 9 more: left to PyTorch" in line for line in long)


@pytest.mark.parametrize(
    ("example", "options"), [("linear_batch_norm", {}), ("cross_entropy", {"dynamic_axes": ["auto"]})]
)
def test_a_lean_file_is_one_class_and_its_kernels(example, options):
    compiled = Compiled((ROOT / f"examples/{example}.py").read_text(), **options).use_shapes(None)
    compiled.capture = capture_task(compiled.task, is_lean=True, **options)
    assert compiled.faults(compiled.compile()) == []
    classes = [node.name for node in ast.parse(compiled.source).body if isinstance(node, ast.ClassDef)]
    assert classes == ["ModelNew"] and not re.search("built_with|checked|launch_all|size_of|BUILT_FOR", compiled.source)


def test_a_lean_forward_has_no_idle_name():
    text = task_text(normal(x=(4, 6), y=(4, 6)), ["(x + y).logcumsumexp(1) * 2", "y"])
    compiled = Compiled(text).use_shapes(None)
    compiled.capture = capture_task(compiled.task, is_lean=True)
    compilation = compiled.compile()
    assert compiled.faults(compilation) == []
    assert "x = x.contiguous()" in compiled.source and "device" not in compiled.source
    strided = torch.randn(6, 4, device=DEVICE).T
    assert compiled.load(compilation)(strided, strided)[1] is strided
